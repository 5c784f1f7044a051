/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An anchor keeps the locks of an open file description (shm/liveness.h) for one process, and not
 * for its forked children. There are two kinds, because a process that uses CUDA ends in two steps:
 *
 *   1. Its last thread exits, and its descriptors are closed. Its CPUs store nothing more.
 *   2. NVIDIA's driver stops its GPU, and only then lets its address space go. The driver does that
 *      as the last copy of a descriptor of its own is closed, and forked children inherit that one.
 *
 * So step 2 can come seconds after step 1, or only when a child ends. Until then the GPU may write
 * to pinned memory. Without CUDA the two steps come together.
 */
#ifndef KVS_SHM_ANCHOR_H
#define KVS_SHM_ANCHOR_H

#include "shm/object.h"

struct kvs_anchor;

/*
 * Keep fd's locks until step 1. It closes fd whatever the outcome. Nothing may be mapped from fd,
 * since a mapping would keep them until step 2.
 */
enum kvshm_status kvs_anchor_to_process(int fd, struct kvs_anchor **anchor);

/* Give up the locks. Accepts NULL. */
void kvs_anchor_release(struct kvs_anchor *anchor);

/* Other threads' forks wait between these two calls, once the process has had any anchor. */
void kvs_anchor_hold_forks(void);
void kvs_anchor_allow_forks(void);

/*
 * Keep fd's locks until step 2, or until *anchor is unmapped. It closes fd whatever the outcome.
 * Hold forks from before fd is opened: nothing could take the locks from a child that had it.
 */
enum kvshm_status kvs_anchor_to_memory(int fd, struct kvs_mapping *anchor);

#endif

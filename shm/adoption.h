/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A new leader may find a worker group under its name whose ranks still live. This file decides
 * whether it adopts that worker group, with its ranks and its cache, or replaces it, or is refused.
 */
#ifndef KVS_SHM_ADOPTION_H
#define KVS_SHM_ADOPTION_H

#include "shm/segment.h"

/* The worker group that a leader wants, whether it creates one or adopts one. */
struct kvs_segment_spec {
    struct kvs_params params;
    const struct kvs_shape *shape; /* NULL if the pool comes later */
    const char *model_id;          /* may be NULL */
    const char *numa;              /* may be NULL */
    uint64_t needed_bytes;         /* its final size, so that a lack of room shows at once */
    bool replaces;                 /* remove a worker group that waits for a different leader */
};

/*
 * Open the leaderless worker group that found->name names. The caller holds the name's lock.
 * KVSHM_OK: it is waiting for a leader, and matches `wanted`. KVSHM_STALE: it is not waiting for
 * one. KVSHM_INVALID: the message says how it differs. Close *found after a failure too.
 */
enum kvshm_status kvs_adoption_open(struct kvs_segment *found,
                                    const struct kvs_segment_spec *wanted);

/* KVSHM_INVALID if two pools differ, with a message that names each option that does. */
enum kvshm_status kvs_adoption_compare_pools(const struct kvs_shape *found,
                                             const struct kvs_shape *wanted);

#endif

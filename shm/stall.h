/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Telling a hung worker group from an idle or a slow one. It has stalled when the leader or a rank
 * has work that the others are waiting for, such as a step to finish or a message to read, and
 * nothing has moved for stall_ms. An idle worker group has no such work.
 *
 * There is one clock for the whole worker group. Ranks wait for each other in collectives, so while
 * one makes progress, or is in a phase that it has declared to be long, the others may well stand
 * still. Reading and answering messages counts as progress only for a rank that has unfinished
 * work. Otherwise a leader that pings its ranks would hide the one that hangs.
 *
 * If the leader commits early, the work is a step that the engine has yet to run, or a phase that a
 * beacon is in. A beacon that stops beating stalls even an idle worker group, because the engine
 * may be waiting for it in a call that kvshm knows nothing of.
 */
#ifndef KVS_SHM_STALL_H
#define KVS_SHM_STALL_H

#include "shm/segment.h"

struct kvs_stall {
    int32_t culprit; /* with KVSHM_STALLED: a rank, or KVSHM_THE_LEADER */
    uint64_t due_ns; /* otherwise: the earliest that the answer can change */
};

/*
 * KVSHM_OK, or KVSHM_STALLED with a message. Time before since_ns does not count towards a stall.
 * When the leader itself asks, it passes is_leader and is never blamed.
 */
enum kvshm_status kvs_stall_find(const struct kvs_segment *segment, uint64_t since_ns,
                                 bool is_leader, struct kvs_stall *stall);

#endif

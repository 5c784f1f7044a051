/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Telling a hung group from an idle or a slow one. A group has stalled when a member owes the
 * others something, and nothing has moved for stall_ms. An idle group owes nothing.
 *
 * The clock is the group's, not each rank's: ranks wait for each other in collectives, so while one
 * works, or is in a declared phase, the others may well stand still. Reading and answering messages
 * counts as progress only for a rank that owes something, or else a leader that pings its ranks
 * would hide the one that hangs.
 */
#ifndef KVS_SHM_STALL_H
#define KVS_SHM_STALL_H

#include "shm/segment.h"

struct kvs_stall {
    int32_t culprit; /* with KVSHM_STALLED: a rank, or KVSHM_THE_LEADER */
    uint64_t due_ns; /* otherwise: the earliest that the answer can change */
};

/*
 * KVSHM_OK, or KVSHM_STALLED with a message. No time before since_ns counts. The leader, which
 * knows that it is not hung, passes is_leader and is never blamed.
 */
enum kvshm_status kvs_stall_find(const struct kvs_segment *segment, uint64_t since_ns,
                                 bool is_leader, struct kvs_stall *stall);

#endif

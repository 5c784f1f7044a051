/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's side of a recovery, after a rank's death or a leader's. See shm/recovery.h. */
#ifndef KVS_LEADER_RECOVER_H
#define KVS_LEADER_RECOVER_H

#include "src/leader/leader.h"

/* Take over from an earlier leader: first the worker group, and later its mapped pool. */
void kvs_recover_adopt(struct kvshm_leader *leader);
enum kvshm_status kvs_recover_rebuild(struct kvshm_leader *leader);

/* Begin a recovery if a rank is gone, and wait until the one that has begun is over. */
enum kvshm_status kvs_recover(struct kvshm_leader *leader, uint64_t deadline_ns);

/* Bring the cache into line with a recovery, if that is over and there is a pool. */
void kvs_recover_settle(struct kvshm_leader *leader);

/* KVSHM_PEER_DEAD during a recovery. */
static inline enum kvshm_status kvs_recover_check(const struct kvshm_leader *leader)
{
    if (!leader->recovery.is_running)
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_PEER_DEAD, "group \"%s\" has lost a member: call kvshm_leader_wait_ranks",
                    leader->segment.name.text);
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The model's identity and epoch, and invalidating the cache when they change or on request. */
#ifndef KVS_LEADER_IDENTITY_H
#define KVS_LEADER_IDENTITY_H

#include "src/leader/leader.h"

/* Take up the header's model, and then this id unless it is NULL. There must be no pool yet. */
void kvs_identity_start(struct kvshm_leader *leader, const char *id);

/*
 * Call this once all ranks have reported. KVSHM_INVALID names a rank that states another model than
 * the leader or an earlier rank. A leader that has stated none takes theirs.
 */
enum kvshm_status kvs_identity_agree(struct kvshm_leader *leader);

/* A rank may be replaced, so the next kvs_identity_agree() must check again. */
static inline void kvs_identity_expire_agreement(struct kvs_identity *identity)
{
    identity->ranks_agree = false;
}

/* Make all keys in the pool stale, and tell the readers of events. */
void kvs_identity_invalidate(struct kvshm_leader *leader);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Ending retention on time. The leader has no timer, so each call that it matters to checks. */
#ifndef KVS_LEADER_SEQ_EXPIRY_H
#define KVS_LEADER_SEQ_EXPIRY_H

#include "src/base/clock.h"
#include "src/cache/retain.h"
#include "src/leader/peers/changes.h"

static inline void kvs_expire_retention(struct kvs_cache *cache, struct kvs_changes *changes)
{
    if (!kvs_cache_uses_retention(cache))
        return;

    uint32_t now_tick = (uint32_t)(kvs_now_ns() / KVS_TICK_NS);
    if (kvs_cache_expiry_is_due(cache, now_tick)) {
        KVS_CHANGING(changes);
        kvs_cache_expire(cache, now_tick);
    }
}

#endif

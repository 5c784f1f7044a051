/* SPDX-License-Identifier: Apache-2.0 */
/* The eviction policies that a pool can choose from. src/cache/pool/policy.h has their hooks. */
#ifndef KVS_CACHE_EVICTION_POLICIES_H
#define KVS_CACHE_EVICTION_POLICIES_H

#include "src/cache/pool/policy.h"

extern const struct kvs_eviction kvs_eviction_adaptive;
extern const struct kvs_eviction kvs_eviction_lru;

/* Find a policy by its name, or the default one for NULL. KVSHM_INVALID lists the names. */
enum kvshm_status kvs_eviction_find(const char *name, const struct kvs_eviction **eviction);

/* Room for what any of them learns, for memory that may be taken over under another policy. */
uint64_t kvs_eviction_most_learned_bytes(uint32_t n_blocks);

#endif

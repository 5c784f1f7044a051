/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader's side of the host tier: a connector that decides which KV lies in which host block.
 * Each rank keeps the bytes in its own memory, and copies them as the transfers say.
 */
#ifndef KVS_CACHE_HOST_TIER_H
#define KVS_CACHE_HOST_TIER_H

#include <kvshm/transfer.h>

#include "src/cache/coordinator.h"

/* A second cache with the same cache groups, in private memory. It has blocks but no rows. */
struct kvs_host_tier {
    struct kvs_cache cache;
    void *memory;
    int32_t *ids; /* scratch, for the blocks of one transfer */
};

/* Fills in *connector, which can be used until the tier is closed. */
enum kvshm_status kvs_host_tier_open(struct kvs_host_tier **tier, const struct kvs_config *config,
                                     uint64_t seed, struct kvshm_connector *connector);

/* Both accept NULL. */
enum kvshm_status kvs_host_tier_audit(const struct kvs_host_tier *tier);
void kvs_host_tier_close(struct kvs_host_tier *tier);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The index of the host-memory tier, as a connector. The bytes are the ranks' business. */
#ifndef KVS_CACHE_HOST_TIER_H
#define KVS_CACHE_HOST_TIER_H

#include <kvshm/transfer.h>

#include "src/cache/coordinator.h"

/* A second cache of the same groups, in private memory. It never has a row. */
struct kvs_host_tier {
    struct kvs_cache cache;
    void *memory;
    int32_t *ids; /* scratch, for the blocks of one transfer */
};

/* *connector serves until the tier is closed. */
enum kvshm_status kvs_host_tier_open(struct kvs_host_tier **tier, const struct kvs_config *config,
                                     uint64_t seed, struct kvshm_connector *connector);

/* Accepts NULL. */
void kvs_host_tier_close(struct kvs_host_tier *tier);

#endif

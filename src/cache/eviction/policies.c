/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/policies.h"

#include "src/base/arith.h"
#include "src/base/error.h"

/* vLLM's order: the block that was released longest ago goes first. */
const struct kvs_eviction kvs_eviction_lru = {.name = "lru"};

/* The first is the default. */
static const struct kvs_eviction *const evictions[] = {&kvs_eviction_adaptive, &kvs_eviction_lru};

enum kvshm_status kvs_eviction_find(const char *name, const struct kvs_eviction **eviction)
{
    for (size_t i = 0; i < KVS_COUNT(evictions); i++) {
        *eviction = evictions[i];
        if (!name || strcmp(name, evictions[i]->name) == 0)
            return KVSHM_OK;
    }
    kvs_set_error("there is no eviction policy \"%.40s\"; choose from:", name);
    for (size_t i = 0; i < KVS_COUNT(evictions); i++)
        kvs_set_error("%s %s", kvshm_last_error(), evictions[i]->name);
    return KVSHM_INVALID;
}

uint64_t kvs_eviction_most_learned_bytes(uint32_t n_blocks)
{
    return kvs_eviction_adaptive.learned_bytes(n_blocks);
}

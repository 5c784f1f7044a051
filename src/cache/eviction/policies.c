/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/policies.h"

#include "src/base/arith.h"
#include "src/base/error.h"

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

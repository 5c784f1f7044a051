/* SPDX-License-Identifier: Apache-2.0 */
/* Cutting a finished sequence into runs, by what the history knows of its keys. */
#ifndef KVS_CACHE_EVICTION_PARTS_H
#define KVS_CACHE_EVICTION_PARTS_H

#include "src/cache/eviction/history.h"

#define KVS_MAX_PARTS 8U

struct kvs_parts {
    uint32_t n;
    uint32_t first_run; /* the others have the next numbers */
    uint32_t first_keys[KVS_MAX_PARTS];
    struct kvs_run runs[KVS_MAX_PARTS];
};

/*
 * Cut the visit, and note in the history which run has each of its keys now. The caller must then
 * add those runs to the history. A visit without keys is one loose run.
 */
void kvs_parts_cut(struct kvs_parts *parts, const struct kvs_history *history,
                   const struct kvs_visit *visit);

/* The run that has the key at that index. */
static inline uint32_t kvs_parts_run_at(const struct kvs_parts *parts, uint32_t key)
{
    uint32_t part = parts->n - 1;

    while (part && parts->first_keys[part] > key)
        part--;
    return parts->first_run + part;
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* What a kind's find_hit() hook is given, and the probes that it builds its search from. */
#ifndef KVS_CACHE_KINDS_SEARCH_H
#define KVS_CACHE_KINDS_SEARCH_H

#include "src/cache/config/config.h"
#include "src/cache/pool/pool.h"
#include "src/cache/pool/table.h"

/* The keys of a tier other than the pool. A search in one finds a length, but no blocks. */
struct kvs_key_set {
    bool (*has)(struct kvs_key_set *set, const struct kvs_key *key, uint32_t group);
    uint32_t given_tokens; /* this many count as hits without asking, since the pool has them */
};

/*
 * A prefix lookup in one cache group. Groups with the same kind, block size and span always hit the
 * same length, so one search serves `group` and all that are linked to it by next_alike.
 */
struct kvs_search {
    const struct kvs_config *config;
    const struct kvs_group *group;
    const struct kvs_pool *pool;
    struct kvs_key_set *set; /* if it is not NULL, this is searched in place of the pool */
    const struct kvs_key *keys;
    uint32_t n_keys;      /* tokens beyond these keys are a miss */
    int32_t *const *rows; /* for each cache group, a row that receives the ids of the hit */
    bool drops;           /* find one block more than is returned: see KVSHM_POOL_DROP_LAST */
};

/* A block is cached under the key of its last hash unit. */
static inline const struct kvs_key *kvs_group_key(const struct kvs_group *group,
                                                  const struct kvs_key *keys, uint32_t cell)
{
    return &keys[(size_t)(cell + 1) * group->keys_per_block - 1];
}

/* kvs_search_probe() in search->set. */
bool kvs_search_probe_set(const struct kvs_search *search, const struct kvs_key *key);

/* Whether every group of the search has the key. Stores their blocks in that cell of their rows. */
static inline bool kvs_search_probe(const struct kvs_search *search, const struct kvs_key *key,
                                    uint32_t cell)
{
    uint32_t g = search->group->id;

    if (key >= search->keys + search->n_keys)
        return false;
    if (search->set)
        return kvs_search_probe_set(search, key);
    do {
        search->rows[g][cell] = (int32_t)kvs_pool_find(search->pool, key, g);
        if (search->rows[g][cell] == KVSHM_NULL_BLOCK)
            return false;
        g = search->config->groups[g].next_alike;
    } while (g);
    return true;
}

/* Probe whole blocks from cells.start on. Returns the first cell that misses, or cells.end. */
uint32_t kvs_search_run(const struct kvs_search *search, struct kvs_cells cells);

/* Put the null block into the hit's first n_cells, which the kind will never read. */
void kvs_search_skip(const struct kvs_search *search, uint32_t n_cells);

#endif

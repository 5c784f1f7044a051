/* SPDX-License-Identifier: Apache-2.0 */
/* Finding the longest prefix that every group can resume from. */
#include "src/cache/coordinator.h"

uint32_t kvs_search_run(const struct kvs_search *search, struct kvs_cells cells)
{
    const struct kvs_group *group = search->group;
    const struct kvs_index *index = &search->pool->index;
    uint32_t cell = cells.start;

    cells.end = kvs_min(cells.end, search->n_keys / group->keys_per_block);
    for (; cell < cells.end; cell++) {
        if (cell + 2 * KVS_INDEX_AHEAD < cells.end) {
            kvs_index_prefetch(
                index, kvs_group_key(group, search->keys, cell + 2 * KVS_INDEX_AHEAD), group->id);
            kvs_index_prefetch_block(
                index, kvs_group_key(group, search->keys, cell + KVS_INDEX_AHEAD), group->id);
        }
        if (!kvs_search_probe(search, kvs_group_key(group, search->keys, cell), cell))
            break;
    }
    return cell;
}

void kvs_search_skip(const struct kvs_search *search, uint32_t n_cells)
{
    uint32_t g = search->group->id;

    do {
        memset(search->rows[g], 0, n_cells * sizeof(int32_t));
        g = search->config->groups[g].next_alike;
    } while (g);
}

/* What one lookup has learnt so far. */
struct agreement {
    struct kvs_cache *cache;
    const struct kvs_prefix *prefix;
    uint32_t length;  /* no hit is longer */
    uint32_t longest; /* that any search found */
    uint64_t dropped; /* a bit for each search that has seen a block behind `length` */
};

static void search_once(struct agreement *agreement, uint32_t s)
{
    struct kvs_cache *cache = agreement->cache;
    const struct kvs_config *config = &cache->config;
    const struct kvs_group *group = &config->groups[config->searches[s]];
    const struct kvs_search search = {
        .config = config,
        .group = group,
        .pool = &cache->pool,
        .keys = agreement->prefix->keys,
        .n_keys = agreement->prefix->hashed_tokens / config->hash_tokens,
        .n_given = agreement->prefix->given_tokens / config->hash_tokens,
        .rows = cache->scratch,
        .drops = group->drops && !(agreement->dropped >> s & 1),
    };
    uint32_t limit = agreement->length;

    /* It may look as much further as it will drop, or each group would shorten the hit again. */
    if (search.drops && config->n_groups > 1 && group->kind->content == KVSHM_CONTENT_TOKENS)
        limit = kvs_min(limit + kvs_min(config->align_tokens, group->block_tokens),
                        kvs_min(agreement->prefix->n_tokens, config->model_tokens));

    uint32_t hit = group->kind->find_hit(&search, limit);
    if (search.drops)
        agreement->dropped |= UINT64_C(1) << s;
    else if (hit < agreement->length)
        agreement->dropped = 0;
    agreement->length = hit;
    agreement->longest = kvs_max(agreement->longest, hit);
}

/*
 * A window or a state that is there at one length need not be there at a shorter one. So the groups
 * take turns to shorten the hit, until a whole round leaves it alone.
 */
struct kvs_hit kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_prefix *prefix)
{
    const struct kvs_config *config = &cache->config;
    /* The last token is always computed, for its logits. */
    struct agreement agreement = {cache, prefix, .length = prefix->n_tokens - 1};
    uint32_t n_settled = 0; /* the first searches, which keep all and so need no second turn */
    uint32_t before;

    if (!config->caching)
        return (struct kvs_hit){0};
    do {
        before = agreement.length;
        for (uint32_t s = n_settled; s < config->n_searches; s++) {
            search_once(&agreement, s);
            n_settled += config->groups[config->searches[s]].kind->keeps_all;
        }
        /* A lone search agrees with itself, and so does one behind a lone search that keeps all. */
    } while (agreement.length < before && config->n_searches > (n_settled ? 2 : 1));

    return (struct kvs_hit){
        .n_tokens = agreement.length,
        .junction_tokens = agreement.longest > agreement.length ? agreement.longest : 0,
    };
}

struct kvs_hit kvs_cache_fork(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        memcpy(cache->scratch[g], kvs_table_row(&cache->tables[g], row),
               cache->tables[g].rows[row].length * sizeof(int32_t));
    return (struct kvs_hit){.n_tokens = n_tokens, .forked = true};
}

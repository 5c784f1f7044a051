/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/lookup.h"

/* What one lookup has learnt so far. */
struct agreement {
    struct kvs_cache *cache;
    const struct kvs_prefix *prefix;
    struct kvs_key_set *set;
    uint32_t length;  /* the common hit is no longer than this */
    uint32_t longest; /* the longest hit that any one search found */
    uint64_t dropped; /* a bit for each search that has dropped its last block at this length */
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
        .set = agreement->set,
        .rows = cache->scratch,
        .drops = group->drops && !(agreement->dropped >> s & 1),
    };
    uint32_t limit = agreement->length;

    if (group->kind->is_recurrent && agreement->prefix->loads_state)
        return;
    /* Let it look as far past `length` as it will drop, or each group would drop one more block. */
    if (search.drops && config->n_groups > 1 && group->kind->is_paged)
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
static struct kvs_hit agree(struct kvs_cache *cache, const struct kvs_prefix *prefix,
                            struct kvs_key_set *set)
{
    const struct kvs_config *config = &cache->config;
    /* The last token is always computed, for its logits. */
    struct agreement agreement = {cache, prefix, set, .length = prefix->n_tokens - 1};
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
        /* One round is enough for a single search, or for one that keeps all and one other. */
    } while (agreement.length < before && config->n_searches > (n_settled ? 2 : 1));

    return (struct kvs_hit){
        .n_tokens = agreement.length,
        .junction_tokens = agreement.longest > agreement.length ? agreement.longest : 0,
    };
}

struct kvs_hit kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_prefix *prefix)
{
    return agree(cache, prefix, NULL);
}

uint32_t kvs_cache_lookup_in(struct kvs_cache *cache, const struct kvs_prefix *prefix,
                             struct kvs_key_set *set)
{
    return agree(cache, prefix, set).n_tokens;
}

/* A group that keeps all its blocks is searched first, and a hit needs each of them. */
bool kvs_cache_may_hit_more(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                            uint32_t n_tokens)
{
    const struct kvs_config *config = &cache->config;
    const struct kvs_group *group = &config->groups[config->searches[0]];

    if (!config->caching || !group->kind->keeps_all)
        return config->caching;

    uint32_t dropped = group->drops ? kvs_min(config->align_tokens, group->block_tokens) : 0;
    uint32_t cell = (n_tokens + dropped + kvs_max(config->align_tokens, group->block_tokens)) /
                        group->block_tokens -
                    1;
    return cell < prefix->hashed_tokens / group->block_tokens &&
           cell < (prefix->n_tokens - !group->drops) / group->block_tokens &&
           kvs_pool_find(&cache->pool, kvs_group_key(group, prefix->keys, cell), group->id);
}

struct kvs_hit kvs_cache_fork(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        memcpy(cache->scratch[g], kvs_table_row(&cache->tables[g], row),
               cache->tables[g].rows[row].length * sizeof(int32_t));
    return (struct kvs_hit){.n_tokens = n_tokens, .forked = true};
}

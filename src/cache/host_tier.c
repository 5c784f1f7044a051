/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Every cached block is written through to the host, which evicts in its own order. So the device
 * can evict without waiting for a copy, and the host holds about what a pool of its size would.
 *
 * A transfer holds its host blocks until it ends. While a block is being saved, its key is filed
 * under a made-up cache group. Lookups miss it there, but a second save of that key finds it.
 */
#include "src/cache/host_tier.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/cache/lookup.h"
#include "src/cache/pool/pool_audit.h"

static uint32_t while_saving(uint32_t group)
{
    return KVSHM_MAX_GROUPS + group;
}

/* The null block has no place. */
static uint64_t place_of(int32_t id)
{
    return id == KVSHM_NULL_BLOCK ? KVSHM_NO_PLACE : (uint64_t)id - 1;
}

static const struct kvs_key *key_of(const struct kvs_host_tier *tier,
                                    const struct kvshm_seq_info *seq, const struct kvshm_move *move)
{
    return (const struct kvs_key *)seq->keys + move->end_tokens / tier->cache.config.hash_tokens -
           1;
}

static uint32_t host_match(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                           uint32_t *flags)
{
    struct kvs_host_tier *tier = context;
    const struct kvs_prefix prefix = {
        .keys = (const struct kvs_key *)seq->keys,
        .hashed_tokens = seq->n_keys * tier->cache.config.hash_tokens,
        .n_tokens = seq->n_tokens,
        .given_tokens = local_tokens,
    };

    *flags = KVSHM_MATCH_ASYNC;
    return kvs_cache_lookup(&tier->cache, &prefix).n_tokens;
}

/* Holds the blocks that the tier has already. */
static void hold_present(struct kvs_host_tier *tier, const struct kvshm_seq_info *seq,
                         const struct kvshm_move *moves, uint32_t n_moves)
{
    for (uint32_t i = 0; i < n_moves; i++)
        tier->ids[i] =
            (int32_t)kvs_pool_find(&tier->cache.pool, key_of(tier, seq, &moves[i]), moves[i].group);
    kvs_pool_hold(&tier->cache.pool, tier->ids, n_moves);
}

static uint64_t place_to_save(struct kvs_host_tier *tier, const struct kvs_key *key, uint32_t group)
{
    struct kvs_pool *pool = &tier->cache.pool;
    int32_t id;

    if (!kvs_pool_free_blocks(pool) || kvs_pool_find(pool, key, while_saving(group)) ||
        kvs_pool_take(pool, 1, &id))
        return KVSHM_NO_PLACE;
    kvs_pool_give_key(pool, (uint32_t)id, &(struct kvs_grant){key, .group = while_saving(group)});
    return place_of(id);
}

/* An offer of a block that is here already counts as a use, so what the device hits stays. */
static void host_begin(void *context, const struct kvshm_transfer *transfer,
                       const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    struct kvs_host_tier *tier = context;

    hold_present(tier, seq, moves, transfer->n_moves);
    for (uint32_t i = 0; i < transfer->n_moves; i++) {
        if (transfer->type != KVSHM_TRANSFER_SAVE)
            moves[i].place = place_of(tier->ids[i]);
        else if (tier->ids[i] == KVSHM_NULL_BLOCK)
            moves[i].place = place_to_save(tier, key_of(tier, seq, &moves[i]), moves[i].group);
    }
    if (transfer->type == KVSHM_TRANSFER_SAVE)
        kvs_pool_release(&tier->cache.pool, tier->ids, transfer->n_moves);
}

static void host_end(void *context, const struct kvshm_transfer *transfer,
                     const struct kvshm_move *moves, uint32_t valid_tokens)
{
    struct kvs_host_tier *tier = context;
    struct kvs_pool *pool = &tier->cache.pool;

    for (uint32_t i = 0; i < transfer->n_moves; i++) {
        uint32_t id = (uint32_t)moves[i].place + 1;
        const struct kvs_key key = pool->blocks[id].key;

        tier->ids[i] = (int32_t)id;
        if (transfer->type != KVSHM_TRANSFER_SAVE)
            continue;
        if (moves[i].end_tokens <= valid_tokens)
            kvs_pool_give_key(pool, id, &(struct kvs_grant){&key, .group = moves[i].group});
        else
            kvs_pool_drop_keys(pool, id, 0);
    }
    kvs_pool_release(pool, tier->ids, transfer->n_moves);
}

static void host_reset(void *context)
{
    kvs_pool_invalidate(&((struct kvs_host_tier *)context)->cache.pool);
}

enum kvshm_status kvs_host_tier_open(struct kvs_host_tier **tier, const struct kvs_config *config,
                                     uint64_t seed, struct kvshm_connector *connector)
{
    struct kvs_config own = *config;

    own.n_blocks = config->host_blocks + 1;
    own.n_rows = 0;
    own.eviction = &kvs_eviction_lru;                /* it sees no sequences to learn from */
    own.partial_hits = own.has_partial_keys = false; /* only whole blocks move */
    own.align_tokens = own.common_tokens;

    struct kvs_host_tier *made = calloc(1, sizeof(*made));
    if (made) {
        made->memory = calloc(1, kvs_cache_bytes(&own));
        made->ids = calloc(kvs_max64(kvs_config_row_cells(&own), 1), sizeof(*made->ids));
    }
    if (!made || !made->memory || !made->ids ||
        kvs_cache_open(&made->cache, &own, made->memory, seed)) {
        kvs_host_tier_close(made);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for the index of %u host blocks",
                        config->host_blocks);
    }
    kvs_cache_format(&made->cache);
    *tier = made;
    *connector = (struct kvshm_connector){sizeof(*connector), 0,        made,      host_match,
                                          host_begin,         host_end, host_reset};
    return KVSHM_OK;
}

enum kvshm_status kvs_host_tier_audit(const struct kvs_host_tier *tier)
{
    return tier ? kvs_pool_audit(&tier->cache.pool, NULL) : KVSHM_OK;
}

void kvs_host_tier_close(struct kvs_host_tier *tier)
{
    if (!tier)
        return;

    kvs_cache_close(&tier->cache);
    free(tier->memory);
    free(tier->ids);
    free(tier);
}

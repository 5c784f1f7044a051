/* SPDX-License-Identifier: Apache-2.0 */
/* Full attention: every token reads all those before it, so a sequence keeps all its blocks. */
#include "src/cache/kind.h"

/* Attention kernels read a row in tiles of this many tokens. */
enum {
    TILE_TOKENS = 128
};

static uint32_t full_footprint(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_ceil_div(n_tokens, group->block_tokens);
}

static uint32_t full_row_width(const struct kvs_group *group, uint32_t max_tokens)
{
    uint32_t tile_blocks = TILE_TOKENS / kvs_gcd(TILE_TOKENS, group->block_tokens);

    return (uint32_t)kvs_round_up(full_footprint(group, max_tokens), tile_blocks);
}

static uint32_t full_find_hit(const struct kvs_group *group, const struct kvs_index *index,
                              const struct kvs_key *keys, uint32_t limit_tokens, int32_t *ids)
{
    uint32_t limit = limit_tokens / group->block_tokens;
    uint32_t n = 0;

    for (; n < limit; n++) {
        if (n + KVS_INDEX_AHEAD < limit)
            kvs_index_prefetch(index, kvs_group_key(group, keys, n + KVS_INDEX_AHEAD), group->id);
        ids[n] = (int32_t)kvs_index_find(index, kvs_group_key(group, keys, n), group->id);
        if (ids[n] == KVSHM_NULL_BLOCK)
            break;
    }
    return n * group->block_tokens;
}

const struct kvs_kind kvs_kind_full = {
    .name = "full",
    .row_width = full_row_width,
    .footprint = full_footprint,
    .find_hit = full_find_hit,
};

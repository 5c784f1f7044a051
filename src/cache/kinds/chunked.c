/* SPDX-License-Identifier: Apache-2.0 */
/* Chunked local attention: a token reads back to the last multiple of span_tokens. */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

static enum kvshm_status chunked_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    if (group->drops)
        return KVS_FAIL(KVSHM_INVALID, "a hit in a chunk need not have a last block to drop: mark "
                                       "the drafter's groups, or leave out KVSHM_POOL_DROP_LAST");

    group->row_width = kvs_tiled_row_width(group, config->model_tokens);
    kvs_fold_rows(group, config, group->span_tokens);
    /* It holds the current chunk, which can start in mid-block, and the steps in flight. */
    group->most_blocks =
        kvs_ceil_div(group->span_tokens + config->flight_tokens, group->block_tokens) +
        (group->span_tokens % group->block_tokens != 0);
    if (group->most_blocks < kvs_ceil_div(config->model_tokens, group->block_tokens))
        group->extra_blocks += kvs_ceil_div(config->draft_tokens, group->block_tokens);
    return KVSHM_OK;
}

static uint32_t chunked_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_round_down(n_tokens, group->span_tokens) / group->block_tokens;
}

static uint32_t chunked_first_cell_moves(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_round_down(n_tokens, group->span_tokens) + group->span_tokens;
}

/* Earlier chunks are never read again, so they count as a hit whether they are cached or not. */
static uint32_t chunked_find_hit(const struct kvs_search *search, uint32_t limit_tokens)
{
    const struct kvs_group *group = search->group;

    for (;;) {
        uint32_t first = chunked_first_cell(group, limit_tokens);
        uint32_t end =
            kvs_search_run(search, (struct kvs_cells){first, limit_tokens / group->block_tokens});
        uint32_t hit = kvs_round_down(end * group->block_tokens, search->config->align_tokens);

        if (hit >= kvs_round_down(limit_tokens, group->span_tokens)) {
            kvs_search_skip(search, first);
            return hit;
        }
        limit_tokens = hit; /* the hit ends in an earlier chunk, so that chunk must be cached */
    }
}

const struct kvs_kind kvs_kind_chunked = {
    .name = "chunked",
    .span = "the chunk",
    .content = KVSHM_CONTENT_TOKENS,
    .is_paged = true,
    .set_up = chunked_set_up,
    .first_cell = chunked_first_cell,
    .first_cell_moves = chunked_first_cell_moves,
    .find_hit = chunked_find_hit,
};

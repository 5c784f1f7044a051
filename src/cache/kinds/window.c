/* SPDX-License-Identifier: Apache-2.0 */
/* Sliding-window attention: a token reads itself and the span_tokens - 1 before it. */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

/* How many consecutive blocks must be cached for a sequence to resume at their end. */
static uint32_t run_cells(const struct kvs_group *group, bool drops)
{
    return kvs_ceil_div(group->span_tokens - 1, group->block_tokens) + drops;
}

/*
 * If a hit can end with any block, a row always holds a whole such run. The blocks of its output
 * then need their keys only when it is released, and decoding does not pay for them.
 */
static bool keys_output_last(const struct kvs_group *group, const struct kvs_config *config)
{
    return group->is_cached && config->eviction->keeps_more && config->may_lag &&
           config->keep_every_tokens != KVSHM_KEEP_ALL &&
           config->common_tokens == group->block_tokens;
}

static enum kvshm_status window_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    if (group->span_tokens < 2)
        return KVS_FAIL(KVSHM_INVALID, "a window of 1 token reads nothing from a cache");

    /* A drafter that peeks n tokens ahead computes the last n - 1 positions a second time. */
    group->unread_tokens = kvs_excess(config->peek_tokens, 1);
    group->held_tokens = group->span_tokens - 1 + group->unread_tokens;
    group->resume_cells = run_cells(group, group->drops);
    /* In whole blocks, so that a trim still falls in the commit that has to hash a block anyway. */
    if (keys_output_last(group, config))
        group->lag_tokens = (group->resume_cells - (group->span_tokens - 1) / group->block_tokens) *
                            group->block_tokens;
    group->row_width = kvs_tiled_row_width(group, config->model_tokens);

    uint32_t back_tokens = group->held_tokens + group->lag_tokens;
    kvs_fold_rows(group, config, back_tokens);
    /* The window may start anywhere in a block, and moves on only as steps commit. */
    group->most_blocks = kvs_ceil_div(back_tokens + config->flight_tokens, group->block_tokens) + 1;
    if (group->most_blocks < kvs_ceil_div(config->model_tokens, group->block_tokens))
        group->extra_blocks += kvs_ceil_div(config->draft_tokens, group->block_tokens);
    return KVSHM_OK;
}

static uint32_t window_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_excess(n_tokens, group->held_tokens) / group->block_tokens;
}

static uint32_t window_first_cell_moves(const struct kvs_group *group, uint32_t n_tokens)
{
    return (window_first_cell(group, n_tokens) + 1) * group->block_tokens + group->held_tokens;
}

/*
 * Search backwards for the last such run that ends at a multiple of align_tokens. A shorter run
 * will do if it begins at cell 0, since the window then covers the whole prefix.
 */
static uint32_t window_find_hit(const struct kvs_search *search, uint32_t limit_tokens)
{
    const struct kvs_group *group = search->group;
    uint32_t align = search->config->align_tokens;
    uint32_t needed = run_cells(group, search->drops);
    uint32_t cell = limit_tokens / group->block_tokens;
    uint32_t run = 0;

    while (cell && run < needed) {
        bool may_end = (cell - search->drops) * group->block_tokens % align == 0;

        cell--;
        if ((run || may_end) &&
            kvs_search_probe(search, kvs_group_key(group, search->keys, cell), cell))
            run++;
        else
            run = 0;
    }
    kvs_search_skip(search, cell);

    uint32_t hit = (cell + run) * group->block_tokens;
    if (run < needed)
        hit = kvs_round_down(hit, align);
    return kvs_round_down(kvs_excess(hit, search->drops ? group->block_tokens : 0), align);
}

/* Whether the cell is in a run that ends at a multiple of `interval`. */
static bool serves_multiple(const struct kvs_group *group, uint32_t cell, uint32_t interval)
{
    uint32_t period = interval / group->block_tokens;
    uint32_t run = group->resume_cells;
    uint32_t shift = group->drops;

    return period && (run >= period || (cell >= shift && (cell - shift) % period >= period - run));
}

/* As in vLLM: at the multiples of keep_every_tokens, and where the same prompt would resume. */
static bool is_always_kept(const struct kvs_group *group, const struct kvs_keying *keying,
                           uint32_t cell)
{
    uint32_t every = keying->config->keep_every_tokens;
    uint32_t resumes[KVS_MAX_RESUMES];

    if (every == KVSHM_KEEP_ALL)
        return serves_multiple(group, cell, keying->config->align_tokens);
    for (uint32_t i = kvs_keying_resumes(keying, group, resumes); i--;) {
        uint32_t end = resumes[i] / group->block_tokens + group->drops;

        if (cell < end && cell + group->resume_cells >= end)
            return true;
    }
    return serves_multiple(group, cell, every);
}

static enum kvs_keep window_keeps(const struct kvs_group *group, const struct kvs_keying *keying,
                                  uint32_t cell)
{
    const struct kvs_config *config = keying->config;

    if (is_always_kept(group, keying, cell))
        return KVS_KEEP_FULLY;
    if (!config->eviction->keeps_more)
        return KVS_KEEP_NOT;
    if (cell >= keying->prefix->prompt_tokens / group->block_tokens)
        return !keys_output_last(group, config) &&
                       serves_multiple(group, cell, config->common_tokens)
                   ? KVS_KEEP_SPARE
                   : KVS_KEEP_NOT;
    if (!serves_multiple(group, cell, config->align_tokens))
        return KVS_KEEP_NOT;

    uint32_t early = kvs_early_resume(config, keying->prefix, config->common_tokens);
    return cell + group->resume_cells >= early / group->block_tokens + group->drops
               ? KVS_KEEP_FULLY
               : KVS_KEEP_SPARE;
}

const struct kvs_kind kvs_kind_window = {
    .name = "window",
    .span = "the window",
    .content = KVSHM_CONTENT_TOKENS,
    .is_paged = true,
    .set_up = window_set_up,
    .first_cell = window_first_cell,
    .first_cell_moves = window_first_cell_moves,
    .find_hit = window_find_hit,
    .keeps = window_keeps,
};

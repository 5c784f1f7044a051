/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Mamba and other recurrent layers. A block holds one state, which a step advances in place.
 *
 * With caching (vLLM's mode "align") the running state is in the cell of the step's last token, so
 * it moves on to a new block now and then and leaves an old state behind to be cached. Without
 * (mode "none") a block spans the longest sequence, and the same rules keep the state in cell 0.
 * Either way a spare block follows for the state after each draft.
 */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

static enum kvshm_status mamba_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    if (!config->caching)
        group->block_tokens = group->kernel_block_tokens = config->model_tokens;
    else if (config->draft_tokens >= group->block_tokens)
        return KVS_FAIL(KVSHM_INVALID, "%u drafts need states more than %u tokens apart",
                        config->draft_tokens, group->block_tokens);

    group->spare_cells = config->draft_tokens;
    group->row_width = kvs_ceil_div(config->model_tokens, group->block_tokens) + group->spare_cells;
    group->least_blocks = group->most_blocks = 1 + group->spare_cells;
    /* The state that a step moves on from, and the copy that takes over its tail. */
    if (config->caching)
        group->extra_blocks = 1 + (group->keys_per_block > 1);
    return KVSHM_OK;
}

static uint32_t mamba_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_excess(n_tokens, 1) / group->block_tokens;
}

static struct kvs_cells mamba_cells(const struct kvs_group *group, const struct kvs_reach *reach)
{
    uint32_t running = mamba_first_cell(group, reach->end_tokens);

    return (struct kvs_cells){running, running + 1 + group->spare_cells};
}

static uint32_t mamba_find_hit(const struct kvs_search *search, uint32_t limit_tokens)
{
    const struct kvs_config *config = search->config;
    uint32_t hit = kvs_round_down(limit_tokens, config->align_tokens);

    while (hit && !kvs_search_probe(search, &search->keys[hit / config->hash_tokens - 1],
                                    mamba_first_cell(search->group, hit)))
        hit -= config->align_tokens;
    kvs_search_skip(search, mamba_first_cell(search->group, hit));
    return hit;
}

/* The longest hit, in multiples of `unit`, that a sequence of n_tokens could ever get. */
static uint32_t longest_hit(const struct kvs_config *config, uint32_t n_tokens, uint32_t unit)
{
    if (config->drops)
        return kvs_excess(kvs_round_down(n_tokens, unit), unit);
    return kvs_round_down(kvs_excess(n_tokens, kvs_max(config->peek_tokens, 1)), unit);
}

static uint32_t mamba_partial_key_tokens(const struct kvs_group *group,
                                         const struct kvs_keying *keying)
{
    const struct kvs_config *config = keying->config;
    uint32_t partial = longest_hit(config, keying->prefix->prompt_tokens, config->hash_tokens);

    (void)group;
    return partial == keying->limit_tokens ? partial : 0;
}

static bool mamba_keeps(const struct kvs_group *group, const struct kvs_keying *keying,
                        uint32_t cell)
{
    uint32_t every = keying->config->keep_every_tokens;
    uint32_t end = (cell + 1) * group->block_tokens;
    uint32_t resumes[KVS_MAX_RESUMES];

    if (every == KVSHM_KEEP_ALL || (every && end % every == 0))
        return true;
    for (uint32_t i = kvs_keying_resumes(keying, group, resumes); i--;)
        if (kvs_round_down(resumes[i], group->block_tokens) == end)
            return true;
    return mamba_partial_key_tokens(group, keying) == end;
}

/* A state exists only where a step ended, so the prompt's chunks end where one is wanted. */
static uint32_t mamba_chunk_end(const struct kvs_group *group, const struct kvs_config *config,
                                const struct kvs_prefix *prefix, uint32_t start, uint32_t end)
{
    uint32_t unit = kvs_max(group->block_tokens, config->align_tokens);
    uint32_t prefill_end = kvs_max(prefix->prompt_tokens, prefix->n_tokens - 1);

    if (start >= prefill_end)
        return end;
    if (end < prefill_end && kvs_round_down(end, unit) > start)
        end = kvs_round_down(end, unit);

    uint32_t last_block = longest_hit(config, prefix->n_tokens, unit);
    uint32_t partial = longest_hit(config, prefix->prompt_tokens, config->align_tokens);
    const uint32_t stops[] = {
        (uint32_t)kvs_round_up(start, unit),
        last_block,
        partial > last_block ? partial : 0,
        prefix->junction_tokens < end ? kvs_round_down(prefix->junction_tokens, unit) : 0,
    };
    for (size_t i = 0; i < KVS_COUNT(stops); i++)
        if (stops[i] > start && stops[i] < end)
            end = stops[i];
    return end;
}

const struct kvs_kind kvs_kind_mamba = {
    .name = "mamba",
    .content = KVSHM_CONTENT_STATE,
    .hits_in_block = true,
    .set_up = mamba_set_up,
    .first_cell = mamba_first_cell,
    .cells = mamba_cells,
    .find_hit = mamba_find_hit,
    .keeps = mamba_keeps,
    .partial_key_tokens = mamba_partial_key_tokens,
    .chunk_end = mamba_chunk_end,
};

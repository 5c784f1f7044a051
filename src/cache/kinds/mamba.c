/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Mamba and other recurrent layers. A block holds one state, which a step advances in place.
 *
 * With caching (vLLM's mode "align"), the running state is in the cell of the step's last token.
 * When a step ends in a later cell, the state moves to a new block, and the old one stays behind to
 * be cached. Without caching (mode "none"), a block spans the longest sequence, so the same rules
 * keep the state in cell 0.
 *
 * In both modes, draft_tokens spare blocks follow the running state. They receive the state after
 * each draft token.
 *
 * Some kernels can also store one state from inside a prompt's last chunk. That checkpoint borrows
 * the cell before the running one, and spares the prompt the steps that would have ended there.
 */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

static enum kvshm_status mamba_check(const struct kvs_group *group)
{
    if (group->kernel_block_tokens != group->block_tokens)
        return KVS_FAIL(KVSHM_INVALID, "kernel_block_tokens is %u, but a state cannot be split",
                        group->kernel_block_tokens);
    return KVSHM_OK;
}

static enum kvshm_status mamba_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    if (!config->caching)
        group->block_tokens = group->kernel_block_tokens = config->model_tokens;
    else if (config->draft_tokens >= group->block_tokens)
        return KVS_FAIL(KVSHM_INVALID, "%u drafts need states more than %u tokens apart",
                        config->draft_tokens, group->block_tokens);

    group->resume_cells = 1;
    group->spare_cells = config->draft_tokens;
    group->row_width = kvs_ceil_div(config->model_tokens, group->block_tokens) + group->spare_cells;
    kvs_fold_rows(group, config, 1);
    group->least_blocks = group->most_blocks = 1 + group->spare_cells;
    /* A step also holds its starting state, a copy of that if it has a partial key, and a
     * checkpoint. */
    if (config->caching)
        group->extra_blocks = 1U + (group->keys_per_block > 1) + (group->checkpoint_align > 0);
    return KVSHM_OK;
}

static uint32_t mamba_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_excess(n_tokens, 1) / group->block_tokens;
}

static uint32_t mamba_first_cell_moves(const struct kvs_group *group, uint32_t n_tokens)
{
    return (mamba_first_cell(group, n_tokens) + 1) * group->block_tokens + 1;
}

static struct kvs_cells mamba_cells(const struct kvs_group *group, const struct kvs_reach *reach)
{
    uint32_t running = mamba_first_cell(group, reach->end_tokens);
    bool has_checkpoint = group->checkpoint_align && reach->checkpoint_tokens;

    return (struct kvs_cells){running - has_checkpoint, running + 1 + group->spare_cells};
}

/* A step reads its initial state before it writes anything, so the same step cannot supply it. */
static uint64_t mamba_hit_needs_step(const struct kvs_group *group, const struct kvs_pool *pool,
                                     uint32_t block, const struct kvs_key *key)
{
    uint32_t oldest = kvs_index_find(&pool->index, key, group->id);

    /* vLLM also waits for the step that writes the newest duplicate of the state. */
    return kvs_max64(kvs_pool_last_step(pool, block),
                     pool->blocks[kvs_index_newest_duplicate(&pool->index, oldest)].written_step);
}

/* From inside a block, the next step advances the state in place, which a key must not name. */
static int32_t mamba_block_to_preserve(const struct kvs_group *group,
                                       const struct kvs_row_view *row, uint32_t n_tokens)
{
    if (!row->pool->n_partial_keys || n_tokens % group->block_tokens == 0)
        return KVSHM_NULL_BLOCK;

    int32_t id = row->ids[mamba_first_cell(group, n_tokens)];
    return row->pool->blocks[id].state & KVS_BLOCK_PARTIAL ? id : KVSHM_NULL_BLOCK;
}

/*
 * If a step starts in mid-block and ends in a later block, the old block keeps the state from the
 * step's start. That is not the state at the block's end, so the block must never get that key.
 */
static uint32_t mamba_first_keyable_cell(const struct kvs_group *group,
                                         const struct kvs_row_view *row,
                                         const struct kvs_reach *reach)
{
    uint32_t written = mamba_cells(group, reach).start;
    uint32_t first = 0;

    for (uint32_t cell = reach->start_tokens / group->block_tokens; cell < written; cell++)
        if (row->ids[cell] != KVSHM_NULL_BLOCK)
            first = cell + 1;
    return first;
}

/* Spare cells do not count: the running state stays in its block only to that block's end. */
static uint32_t mamba_room_tokens(const struct kvs_group *group, const struct kvs_row_view *row,
                                  uint32_t n_tokens)
{
    if (mamba_block_to_preserve(group, row, n_tokens))
        return n_tokens;
    return (uint32_t)kvs_round_up(n_tokens, group->block_tokens);
}

/* One state is all that it takes to resume, so search backwards for the last one that is cached. */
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
    return kvs_round_down(kvs_excess(n_tokens, kvs_config_hit_margin(config, unit)), unit);
}

/* limit_tokens, if the same prompt would resume there when it came again. Otherwise zero. */
static uint32_t limit_if_prompt_resumes(const struct kvs_keying *keying)
{
    const struct kvs_config *config = keying->config;
    uint32_t resume = longest_hit(config, keying->prefix->prompt_tokens, config->hash_tokens);

    return resume == keying->limit_tokens ? resume : 0;
}

/* A state is of one length only, so it can have a partial key only where a step ends. */
static uint32_t mamba_partial_key_tokens(const struct kvs_group *group,
                                         const struct kvs_keying *keying)
{
    (void)group;
    return keying->ends_step ? limit_if_prompt_resumes(keying) : 0;
}

static bool is_at_interval(const struct kvs_config *config, uint32_t n_tokens)
{
    uint32_t every = config->keep_every_tokens;

    return every == KVSHM_KEEP_ALL || (every && n_tokens % every == 0);
}

/* As in vLLM: at the multiples of keep_every_tokens, and where the same prompt would resume. */
static bool is_always_kept(const struct kvs_group *group, const struct kvs_keying *keying,
                           uint32_t cell)
{
    uint32_t end = (cell + 1) * group->block_tokens;
    uint32_t resumes[KVS_MAX_RESUMES];

    if (is_at_interval(keying->config, end))
        return true;
    for (uint32_t i = kvs_keying_resumes(keying, group, resumes); i--;)
        if (kvs_round_down(resumes[i], group->block_tokens) == end)
            return true;
    return limit_if_prompt_resumes(keying) == end;
}

static enum kvs_keep mamba_keeps(const struct kvs_group *group, const struct kvs_keying *keying,
                                 uint32_t cell)
{
    const struct kvs_config *config = keying->config;
    uint32_t end = (cell + 1) * group->block_tokens;

    if (is_always_kept(group, keying, cell))
        return KVS_KEEP_FULLY;
    if (!config->eviction->keeps_more || end % config->align_tokens)
        return KVS_KEEP_NOT;
    if (end > keying->prefix->prompt_tokens)
        return end % config->common_tokens ? KVS_KEEP_NOT : KVS_KEEP_SPARE;
    return end >= kvs_early_resume(config, keying->prefix, config->common_tokens) ? KVS_KEEP_FULLY
                                                                                  : KVS_KEEP_SPARE;
}

/* A sequence that was preempted computes its output again, all but the last token, as a prefill. */
static uint32_t prefill_end_of(const struct kvs_prefix *prefix)
{
    return kvs_max(prefix->prompt_tokens, prefix->n_tokens - 1);
}

/*
 * Whether a chunk can store its state at that length. The kernel must be able to stop there, and
 * the cell before the running one must not be that of the state which the chunk starts from.
 */
static bool can_checkpoint(const struct kvs_group *group, const struct kvs_config *config,
                           uint32_t block_tokens, struct kvs_cells chunk, uint32_t n_tokens)
{
    return group->checkpoint_align && chunk.start % config->hash_tokens == 0 &&
           n_tokens > chunk.start && (n_tokens - chunk.start) % group->checkpoint_align == 0 &&
           kvs_ceil_div(chunk.end, block_tokens) >= kvs_ceil_div(chunk.start, block_tokens) + 2;
}

/* A prompt's last chunk has one. With keep_every_tokens, the others may have one worth keeping. */
static uint32_t mamba_checkpoint(const struct kvs_group *group, const struct kvs_config *config,
                                 const struct kvs_prefix *prefix, uint32_t start, uint32_t end)
{
    uint32_t n_tokens = longest_hit(config, end, config->align_tokens);
    bool is_wanted = end >= prefill_end_of(prefix) || config->keep_every_tokens;

    return is_wanted && can_checkpoint(group, config, group->block_tokens,
                                       (struct kvs_cells){start, end}, n_tokens)
               ? n_tokens
               : 0;
}

static bool mamba_keeps_checkpoint(const struct kvs_group *group, const struct kvs_config *config,
                                   const struct kvs_prefix *prefix, uint32_t n_tokens)
{
    return n_tokens == longest_hit(config, prefix->prompt_tokens, config->align_tokens) ||
           n_tokens == prefix->junction_tokens ||
           (n_tokens % group->block_tokens == 0 && is_at_interval(config, n_tokens));
}

/* But for a checkpoint, a state exists only where a step ended. So end where one is wanted. */
static uint32_t mamba_chunk_end(const struct kvs_group *group, const struct kvs_config *config,
                                const struct kvs_prefix *prefix, uint32_t start, uint32_t end)
{
    uint32_t unit = kvs_max(group->block_tokens, config->align_tokens);
    uint32_t prefill_end = prefill_end_of(prefix);

    if (start >= prefill_end)
        return end;
    if (end < prefill_end && kvs_round_down(end, unit) > start)
        end = kvs_round_down(end, unit);

    uint32_t last_block = longest_hit(config, prefix->n_tokens, unit);
    uint32_t partial = longest_hit(config, prefix->prompt_tokens, config->align_tokens);
    uint32_t checkpoint = longest_hit(config, prefill_end, config->align_tokens);
    /* A connector is offered no partial keys, so it needs the state at a block's end. */
    bool has_checkpoint =
        end >= prefill_end && !prefix->is_loading &&
        (!config->connector.size || checkpoint % unit == 0) &&
        can_checkpoint(group, config, unit, (struct kvs_cells){start, end}, checkpoint);
    /* Checkpoints are there to save steps, so with one only a long prompt is worth another. */
    bool stops_early = config->eviction->keeps_more &&
                       (!has_checkpoint || prefix->prompt_tokens >= KVS_LONG_PROMPT_TOKENS);
    const uint32_t stops[] = {
        prefix->junction_tokens < end ? kvs_round_down(prefix->junction_tokens, unit) : 0,
        stops_early ? kvs_early_resume(config, prefix, config->common_tokens) : 0,
        (uint32_t)kvs_round_up(start, unit),
        last_block,
        partial > last_block ? partial : 0,
    };

    /* A checkpoint takes the place of every stop but the first two. */
    for (size_t i = 0; i < (has_checkpoint ? 2 : KVS_COUNT(stops)); i++)
        if (stops[i] > start && stops[i] < end)
            end = stops[i];
    return end;
}

const struct kvs_kind kvs_kind_mamba = {
    .name = "mamba",
    .content = KVSHM_CONTENT_STATE,
    .is_recurrent = true,
    .hits_in_block = true,
    .can_be_compact = true,
    .check = mamba_check,
    .set_up = mamba_set_up,
    .first_cell = mamba_first_cell,
    .first_cell_moves = mamba_first_cell_moves,
    .cells = mamba_cells,
    .whole_cells =
        mamba_cells, /* however long a sequence gets, it holds one state and its spares */
    .hit_needs_step = mamba_hit_needs_step,
    .block_to_preserve = mamba_block_to_preserve,
    .first_keyable_cell = mamba_first_keyable_cell,
    .room_tokens = mamba_room_tokens,
    .find_hit = mamba_find_hit,
    .keeps = mamba_keeps,
    .partial_key_tokens = mamba_partial_key_tokens,
    .chunk_end = mamba_chunk_end,
    .checkpoint = mamba_checkpoint,
    .keeps_checkpoint = mamba_keeps_checkpoint,
};

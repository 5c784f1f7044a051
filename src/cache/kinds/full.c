/* SPDX-License-Identifier: Apache-2.0 */
/* Full attention: every token reads all those before it, so a sequence keeps all its blocks. */
#include "src/cache/kinds/full.h"

static enum kvshm_status full_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    group->row_width = kvs_tiled_row_width(group, config->model_tokens);
    return KVSHM_OK;
}

/* Whole blocks up to the first miss, and then the longest partial key inside the missed block. */
uint32_t kvs_full_find_hit(const struct kvs_search *search, uint32_t limit_tokens)
{
    uint32_t block_tokens = search->group->block_tokens;
    uint32_t align = search->config->align_tokens;
    uint32_t cell = kvs_search_run(search, (struct kvs_cells){0, limit_tokens / block_tokens});
    uint32_t whole = cell * block_tokens;
    uint32_t hit = whole;

    if (align < block_tokens) {
        hit = kvs_round_down(kvs_min(limit_tokens, whole + block_tokens - 1), align);
        while (hit > whole && !kvs_search_probe(search, &search->keys[hit / align - 1], cell))
            hit -= align;
    }
    if (search->drops)
        hit = kvs_excess(hit, kvs_min(align, block_tokens));
    return kvs_round_down(hit, align);
}

/* The longest prefix that the same prompt would look up if it came again. */
uint32_t kvs_full_partial_key_tokens(const struct kvs_group *group, const struct kvs_keying *keying)
{
    const struct kvs_prefix *prefix = keying->prefix;
    uint32_t sought = group->drops ? prefix->prompt_tokens : prefix->prompt_tokens - 1;
    uint32_t partial =
        kvs_min(kvs_round_down(sought, keying->config->hash_tokens), prefix->hashed_tokens);

    return partial <= keying->limit_tokens ? partial : 0;
}

const struct kvs_kind kvs_kind_full = {
    .name = "full",
    .content = KVSHM_CONTENT_TOKENS,
    .is_paged = true,
    .keeps_all = true,
    .can_be_sharded = true,
    .hits_in_block = true,
    .set_up = full_set_up,
    .find_hit = kvs_full_find_hit,
    .partial_key_tokens = kvs_full_partial_key_tokens,
};

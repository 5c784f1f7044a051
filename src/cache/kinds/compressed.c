/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Compressed attention, as in DeepSeek V4: each run of span_tokens tokens is pooled into one slot,
 * which the run's last token writes. A token reads all slots before it, so blocks are held and
 * cached as in full attention. The tokens of an unfinished run wait in another cache group, which
 * is a window or a circular buffer.
 */
#include "src/base/error.h"
#include "src/cache/kinds/full.h"

static enum kvshm_status compressed_check(const struct kvs_group *group)
{
    if (group->kernel_block_tokens % group->span_tokens)
        return KVS_FAIL(KVSHM_INVALID, "a block of %u tokens is no whole number of slots of %u",
                        group->kernel_block_tokens, group->span_tokens);
    return KVSHM_OK;
}

static enum kvshm_status compressed_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    group->row_width = kvs_tiled_row_width(group, config->model_tokens);
    group->tokens_per_slot = group->span_tokens;
    return KVSHM_OK;
}

const struct kvs_kind kvs_kind_compressed = {
    .name = "compressed",
    .span = "the tokens in one slot",
    .content = KVSHM_CONTENT_TOKENS,
    .compresses = &kvs_kind_full,
    .is_paged = true,
    .keeps_all = true,
    .hits_in_block = true,
    .check = compressed_check,
    .set_up = compressed_set_up,
    .find_hit = kvs_full_find_hit,
    .partial_key_tokens = kvs_full_partial_key_tokens,
};

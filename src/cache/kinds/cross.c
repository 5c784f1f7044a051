/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Cross-attention: every token reads all of the encoder's output, which is written once, when the
 * sequence is admitted. It is not cached. The other groups are, under keys that cover its input.
 */
#include "src/cache/kinds/kind.h"

static enum kvshm_status cross_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    (void)config;
    group->row_width = kvs_tiled_row_width(group, group->span_tokens);
    group->has_fixed_row = true;
    group->encoder_tokens = group->span_tokens;
    group->least_blocks = kvs_ceil_div(group->span_tokens, group->block_tokens);
    group->most_blocks = group->least_blocks;
    return KVSHM_OK;
}

static struct kvs_cells cross_cells(const struct kvs_group *group, const struct kvs_reach *reach)
{
    return (struct kvs_cells){0, kvs_ceil_div(reach->encoder_tokens, group->block_tokens)};
}

/* A fork shares all of its parent's encoder output, wherever it forks, and never writes to it. */
static struct kvs_shared cross_shared(const struct kvs_group *group, const struct kvs_reach *reach,
                                      uint32_t hit_tokens)
{
    (void)hit_tokens;
    return (struct kvs_shared){.cells = cross_cells(group, reach)};
}

const struct kvs_kind kvs_kind_cross = {
    .name = "cross",
    .span = "the longest output of the encoder",
    .content = KVSHM_CONTENT_ENCODER,
    .keeps_all = true,
    .set_up = cross_set_up,
    .cells = cross_cells,
    .shared = cross_shared,
};

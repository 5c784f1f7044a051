/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A circular buffer: one block for each sequence, in which position p has slot p % block_tokens. A
 * token reads back to the last multiple of span_tokens, so at such a multiple nothing in the block
 * is needed. All hits end at one, which is why the other groups can be cached while this one is
 * not.
 */
#include "src/base/error.h"
#include "src/cache/kinds/kind.h"

static enum kvshm_status circular_check(const struct kvs_group *group)
{
    if (group->kernel_block_tokens != group->block_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "kernel_block_tokens is %u, but a circular buffer cannot be split",
                        group->kernel_block_tokens);
    return KVSHM_OK;
}

static enum kvshm_status circular_set_up(struct kvs_group *group, const struct kvs_config *config)
{
    /* Otherwise a draft, which may be rejected, would overwrite a token that is still needed. */
    if (group->block_tokens < group->span_tokens + config->draft_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "a buffer of %u tokens cannot hold a run of %u and %u drafts",
                        group->block_tokens, group->span_tokens, config->draft_tokens);

    group->row_width = group->least_blocks = group->most_blocks = 1;
    group->has_fixed_row = true;
    return KVSHM_OK;
}

static struct kvs_cells circular_cells(const struct kvs_group *group, const struct kvs_reach *reach)
{
    (void)group;
    (void)reach;
    return (struct kvs_cells){0, 1};
}

/* A fork inside a run needs a copy of its parent's buffer. Any other starts with an empty one. */
static struct kvs_shared circular_shared(const struct kvs_group *group,
                                         const struct kvs_reach *reach, uint32_t hit_tokens)
{
    bool is_in_run = hit_tokens % group->span_tokens;

    (void)reach;
    return (struct kvs_shared){{0, is_in_run}, .copies_last = is_in_run};
}

const struct kvs_kind kvs_kind_circular = {
    .name = "circular",
    .span = "the run of tokens that it collects",
    .content = KVSHM_CONTENT_CIRCULAR,
    .is_circular = true,
    .keeps_all = true,
    .can_be_compact = true,
    .check = circular_check,
    .set_up = circular_set_up,
    .cells = circular_cells,
    .shared = circular_shared,
};

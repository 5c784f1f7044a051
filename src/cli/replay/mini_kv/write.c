/* SPDX-License-Identifier: Apache-2.0 */
/* Writes a step's fingerprints through the slot mapping, as a model writes its KV. */
#include "src/cli/replay/mini_kv/write.h"

#include <string.h>

#include "src/cli/replay/mini_kv/model.h"
#include "src/cli/replay/mini_kv/pages.h"
#include "src/trace/scramble.h"

void mini_clear_and_copy(struct mini_kv *kv, const struct kvshm_step *step)
{
    const struct kvshm_view *view = kv->groups[0].view;
    size_t page_bytes = kv->page_tokens * sizeof(*kv->pages);

    const int32_t *clears = mini_fetch(kv, view->clears, step->n_clears * sizeof(*clears));
    if (memcmp(clears, step->clears, step->n_clears * sizeof(*clears)) != 0)
        mini_mismatch(kv, 0, 0, 1, "the device has other blocks to clear");
    const void *copies = mini_fetch(kv, view->copies, step->n_copies * sizeof(*step->copies));
    if (memcmp(copies, step->copies, step->n_copies * sizeof(*step->copies)) != 0)
        mini_mismatch(kv, 0, 0, 1, "the device has other blocks to copy");

    for (uint32_t i = 0; i < step->n_clears; i++)
        memset(kv->pages + (size_t)step->clears[i] * kv->page_tokens, 0, page_bytes);
    for (const struct kvshm_copy *c = step->copies; c < step->copies + step->n_copies; c++)
        for (const struct mini_group *g = kv->groups; g < kv->groups + kv->n_groups; g++)
            if (g->id == c->group)
                memmove(g->pages + (size_t)c->to * kv->page_tokens,
                        g->pages + (size_t)c->from * kv->page_tokens, page_bytes);
}

static void check_positions(struct mini_kv *kv, const struct kvshm_step *step)
{
    const int64_t *positions =
        mini_fetch(kv, kv->groups[0].view->positions, step->n_tokens * sizeof(int64_t));

    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        uint32_t n_wrong = 0;

        for (uint32_t i = 0; i < e->n_tokens; i++)
            n_wrong += *positions++ != e->computed_tokens + i;
        if (n_wrong)
            mini_mismatch(kv, e->row, e->computed_tokens, n_wrong, "the positions are wrong");
    }
}

/*
 * The value to store for a position. A rejected draft has no fingerprint, so its slot gets a value
 * that shows as a mismatch if it is ever read.
 */
static uint32_t value_at(const struct mini_group *group, const struct mini_context *context,
                         uint32_t position)
{
    return (position < context->n_tokens ? context->fingerprints[position + group->peeks] : 0) ^
           group->salt;
}

/* Whether a layer of the group stores anything for the entry's token number i. */
static bool stores(const struct mini_group *group, const struct kvshm_entry *entry, uint32_t i)
{
    if (group->pooled_tokens)
        return (entry->computed_tokens + i + 1) % group->pooled_tokens == 0;
    return !group->run_tokens || entry->n_tokens - i <= group->block_tokens;
}

static void write_tokens(struct mini_kv *kv, const struct mini_group *group,
                         const struct kvshm_entry *entry, const int64_t *slots)
{
    const struct mini_context *context = &kv->contexts[entry->row];
    uint64_t block_tokens = group->block_tokens;
    uint64_t n_slots = group->view->n_blocks * block_tokens;
    uint64_t padding = kv->page_tokens - block_tokens;

    for (uint32_t i = 0; i < entry->n_tokens; i++) {
        uint32_t position = entry->computed_tokens + i;
        uint64_t slot = (uint64_t)slots[i];

        if (slot >= block_tokens && slot < n_slots)
            group->pages[padding ? slot + slot / block_tokens * padding : slot] =
                value_at(group, context, position);
        else if (slots[i] != KVSHM_NO_SLOT ||
                 (group->view->cp_ranks == 1 && stores(group, entry, i)))
            mini_mismatch(kv, entry->row, position, 1, "its slot is in no usable block");
    }
}

static void write_state(struct mini_kv *kv, const struct mini_group *group, uint32_t row,
                        int64_t id, uint32_t position)
{
    uint32_t *page = mini_block(kv, group, id);

    if (!page) {
        mini_mismatch(kv, row, position, 1, "its state has no usable block");
        return;
    }
    page[0] = value_at(group, &kv->contexts[row], position);
    for (uint32_t i = 1; i < kv->page_tokens; i++)
        page[i] = MINI_POISON;
}

/* The length of the entry's checkpoint in that group, or zero. A kernel cannot stop anywhere. */
static uint32_t find_checkpoint(struct mini_kv *kv, const struct mini_group *group,
                                const struct kvshm_entry *entry)
{
    uint32_t limit = entry->computed_tokens + entry->n_tokens - kv->pool->checkpoint_margin;
    uint32_t n_tokens = limit - limit % kv->pool->align_tokens;

    if (!(entry->flags & KVSHM_ENTRY_CHECKPOINT) || !group->checkpoint_align)
        return 0;
    if ((n_tokens - entry->computed_tokens) % group->checkpoint_align)
        mini_mismatch(kv, entry->row, n_tokens, 1, "its kernel cannot stop at its checkpoint");
    return n_tokens;
}

/* Write the state after the entry's last token, after each draft, and at its checkpoint. */
static void write_states(struct mini_kv *kv, const struct mini_group *group,
                         const struct kvshm_entry *entry, const int64_t *slots)
{
    uint32_t checkpoint = find_checkpoint(kv, group, entry);

    for (uint32_t i = 0; i < entry->n_tokens; i++) {
        uint32_t position = entry->computed_tokens + i;

        if (i + 1 + entry->n_drafts >= entry->n_tokens || position + 1 == checkpoint)
            write_state(kv, group, entry->row, slots[i], position);
        else if (slots[i] != KVSHM_NO_SLOT)
            mini_mismatch(kv, entry->row, position, 1,
                          "it has a slot for a state that is not kept");
    }
}

/*
 * After drafts, note which cell has the state of the last accepted token. If the accepted tokens
 * reached a block boundary, write that block's state too. "Mamba" in docs/kinds.md asks an engine
 * to do both.
 */
static void settle_state(struct mini_kv *kv, const struct mini_group *group,
                         const struct kvshm_entry *entry)
{
    struct mini_context *context = &kv->contexts[entry->row];
    uint32_t block_tokens = group->view->block_tokens;
    uint32_t end = entry->computed_tokens + entry->n_tokens;
    uint32_t n_accepted = context->n_tokens - (end - entry->n_drafts);
    uint32_t n_full = context->n_tokens / block_tokens;

    if (n_accepted > entry->n_drafts) /* the positions are off, which has been counted already */
        return;
    context->state_cells[group->id] = (end - 1) / block_tokens + n_accepted;
    if (entry->n_drafts && n_full * block_tokens > entry->computed_tokens)
        write_state(kv, group, entry->row, *mini_cells(kv, group, entry->row, n_full - 1, n_full),
                    n_full * block_tokens - 1);
}

static void write_encoder(struct mini_kv *kv, const struct mini_group *group, uint32_t row)
{
    const struct mini_context *context = &kv->contexts[row];
    uint32_t block_tokens = group->view->block_tokens;
    const int32_t *ids =
        mini_cells(kv, group, row, 0, (context->encoder_tokens + block_tokens - 1) / block_tokens);

    for (uint32_t position = 0; position < context->encoder_tokens; position++) {
        uint32_t *slots = mini_block(kv, group, ids[position / block_tokens]);

        if (slots) /* a missing block is counted when it is read */
            slots[position % block_tokens] = mini_encoded(context, position) ^ group->salt;
    }
}

/*
 * Write one cache group. Returns a checksum of its slot mapping, or zero under context parallelism,
 * where each rank has another mapping.
 */
static uint64_t write_group(struct mini_kv *kv, const struct mini_group *group,
                            const struct kvshm_step *step)
{
    const struct kvshm_entry *end = step->entries + step->n_entries;
    const int64_t *slots = mini_fetch(kv, group->view->slots, step->n_tokens * sizeof(*slots));
    uint32_t content = group->view->content;
    uint64_t sum = 0;

    for (uint32_t i = 0; group->view->cp_ranks == 1 && i < step->n_tokens; i++)
        sum += (uint64_t)slots[i] * (i + 1);
    for (const struct kvshm_entry *e = step->entries; e < end; slots += e++->n_tokens) {
        if (content == KVSHM_CONTENT_TOKENS || content == KVSHM_CONTENT_CIRCULAR)
            write_tokens(kv, group, e, slots);
        else if (content == KVSHM_CONTENT_STATE)
            write_states(kv, group, e, slots);
    }
    for (const struct kvshm_entry *e = step->entries; e < end; e++) {
        if (content == KVSHM_CONTENT_STATE)
            settle_state(kv, group, e);
        else if (content == KVSHM_CONTENT_ENCODER && (e->flags & KVSHM_ENTRY_STARTS))
            write_encoder(kv, group, e->row);
    }
    return sum;
}

void mini_write(struct mini_kv *kv, const struct kvshm_step *step, uint64_t *digest)
{
    check_positions(kv, step);
    for (uint32_t g = 0; g < kv->n_groups; g++)
        *digest = scramble(*digest + write_group(kv, &kv->groups[g], step));
}

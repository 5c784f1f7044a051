/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reads the miniature cache as each kind of layer would. It works out windows, chunks, runs and
 * context-parallel shares by itself, so that it cannot share a mistake with the library.
 */
#include "src/cli/replay/mini_kv/read.h"

#include "src/cli/replay/mini_kv/model.h"
#include "src/cli/replay/mini_kv/pages.h"

static uint32_t least(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

/* The first position that the token at `position` attends to. */
static uint32_t first_read(const struct mini_group *group, uint32_t position)
{
    if (group->window_tokens)
        return position + 1 - least(position + 1, group->window_tokens);
    return group->chunk_tokens ? position - position % group->chunk_tokens : 0;
}

/* How many slots the positions before this one fill on this rank. */
static uint32_t count_own(const struct mini_group *group, uint32_t position)
{
    const struct kvshm_view *view = group->view;

    if (group->pooled_tokens)
        return position / group->pooled_tokens;

    uint32_t round = view->cp_ranks * view->cp_interleave;
    uint32_t others = least(position % round, view->cp_rank * view->cp_interleave);

    return position / round * view->cp_interleave +
           least(position % round - others, view->cp_interleave);
}

/* The inverse of count_own(): the position that writes this rank's slot number `own`. */
static uint32_t position_of(const struct mini_group *group, uint32_t own)
{
    const struct kvshm_view *view = group->view;

    if (group->pooled_tokens)
        return (own + 1) * group->pooled_tokens - 1;
    return (own / view->cp_interleave * view->cp_ranks + view->cp_rank) * view->cp_interleave +
           own % view->cp_interleave;
}

/* Count the wrong values among n slots, which should hold this rank's tokens from `own` on. */
static uint32_t count_wrong(const struct mini_group *group, const struct mini_context *context,
                            const uint32_t *slots, uint32_t own, uint32_t n)
{
    const uint32_t *expected = context->fingerprints + group->peeks;
    uint32_t n_wrong = 0;

    if (group->view->content == KVSHM_CONTENT_ENCODER)
        for (uint32_t i = 0; i < n; i++)
            n_wrong += slots[i] != (mini_encoded(context, own + i) ^ group->salt);
    else if (group->view->cp_ranks > 1 || group->pooled_tokens)
        for (uint32_t i = 0; i < n; i++)
            n_wrong += slots[i] != (expected[position_of(group, own + i)] ^ group->salt);
    else
        for (uint32_t i = 0; i < n; i++)
            n_wrong += slots[i] != (expected[own + i] ^ group->salt);
    return n_wrong;
}

/*
 * Whether a block ends in what a recurrent state left there. That matters even beyond the
 * sequence's end, since an attention kernel loads whole blocks and a mask does not hide a NaN. One
 * fingerprint can equal MINI_POISON by chance, so look for two.
 */
static bool has_poison(const uint32_t *slots, uint32_t n)
{
    return n >= 2 && slots[n - 1] == MINI_POISON && slots[n - 2] == MINI_POISON;
}

static void read_span(struct mini_kv *kv, const struct mini_group *group, uint32_t row,
                      uint32_t first_position, uint32_t end_position)
{
    uint32_t block_tokens = group->view->block_tokens;
    uint32_t own = count_own(group, first_position);
    uint32_t end = count_own(group, end_position);

    if (own >= end)
        return;

    const int32_t *ids =
        mini_cells(kv, group, row, own / block_tokens, (end - 1) / block_tokens + 1);
    for (uint32_t offset = own % block_tokens; own < end; offset = 0) {
        const uint32_t *slots = mini_block(kv, group, *ids++);
        uint32_t n = least(end - own, block_tokens - offset);
        uint32_t n_wrong =
            slots ? count_wrong(group, &kv->contexts[row], slots + offset, own, n) : n;

        if (n_wrong)
            mini_mismatch(kv, row, position_of(group, own), n_wrong,
                          "its block holds other KV than its own");
        else if (slots && has_poison(slots, block_tokens))
            mini_mismatch(kv, row, position_of(group, own), 1,
                          "its block still holds part of a state");
        own += n;
    }
}

/* The tokens of the run that is unfinished after n_tokens. */
static void read_circular(struct mini_kv *kv, const struct mini_group *group, uint32_t row,
                          uint32_t n_tokens)
{
    const uint32_t *slots = mini_block(kv, group, *mini_cells(kv, group, row, 0, 1));

    for (uint32_t p = n_tokens - n_tokens % group->run_tokens; p < n_tokens; p++) {
        if (!slots ||
            slots[p % group->block_tokens] != (kv->contexts[row].fingerprints[p] ^ group->salt))
            mini_mismatch(kv, row, p, 1, "its circular buffer holds other tokens than its own");
        kv->verified_tokens++;
    }
}

void mini_read_states(struct mini_kv *kv, uint32_t row, uint32_t n_tokens)
{
    const struct mini_context *context = &kv->contexts[row];

    for (const struct mini_group *g = kv->groups; g < kv->groups + kv->n_groups; g++) {
        if (g->run_tokens)
            read_circular(kv, g, row, n_tokens);
        if (g->view->content != KVSHM_CONTENT_STATE || !n_tokens)
            continue;

        uint32_t cell = context->state_cells[g->id];
        const uint32_t *state = mini_block(kv, g, *mini_cells(kv, g, row, cell, cell + 1));
        if (!state || *state != (context->fingerprints[n_tokens - 1] ^ g->salt))
            mini_mismatch(kv, row, n_tokens, 1, "its state is of other tokens than its own");
        kv->verified_tokens++;
    }
}

void mini_read_context(struct mini_kv *kv, uint32_t row, uint32_t position)
{
    uint32_t first = position;

    for (const struct mini_group *g = kv->groups; g < kv->groups + kv->n_groups; g++) {
        if (g->view->content == KVSHM_CONTENT_ENCODER) {
            read_span(kv, g, row, 0, kv->contexts[row].encoder_tokens);
            kv->verified_tokens += kv->contexts[row].encoder_tokens;
        } else if (g->view->content == KVSHM_CONTENT_TOKENS) {
            read_span(kv, g, row, first_read(g, position), position);
            first = least(first, first_read(g, position));
        }
    }
    kv->verified_tokens += position - first;
}

/* If a block is freed too early, it is the oldest one in the window. So read that in every step. */
void mini_read_passing(struct mini_kv *kv, const struct kvshm_entry *entry)
{
    uint32_t n_tokens = kv->contexts[entry->row].n_tokens;

    for (const struct mini_group *g = kv->groups; g < kv->groups + kv->n_groups; g++) {
        if (!g->window_tokens && !g->chunk_tokens)
            continue;

        uint32_t first = first_read(g, entry->computed_tokens);
        uint32_t end = least(first_read(g, n_tokens) + 1, n_tokens);
        read_span(kv, g, entry->row, first, end);
        kv->verified_tokens += end - least(first, end);
    }
}

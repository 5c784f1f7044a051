/* SPDX-License-Identifier: Apache-2.0 */
/* Runs one step of the miniature model: it appends tokens, writes their KV and reads KV back. */
#include "src/cli/replay/mini_kv/mini_kv.h"

#include <stdlib.h>

#include "src/cli/common/cache_group.h"
#include "src/cli/common/memory.h"
#include "src/cli/replay/mini_kv/model.h"
#include "src/cli/replay/mini_kv/pages.h"
#include "src/cli/replay/mini_kv/read.h"
#include "src/cli/replay/mini_kv/write.h"
#include "src/cli/replay/protocol.h"

struct mini_kv *mini_kv_create(struct kvshm_worker *worker, const struct kvshm_pool_info *pool,
                               const struct replay_job *job, struct mini_kv_counts counts)
{
    struct mini_kv *kv = must_alloc(1, sizeof(*kv));

    mini_pages_init(kv, worker, pool, job);
    kv->answers = job->prompts_only ? NULL : &job->trace;
    kv->verified_tokens = counts.verified_tokens;
    kv->mismatches = counts.mismatches;
    return kv;
}

void mini_kv_free(struct mini_kv *kv)
{
    if (kv)
        mini_pages_destroy(kv);
    free(kv);
}

struct kvshm_buffer mini_kv_buffer(const struct mini_kv *kv)
{
    return (struct kvshm_buffer){kv->pages, kv->page_tokens * sizeof(*kv->pages)};
}

enum kvshm_status mini_kv_release_rows(struct mini_kv *kv, const struct kvshm_step *step)
{
    for (uint32_t i = 0; i < step->n_released; i++) {
        const struct kvshm_row_event *event = &step->released[i];
        struct mini_context *context = &kv->contexts[event->row];

        if (step->is_fresh) { /* after a recovery, its blocks may have been reused */
            mini_context_restart(context, 0, 0);
            continue;
        }
        if (!context->has_run)
            mini_context_shorten_hit(context, event->computed_tokens);
        if (event->request_id != context->request_id || event->computed_tokens != context->n_tokens)
            mini_mismatch(kv, event->row, context->n_tokens, 1,
                          "the leader releases another request or length");
        if (context->has_run) {
            mini_read_states(kv, event->row, context->n_tokens);
            mini_read_context(kv, event->row, context->n_tokens);
        }
        mini_context_restart(context, 0, 0);
    }
    return kv->status;
}

void mini_kv_start_row(struct mini_kv *kv, const struct kvshm_row_event *event)
{
    struct mini_context *context = &kv->contexts[event->row];

    if (context->n_tokens)
        mini_mismatch(kv, event->row, 0, 1, "its row is reused before its release");
    mini_context_restart(context, event->request_id, event->encoder_tokens);
    if (kv->answers)
        mini_context_load_answer(context, kv->answers);
    for (const struct mini_group *g = kv->groups;
         event->computed_tokens && g < kv->groups + kv->n_groups; g++)
        context->state_cells[g->id] = (event->computed_tokens - 1) / g->view->block_tokens;
}

void mini_kv_add_hit(struct mini_kv *kv, uint32_t row, const uint32_t *tokens, uint32_t n_tokens)
{
    mini_context_start_at_hit(&kv->contexts[row], tokens, n_tokens);
}

/*
 * Check each entry's states and circular buffers, append its tokens, and sample into reply->tokens.
 * Returns how many samples there are.
 */
static uint32_t run_model(struct mini_kv *kv, const struct kvshm_step *step,
                          struct replay_reply *reply)
{
    const uint32_t *tokens = step->payload;
    const uint32_t *next_tokens = tokens + step->n_tokens;
    uint32_t *samples = reply->tokens;

    for (uint32_t i = 0; i < step->n_entries; i++) {
        const struct kvshm_entry *entry = &step->entries[i];
        struct mini_context *context = &kv->contexts[entry->row];

        if (!context->has_run)
            mini_context_shorten_hit(context, entry->computed_tokens);

        uint32_t own_sample = mini_context_sample(context);

        if (entry->computed_tokens != context->n_tokens)
            mini_mismatch(kv, entry->row, context->n_tokens, 1,
                          "the step goes on from another position");
        if (entry->n_tokens)
            mini_read_states(kv, entry->row, context->n_tokens);
        mini_context_append(context, entry->flags & KVSHM_ENTRY_PENDING ? &own_sample : tokens,
                            entry->n_tokens - entry->n_drafts);
        *samples = KVSHM_NO_TOKEN;
        if (entry->flags & KVSHM_ENTRY_SAMPLES)
            mini_context_decode(context, entry->n_drafts, samples);
        else
            mini_context_peek(context, next_tokens[i]);
        tokens += entry->n_tokens;
        samples += 1 + entry->n_drafts;
    }
    return (uint32_t)(samples - reply->tokens);
}

/* Read a new sequence's whole hit, and in every step the KV that is leaving a window or a chunk. */
static void run_attention(struct mini_kv *kv, const struct kvshm_step *step)
{
    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        struct mini_context *context = &kv->contexts[e->row];

        if (!e->n_tokens)
            continue;
        if (!context->has_run && e->computed_tokens <= context->n_tokens)
            mini_read_context(kv, e->row, e->computed_tokens);
        context->has_run = true;
        mini_read_passing(kv, e);
    }
}

/*
 * As in a real model, all of the step's KV is written before attention reads any, because a
 * sequence can hit blocks that another one writes in the same step.
 */
enum kvshm_status mini_kv_forward(struct mini_kv *kv, const struct kvshm_step *step,
                                  struct replay_reply *reply, uint32_t *n_samples)
{
    mini_clear_and_copy(kv, step);
    *n_samples = run_model(kv, step, reply);
    reply->digest = step->number;
    mini_write(kv, step, &reply->digest);
    run_attention(kv, step);
    return kv->status;
}

void mini_kv_add_mismatch(struct mini_kv *kv, const char *what)
{
    mini_mismatch(kv, 0, 0, 1, what);
}

struct mini_kv_counts mini_kv_counts(const struct mini_kv *kv)
{
    return (struct mini_kv_counts){kv->verified_tokens, kv->mismatches};
}

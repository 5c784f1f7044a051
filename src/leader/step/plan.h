/* SPDX-License-Identifier: Apache-2.0 */
/* The open plan: its entries, its tokens, and the reasons why a sequence cannot enter it. */
#ifndef KVS_LEADER_STEP_PLAN_H
#define KVS_LEADER_STEP_PLAN_H

#include "src/leader/seq/progress.h"
#include "src/leader/step/steps.h"

/* How many more tokens the plan can take. */
static inline uint32_t kvs_plan_room(const struct kvs_steps *steps)
{
    return steps->cache->config.max_step_tokens - steps->plan->view.n_tokens;
}

/* Call this after the cache has changed the plan's block operations. */
static inline void kvs_plan_count_block_ops(struct kvs_batch *plan)
{
    plan->view.n_copies = plan->ops.n_copies;
    plan->view.n_clears = plan->ops.n_clears;
}

/*
 * Append an entry; `allocated` is as in kvs_seq_plan(). There is always room for it, because the
 * plan has an entry for each row and names no sequence twice.
 */
static inline void kvs_plan_add(struct kvs_batch *plan, struct kvs_seq *seq, kvshm_seq handle,
                                struct kvshm_entry entry, bool allocated)
{
    if (entry.n_tokens && entry.computed_tokens + entry.n_tokens >= seq->info.n_tokens)
        entry.flags |= KVSHM_ENTRY_SAMPLES;
    if (entry.n_tokens && entry.computed_tokens >= seq->info.n_tokens)
        entry.flags |= KVSHM_ENTRY_PENDING;
    if (entry.n_tokens == 1) {
        plan->inputs[plan->view.n_entries] =
            entry.flags & KVSHM_ENTRY_PENDING ? KVSHM_NO_TOKEN : seq->tokens[entry.computed_tokens];
        plan->n_inputs++;
    }
    plan->entries[plan->view.n_entries] = entry;
    plan->seqs[plan->view.n_entries++] = handle;
    plan->view.n_tokens += entry.n_tokens;
    plan->view.n_samples += 1U + entry.n_drafts;
    kvs_seq_plan(seq, &entry, plan->view.step, allocated);
}

/* The plan's input tokens, with KVSHM_NO_TOKEN for pending ones and drafts. */
enum kvshm_status kvs_plan_tokens(const struct kvs_steps *steps, uint32_t *tokens,
                                  uint32_t capacity);

/*
 * Return KVSHM_WAIT, and add to the message, which already has the reason, what to wait for. That
 * is `step`; or, if that step is over or zero, a transfer.
 */
enum kvshm_status kvs_plan_fail_wait(struct kvs_steps *steps, const struct kvs_seq *seq,
                                     uint64_t step);

/* Fail for a length above the sequence's max_tokens. The status says which limit it breaks. */
enum kvshm_status kvs_plan_fail_too_long(const struct kvs_steps *steps, const struct kvs_seq *seq,
                                         uint64_t n_tokens);

/* Fail for more tokens than kvs_plan_room(). */
enum kvshm_status kvs_plan_fail_full(const struct kvs_steps *steps, const struct kvs_seq *seq,
                                     uint32_t n_tokens);

#endif

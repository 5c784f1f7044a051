/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/slots.h"

#include "src/base/opts.h"
#include "src/leader/seq/expiry.h"

#define SLOT_FLAGS                                                                                 \
    (KVSHM_SLOT_ALIGN | KVSHM_SLOT_RESERVE | KVSHM_SLOT_OWN_LOAD | KVSHM_SLOT_LOADS_STATE)

enum kvshm_status kvs_slots_check_opts(const struct kvs_config *config,
                                       struct kvshm_slot_opts *opts,
                                       const struct kvshm_slot_opts *given)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_slot_opts");

    if (!status)
        status = kvs_opts_flags(opts->flags, SLOT_FLAGS, "kvshm_slot_opts");
    if (status)
        return status;
    if ((opts->flags & KVSHM_SLOT_OWN_LOAD) && !opts->external_tokens)
        return KVS_FAIL(KVSHM_INVALID, "KVSHM_SLOT_OWN_LOAD needs external_tokens");
    if ((opts->flags & KVSHM_SLOT_LOADS_STATE) && !(opts->flags & KVSHM_SLOT_OWN_LOAD))
        return KVS_FAIL(KVSHM_INVALID, "KVSHM_SLOT_LOADS_STATE needs KVSHM_SLOT_OWN_LOAD");
    if (opts->lookahead_tokens > config->max_lookahead_tokens)
        return KVS_FAIL(KVSHM_INVALID, "a lookahead of %u tokens is impossible: the pool allows %u",
                        opts->lookahead_tokens, config->max_lookahead_tokens);
    return KVSHM_OK;
}

enum kvshm_status kvs_slots_read_opts(const struct kvs_steps *steps, struct kvshm_slot_opts *opts,
                                      const struct kvshm_slot_opts *given,
                                      const struct kvs_seq *seq)
{
    if (kvs_slots_check_opts(&steps->cache->config, opts, given))
        return KVS_BLAME_SEQ(KVSHM_INVALID, seq);
    if (opts->reach_tokens &&
        (steps->ranks->n_ranks || !(seq->flags & KVSHM_SEQ_OWN_KEYS) || opts->draft_tokens))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s",
                            "reach_tokens needs KVSHM_SEQ_OWN_KEYS, no ranks and no draft_tokens");
    if (opts->reach_tokens > seq->max_tokens)
        return kvs_plan_fail_too_long(steps, seq, opts->reach_tokens);
    if (opts->external_tokens > seq->info.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%u external tokens are more than its %u",
                            opts->external_tokens, seq->info.n_tokens);
    return KVSHM_OK;
}

/* Counted once for each plan, however many sequences it finds short of blocks. */
static uint64_t passing_blocks(struct kvs_steps *steps)
{
    const struct kvs_timeline *timeline = &steps->timeline;

    if (memcmp(&steps->passing.timeline, timeline, sizeof(*timeline)) == 0)
        return steps->passing.n_blocks;
    steps->passing.timeline = *timeline;
    steps->passing.n_blocks = 0;
    for (uint64_t step = timeline->committed + 1; step <= timeline->published; step++) {
        const struct kvshm_batch *batch = &kvs_steps_batch(steps, step)->view;

        for (const struct kvshm_entry *e = batch->entries; e < batch->entries + batch->n_entries;
             e++)
            steps->passing.n_blocks +=
                kvs_cache_passed_blocks(steps->cache, e->row, e->computed_tokens + e->n_tokens);
    }
    return steps->passing.n_blocks;
}

/*
 * Whether the steps and transfers in flight may release that many blocks. Shared blocks can make
 * the count too high but never too low, so the engine is never told to preempt without need.
 */
static bool may_come_back(struct kvs_steps *steps, uint64_t n_blocks)
{
    const struct kvs_timeline *timeline = &steps->timeline;
    uint64_t due = steps->seqs->rows.draining_blocks +
                   kvs_backlog_will_free(&steps->store->backlog, &steps->store->channel, n_blocks);

    for (uint64_t step = timeline->committed + 1; step <= timeline->published; step++)
        due += kvs_steps_batch(steps, step)->view.n_copies;
    if (steps->cache->config.trims)
        due += passing_blocks(steps);
    return due >= n_blocks || kvs_tickets_will_free(steps->tickets, n_blocks - due);
}

/* The allocator lacked `missing` blocks, and has put the numbers into the message. */
static enum kvshm_status fail_short(struct kvs_steps *steps, const struct kvs_seq *seq,
                                    const struct kvshm_slot_opts *opts, uint64_t missing)
{
    const struct kvs_rows *rows = &steps->seqs->rows;
    bool is_alone = kvs_seqs_used_rows(steps->seqs) == (seq->info.state == KVSHM_SEQ_RUNNING);

    if (seq->info.state == KVSHM_SEQ_WAITING)
        steps->missing_blocks = missing;
    if (missing <= rows->draining_blocks)
        return kvs_plan_fail_wait(steps, seq, rows->drain_step);
    if (may_come_back(steps, missing) || (is_alone && kvs_tickets_count(steps->tickets)))
        return kvs_plan_fail_wait(steps, seq, steps->timeline.published);
    /* A lone sequence is sure to fit only with a lookahead of up to draft_tokens. */
    if (is_alone && opts->lookahead_tokens > steps->cache->config.draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_NEVER_FITS, seq, "with a lookahead of %u it %s",
                            opts->lookahead_tokens, kvshm_last_error());
    return KVS_BLAME_SEQ(KVSHM_NO_ROOM, seq);
}

void kvs_slots_complete(struct kvs_steps *steps, const struct kvs_seq *seq,
                        const struct kvshm_slot_opts *opts, struct kvs_alloc_request *request)
{
    struct kvs_batch *plan = steps->plan;

    kvs_expire_retention(steps->cache, steps->changes);
    request->ops = &plan->ops;
    request->step = plan->view.step;
    request->n_drafts += kvs_excess(opts->reach_tokens, request->reach.end_tokens);
    request->reach.end_tokens = kvs_max(request->reach.end_tokens, opts->reach_tokens);
    request->reach.slot_tokens = kvs_min(request->reach.end_tokens + opts->lookahead_tokens,
                                         steps->cache->config.max_seq_tokens);
    request->reach.encoder_tokens = seq->encoder_tokens;
    /* After a connector's load, keys wait for the commit, when a checkpoint's block is released. */
    if (!request->n_drafts && !request->transfers)
        request->reach.checkpoint_tokens = kvs_cache_checkpoint(
            steps->cache, request->prefix, request->reach.start_tokens, request->reach.end_tokens);
}

enum kvshm_status kvs_slots_allocate(struct kvs_steps *steps, struct kvs_seq *seq,
                                     const struct kvshm_slot_opts *opts,
                                     struct kvs_alloc_request *request, struct kvs_demand *demand)
{
    struct kvs_batch *plan = steps->plan;

    kvs_slots_complete(steps, seq, opts, request);

    enum kvshm_status status = kvs_seq_allocate(steps->seqs, seq, request, demand);
    if (status == KVSHM_WAIT)
        return kvs_plan_fail_wait(steps, seq,
                                  plan->view.n_entries ? request->step : steps->timeline.published);
    if (status == KVSHM_NO_ROOM)
        return fail_short(steps, seq, opts, demand->missing);
    if (status)
        return KVS_BLAME_SEQ(status, seq);
    kvs_plan_count_block_ops(plan);
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/flight.h"

#include "shm/erase.h"
#include "src/leader/seq/progress.h"
#include "src/leader/seq/records.h"
#include "src/leader/step/decode.h"
#include "src/leader/step/withdraw.h"
#include "src/leader/store/progress.h"
#include "src/leader/transfer/reports.h"

static uint64_t oldest_step(const struct kvs_steps *steps)
{
    return steps->timeline.committed + 1;
}

enum kvshm_status kvs_steps_check_in_flight(const struct kvs_steps *steps)
{
    if (steps->timeline.committed == steps->timeline.published)
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no step in flight",
                        steps->segment->name.text);
    return KVSHM_OK;
}

enum kvshm_status kvs_steps_check_not_aborted(const struct kvs_steps *steps)
{
    if (steps->aborted >= oldest_step(steps))
        return KVS_FAIL(KVSHM_STEP_FAILED,
                        "step %" PRIu64 " is being discarded: call kvshm_step_discard again",
                        oldest_step(steps));
    return KVSHM_OK;
}

enum kvshm_status kvs_steps_wait(struct kvs_steps *steps, uint64_t deadline_ns,
                                 const struct kvshm_batch **batch)
{
    struct kvs_goal goal = kvs_goal_for_all(steps->ranks, KVS_GOAL_DONE, oldest_step(steps));

    goal.heed_failure = true;
    if (batch)
        *batch = &kvs_steps_batch(steps, goal.value)->view;
    return kvs_ranks_wait(steps->ranks, &goal, deadline_ns);
}

/* KVSHM_OK if all ranks have finished the oldest step, and none has failed it. */
static enum kvshm_status poll_oldest(struct kvs_steps *steps)
{
    enum kvshm_status status = kvs_ranks_poll_step(steps->ranks, oldest_step(steps));

    if (status == KVSHM_WAIT)
        steps->wait_step = oldest_step(steps);
    return status;
}

enum kvshm_status kvs_steps_reply(struct kvs_steps *steps, uint32_t rank, const void **data,
                                  size_t *bytes)
{
    enum kvshm_status status = kvs_ranks_check_index(steps->ranks, rank);

    if (!status)
        status = poll_oldest(steps);
    if (status)
        return status;
    return kvs_ranks_reply(steps->ranks, rank,
                           kvs_segment_ring_entry(steps->segment, oldest_step(steps)), data, bytes);
}

/* All steps up to this one are over. A successor will trust the keys that they gave. */
static void set_committed(struct kvs_steps *steps, uint64_t step)
{
    for (uint64_t over = oldest_step(steps); steps->ranks->n_ranks && over <= step; over++)
        kvs_erase_payload(steps->segment, over);
    kvs_mail_erase(steps->mail);
    steps->timeline.committed = step;
    kvs_ranks_note_progress(steps->ranks);
    atomic_store_explicit(&steps->segment->header->committed, step, memory_order_release);
}

enum kvshm_status kvs_steps_commit(struct kvs_steps *steps, const uint32_t *tokens,
                                   uint32_t n_tokens)
{
    const struct kvs_batch *batch = kvs_steps_batch(steps, oldest_step(steps));
    const struct kvshm_batch *view = &batch->view;

    if (n_tokens != (tokens ? view->n_samples : 0))
        return KVS_FAIL(KVSHM_INVALID,
                        "step %" PRIu64 " has %u entries and %u drafts, but got %u tokens%s",
                        view->step, view->n_entries, view->n_samples - view->n_entries, n_tokens,
                        tokens ? "" : " at NULL");

    enum kvshm_status status = poll_oldest(steps);
    if (!status)
        status = kvs_reports_collect(steps->tickets);
    if (status)
        return status;

    set_committed(steps, view->step);
    kvs_seqs_begin_commit(steps->seqs, batch->published_ns);
    kvs_cache_end_copies(steps->cache, &batch->ops);
    kvs_store_link_refresh(steps->store);
    kvs_decode_commit(steps, batch, tokens);
    kvs_store_advance(steps->store);
    return KVSHM_OK;
}

/* Without this, a rank could wait in one of those steps for a message that will never come. */
void kvs_steps_abort(struct kvs_steps *steps)
{
    steps->aborted = steps->timeline.published;
    atomic_store_explicit(&steps->segment->header->aborted, steps->aborted, memory_order_release);
    kvs_ranks_wake(steps->ranks);
}

/* A sequence that several steps name is handled with the last of them. */
static void drop_step(struct kvs_steps *steps, const struct kvs_batch *batch)
{
    kvs_cache_drop_uncopied(steps->cache, &batch->ops, oldest_step(steps));
    kvs_cache_end_copies(steps->cache, &batch->ops);
    for (uint32_t i = 0; i < batch->view.n_entries; i++) {
        struct kvs_seq *seq = kvs_seq_record(steps->seqs, batch->seqs[i]);

        if (seq->last_step != batch->view.step)
            continue;
        kvs_cache_drop_unwritten(steps->cache, seq->row_state.row, oldest_step(steps));
        if (seq->info.state == KVSHM_SEQ_RUNNING)
            kvs_seq_stop(steps->seqs, seq);
        kvs_seq_drained(steps->seqs, seq);
    }
}

/*
 * Every sequence that gave or hit a key of these steps is named by one of them. So all such keys
 * are on blocks of those sequences' rows or of the steps' copies. They must be gone before
 * `committed` moves past them, or a successor would take them for written.
 */
void kvs_steps_drop(struct kvs_steps *steps)
{
    KVS_CHANGING(steps->changes);

    kvs_plan_cancel(steps);
    for (uint64_t step = oldest_step(steps); step <= steps->timeline.published; step++)
        drop_step(steps, kvs_steps_batch(steps, step));
    set_committed(steps, steps->timeline.published);
}

enum kvshm_status kvs_steps_discard(struct kvs_steps *steps, uint64_t deadline_ns)
{
    const struct kvs_goal goal =
        kvs_goal_for_all(steps->ranks, KVS_GOAL_DONE, steps->timeline.published);

    kvs_steps_abort(steps);

    enum kvshm_status status = kvs_ranks_wait(steps->ranks, &goal, deadline_ns);
    if (!status)
        kvs_steps_drop(steps);
    return status;
}

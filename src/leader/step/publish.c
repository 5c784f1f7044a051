/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/publish.h"

#include "shm/erase.h"
#include "src/base/clock.h"
#include "src/leader/seq/rows.h"

static enum kvshm_status check_publishable(struct kvs_steps *steps, size_t payload_bytes)
{
    const struct kvs_params *params = &steps->segment->params;
    uint64_t step = steps->plan->view.step;
    uint64_t oldest = steps->timeline.committed + 1;

    if (payload_bytes > params->payload_bytes)
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "cannot publish step %" PRIu64 ": its payload has %zu bytes and "
                        "payload_bytes is %u (raise it, or send a message)",
                        step, payload_bytes, params->payload_bytes);
    if (kvs_mail_is_half_sent(steps->mail))
        return KVS_FAIL(KVSHM_INVALID, "cannot publish step %" PRIu64 ": a message is half sent",
                        step);
    if (step - oldest >= params->steps_in_flight) {
        steps->wait_step = oldest;
        return KVS_FAIL(KVSHM_WAIT, "cannot publish step %" PRIu64 " until %" PRIu64 " commits",
                        step, oldest);
    }
    return KVSHM_OK;
}

/* The engine may read a step's replies until the first publication after that step's commit. */
static void erase_replies(struct kvs_steps *steps, uint64_t last_step)
{
    while (steps->replies_erased < last_step) {
        uint32_t ring_entry = kvs_segment_ring_entry(steps->segment, ++steps->replies_erased);

        for (uint32_t r = 0; r < steps->ranks->n_ranks; r++)
            kvs_erase_reply(steps->segment, r, ring_entry);
    }
}

/* From the back, since that is where schedulers put their admissions. */
static void count_admissions(struct kvs_steps *steps)
{
    const struct kvs_batch *plan = steps->plan;

    for (uint32_t i = plan->view.n_entries, n_left = plan->n_admitted; n_left;) {
        if (!(plan->entries[--i].flags & KVSHM_ENTRY_STARTS))
            continue;
        kvs_seq_count_admission(steps->seqs, kvs_seq_record(steps->seqs, plan->seqs[i]),
                                &plan->entries[i]);
        n_left--;
    }
}

enum kvshm_status kvs_steps_publish(struct kvs_steps *steps, const struct kvs_frame_extras *extras)
{
    struct kvs_header *header = steps->segment->header;
    struct kvs_batch *plan = steps->plan;
    uint64_t step = plan->view.step;
    enum kvshm_status status = check_publishable(steps, extras->payload_bytes);

    if (status)
        return status;

    plan->sent = kvs_tickets_send(steps->tickets, plan->transfers, plan->moves);
    plan->view.n_moves = plan->sent.n_moves;
    plan->published_ns = kvs_now_ns();
    kvs_seqs_list_untold(steps->seqs);
    if (steps->ranks->n_ranks) {
        kvs_frame_write(steps, extras);
        /* The reply in this ring entry goes only now, because the payload may point into it. */
        erase_replies(steps, step - kvs_min64(step, steps->segment->params.steps_in_flight));
        atomic_store_explicit(&header->published_ns[kvs_segment_ring_entry(steps->segment, step)],
                              plan->published_ns, memory_order_relaxed);
    }
    /* A rank that sees the number must see the frame and the tables. */
    atomic_store_explicit(&header->published, step, memory_order_release);
    kvs_ranks_wake(steps->ranks);

    erase_replies(steps, steps->timeline.committed); /* the others need not hold up the ranks */
    count_admissions(steps);
    steps->timeline.published = step;
    kvs_rows_clear_released(&steps->seqs->rows);
    kvs_steps_open_plan(steps);
    return KVSHM_OK;
}

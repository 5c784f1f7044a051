/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's steps: taking and finishing them. */
#include <stdio.h>
#include <string.h>

#include "shm/frame_check.h"
#include "shm/mailbox.h"
#include "src/base/clock.h"
#include "workers/worker.h"

static enum kvshm_status check_no_message_first(const struct kvshm_worker *worker)
{
    const struct kvs_segment *segment = &worker->segment;
    uint64_t head = atomic_load_explicit(&segment->header->message_head, memory_order_acquire);
    struct kvs_piece piece;

    if (head == worker->mail.tail)
        return KVSHM_OK;

    enum kvshm_status status = kvs_mailbox_peek(segment, worker->mail.tail, head, &piece);
    if (!status && piece.after_step <= worker->taken)
        return KVS_FAIL(KVSHM_MESSAGE, "a message comes next: call kvshm_worker_recv");
    return status;
}

static enum kvshm_status check_model(const struct kvshm_worker *worker,
                                     const struct kvs_frame *frame)
{
    uint32_t bytes = frame->head->model_id_bytes;

    if (bytes == worker->model_id_bytes && memcmp(frame->model_id, worker->model.id, bytes) == 0)
        return KVSHM_OK;
    if (!bytes)
        return KVS_FAIL(KVSHM_INVALID,
                        "it has model \"%s\", but step %" PRIu64 " names none: the leader must "
                        "state a model_id too, or take the ranks' in kvshm_leader_wait_ranks",
                        worker->model.id, frame->head->step);
    return KVS_FAIL(KVSHM_INVALID, "it has model \"%s\", but step %" PRIu64 " is for \"%.*s\"",
                    worker->model.id, frame->head->step, (int)bytes, frame->model_id);
}

static enum kvshm_status take(struct kvshm_worker *worker, const struct kvshm_step **step)
{
    const struct kvs_segment *segment = &worker->segment;
    uint64_t number = worker->taken + 1;
    uint32_t ring_entry = kvs_segment_ring_entry(segment, number);
    const struct kvs_frame *frame = &segment->frames[ring_entry];
    struct kvs_frame_sums sums;

    if (number - worker->done > segment->params.steps_in_flight)
        return KVS_FAIL(KVSHM_CORRUPT, "step %" PRIu64 " was published into a slot in use", number);

    enum kvshm_status status =
        kvs_frame_check(frame, &segment->params, &segment->shape, number, &sums);
    if (!status && worker->model_id_bytes)
        status = check_model(worker, frame);
    if (status)
        return status;

    worker->steps[ring_entry] = (struct kvshm_step){
        .number = number,
        .entries = frame->entries,
        .released = frame->released,
        .started = frame->started,
        .tables = (const int32_t *const *)frame->tables,
        .payload = frame->payload,
        .payload_bytes = frame->head->payload_bytes,
        .copies = frame->copies,
        .clears = frame->clears,
        .transfers = frame->transfers,
        .moves = frame->moves,
        .n_entries = frame->head->n_entries,
        .n_tokens = sums.n_tokens,
        .max_query_tokens = sums.max_query_tokens,
        .max_key_tokens = sums.max_seq_tokens,
        .n_released = frame->head->n_released,
        .n_started = frame->head->n_started,
        .n_copies = frame->head->n_copies,
        .n_clears = frame->head->n_clears,
        .n_transfers = frame->head->n_transfers,
        .n_moves = frame->head->n_moves,
    };
    kvs_rejoin_track_rows(worker, &worker->steps[ring_entry]);
    *step = &worker->steps[ring_entry];
    kvs_batch_tables_track(&worker->batch_tables, *step);
    worker->taken = number;
    worker->transfers.n_awaited[ring_entry] = 0;
    kvs_transfers_take(worker, *step);
    kvs_worker_set_phase(worker, KVS_PHASE_RUNNING);
    return KVSHM_OK;
}

/* Copies to and from the host tier ring no bell, so while they run the wait is cut into slices. */
static enum kvshm_status wait_for_news(struct kvshm_worker *worker, uint64_t deadline_ns)
{
    for (;;) {
        enum kvshm_status status = kvs_transfers_poll(worker);
        uint64_t until_ns = deadline_ns;

        if (kvs_transfers_are_moving(&worker->transfers))
            until_ns = kvs_min64(deadline_ns, kvs_now_ns() + KVS_MS / 2);
        if (!status)
            status = kvs_worker_wait(worker, KVS_NEWS_STEP | KVS_NEWS_MESSAGE, until_ns);
        if (status != KVSHM_TIMED_OUT || until_ns == deadline_ns)
            return status;
    }
}

enum kvshm_status kvshm_worker_next(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_step **step)
{
    if (!worker || !step)
        return KVS_FAIL_NULL("worker or step");

    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status = kvs_worker_join_pool(worker, deadline_ns);
    if (!status)
        status = wait_for_news(worker, deadline_ns);
    worker->mail.is_cut_short = false; /* the caller is not waiting for it */
    /* A message that is not first was sent after a step that we have yet to take. */
    if (!status)
        status = check_no_message_first(worker);
    if (!status)
        status = take(worker, step);
    return kvs_worker_explain(worker, status);
}

static enum kvshm_status find_unfinished(const struct kvshm_worker *worker, uint32_t *ring_entry)
{
    *ring_entry = kvs_segment_ring_entry(&worker->segment, worker->done + 1);
    if (worker->done == worker->taken)
        return KVS_FAIL(KVSHM_INVALID, "there is no step to finish: call kvshm_worker_next");
    return KVSHM_OK;
}

static void announce_done(struct kvshm_worker *worker)
{
    /* Before `done`, so that nobody finds a long step finished and this rank's clock still old. */
    kvs_worker_set_phase(worker,
                         ++worker->done == worker->taken ? KVS_PHASE_IDLE : KVS_PHASE_RUNNING);
    atomic_store_explicit(&worker->own->declared_until_ns, 0, memory_order_release);
    /* The leader must see the reply, and may then overwrite all that we read of the step. */
    atomic_store_explicit(&worker->own->done, worker->done, memory_order_release);
    kvs_wakeup_signal(&worker->own->leader_wakeup);
}

enum kvshm_status kvshm_worker_done(struct kvshm_worker *worker, const void *reply,
                                    size_t reply_bytes, uint32_t timeout_ms)
{
    uint32_t ring_entry;

    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = find_unfinished(worker, &ring_entry);
    if (!status)
        status = kvs_worker_check_reply(worker, reply, reply_bytes);
    if (!status && worker->failed > worker->done)
        status = KVS_FAIL(KVSHM_INVALID, "it has failed the step: call kvshm_worker_fail again");
    if (!status && worker->transfers.n_awaited[ring_entry])
        status = KVS_FAIL(KVSHM_INVALID,
                          "the step has %u loads left to report: call kvshm_worker_end_transfer",
                          worker->transfers.n_awaited[ring_entry]);
    if (!status) {
        kvs_transfers_start(worker, worker->done + 1);
        status = kvs_device_wait_step(worker, ring_entry, timeout_ms, true);
    }
    if (!status)
        status = kvs_transfers_poll(worker);
    if (status)
        return kvs_worker_explain(worker, status);

    kvs_worker_write_reply(worker, ring_entry, reply, reply_bytes);
    announce_done(worker);
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_fail(struct kvshm_worker *worker, const char *text,
                                    uint32_t timeout_ms)
{
    uint32_t ring_entry;

    if (!worker || !text)
        return KVS_FAIL_NULL("worker or text");
    if (find_unfinished(worker, &ring_entry))
        return kvs_worker_explain(worker, KVSHM_INVALID);

    /* The text goes first: a device that is stuck is the commonest thing to report. */
    if (worker->failed <= worker->done) {
        struct kvs_reply *reply =
            kvs_worker_write_reply(worker, ring_entry, text, strnlen(text, KVS_FAILURE_BYTES));

        worker->failed = worker->done + 1;
        snprintf(worker->own->failure, sizeof(worker->own->failure), "%s", text);
        atomic_store_explicit(&worker->own->failed_step, worker->failed, memory_order_release);
        atomic_store_explicit(&reply->failed_step, worker->failed, memory_order_release);
        kvs_wakeup_signal(&worker->own->leader_wakeup);
        kvs_comm_fail(worker);
    }

    kvs_transfers_start(worker, worker->done + 1);

    /* The step's blocks are safe to reuse only once its work has ended, in one way or the other. */
    enum kvshm_status status = kvs_device_wait_step(worker, ring_entry, timeout_ms, false);
    if (status && !(status == KVSHM_DEVICE && worker->backend->has_halted(worker->device)))
        return kvs_worker_explain(worker, status);
    announce_done(worker);
    return KVSHM_OK;
}

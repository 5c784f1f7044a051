/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's steps: taking, uploading and finishing them. */
#include <string.h>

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

static enum kvshm_status take(struct kvshm_worker *worker, const struct kvshm_step **step)
{
    const struct kvs_segment *segment = &worker->segment;
    uint64_t number = worker->taken + 1;
    uint32_t slot = kvs_segment_slot(segment, number);
    const struct kvs_frame *frame = &segment->frames[slot];
    uint32_t n_tokens = 0;

    if (number - worker->done > segment->params.n_slots)
        return KVS_FAIL(KVSHM_CORRUPT, "step %" PRIu64 " was published into a slot in use", number);

    enum kvshm_status status =
        kvs_frame_check(frame, &segment->params, &segment->shape, number, &n_tokens);
    if (status)
        return status;

    worker->steps[slot] = (struct kvshm_step){
        .number = number,
        .entries = frame->entries,
        .released = frame->released,
        .started = frame->started,
        .tables = (const int32_t *const *)frame->tables,
        .payload = frame->payload,
        .payload_bytes = frame->head->payload_bytes,
        .n_entries = frame->head->n_entries,
        .n_tokens = n_tokens,
        .n_released = frame->head->n_released,
        .n_started = frame->head->n_started,
    };
    *step = &worker->steps[slot];
    worker->taken = number;
    kvs_worker_set_phase(worker, KVS_PHASE_RUNNING);
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_next(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_step **step)
{
    if (!worker || !step)
        return KVS_FAIL_NULL("worker or step");

    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status = kvs_worker_join_pool(worker, deadline_ns);
    if (!status)
        status = kvs_worker_wait(worker, KVS_NEWS_STEP | KVS_NEWS_MESSAGE, deadline_ns);
    /* A message that is not first was sent after a step that we have yet to take. */
    if (!status)
        status = check_no_message_first(worker);
    if (!status)
        status = take(worker, step);
    return kvs_worker_explain(worker, status);
}

static enum kvshm_status upload(struct kvshm_worker *worker, void *stream)
{
    uint32_t slot = kvs_segment_slot(&worker->segment, worker->taken);
    bool whole = !worker->uploaded || worker->uploaded + 1 != worker->taken;
    struct kvs_packed packed;

    if (worker->done == worker->taken || worker->uploaded == worker->taken)
        return KVS_FAIL(KVSHM_INVALID, "there is no step to upload: call kvshm_worker_next");

    worker->uploaded = 0;
    enum kvshm_status status =
        kvs_packer_pack(&worker->packer, &worker->segment.frames[slot], whole,
                        worker->backend->staging(worker->device, slot), &packed);
    if (!status)
        status = worker->backend->submit(worker->device, slot, &packed, stream);
    if (status)
        return status;
    worker->uploaded = worker->taken;
    worker->info.upload_bytes += packed.n_items ? packed.bytes : 0;
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_upload(struct kvshm_worker *worker, void *stream)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, upload(worker, stream));
}

/*
 * Between two polls of a busy device, which has no bell to ring. After the spin each sleep is a
 * small part of the time waited so far, which bounds both the delay added and the CPU used.
 */
static enum kvshm_status pause_for_device(const struct kvshm_worker *worker, uint64_t start_ns,
                                          uint32_t timeout_ms)
{
    uint64_t waited_ns = kvs_now_ns() - start_ns;

    if (waited_ns >= timeout_ms * KVS_MS)
        return kvs_worker_check_leader(worker)
                   ? KVSHM_PEER_DEAD
                   : KVS_FAIL(KVSHM_TIMED_OUT, "its device is still busy after %u ms", timeout_ms);
    if (waited_ns < worker->spin_ns)
        return KVSHM_OK;
    kvs_sleep_ns(kvs_min64(10 * KVS_US + waited_ns / 64, 5 * KVS_MS));
    return waited_ns > KVS_SLICE_MS * KVS_MS ? kvs_worker_check_leader(worker) : KVSHM_OK;
}

static enum kvshm_status wait_for_device(struct kvshm_worker *worker, uint32_t slot,
                                         uint32_t timeout_ms)
{
    uint64_t start_ns = kvs_now_ns();
    enum kvshm_status status;

    while ((status = worker->backend->poll(worker->device, slot)) == KVSHM_WAIT)
        if ((status = pause_for_device(worker, start_ns, timeout_ms)))
            break;
    return status;
}

static enum kvshm_status finish(struct kvshm_worker *worker, const void *reply, size_t bytes,
                                bool failed, uint32_t timeout_ms)
{
    uint32_t slot = kvs_segment_slot(&worker->segment, worker->done + 1);

    if (worker->done == worker->taken)
        return KVS_FAIL(KVSHM_INVALID, "there is no step to finish: call kvshm_worker_next");

    /* A device that has failed runs nothing more, and a failure must be able to say so. */
    enum kvshm_status status = wait_for_device(worker, slot, timeout_ms);
    if (status && !(failed && status == KVSHM_DEVICE))
        return status;

    kvs_worker_write_reply(worker, slot, reply, bytes, failed);
    /* The leader must see the reply, and may then overwrite all that we read of the step. */
    atomic_store_explicit(&worker->own->done, ++worker->done, memory_order_release);
    kvs_bell_ring(&worker->own->leader_bell);
    if (worker->done == worker->taken)
        kvs_worker_set_phase(worker, KVS_PHASE_IDLE);
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_done(struct kvshm_worker *worker, const void *reply,
                                    size_t reply_bytes, uint32_t timeout_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_worker_check_reply(worker, reply, reply_bytes);
    if (!status)
        status = finish(worker, reply, reply_bytes, false, timeout_ms);
    return kvs_worker_explain(worker, status);
}

enum kvshm_status kvshm_worker_fail(struct kvshm_worker *worker, const char *text,
                                    uint32_t timeout_ms)
{
    char copy[KVS_FAILURE_BYTES]; /* text may be kvshm_last_error(), which the wait can change */

    if (!worker || !text)
        return KVS_FAIL_NULL("worker or text");

    size_t bytes = strnlen(text, sizeof(copy));
    memcpy(copy, text, bytes);
    return kvs_worker_explain(worker, finish(worker, copy, bytes, true, timeout_ms));
}

static bool lies_within(const void *from, size_t bytes, const void *array, size_t array_bytes)
{
    size_t offset = (uintptr_t)from - (uintptr_t)array;

    return offset <= array_bytes && bytes <= array_bytes - offset;
}

enum kvshm_status kvshm_worker_download(struct kvshm_worker *worker, void *to, const void *from,
                                        size_t bytes, uint32_t timeout_ms)
{
    if (!worker || !to || !from)
        return KVS_FAIL_NULL("worker, to or from");

    const struct kvs_arrays *arrays = &worker->arrays;
    if (!lies_within(from, bytes, arrays->cells, worker->sizes.cells_bytes) &&
        !lies_within(from, bytes, arrays->positions, worker->sizes.positions_bytes) &&
        !lies_within(from, bytes, arrays->slots, worker->sizes.slots_bytes))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "%zu bytes at %p are not in a view", bytes, from));
    if (!bytes)
        return KVSHM_OK;

    uint64_t start_ns = kvs_now_ns();
    enum kvshm_status status;
    while ((status = worker->backend->download(worker->device, to, from, bytes)) == KVSHM_WAIT)
        if ((status = pause_for_device(worker, start_ns, timeout_ms)))
            break;
    return kvs_worker_explain(worker, status);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/link/step_reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shm/frame_check.h"
#include "shm/recovery.h"
#include "src/base/error.h"

enum kvshm_status kvs_step_reader_allocate(struct kvs_step_reader *reader,
                                           const struct kvs_link *link)
{
    uint32_t n_rows = link->segment.shape.pool.max_seqs;

    if (!reader->started_rows)
        reader->started_rows = calloc(2 * (size_t)n_rows, sizeof(*reader->started_rows));
    if (!reader->started_data)
        reader->started_data = calloc((size_t)n_rows * link->segment.params.steps_in_flight,
                                      sizeof(*reader->started_data));
    if (!reader->started_rows || !reader->started_data)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    reader->released_rows = reader->started_rows + n_rows;
    for (uint32_t row = 0; row < n_rows; row++)
        reader->started_rows[row].row = KVSHM_NO_ROW;
    return KVSHM_OK;
}

void kvs_step_reader_close(struct kvs_step_reader *reader)
{
    free(reader->started_rows);
    free(reader->started_data);
}

static enum kvshm_status check_model(const struct kvs_link *link, const struct kvs_frame *frame)
{
    uint32_t bytes = frame->head->model_id_bytes;

    if (bytes == link->model_id_bytes && memcmp(frame->model_id, link->model.id, bytes) == 0)
        return KVSHM_OK;
    if (!bytes)
        return KVS_FAIL(KVSHM_INVALID,
                        "it has model \"%s\", but step %" PRIu64 " names none: the leader must "
                        "state a model_id too, or take the ranks' in kvshm_leader_wait_ranks",
                        link->model.id, frame->head->step);
    return KVS_FAIL(KVSHM_INVALID, "it has model \"%s\", but step %" PRIu64 " is for \"%.*s\"",
                    link->model.id, frame->head->step, (int)bytes, frame->model_id);
}

static void describe(struct kvshm_step *step, uint64_t number, const struct kvs_frame *frame,
                     const struct kvs_frame_sums *sums)
{
    *step = (struct kvshm_step){
        .number = number,
        .entries = frame->entries,
        .released = frame->released,
        .started = frame->started,
        .tables = frame->whole_tables,
        .payload = frame->payload,
        .payload_bytes = frame->head->payload_bytes,
        .copies = frame->copies,
        .clears = frame->clears,
        .transfers = frame->transfers,
        .moves = frame->moves,
        .n_entries = frame->head->n_entries,
        .n_tokens = sums->n_tokens,
        .max_query_tokens = sums->max_query_tokens,
        .max_key_tokens = sums->max_seq_tokens,
        .n_released = frame->head->n_released,
        .n_started = frame->head->n_started,
        .n_copies = frame->head->n_copies,
        .n_clears = frame->head->n_clears,
        .n_transfers = frame->head->n_transfers - frame->head->n_store_transfers,
        .n_moves = frame->head->n_moves - frame->head->n_store_moves,
        .finished = frame->finished,
        .n_finished = frame->head->n_finished,
    };
}

static void find_data(struct kvshm_step *step, const struct kvs_frame *frame,
                      struct kvshm_data *found)
{
    const char *next = frame->data;

    for (uint32_t i = 0; i < step->n_started; i++) {
        found[i] = (struct kvshm_data){next, frame->data_sizes[i]};
        next += kvs_data_span(found[i].bytes);
    }
    step->started_data = found;
}

static void release_all_rows(struct kvs_step_reader *reader, struct kvshm_step *step,
                             uint32_t n_rows)
{
    step->is_fresh = 1;
    step->released = reader->released_rows;
    step->n_released = 0;
    for (uint32_t row = 0; row < n_rows; row++)
        if (reader->started_rows[row].row == row)
            reader->released_rows[step->n_released++] = reader->started_rows[row];
}

static void track_rows(struct kvs_step_reader *reader, const struct kvshm_step *step)
{
    for (uint32_t i = 0; i < step->n_released; i++)
        reader->started_rows[step->released[i].row].row = KVSHM_NO_ROW;
    for (const struct kvshm_row_event *e = step->started; e < step->started + step->n_started;
         e++) {
        reader->started_rows[e->row] = (struct kvshm_row_event){
            e->request_id, e->row, .parent_row = KVSHM_NO_ROW, .encoder_tokens = e->encoder_tokens};
        reader->has_encoders |= e->encoder_tokens > 0;
    }
}

/* In cross-attention the keys are the encoder's output, which is often the longer sequence. */
static void count_encoder_keys(const struct kvs_step_reader *reader, struct kvshm_step *step)
{
    for (uint32_t i = 0; reader->has_encoders && i < step->n_entries; i++)
        step->max_key_tokens = kvs_max(step->max_key_tokens,
                                       reader->started_rows[step->entries[i].row].encoder_tokens);
}

static void set_taken(struct kvs_step_reader *reader, struct kvs_link *link, uint64_t step)
{
    reader->cursor.taken = step;
    atomic_store_explicit(&link->own->step, step, memory_order_relaxed);
}

enum kvshm_status kvs_step_reader_take(struct kvs_step_reader *reader, struct kvs_link *link,
                                       const struct kvshm_step **step)
{
    const struct kvs_segment *segment = &link->segment;
    uint64_t number = reader->cursor.taken + 1;
    uint32_t ring_entry = kvs_segment_ring_entry(segment, number);
    const struct kvs_frame *frame = &segment->frames[ring_entry];
    struct kvshm_step *taken = &reader->steps[ring_entry];
    struct kvs_frame_sums sums;

    if (number - reader->cursor.done > segment->params.steps_in_flight)
        return KVS_FAIL(KVSHM_CORRUPT, "step %" PRIu64 " was published into a slot in use", number);

    enum kvshm_status status =
        kvs_frame_check(frame, &segment->params, &segment->shape, number, &sums);
    if (!status && link->model_id_bytes)
        status = check_model(link, frame);
    if (status)
        return status;

    describe(taken, number, frame, &sums);
    find_data(taken, frame,
              reader->started_data + (size_t)ring_entry * segment->shape.pool.max_seqs);
    if (reader->has_rejoined)
        release_all_rows(reader, taken, segment->shape.pool.max_seqs);
    reader->has_rejoined = false;
    track_rows(reader, taken);
    count_encoder_keys(reader, taken);
    set_taken(reader, link, number);
    kvs_link_set_phase(link, KVS_PHASE_RUNNING);
    *step = taken;
    return KVSHM_OK;
}

void kvs_step_reader_report_failure(struct kvs_step_reader *reader, struct kvs_link *link,
                                    const char *text)
{
    uint64_t step = reader->cursor.done + 1;
    struct kvs_reply *reply = kvs_link_write_reply(link, kvs_link_ring_entry(link, step), text,
                                                   strnlen(text, KVS_FAILURE_BYTES));

    reader->failed = step;
    snprintf(link->own->failure, sizeof(link->own->failure), "%s", text);
    /* Inspectors read the text in the rank's part, and the leader the one in the reply. */
    atomic_store_explicit(&link->own->failed_step, step, memory_order_release);
    atomic_store_explicit(&reply->failed_step, step, memory_order_release);
    kvs_link_wake_leader(link);
}

void kvs_step_reader_finish(struct kvs_step_reader *reader, struct kvs_link *link)
{
    struct kvs_step_cursor *cursor = &reader->cursor;

    cursor->done++;
    /* The phase goes before `done`, or the rank could look stalled after finishing a long step. */
    kvs_link_set_phase(link, kvs_cursor_is_in_step(cursor) ? KVS_PHASE_RUNNING : KVS_PHASE_IDLE);
    atomic_store_explicit(&link->own->declared_until_ns, 0, memory_order_release);
    /* The leader must see the reply, and may then overwrite all that we read of the step. */
    atomic_store_explicit(&link->own->done, cursor->done, memory_order_release);
    kvs_link_wake_leader(link);
}

void kvs_step_reader_rejoin(struct kvs_step_reader *reader, struct kvs_link *link,
                            uint64_t published)
{
    reader->has_rejoined = true;
    reader->cursor.done = published;
    set_taken(reader, link, published);
    atomic_store(&link->own->done, published);
}

bool kvs_step_reader_is_aborted(const struct kvs_step_reader *reader, const struct kvs_link *link)
{
    const struct kvs_header *header = link->segment.header;

    return atomic_load_explicit(&header->aborted, memory_order_acquire) > reader->cursor.done &&
           (kvs_cursor_is_in_step(&reader->cursor) ||
            kvs_recovery_is_running(atomic_load(&header->recovery_generation)));
}

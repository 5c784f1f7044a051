/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/write_frame.h"

#include "shm/table_versions.h"

static uint32_t write_edits(struct kvs_cache *cache, struct kvs_edit *edits)
{
    struct kvs_change change;
    uint32_t n = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        while (kvs_table_pop_change(kvs_cache_table(cache, g), &change))
            edits[n++] =
                (struct kvs_edit){g, change.row, change.start, change.n_cells, change.n_ids};
    return n;
}

static uint32_t write_started(const struct kvs_steps *steps, const struct kvs_frame *frame)
{
    const struct kvs_batch *plan = steps->plan;
    char *data = frame->data;
    uint32_t n = 0;

    for (uint32_t i = 0; n < plan->n_admitted; i++) {
        const struct kvshm_entry *entry = &plan->entries[i];
        const struct kvs_seq *seq = kvs_seq_record(steps->seqs, plan->seqs[i]);

        if (!(entry->flags & KVSHM_ENTRY_STARTS))
            continue;
        frame->started[n] =
            (struct kvshm_row_event){seq->info.request_id, entry->row, entry->computed_tokens,
                                     seq->parent_row, seq->encoder_tokens};
        frame->data_sizes[n++] = seq->data_bytes;
        if (seq->data_bytes)
            memcpy(data, seq->data, seq->data_bytes);
        data += kvs_data_span(seq->data_bytes);
    }
    return n;
}

static void copy_edited_cells(const struct kvs_steps *steps, const struct kvs_frame *edited,
                              const struct kvs_frame *into)
{
    const struct kvs_edit *end = edited->edits + edited->head->n_edits;

    for (const struct kvs_edit *edit = edited->edits; edit < end; edit++)
        kvs_edit_copy(&steps->segment->shape.groups[edit->group], into->tables[edit->group],
                      kvs_cache_table(steps->cache, edit->group)->shared, edit);
}

/* A store that misses the TLB holds up those behind it, and a prefetch does not. */
static void prefetch_edited_cells(const struct kvs_shape *shape, const struct kvs_frame *edited,
                                  const struct kvs_frame *into)
{
    for (const struct kvs_edit *edit = edited->edits; edit < edited->edits + edited->head->n_edits;
         edit++)
        kvs_prefetch_to_write(kvs_version_cell(&shape->groups[edit->group],
                                               into->tables[edit->group], edit->row, edit->start));
}

void kvs_frames_clear(struct kvs_steps *steps)
{
    const struct kvs_segment *segment = steps->segment;

    for (uint32_t ring_entry = 0; ring_entry < segment->params.steps_in_flight; ring_entry++) {
        segment->frames[ring_entry].head->n_edits = 0;
        for (uint32_t g = 0; g < segment->shape.pool.n_groups; g++)
            memset(segment->frames[ring_entry].tables[g], 0,
                   kvs_shape_table_bytes(&segment->shape, g));
    }
}

void kvs_frame_write(struct kvs_steps *steps, const struct kvs_frame_extras *extras)
{
    const struct kvs_segment *segment = steps->segment;
    const struct kvs_rows *rows = &steps->seqs->rows;
    const struct kvshm_batch *plan = &steps->plan->view;
    const struct kvs_frame *frame = &segment->frames[kvs_segment_ring_entry(segment, plan->step)];

    memcpy(frame->entries, plan->entries, plan->n_entries * sizeof(*plan->entries));
    memcpy(frame->released, rows->released, rows->n_released * sizeof(*rows->released));
    memcpy(frame->finished, rows->finished, rows->n_finished * sizeof(*rows->finished));
    memcpy(frame->copies, plan->copies, plan->n_copies * sizeof(*plan->copies));
    memcpy(frame->clears, plan->clears, plan->n_clears * sizeof(*plan->clears));
    if (plan->n_transfers) {
        memcpy(frame->transfers, plan->transfers, plan->n_transfers * sizeof(*plan->transfers));
        memcpy(frame->moves, plan->moves, plan->n_moves * sizeof(*plan->moves));
    }
    if (extras->payload_bytes)
        memcpy(frame->payload, extras->payload, extras->payload_bytes);
    /* An unchanged id is not written again, so it stays in the ranks' CPU caches. */
    if (memcmp(frame->model_id, extras->model_id, extras->model_id_bytes) != 0)
        memcpy(frame->model_id, extras->model_id, extras->model_id_bytes);
    *frame->head = (struct kvs_frame_head){
        .step = plan->step,
        .n_entries = plan->n_entries,
        .n_released = rows->n_released,
        .n_started = write_started(steps, frame),
        .n_edits = write_edits(steps->cache, frame->edits),
        .n_copies = plan->n_copies,
        .n_clears = plan->n_clears,
        .n_transfers = plan->n_transfers,
        .n_moves = plan->n_moves,
        .payload_bytes = (uint32_t)extras->payload_bytes,
        .model_id_bytes = extras->model_id_bytes,
        .n_finished = rows->n_finished,
        .data_bytes = steps->plan->data_bytes,
        .n_store_transfers = steps->plan->sent.n_store_transfers,
        .n_store_moves = steps->plan->sent.n_store_moves,
        .store_lease = steps->store->channel.lease.number,
    };
    for (uint32_t ring_entry = 0; ring_entry < segment->params.steps_in_flight; ring_entry++)
        prefetch_edited_cells(&segment->shape, &segment->frames[ring_entry], frame);
    for (uint32_t ring_entry = 0; ring_entry < segment->params.steps_in_flight; ring_entry++)
        copy_edited_cells(steps, &segment->frames[ring_entry], frame);
}

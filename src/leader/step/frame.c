/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Writing a step into its slot of the ring. Each slot has its own version of the tables, last
 * brought up to date steps_in_flight steps ago. The frames in the other slots and the new one name
 * every cell that has changed since, so copying those from the planning table makes the version
 * whole.
 */
#include "src/leader/leader.h"

static uint32_t write_edits(struct kvs_cache *cache, struct kvs_edit *edits)
{
    struct kvs_change change;
    uint32_t n = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        while (kvs_table_pop_change(&cache->tables[g], &change))
            edits[n++] =
                (struct kvs_edit){g, change.row, change.start, change.n_cells, change.n_ids};
    return n;
}

static uint32_t write_started(const struct kvshm_leader *leader, struct kvshm_row_event *started)
{
    const struct kvs_batch *plan = leader->plan;
    uint32_t n = 0;

    for (uint32_t i = 0; n < plan->n_admitted; i++) {
        const struct kvshm_entry *entry = &plan->entries[i];
        const struct kvs_seq *seq = kvs_seq_record(leader, plan->seqs[i]);

        if (entry->flags & KVSHM_ENTRY_STARTS)
            started[n++] =
                (struct kvshm_row_event){seq->info.request_id, entry->row, entry->computed_tokens,
                                         seq->parent_row, seq->encoder_tokens};
    }
    return n;
}

static void copy_edited_cells(const struct kvs_cache *cache, const struct kvs_frame *edited,
                              const struct kvs_frame *into)
{
    for (uint32_t i = 0; i < edited->head->n_edits; i++) {
        const struct kvs_edit *edit = &edited->edits[i];
        const struct kvs_table *table = &cache->tables[edit->group];
        size_t cell = (size_t)edit->row * table->width + edit->start;

        if (edit->n_cells == 1) /* as most are; without a call, their cache misses overlap */
            into->tables[edit->group][cell] = table->cells[cell];
        else
            memcpy(into->tables[edit->group] + cell, table->cells + cell,
                   edit->n_cells * sizeof(int32_t));
    }
}

void kvs_frame_write(struct kvshm_leader *leader, const void *payload, uint32_t payload_bytes)
{
    const struct kvs_segment *segment = &leader->segment;
    const struct kvshm_batch *plan = &leader->plan->view;
    const struct kvs_frame *frame = &segment->frames[kvs_segment_ring_entry(segment, plan->step)];

    memcpy(frame->entries, plan->entries, plan->n_entries * sizeof(*plan->entries));
    memcpy(frame->released, leader->released, leader->n_released * sizeof(*leader->released));
    memcpy(frame->copies, plan->copies, plan->n_copies * sizeof(*plan->copies));
    memcpy(frame->clears, plan->clears, plan->n_clears * sizeof(*plan->clears));
    if (plan->n_transfers) {
        memcpy(frame->transfers, plan->transfers, plan->n_transfers * sizeof(*plan->transfers));
        memcpy(frame->moves, plan->moves, plan->n_moves * sizeof(*plan->moves));
    }
    if (payload_bytes)
        memcpy(frame->payload, payload, payload_bytes);
    /* Left alone while it is the same, it stays in the caches of the ranks that compare it. */
    if (memcmp(frame->model_id, leader->model.now.id, leader->model.id_bytes) != 0)
        memcpy(frame->model_id, leader->model.now.id, leader->model.id_bytes);
    *frame->head = (struct kvs_frame_head){
        .step = plan->step,
        .n_entries = plan->n_entries,
        .n_released = leader->n_released,
        .n_started = write_started(leader, frame->started),
        .n_edits = write_edits(&leader->cache, frame->edits),
        .n_copies = plan->n_copies,
        .n_clears = plan->n_clears,
        .n_transfers = plan->n_transfers,
        .n_moves = plan->n_moves,
        .payload_bytes = payload_bytes,
        .model_id_bytes = leader->model.id_bytes,
    };
    for (uint32_t ring_entry = 0; ring_entry < segment->params.steps_in_flight; ring_entry++)
        copy_edited_cells(&leader->cache, &segment->frames[ring_entry], frame);
}

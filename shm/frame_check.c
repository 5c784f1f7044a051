/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/frame_check.h"

#include "shm/table_versions.h"
#include "src/base/error.h"

static bool rows_exist(const struct kvshm_row_event *events, uint32_t n, uint32_t n_rows)
{
    for (uint32_t i = 0; i < n; i++)
        if (events[i].row >= n_rows ||
            (events[i].parent_row >= n_rows && events[i].parent_row != KVSHM_NO_ROW))
            return false;
    return true;
}

static bool finished_rows_exist(const struct kvs_frame *frame, uint32_t n_rows)
{
    for (uint32_t i = 0; i < frame->head->n_finished; i++)
        if (frame->finished[i].row >= n_rows && frame->finished[i].row != KVSHM_NO_ROW)
            return false;
    return true;
}

static bool data_adds_up(const struct kvs_frame *frame)
{
    uint64_t bytes = 0;

    for (uint32_t i = 0; i < frame->head->n_started; i++)
        bytes += kvs_data_span(frame->data_sizes[i]);
    return bytes == frame->head->data_bytes;
}

static bool edit_fits(const struct kvs_edit *edit, const struct kvs_shape *shape)
{
    return edit->group < shape->pool.n_groups && edit->row < shape->pool.max_seqs &&
           edit->n_ids <= edit->n_cells &&
           (uint64_t)edit->start + edit->n_cells <= shape->groups[edit->group].row_width;
}

static bool is_block(int32_t id, uint32_t n_blocks)
{
    return id > KVSHM_NULL_BLOCK && (uint32_t)id < n_blocks;
}

static bool block_operations_fit(const struct kvs_frame *frame, const struct kvs_shape *shape)
{
    for (uint32_t i = 0; i < frame->head->n_copies; i++) {
        const struct kvshm_copy *copy = &frame->copies[i];

        if (copy->group >= shape->pool.n_groups || copy->row >= shape->pool.max_seqs ||
            !is_block(copy->from, shape->groups[copy->group].n_blocks) ||
            !is_block(copy->to, shape->groups[copy->group].n_blocks))
            return false;
    }
    for (uint32_t i = 0; i < frame->head->n_clears; i++)
        if (!is_block(frame->clears[i], shape->pool.n_blocks))
            return false;
    return true;
}

static bool transfers_fit(const struct kvs_frame *frame, const struct kvs_shape *shape)
{
    const struct kvs_frame_head *head = frame->head;

    for (const struct kvshm_transfer *t = frame->transfers;
         t < frame->transfers + head->n_transfers; t++)
        if (!t->ticket || t->type < KVSHM_TRANSFER_LOAD || t->type > KVSHM_TRANSFER_SAVE ||
            (uint64_t)t->first_move + t->n_moves > head->n_moves)
            return false;
    for (const struct kvshm_move *m = frame->moves; m < frame->moves + head->n_moves; m++)
        if (m->group >= shape->pool.n_groups || !is_block(m->block, shape->pool.n_blocks))
            return false;
    return true;
}

bool kvs_frame_counts_fit(const struct kvs_frame_head *head, const struct kvs_params *params,
                          const struct kvs_shape *shape)
{
    uint32_t n_rows = shape->pool.max_seqs;

    return head->n_entries <= n_rows && head->n_released <= n_rows && head->n_started <= n_rows &&
           head->n_edits <= kvs_shape_max_edits(shape) &&
           head->n_copies <= kvs_shape_max_copies(shape) && head->n_clears <= shape->max_clears &&
           head->n_transfers <= kvs_shape_max_transfers(shape) &&
           head->n_store_transfers <= head->n_transfers && head->n_store_moves <= head->n_moves &&
           head->n_moves <= shape->max_moves && head->payload_bytes <= params->payload_bytes &&
           head->model_id_bytes <= KVSHM_MAX_MODEL_ID &&
           head->n_finished <= kvs_shape_max_finished(shape) &&
           head->data_bytes <= kvs_layout_data_room(params);
}

static bool entries_fit(const struct kvs_frame *frame, const struct kvshm_pool_info *pool,
                        struct kvs_frame_sums *sums)
{
    const struct kvshm_entry *end = frame->entries + frame->head->n_entries;
    uint64_t tokens = 0;
    uint64_t max_seq = 0;
    uint32_t max_query = 0;
    const uint32_t n_rows = pool->max_seqs;

    for (const struct kvshm_entry *entry = frame->entries; entry < end; entry++) {
        if (entry->row >= n_rows)
            return false;
        if (entry->n_tokens != 1 || entry->n_drafts) {
            if (entry->n_drafts &&
                (entry->n_drafts > pool->draft_tokens || entry->n_drafts >= entry->n_tokens))
                return false;
            max_query = kvs_max(max_query, entry->n_tokens);
        }
        tokens += entry->n_tokens;
        max_seq = kvs_max64(max_seq, (uint64_t)entry->computed_tokens + entry->n_tokens);
    }
    *sums = (struct kvs_frame_sums){(uint32_t)kvs_min64(tokens, UINT32_MAX),
                                    kvs_max(max_query, tokens > 0), (uint32_t)max_seq};
    return max_seq <= pool->max_seq_tokens;
}

/* Returns the part of the frame that is out of bounds, or NULL. */
static const char *find_flaw(const struct kvs_frame *frame, const struct kvs_params *params,
                             const struct kvs_shape *shape, struct kvs_frame_sums *sums)
{
    const struct kvs_frame_head *head = frame->head;
    const struct kvshm_pool_info *pool = &shape->pool;
    uint64_t cells = 0;

    if (!kvs_frame_counts_fit(head, params, shape))
        return "a count";
    /* The entries are still in the leader's CPU cache, so prefetch all their lines at once. */
    for (size_t at = 0; at < head->n_entries * sizeof(*frame->entries); at += KVS_CACHE_LINE)
        kvs_prefetch((const char *)frame->entries + at);
    if (!block_operations_fit(frame, shape))
        return "a block to copy or clear";
    if (!transfers_fit(frame, shape))
        return "a transfer";
    if (!rows_exist(frame->released, head->n_released, pool->max_seqs) ||
        !rows_exist(frame->started, head->n_started, pool->max_seqs) ||
        !finished_rows_exist(frame, pool->max_seqs))
        return "a started or released row";
    if (!data_adds_up(frame))
        return "a sequence's data";

    for (uint32_t i = 0; i < head->n_edits; i++) {
        if (!edit_fits(&frame->edits[i], shape))
            return "an edit";

        const struct kvs_edit *edit = &frame->edits[i];
        const struct kvs_group_shape *group = &shape->groups[edit->group];
        cells += (uint64_t)kvs_min(edit->n_ids, kvs_shape_row_cells(group)) * group->split;
        /* For the upload. */
        kvs_prefetch(kvs_version_cell(group, frame->tables[edit->group], edit->row, edit->start));
    }
    if (!entries_fit(frame, pool, sums))
        return "an entry";
    return sums->n_tokens > pool->max_step_tokens || cells > kvs_shape_cells(shape) ? "a total"
                                                                                    : NULL;
}

enum kvshm_status kvs_frame_check(const struct kvs_frame *frame, const struct kvs_params *params,
                                  const struct kvs_shape *shape, uint64_t step,
                                  struct kvs_frame_sums *sums)
{
    const char *flaw =
        frame->head->step == step ? find_flaw(frame, params, shape, sums) : "the number";

    if (flaw)
        return KVS_FAIL(KVSHM_CORRUPT, "%s in the frame of step %" PRIu64 " is out of bounds", flaw,
                        step);
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/layout.h"

#include <string.h>

#include "src/base/error.h"
#include "src/base/opts.h"

/* Lets an upload address any cell, and any word of its packet, with 32 bits. */
#define MAX_CELLS (UINT64_C(1) << 31)

enum {
    MIN_MESSAGE_BYTES = 256
};

enum kvshm_status kvs_params_check(const struct kvs_params *params)
{
    const struct kvs_range ranges[] = {
        {"n_ranks", params->n_ranks, 0, KVSHM_MAX_RANKS},
        {"steps_in_flight", params->steps_in_flight, 1, KVSHM_MAX_IN_FLIGHT},
        {"stall_ms", params->stall_ms, 1, UINT32_MAX},
        {"payload_bytes", params->payload_bytes, 1, KVSHM_MAX_BYTES},
        {"reply_bytes", params->reply_bytes, 1, KVSHM_MAX_BYTES},
        {"message_bytes", params->message_bytes, MIN_MESSAGE_BYTES, KVSHM_MAX_BYTES},
    };

    return kvs_opts_ranges(ranges, KVS_COUNT(ranges));
}

uint64_t kvs_shape_cells(const struct kvs_shape *shape)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++)
        cells +=
            (uint64_t)shape->pool.max_seqs * shape->groups[g].row_width * shape->groups[g].split;
    return cells;
}

/* Every slot that a checked entry asks for must lie in its row, and every split id in 32 bits. */
static enum kvshm_status check_group_shape(const struct kvs_group_shape *group,
                                           const struct kvshm_pool_info *pool)
{
    uint64_t rank_tokens = (uint64_t)group->kernel_block_tokens * group->split;
    bool is_state = group->content == KVSHM_CONTENT_STATE;
    const struct kvs_range ranges[] = {
        {"content", group->content, 0, KVSHM_CONTENT_ENCODER},
        {"a block's tokens", rank_tokens, 1, KVSHM_MAX_TOKENS},
        {"cp_ranks", group->cp_ranks, 1, is_state ? 1 : KVSHM_MAX_RANKS},
        {"cp_interleave", group->cp_interleave, 1, rank_tokens},
        {"the kernel blocks", (uint64_t)group->n_blocks * group->split, 2, UINT64_C(1) << 31},
        {"its blocks", group->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"a row's cells", (uint64_t)group->row_width * group->split, 1, MAX_CELLS},
    };
    enum kvshm_status status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));

    if (!status && !memchr(group->kind, '\0', sizeof(group->kind)))
        return KVS_FAIL(KVSHM_INVALID, "the name of its kind has no end");
    if (status || group->content == KVSHM_CONTENT_ENCODER)
        return status;

    uint64_t cells = kvs_excess(group->row_width, is_state ? pool->draft_tokens : 0);
    if (rank_tokens % group->cp_interleave ||
        kvs_min64(cells, KVSHM_MAX_TOKENS) * rank_tokens * group->cp_ranks < pool->max_seq_tokens)
        return KVS_FAIL(KVSHM_INVALID, "its rows do not hold %u tokens", pool->max_seq_tokens);
    return KVSHM_OK;
}

enum kvshm_status kvs_shape_check(const struct kvs_shape *shape)
{
    const struct kvshm_pool_info *pool = &shape->pool;
    const struct kvs_range ranges[] = {
        {"n_blocks", pool->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"n_groups", pool->n_groups, 1, KVSHM_MAX_GROUPS},
        {"max_seqs", pool->max_seqs, 1, KVSHM_MAX_SEQS},
        {"max_seq_tokens", pool->max_seq_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_step_tokens", pool->max_step_tokens, 1, KVSHM_MAX_TOKENS},
        {"draft_tokens", pool->draft_tokens, 0, KVSHM_MAX_DRAFTS},
        {"the tails", shape->n_partial_keys, 0, pool->n_blocks},
        {"the moves", shape->max_moves, 0, UINT64_C(2) * pool->n_blocks},
        {"event_slots", shape->events.n_ring_entries, 0, KVSHM_MAX_BLOCKS},
        {"the keys", shape->events.n_entries, 0, UINT64_C(2) * pool->n_blocks},
        {"an event's tokens", shape->events.max_tokens, 0, KVSHM_MAX_TOKENS + KVSHM_MAX_DRAFTS},
        {"the blocks to clear", shape->max_clears, 0, pool->n_blocks},
    };
    enum kvshm_status status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));

    if (status)
        return status;
    if (!memchr(shape->eviction, '\0', sizeof(shape->eviction)))
        return KVS_FAIL(KVSHM_INVALID, "the name of its eviction policy has no end");
    for (uint32_t g = 0; g < pool->n_groups; g++)
        if (check_group_shape(&shape->groups[g], pool))
            return KVS_FAIL(KVSHM_INVALID, "cache group %u: %s", g, kvshm_last_error());
    if (kvs_shape_cells(shape) > MAX_CELLS)
        return KVS_FAIL(KVSHM_INVALID,
                        "the block tables would have %" PRIu64 " cells, and the limit is %" PRIu64
                        ": allow fewer or shorter sequences, or use larger blocks",
                        kvs_shape_cells(shape), MAX_CELLS);
    return KVSHM_OK;
}

uint64_t kvs_layout_control_bytes(const struct kvs_params *params)
{
    uint32_t message_bytes = params->n_ranks ? params->message_bytes : 0;

    return KVS_REGION_BYTES + kvs_round_up(message_bytes, KVS_REGION_BYTES);
}

static void carve_frame(struct kvs_frame *frame, struct kvs_arena *arena,
                        const struct kvs_params *params, const struct kvs_shape *shape)
{
    uint32_t n_rows = shape->pool.max_seqs;

    frame->head = kvs_arena_take(arena, 1, sizeof(*frame->head));
    frame->entries = kvs_arena_take(arena, n_rows, sizeof(*frame->entries));
    frame->released = kvs_arena_take(arena, n_rows, sizeof(*frame->released));
    frame->started = kvs_arena_take(arena, n_rows, sizeof(*frame->started));
    frame->edits = kvs_arena_take(arena, kvs_shape_max_edits(shape), sizeof(*frame->edits));
    frame->copies = kvs_arena_take(arena, kvs_shape_max_copies(shape), sizeof(*frame->copies));
    frame->clears = kvs_arena_take(arena, shape->max_clears, sizeof(*frame->clears));
    frame->transfers =
        kvs_arena_take(arena, kvs_shape_max_transfers(shape), sizeof(*frame->transfers));
    frame->moves = kvs_arena_take(arena, shape->max_moves, sizeof(*frame->moves));
    frame->model_id = kvs_arena_take(arena, KVSHM_MAX_MODEL_ID, 1);
    frame->payload = kvs_arena_take(arena, params->payload_bytes, 1);
    for (uint32_t g = 0; g < shape->pool.n_groups; g++)
        frame->tables[g] =
            kvs_arena_take(arena, (uint64_t)n_rows * shape->groups[g].row_width, sizeof(int32_t));
}

uint64_t kvs_layout_ring(const struct kvs_params *params, const struct kvs_shape *shape,
                         char *start, struct kvs_frame *frames)
{
    struct kvs_arena arena = {.base = start};
    struct kvs_frame measured;

    for (uint32_t ring_entry = 0; params->n_ranks && ring_entry < params->steps_in_flight;
         ring_entry++)
        carve_frame(start ? &frames[ring_entry] : &measured, &arena, params, shape);
    return kvs_round_up(arena.used, KVS_REGION_BYTES);
}

static uint64_t reply_offset(const struct kvs_params *params, uint32_t ring_entry)
{
    uint64_t bytes = sizeof(struct kvs_reply) + kvs_layout_reply_room(params);

    return sizeof(struct kvs_rank) + ring_entry * kvs_round_up(bytes, KVS_CACHE_LINE);
}

uint64_t kvs_layout_rank_bytes(const struct kvs_params *params)
{
    return kvs_round_up(reply_offset(params, params->steps_in_flight + 1), KVS_REGION_BYTES);
}

struct kvs_reply *kvs_layout_reply(const struct kvs_params *params, struct kvs_rank *rank,
                                   uint32_t ring_entry)
{
    return (struct kvs_reply *)((char *)rank + reply_offset(params, ring_entry));
}

static bool rows_exist(const struct kvshm_row_event *events, uint32_t n, uint32_t n_rows)
{
    for (uint32_t i = 0; i < n; i++)
        if (events[i].row >= n_rows ||
            (events[i].parent_row >= n_rows && events[i].parent_row != KVSHM_NO_ROW))
            return false;
    return true;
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

static bool orders_fit(const struct kvs_frame *frame, const struct kvs_shape *shape)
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
        if (m->group >= shape->pool.n_groups || !is_block(m->block, shape->pool.n_blocks) ||
            (shape->host_blocks && m->place >= shape->host_blocks))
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
           head->n_moves <= shape->max_moves && head->payload_bytes <= params->payload_bytes &&
           head->model_id_bytes <= KVSHM_MAX_MODEL_ID;
}

static bool entries_fit(const struct kvs_frame *frame, const struct kvshm_pool_info *pool,
                        struct kvs_frame_sums *sums)
{
    const struct kvshm_entry *end = frame->entries + frame->head->n_entries;
    uint64_t tokens = 0;
    uint64_t max_seq = 0;
    uint32_t max_query = 0;
    uint32_t max_row = 0;

    for (const struct kvshm_entry *entry = frame->entries; entry < end; entry++) {
        if (entry->n_drafts &&
            (entry->n_drafts > pool->draft_tokens || entry->n_drafts >= entry->n_tokens))
            return false;
        tokens += entry->n_tokens;
        max_row = kvs_max(max_row, entry->row);
        max_query = kvs_max(max_query, entry->n_tokens);
        max_seq = kvs_max64(max_seq, (uint64_t)entry->computed_tokens + entry->n_tokens);
    }
    *sums = (struct kvs_frame_sums){(uint32_t)kvs_min64(tokens, UINT32_MAX), max_query,
                                    (uint32_t)max_seq};
    return max_row < pool->max_seqs && max_seq <= pool->max_seq_tokens;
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
    /* They are in the leader's cache, so ask for all their lines at once. */
    for (size_t at = 0; at < head->n_entries * sizeof(*frame->entries); at += KVS_CACHE_LINE)
        __builtin_prefetch((const char *)frame->entries + at);
    if (!orders_fit(frame, shape))
        return "a block to copy or clear";
    if (!transfers_fit(frame, shape))
        return "a transfer";
    if (!rows_exist(frame->released, head->n_released, pool->max_seqs) ||
        !rows_exist(frame->started, head->n_started, pool->max_seqs))
        return "a started or released row";

    for (uint32_t i = 0; i < head->n_edits; i++) {
        if (!edit_fits(&frame->edits[i], shape))
            return "an edit";

        const struct kvs_edit *edit = &frame->edits[i];
        const struct kvs_group_shape *group = &shape->groups[edit->group];
        cells += (uint64_t)edit->n_cells * group->split;
        __builtin_prefetch(frame->tables[edit->group] + (size_t)edit->row * group->row_width +
                           edit->start); /* for the upload */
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

/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/layout.h"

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
    frame->finished =
        kvs_arena_take(arena, kvs_shape_max_finished(shape), sizeof(*frame->finished));
    frame->data_sizes = kvs_arena_take(arena, n_rows, sizeof(*frame->data_sizes));
    frame->data = kvs_arena_take(arena, kvs_layout_data_room(params), 1);
    frame->edits = kvs_arena_take(arena, kvs_shape_max_edits(shape), sizeof(*frame->edits));
    frame->copies = kvs_arena_take(arena, kvs_shape_max_copies(shape), sizeof(*frame->copies));
    frame->clears = kvs_arena_take(arena, shape->max_clears, sizeof(*frame->clears));
    frame->transfers =
        kvs_arena_take(arena, kvs_shape_max_transfers(shape), sizeof(*frame->transfers));
    frame->moves = kvs_arena_take(arena, shape->max_moves, sizeof(*frame->moves));
    frame->model_id = kvs_arena_take(arena, KVSHM_MAX_MODEL_ID, 1);
    frame->payload = kvs_arena_take(arena, params->payload_bytes, 1);
    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        frame->tables[g] = kvs_arena_take(arena, kvs_shape_table_bytes(shape, g), 1);
        frame->whole_tables[g] = shape->groups[g].fold_cells ? NULL : frame->tables[g];
    }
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
    uint32_t n_replies = params->n_beacons ? 0 : params->steps_in_flight + 1;

    return kvs_round_up(reply_offset(params, n_replies), KVS_REGION_BYTES);
}

struct kvs_reply *kvs_layout_reply(const struct kvs_params *params, struct kvs_rank *rank,
                                   uint32_t ring_entry)
{
    return (struct kvs_reply *)((char *)rank + reply_offset(params, ring_entry));
}

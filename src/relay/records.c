/* SPDX-License-Identifier: Apache-2.0 */
/* The fields of each struct that relays send, in their order on the wire. */
#include "src/relay/records.h"

#include "src/base/arith.h"

/* clang-format off */
#define FIELD(tag, name)  {offsetof(struct tag, name), sizeof(((struct tag *)NULL)->name)}
#define FIELDS(tag, list) {list, KVS_COUNT(list), sizeof(struct tag)}

static const struct kvs_field params[] = {
    FIELD(kvs_params, n_ranks),
    FIELD(kvs_params, steps_in_flight),
    FIELD(kvs_params, payload_bytes),
    FIELD(kvs_params, reply_bytes),
    FIELD(kvs_params, message_bytes),
    FIELD(kvs_params, stall_ms),
    FIELD(kvs_params, recovery_ms),
    FIELD(kvs_params, n_stages),
    FIELD(kvs_params, n_beacons),
};
const struct kvs_fields kvs_params_fields = FIELDS(kvs_params, params);

static const struct kvs_field shape[] = {
    FIELD(kvs_shape, pool.n_blocks),
    FIELD(kvs_shape, pool.n_groups),
    FIELD(kvs_shape, pool.max_seqs),
    FIELD(kvs_shape, pool.max_seq_tokens),
    FIELD(kvs_shape, pool.max_step_tokens),
    FIELD(kvs_shape, pool.steps_in_flight),
    FIELD(kvs_shape, pool.hash_tokens),
    FIELD(kvs_shape, pool.align_tokens),
    FIELD(kvs_shape, pool.draft_tokens),
    FIELD(kvs_shape, pool.peek_tokens),
    FIELD(kvs_shape, pool.n_stages),
    FIELD(kvs_shape, pool.checkpoint_margin),
    FIELD(kvs_shape, model_tokens),
    FIELD(kvs_shape, max_clears),
    FIELD(kvs_shape, max_moves),
    FIELD(kvs_shape, has_connector),
    FIELD(kvs_shape, host_blocks),
    FIELD(kvs_shape, store),
    FIELD(kvs_shape, kv_format),
    FIELD(kvs_shape, n_partial_keys),
    FIELD(kvs_shape, caching),
    FIELD(kvs_shape, eviction),
};
const struct kvs_fields kvs_shape_fields = FIELDS(kvs_shape, shape);

static const struct kvs_field group_shape[] = {
    FIELD(kvs_group_shape, content),
    FIELD(kvs_group_shape, n_blocks),
    FIELD(kvs_group_shape, row_width),
    FIELD(kvs_group_shape, fold_cells),
    FIELD(kvs_group_shape, kernel_block_tokens),
    FIELD(kvs_group_shape, split),
    FIELD(kvs_group_shape, cp_ranks),
    FIELD(kvs_group_shape, cp_interleave),
    FIELD(kvs_group_shape, tokens_per_slot),
    FIELD(kvs_group_shape, checkpoint_align),
    FIELD(kvs_group_shape, stages),
    FIELD(kvs_group_shape, span_tokens),
    FIELD(kvs_group_shape, flags),
    FIELD(kvs_group_shape, kind),
};
const struct kvs_fields kvs_group_shape_fields = FIELDS(kvs_group_shape, group_shape);

static const struct kvs_field frame_head[] = {
    FIELD(kvs_frame_head, step),
    FIELD(kvs_frame_head, n_entries),
    FIELD(kvs_frame_head, n_released),
    FIELD(kvs_frame_head, n_started),
    FIELD(kvs_frame_head, n_edits),
    FIELD(kvs_frame_head, n_copies),
    FIELD(kvs_frame_head, n_clears),
    FIELD(kvs_frame_head, n_transfers),
    FIELD(kvs_frame_head, n_moves),
    FIELD(kvs_frame_head, payload_bytes),
    FIELD(kvs_frame_head, model_id_bytes),
    FIELD(kvs_frame_head, n_finished),
    FIELD(kvs_frame_head, data_bytes),
    FIELD(kvs_frame_head, n_store_transfers),
    FIELD(kvs_frame_head, n_store_moves),
    FIELD(kvs_frame_head, store_lease),
};
const struct kvs_fields kvs_frame_head_fields = FIELDS(kvs_frame_head, frame_head);

static const struct kvs_field edit[] = {
    FIELD(kvs_edit, group),
    FIELD(kvs_edit, row),
    FIELD(kvs_edit, start),
    FIELD(kvs_edit, n_cells),
    FIELD(kvs_edit, n_ids),
};
const struct kvs_fields kvs_edit_fields = FIELDS(kvs_edit, edit);

static const struct kvs_field piece[] = {
    FIELD(kvs_piece, after_step),
    FIELD(kvs_piece, message_bytes),
    FIELD(kvs_piece, offset),
    FIELD(kvs_piece, piece_bytes),
    FIELD(kvs_piece, wants_reply),
    FIELD(kvs_piece, sent_ns),
};
const struct kvs_fields kvs_piece_fields = FIELDS(kvs_piece, piece);

static const struct kvs_field counters[] = {
    FIELD(kvs_counters, published),
    FIELD(kvs_counters, message_head),
    FIELD(kvs_counters, aborted),
    FIELD(kvs_counters, committed),
    FIELD(kvs_counters, reserved),
    FIELD(kvs_counters, closed),
};
const struct kvs_fields kvs_counters_fields = FIELDS(kvs_counters, counters);

static const struct kvs_field reply_head[] = {
    FIELD(kvs_reply_head, failed_step),
    FIELD(kvs_reply_head, ring_entry),
    FIELD(kvs_reply_head, bytes),
};
const struct kvs_fields kvs_reply_head_fields = FIELDS(kvs_reply_head, reply_head);

static const struct kvs_field report[] = {
    FIELD(kvs_report, ticket),
    FIELD(kvs_report, valid_tokens),
};
const struct kvs_fields kvs_report_fields = FIELDS(kvs_report, report);

static const struct kvs_field rank_state[] = {
    FIELD(kvs_rank_state, is_alive),
    FIELD(kvs_rank_state, done),
    FIELD(kvs_rank_state, message_tail),
    FIELD(kvs_rank_state, answered),
    FIELD(kvs_rank_state, n_reports),
    FIELD(kvs_rank_state, capacity),
    FIELD(kvs_rank_state, recovery_generation),
    FIELD(kvs_rank_state, n_orphans),
    FIELD(kvs_rank_state, step),
    FIELD(kvs_rank_state, phase_since_ns),
    FIELD(kvs_rank_state, worked_ns),
    FIELD(kvs_rank_state, mailed_ns),
    FIELD(kvs_rank_state, declared_until_ns),
    FIELD(kvs_rank_state, declared_since_ns),
    FIELD(kvs_rank_state, failed_step),
    FIELD(kvs_rank_state, phase),
    FIELD(kvs_rank_state, pid),
    FIELD(kvs_rank_state, restarts),
    FIELD(kvs_rank_state, declared),
    FIELD(kvs_rank_state, failure),
    FIELD(kvs_rank_state, gpu_node),
    FIELD(kvs_rank_state, staging_node),
    FIELD(kvs_rank_state, tier_node),
    FIELD(kvs_rank_state, part_digest),
    FIELD(kvs_rank_state, part_bytes),
    FIELD(kvs_rank_state, cpus),
    FIELD(kvs_rank_state, warning),
    FIELD(kvs_rank_state, model.id),
    FIELD(kvs_rank_state, comm_request),
    FIELD(kvs_rank_state, comm_failure),
    FIELD(kvs_rank_state, comm_round),
    FIELD(kvs_rank_state, comm_id),
};
const struct kvs_fields kvs_rank_state_fields = FIELDS(kvs_rank_state, rank_state);
/* clang-format on */

_Static_assert(KVS_COUNT(rank_state) <= 32, "its changes are sent with a mask of 32 bits");

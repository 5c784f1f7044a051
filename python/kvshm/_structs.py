# SPDX-License-Identifier: Apache-2.0
"""The structs of <kvshm/kvshm.h>: struct kvshm_seq_opts is SeqOpts. A test compares the two."""

from ctypes import POINTER, Structure, c_char_p, c_double, c_size_t, c_void_p
from ctypes import c_int32 as i32
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64


class Entry(Structure):
    _fields_ = (
        ("row", u32),
        ("computed_tokens", u32),
        ("n_tokens", u32),
        ("flags", u16),
        ("n_drafts", u16),
    )


class Copy(Structure):
    _fields_ = (
        ("group", u32),
        ("row", u32),
        ("from", i32),
        ("to", i32),
    )


class PoolInfo(Structure):
    _fields_ = (
        ("n_blocks", u32),
        ("n_groups", u32),
        ("max_seqs", u32),
        ("max_seq_tokens", u32),
        ("max_step_tokens", u32),
        ("steps_in_flight", u32),
        ("hash_tokens", u32),
        ("align_tokens", u32),
        ("draft_tokens", u32),
        ("peek_tokens", u32),
    )


class GroupOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("kind", c_char_p),
        ("span_tokens", u32),
        ("block_tokens", u32),
        ("kernel_block_tokens", u32),
        ("cp_ranks", u32),
        ("cp_interleave", u32),
        ("int32_stride", u32),
    )


class PoolOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("n_blocks", u32),
        ("block_tokens", u32),
        ("max_seqs", u32),
        ("max_seq_tokens", u32),
        ("max_step_tokens", u32),
        ("n_groups", u32),
        ("groups", POINTER(GroupOpts)),
        ("eviction", c_char_p),
        ("watermark", c_double),
        ("hash_tokens", u32),
        ("keep_every_tokens", u32),
        ("draft_tokens", u32),
        ("peek_tokens", u32),
        ("event_slots", u64),
        ("host_blocks", u64),
        ("connector", c_void_p),
        ("max_pinned_blocks", u64),
    )


class LayerOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("kind", c_char_p),
        ("span_tokens", u32),
        ("bytes", u32),
    )


class LayoutOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("n_layers", u32),
        ("layers", POINTER(LayerOpts)),
        ("pool", POINTER(PoolOpts)),
        ("free_bytes", POINTER(u64)),
        ("n_ranks", u32),
        ("cp_ranks", u32),
        ("cp_interleave", u32),
        ("int32_element_bytes", u32),
    )


class Place(Structure):
    _fields_ = (
        ("offset", u64),
        ("page_stride", u64),
        ("group", u32),
        ("buffer", u32),
        ("n_blocks", u32),
        ("block_tokens", u32),
    )


class Layout(Structure):
    _fields_ = (
        ("pool", POINTER(PoolOpts)),
        ("places", POINTER(Place)),
        ("bytes", u64),
        ("block_bytes", u64),
        ("n_buffers", u32),
    )


class LeaderOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("n_ranks", u32),
        ("steps_in_flight", u32),
        ("payload_bytes", u32),
        ("reply_bytes", u32),
        ("message_bytes", u32),
        ("spin_us", u32),
        ("stall_ms", u32),
        ("recovery_ms", u32),
        ("name", c_char_p),
        ("pool", POINTER(PoolOpts)),
        ("numa", c_char_p),
        ("model_id", c_char_p),
    )


class Stats(Structure):
    _fields_ = (
        ("published", u64),
        ("committed", u64),
        ("wait_step", u64),
        ("evictions", u64),
        ("epoch", u64),
        ("loaded_tokens", u64),
        ("saved_blocks", u64),
        ("active_blocks", u32),
        ("pinned_blocks", u32),
        ("cached_blocks", u32),
        ("empty_blocks", u32),
        ("min_free_blocks", u32),
        ("used_rows", u32),
        ("open_transfers", u32),
        ("leader_restarts", u32),
        ("rank_restarts", u32),
        ("n_ranks", u32),
        ("blamed_rank", i32),
        ("warning", c_char_p),
        ("model_id", c_char_p),
    )


class Media(Structure):
    _fields_ = (
        ("first_token", u32),
        ("n_tokens", u32),
        ("id", c_char_p),
    )


class KeyOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("n_media", u32),
        ("media", POINTER(Media)),
        ("salt", c_char_p),
        ("adapter", c_char_p),
        ("adapter_version", u64),
    )


class SeqOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("request_id", u64),
        ("tokens", POINTER(u32)),
        ("n_tokens", u32),
        ("max_tokens", u32),
        ("user", c_void_p),
        ("keys", POINTER(KeyOpts)),
        ("parent", u64),
        ("parent_tokens", u32),
        ("encoder_tokens", u32),
    )


class SeqInfo(Structure):
    _fields_ = (
        ("request_id", u64),
        ("user", c_void_p),
        ("tokens", POINTER(u32)),
        ("keys", c_void_p),
        ("n_tokens", u32),
        ("n_keys", u32),
        ("planned_tokens", u32),
        ("committed_tokens", u32),
        ("state", u32),
        ("row", u32),
        ("n_drafts", u32),
        ("load", u32),
    )


class RetainOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("first_token", u32),
        ("n_tokens", u32),
        ("level", u32),
        ("expiry_ms", u32),
    )


class SlotOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("external_tokens", u32),
        ("lookahead_tokens", u32),
        ("draft_tokens", u32),
        ("unused", u32),
    )


class Batch(Structure):
    _fields_ = (
        ("step", u64),
        ("entries", POINTER(Entry)),
        ("seqs", POINTER(u64)),
        ("copies", POINTER(Copy)),
        ("clears", POINTER(i32)),
        ("transfers", c_void_p),
        ("moves", c_void_p),
        ("n_entries", u32),
        ("n_tokens", u32),
        ("n_samples", u32),
        ("n_copies", u32),
        ("n_clears", u32),
        ("n_transfers", u32),
        ("n_moves", u32),
    )


class SchedOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("chunk_tokens", u32),
        ("lookahead_tokens", u32),
    )


class RequestOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("request_id", u64),
        ("tokens", POINTER(u32)),
        ("stop_tokens", POINTER(u32)),
        ("n_tokens", u32),
        ("n_stop_tokens", u32),
        ("output_tokens", u32),
        ("priority", i32),
        ("keys", POINTER(KeyOpts)),
        ("parent", u64),
        ("parent_tokens", u32),
        ("encoder_tokens", u32),
    )


class Output(Structure):
    _fields_ = (
        ("request_id", u64),
        ("token", u32),
        ("finish", u32),
        ("prompt_tokens", u32),
        ("hit_tokens", u32),
        ("unused", u64),
    )


class SchedStats(Structure):
    _fields_ = (
        ("preemptions", u64),
        ("waiting_tokens", u64),
        ("n_waiting", u32),
        ("n_running", u32),
    )


class TablesOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("flags", u32),
        ("id_bytes", u32),
        ("length_bytes", u32),
        ("pad_block", i32),
        ("pad_length", u32),
    )


class Tables(Structure):
    _fields_ = (
        ("query_offsets", c_void_p),
        ("key_offsets", c_void_p),
        ("lengths", c_void_p),
        ("dense", c_void_p),
        ("indptr", c_void_p),
        ("indices", c_void_p),
        ("last_lengths", c_void_p),
        ("id_bytes", u32),
        ("length_bytes", u32),
    )


class WorkerOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("spin_us", u32),
        ("device", c_char_p),
        ("cuda_context", c_void_p),
        ("tables", POINTER(TablesOpts)),
        ("numa", c_char_p),
        ("model_id", c_char_p),
    )


class WorkerInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("device", c_char_p),
        ("rank", u32),
        ("n_ranks", u32),
        ("upload_bytes", u64),
        ("warning", c_char_p),
        ("gpu", i32),
    )


class View(Structure):
    _fields_ = (
        ("table", c_void_p),
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("copies", c_void_p),
        ("clears", c_void_p),
        ("row_width", u32),
        ("block_tokens", u32),
        ("split", u32),
        ("n_blocks", u32),
        ("content", u32),
        ("cp_ranks", u32),
        ("cp_rank", u32),
        ("cp_interleave", u32),
    )


class RowEvent(Structure):
    _fields_ = (
        ("request_id", u64),
        ("row", u32),
        ("computed_tokens", u32),
        ("parent_row", u32),
        ("encoder_tokens", u32),
    )


class Step(Structure):
    _fields_ = (
        ("number", u64),
        ("entries", POINTER(Entry)),
        ("released", POINTER(RowEvent)),
        ("started", POINTER(RowEvent)),
        ("tables", c_void_p),
        ("payload", c_void_p),
        ("payload_bytes", c_size_t),
        ("copies", POINTER(Copy)),
        ("clears", POINTER(i32)),
        ("transfers", c_void_p),
        ("moves", c_void_p),
        ("n_entries", u32),
        ("n_tokens", u32),
        ("n_released", u32),
        ("n_started", u32),
        ("n_copies", u32),
        ("n_clears", u32),
        ("n_transfers", u32),
        ("n_moves", u32),
        ("is_fresh", u32),
        ("max_query_tokens", u32),
        ("max_key_tokens", u32),
    )


class Buffer(Structure):
    _fields_ = (
        ("address", c_void_p),
        ("page_bytes", u64),
    )


class Message(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("wants_reply", u32),
    )


class LaunchOpts(Structure):
    _fields_ = (
        ("size", u32),
        ("n_ranks", u32),
        ("name", c_char_p),
        ("rank_argv", POINTER(c_char_p)),
        ("leader_argv", POINTER(c_char_p)),
        ("grace_ms", u64),
        ("restarts", u64),
        ("relay_argv", POINTER(c_char_p)),
        ("first_rank", u32),
        ("group_ranks", u32),
    )


class Exit(Structure):
    _fields_ = (
        ("status", i32),
        ("signo", i32),
        ("rank", i32),
        ("pid", i32),
        ("overdue", i32),
        ("restarts", u32),
        ("has_remains", u32),
        ("has_stalled", u32),
    )


class RankReport(Structure):
    _fields_ = (
        ("phase", c_char_p),
        ("failure", c_char_p),
        ("step", u64),
        ("done", u64),
        ("failed_step", u64),
        ("age_ms", u64),
        ("pid", u32),
        ("is_alive", u32),
        ("restarts", u32),
        ("gpu_node", u32),
        ("staging_node", u32),
        ("tier_node", u32),
        ("cpus", c_char_p),
        ("warning", c_char_p),
        ("host", c_char_p),
        ("unused", u64 * 8),
    )


class GroupReport(Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("flags", u32),
        ("span_tokens", u32),
        ("block_tokens", u32),
        ("row_width", u32),
    )


class RowReport(Structure):
    _fields_ = (
        ("blocks", POINTER(i32)),
        ("request_id", u64),
        ("step", u64),
        ("row", u32),
        ("group", u32),
        ("state", u32),
        ("prompt_tokens", u32),
        ("hit_tokens", u32),
        ("n_blocks", u32),
    )


class BlockReport(Structure):
    _fields_ = (
        ("written_step", u64),
        ("released_at", u64),
        ("holds", u32),
        ("pins", u32),
        ("group", u32),
        ("has_key", u32),
    )


class MapCell(Structure):
    _fields_ = (
        ("active", u32),
        ("cached", u32),
        ("empty", u32),
    )


class Finding(Structure):
    _fields_ = (
        ("invariant", c_char_p),
        ("text", c_char_p),
    )


class Report(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("version", c_char_p),
        ("trouble", c_char_p),
        ("eviction", c_char_p),
        ("time_ms", u64),
        ("shm_bytes", u64),
        ("format", u32),
        ("flags", u32),
        ("health", u32),
        ("leader_pid", u32),
        ("leader_is_alive", u32),
        ("leader_restarts", u32),
        ("stall_ms", u32),
        ("recovery_ms", u32),
        ("published", u64),
        ("committed", u64),
        ("warning", c_char_p),
        ("node", u32),
        ("is_relayed", u32),
        ("pool", POINTER(PoolInfo)),
        ("epoch", u64),
        ("evictions", u64),
        ("admissions", u64),
        ("prompt_tokens", u64),
        ("hit_tokens", u64),
        ("readmissions", u64),
        ("loaded_tokens", u64),
        ("saved_blocks", u64),
        ("pauses", u64),
        ("active_blocks", u32),
        ("cached_blocks", u32),
        ("empty_blocks", u32),
        ("pinned_blocks", u32),
        ("min_free_blocks", u32),
        ("host_blocks", u32),
        ("used_rows", u32),
        ("open_transfers", u32),
        ("n_ranks", u32),
        ("n_groups", u32),
        ("n_cells", u32),
        ("n_rows", u32),
        ("n_blocks", u32),
        ("n_findings", u32),
        ("ranks", POINTER(RankReport)),
        ("groups", POINTER(GroupReport)),
        ("map", POINTER(MapCell)),
        ("rows", POINTER(RowReport)),
        ("blocks", POINTER(BlockReport)),
        ("findings", POINTER(Finding)),
        ("model_id", c_char_p),
        ("awaited", c_char_p),
        ("is_ready", u32),
        ("culprit", i32),
    )

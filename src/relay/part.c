/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/part.h"

#include "shm/erase.h"
#include "shm/liveness.h"
#include "src/base/error.h"
#include "src/relay/rank_state.h"

/* Only changes are sent, so both ends start from what the part of a new segment holds. */
void kvs_part_init(struct kvs_part *part)
{
    const struct kvs_rank_state unused = {
        .gpu_node = KVSHM_NO_NODE, .staging_node = KVSHM_NO_NODE, .tier_node = KVSHM_NO_NODE};

    *part = (struct kvs_part){.sent = unused, .received = unused};
}

/* ---- Sending ---- */

void kvs_part_probe(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r)
{
    part->is_alive = kvs_liveness_is_held(segment->sync_fd, r);
}

bool kvs_part_is_behind(const struct kvs_part *part, const struct kvs_segment *segment, uint32_t r)
{
    return kvs_rank_state_is_behind(&part->sent, kvs_segment_rank(segment, r));
}

/*
 * A rank takes its lock before it shows its first phase. If a rank of this host has a new phase but
 * no lock, the last probe may only have come too early.
 */
static void probe_if_new(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                         uint32_t phase)
{
    if (!part->is_alive && phase != KVS_PHASE_ABSENT && phase != part->sent.phase &&
        !*kvs_segment_rank(segment, r)->host)
        kvs_part_probe(part, segment, r);
}

static void write_state(struct kvs_part *part, struct kvs_rank_state *now, uint32_t r,
                        struct kvs_writer *writer)
{
    now->is_alive = part->is_alive;

    uint32_t changed = kvs_fields_compare(&kvs_rank_state_fields, now, &part->sent);
    if (!changed)
        return;
    kvs_writer_record(writer, KVS_RECORD_RANK, r);
    kvs_writer_put_changes(writer, &kvs_rank_state_fields, now, changed);
    part->sent = *now;
}

static struct kvs_reply *reply_of(const struct kvs_segment *segment, uint32_t r,
                                  uint32_t ring_entry)
{
    return kvs_layout_reply(&segment->params, kvs_segment_rank(segment, r), ring_entry);
}

static void write_reply(const struct kvs_segment *segment, uint32_t r, uint32_t ring_entry,
                        struct kvs_writer *writer)
{
    const struct kvs_reply *reply = reply_of(segment, r, ring_entry);
    struct kvs_reply_head head = {.ring_entry = ring_entry};

    head.failed_step = atomic_load(&reply->failed_step); /* first, since it announces the text */
    head.bytes = kvs_min(atomic_load(&reply->bytes), kvs_layout_reply_room(&segment->params));
    kvs_writer_record(writer, KVS_RECORD_REPLY, r);
    kvs_writer_put_structs(writer, &kvs_reply_head_fields, &head, 1);
    kvs_writer_put(writer, reply->data, head.bytes);
}

/* The replies of newly finished steps, and the text of a failed step that is not finished yet. */
static void write_step_replies(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                               uint64_t done, struct kvs_writer *writer)
{
    uint64_t first = part->sent.done + 1;

    for (uint64_t step = first; step < first + segment->params.steps_in_flight; step++) {
        uint32_t ring_entry = kvs_segment_ring_entry(segment, step);
        uint64_t failed_step = atomic_load(&reply_of(segment, r, ring_entry)->failed_step);

        if (step <= done || failed_step != part->sent_failures[ring_entry])
            write_reply(segment, r, ring_entry, writer);
        if (step <= done)
            kvs_erase_reply(segment, r, ring_entry);
        part->sent_failures[ring_entry] = failed_step;
    }
}

static void write_reports(const struct kvs_rank *rank, uint32_t r, uint64_t first, uint64_t end,
                          struct kvs_writer *writer)
{
    kvs_writer_record(writer, KVS_RECORD_REPORTS, r);
    for (uint64_t i = first; i < kvs_min64(end, first + KVSHM_MAX_TRANSFERS); i++)
        kvs_writer_put_structs(writer, &kvs_report_fields, &rank->reports[i % KVSHM_MAX_TRANSFERS],
                               1);
}

/* The state is loaded first and sent last, since its counters announce the other records. */
void kvs_part_write(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                    struct kvs_writer *writer)
{
    const struct kvs_rank *rank = kvs_segment_rank(segment, r);
    uint32_t message_entry = segment->params.steps_in_flight;
    struct kvs_rank_state now;

    kvs_rank_state_load_progress(&now, rank);
    kvs_rank_state_load_outline(&now, rank);
    probe_if_new(part, segment, r, now.phase);

    write_step_replies(part, segment, r, now.done, writer);
    if (now.answered != part->sent.answered) {
        write_reply(segment, r, message_entry, writer);
        kvs_erase_reply(segment, r, message_entry);
    }
    if (now.n_reports > part->sent.n_reports)
        write_reports(rank, r, part->sent.n_reports, now.n_reports, writer);
    write_state(part, &now, r, writer);
}

void kvs_part_write_outline(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                            struct kvs_writer *writer)
{
    struct kvs_rank_state now = {0};

    kvs_rank_state_load_outline(&now, kvs_segment_rank(segment, r));
    if (now.phase != KVS_PHASE_ABSENT && now.phase != KVS_PHASE_DETACHED)
        now.phase = KVS_PHASE_REMOTE;
    probe_if_new(part, segment, r, now.phase);
    write_state(part, &now, r, writer);
}

/* ---- Receiving ---- */

static bool read_reply(const struct kvs_segment *segment, uint32_t r, struct kvs_reader *content)
{
    const struct kvs_params *params = &segment->params;
    struct kvs_reply_head head;

    if (!kvs_reader_get_structs(content, &kvs_reply_head_fields, &head, 1) ||
        head.ring_entry > params->steps_in_flight || head.bytes > kvs_layout_reply_room(params))
        return false;

    struct kvs_reply *reply = reply_of(segment, r, head.ring_entry);
    if (!kvs_reader_get(content, reply->data, head.bytes))
        return false;
    atomic_store(&reply->bytes, head.bytes);
    atomic_store(&reply->failed_step, head.failed_step);
    return true;
}

static bool read_reports(struct kvs_rank *rank, struct kvs_reader *content)
{
    for (uint64_t i = atomic_load(&rank->n_reports); content->left; i++)
        if (!kvs_reader_get_structs(content, &kvs_report_fields,
                                    &rank->reports[i % KVSHM_MAX_TRANSFERS], 1))
            return false;
    return true;
}

/* As a real rank does, take the lock before the first store, and give it up after the last. */
static enum kvshm_status read_state(struct kvs_part *part, const struct kvs_segment *segment,
                                    uint32_t r, struct kvs_reader *content, uint64_t skew_ns)
{
    struct kvs_rank_state now = part->received;

    if (!kvs_reader_get_changes(content, &kvs_rank_state_fields, &now) || content->left)
        return KVSHM_CORRUPT;
    if (now.is_alive && !part->is_alive && kvs_liveness_lock(segment->sync_fd, r) != 0)
        return KVS_FAIL(KVSHM_BUSY, "a process of this host is rank %u as well", r);
    kvs_rank_state_store(kvs_segment_rank(segment, r), &now, &part->received, skew_ns);
    if (part->is_alive && !now.is_alive)
        kvs_liveness_unlock(segment->sync_fd, r);
    part->is_alive = now.is_alive;
    part->received = now;
    return KVSHM_OK;
}

enum kvshm_status kvs_part_read(struct kvs_part *part, const struct kvs_segment *segment,
                                const struct kvs_record *record, struct kvs_reader *content,
                                uint64_t skew_ns)
{
    uint32_t r = record->index;

    switch (record->type) {
    case KVS_RECORD_RANK:
        return read_state(part, segment, r, content, skew_ns);
    case KVS_RECORD_REPLY:
        return read_reply(segment, r, content) ? KVSHM_OK : KVSHM_CORRUPT;
    case KVS_RECORD_REPORTS:
        return read_reports(kvs_segment_rank(segment, r), content) ? KVSHM_OK : KVSHM_CORRUPT;
    default:
        return KVSHM_CORRUPT;
    }
}

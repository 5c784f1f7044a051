/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/feed.h"

#include <string.h>

#include "shm/frame_check.h"
#include "shm/limits.h"
#include "shm/mailbox.h"
#include "shm/segment_leader.h"
#include "shm/segment_rank.h"
#include "shm/table_versions.h"
#include "src/base/clock.h"

enum {
    N_ARRAYS = 12
};

/* The arrays of a frame that travel as they are: public structs, block ids and bytes. */
struct frame_arrays {
    struct {
        void *start;
        uint64_t bytes;
    } list[N_ARRAYS];
};

static struct frame_arrays arrays_of(const struct kvs_frame *frame)
{
    const struct kvs_frame_head *head = frame->head;

    return (struct frame_arrays){{
        {frame->entries, head->n_entries * sizeof(*frame->entries)},
        {frame->released, head->n_released * sizeof(*frame->released)},
        {frame->started, head->n_started * sizeof(*frame->started)},
        {frame->finished, head->n_finished * sizeof(*frame->finished)},
        {frame->data_sizes, head->n_started * sizeof(*frame->data_sizes)},
        {frame->data, head->data_bytes},
        {frame->copies, head->n_copies * sizeof(*frame->copies)},
        {frame->clears, head->n_clears * sizeof(*frame->clears)},
        {frame->transfers, head->n_transfers * sizeof(*frame->transfers)},
        {frame->moves, head->n_moves * sizeof(*frame->moves)},
        {frame->model_id, head->model_id_bytes},
        {frame->payload, head->payload_bytes},
    }};
}

/* ---- On the hub ---- */

/*
 * A rank that sees a message assumes that the steps before it are published, and the other way
 * round. So `published` and `message_head` must be read as of one moment.
 */
static struct kvs_counters load_counters(const struct kvs_header *header)
{
    struct kvs_counters now = {.closed = atomic_load(&header->closed)};

    now.aborted = atomic_load(&header->aborted);
    now.committed = atomic_load(&header->committed);
    do {
        now.published = atomic_load(&header->published);
        now.message_head = atomic_load(&header->message_head);
    } while (now.published != atomic_load(&header->published));
    now.reserved = atomic_load(&header->reserved);
    return now;
}

/* No rank waits for `committed`, so a change of that alone is not worth a message. */
static bool has_moved(const struct kvs_counters *now, const struct kvs_counters *sent)
{
    return now->published != sent->published || now->message_head != sent->message_head ||
           now->aborted != sent->aborted || now->reserved != sent->reserved ||
           now->closed != sent->closed;
}

bool kvs_feed_is_behind(const struct kvs_feed *feed, const struct kvs_segment *segment)
{
    const struct kvs_counters now = load_counters(segment->header);

    return has_moved(&now, &feed->position);
}

static enum kvshm_status write_shape(struct kvs_segment *segment, struct kvs_writer *writer)
{
    const struct kvs_shape *shape = &segment->shape;
    enum kvshm_status status = kvs_segment_map_ring(segment);

    if (status)
        return status;
    kvs_writer_record(writer, KVS_RECORD_SHAPE, 0);
    kvs_writer_put_structs(writer, &kvs_shape_fields, shape, 1);
    kvs_writer_put_structs(writer, &kvs_group_shape_fields, shape->groups, shape->pool.n_groups);
    return KVSHM_OK;
}

/* An edit's ids follow the range that its row shows, if that is folded. */
static void write_ids(const struct kvs_group_shape *group, int32_t *table,
                      const struct kvs_edit *edit, struct kvs_writer *writer)
{
    struct kvs_cells cells = kvs_edit_ids(group, table, edit);

    if (group->fold_cells)
        kvs_writer_put(writer, &kvs_folded_row(table, group->fold_cells, edit->row)->shown,
                       sizeof(cells));
    for (uint32_t n; (n = kvs_version_run(group, cells)); cells.start += n)
        kvs_writer_put(writer, kvs_version_cell(group, table, edit->row, cells.start),
                       n * sizeof(*table));
}

static enum kvshm_status write_frame(const struct kvs_segment *segment, uint64_t step,
                                     struct kvs_writer *writer)
{
    const struct kvs_frame *frame = &segment->frames[kvs_segment_ring_entry(segment, step)];
    struct kvs_frame_sums sums;

    if (kvs_frame_check(frame, &segment->params, &segment->shape, step, &sums))
        return KVSHM_CORRUPT;

    const struct frame_arrays arrays = arrays_of(frame);
    const struct kvs_edit *edits = frame->edits;
    uint32_t n_edits = frame->head->n_edits;
    kvs_writer_record(writer, KVS_RECORD_FRAME, 0);
    kvs_writer_put_structs(writer, &kvs_frame_head_fields, frame->head, 1);
    for (size_t i = 0; i < N_ARRAYS; i++)
        kvs_writer_put(writer, arrays.list[i].start, arrays.list[i].bytes);
    kvs_writer_put_structs(writer, &kvs_edit_fields, edits, n_edits);
    for (const struct kvs_edit *edit = edits; edit < edits + n_edits; edit++)
        write_ids(&segment->shape.groups[edit->group], frame->tables[edit->group], edit, writer);
    return KVSHM_OK;
}

static enum kvshm_status write_pieces(const struct kvs_segment *segment, uint64_t position,
                                      uint64_t end, struct kvs_writer *writer)
{
    struct kvs_piece piece;

    for (; position < end; position += sizeof(piece) + piece.piece_bytes) {
        if (kvs_mailbox_peek(segment, position, end, &piece))
            return KVSHM_CORRUPT;
        kvs_writer_record(writer, KVS_RECORD_PIECE, 0);
        kvs_writer_put_structs(writer, &kvs_piece_fields, &piece, 1);

        void *bytes = kvs_writer_reserve(writer, piece.piece_bytes);
        if (bytes)
            kvs_mailbox_read(segment, position + sizeof(piece), bytes, piece.piece_bytes);
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_feed_write(struct kvs_feed *feed, struct kvs_segment *segment,
                                 struct kvs_writer *writer)
{
    const struct kvs_counters now = load_counters(segment->header);
    struct kvs_counters *sent = &feed->position;
    enum kvshm_status status = KVSHM_OK;

    if (!has_moved(&now, sent))
        return KVSHM_OK;
    if (now.reserved && !sent->reserved)
        status = write_shape(segment, writer);
    for (uint64_t step = sent->published + 1; !status && step <= now.published; step++)
        status = write_frame(segment, step, writer);
    if (!status)
        status = write_pieces(segment, sent->message_head, now.message_head, writer);
    kvs_writer_record(writer, KVS_RECORD_COUNTERS, 0);
    kvs_writer_put_structs(writer, &kvs_counters_fields, &now, 1);
    *sent = now;
    return status;
}

/* ---- On the other hosts ---- */

/* This host's pool has the step ring only: no events, and no cache. */
static enum kvshm_status read_shape(struct kvs_counters *received, struct kvs_segment *segment,
                                    struct kvs_reader *content)
{
    struct kvs_shape shape = {0};

    if (received->reserved || !kvs_reader_get_structs(content, &kvs_shape_fields, &shape, 1) ||
        shape.pool.n_groups > KVSHM_MAX_GROUPS ||
        !kvs_reader_get_structs(content, &kvs_group_shape_fields, shape.groups,
                                shape.pool.n_groups) ||
        kvs_shape_check(&shape, &segment->params))
        return KVSHM_CORRUPT;
    received->reserved = 1;
    return kvs_segment_add_pool(segment, &shape, 0);
}

/*
 * The tables in this step's ring entry are steps_in_flight steps old. The frames in the other
 * entries name the cells that have changed since, and the previous step's tables have their values.
 */
static void catch_up_tables(const struct kvs_segment *segment, uint64_t step)
{
    const struct kvs_frame *into = &segment->frames[kvs_segment_ring_entry(segment, step)];
    const struct kvs_frame *last = &segment->frames[kvs_segment_ring_entry(segment, step - 1)];

    for (const struct kvs_frame *frame = segment->frames;
         frame < segment->frames + segment->params.steps_in_flight; frame++)
        for (const struct kvs_edit *e = frame->edits;
             frame != into && e < frame->edits + frame->head->n_edits; e++)
            kvs_edit_copy(&segment->shape.groups[e->group], into->tables[e->group],
                          last->tables[e->group], e);
}

/* A folded row ends where its ids do, so only a whole one needs the edit's nulls. */
static bool read_ids(const struct kvs_group_shape *group, int32_t *table,
                     const struct kvs_edit *edit, struct kvs_reader *content)
{
    if (!group->fold_cells)
        memset(kvs_version_cell(group, table, edit->row, edit->start + edit->n_ids), 0,
               (edit->n_cells - edit->n_ids) * sizeof(*table));
    else if (!kvs_reader_get(content, &kvs_folded_row(table, group->fold_cells, edit->row)->shown,
                             sizeof(struct kvs_cells)))
        return false;

    struct kvs_cells cells = kvs_edit_ids(group, table, edit);
    for (uint32_t n; (n = kvs_version_run(group, cells)); cells.start += n)
        if (!kvs_reader_get(content, kvs_version_cell(group, table, edit->row, cells.start),
                            n * sizeof(*table)))
            return false;
    return true;
}

static bool read_frame(struct kvs_counters *received, const struct kvs_segment *segment,
                       struct kvs_reader *content)
{
    uint64_t step = ++received->published;
    uint32_t ring_entry = kvs_segment_ring_entry(segment, step);
    const struct kvs_frame *frame = &segment->frames[ring_entry];
    struct kvs_frame_sums sums;

    if (!received->reserved ||
        !kvs_reader_get_structs(content, &kvs_frame_head_fields, frame->head, 1) ||
        !kvs_frame_counts_fit(frame->head, &segment->params, &segment->shape))
        return false;

    const struct frame_arrays arrays = arrays_of(frame);
    for (size_t i = 0; i < N_ARRAYS; i++)
        if (!kvs_reader_get(content, arrays.list[i].start, arrays.list[i].bytes))
            return false;
    if (!kvs_reader_get_structs(content, &kvs_edit_fields, frame->edits, frame->head->n_edits) ||
        kvs_frame_check(frame, &segment->params, &segment->shape, step, &sums))
        return false;

    catch_up_tables(segment, step);
    for (const struct kvs_edit *e = frame->edits; e < frame->edits + frame->head->n_edits; e++)
        if (!read_ids(&segment->shape.groups[e->group], frame->tables[e->group], e, content))
            return false;
    atomic_store(&segment->header->published_ns[ring_entry], kvs_now_ns());
    return true;
}

static bool read_piece(struct kvs_counters *received, const struct kvs_segment *segment,
                       struct kvs_reader *content)
{
    uint64_t position = received->message_head;
    struct kvs_piece piece;

    if (!kvs_reader_get_structs(content, &kvs_piece_fields, &piece, 1) ||
        piece.piece_bytes > content->left ||
        sizeof(piece) + piece.piece_bytes > segment->params.message_bytes)
        return false;
    kvs_mailbox_write(segment, position, &piece, sizeof(piece));
    kvs_mailbox_write(segment, position + sizeof(piece), content->at, piece.piece_bytes);
    received->message_head += sizeof(piece) + piece.piece_bytes;
    atomic_store(&segment->header->mailed_ns, kvs_now_ns());
    return true;
}

/* The counters must announce exactly the records that have come. */
static bool read_counters(struct kvs_counters *received, struct kvs_header *header,
                          struct kvs_reader *content)
{
    struct kvs_counters now;

    if (!kvs_reader_get_structs(content, &kvs_counters_fields, &now, 1) ||
        now.published != received->published || now.message_head != received->message_head ||
        now.reserved != received->reserved)
        return false;
    *received = now;
    atomic_store(&header->reserved, now.reserved);
    /* A rank that sees a step must see the messages before it, so those are announced first. */
    atomic_store(&header->message_head, now.message_head);
    atomic_store(&header->published, now.published);
    atomic_store(&header->committed, now.committed);
    atomic_store(&header->aborted, now.aborted);
    atomic_store(&header->closed, now.closed);
    return true;
}

enum kvshm_status kvs_feed_read(struct kvs_feed *feed, struct kvs_segment *segment,
                                enum kvs_record_type type, struct kvs_reader *content)
{
    struct kvs_counters *received = &feed->position;

    switch (type) {
    case KVS_RECORD_SHAPE:
        return read_shape(received, segment, content);
    case KVS_RECORD_FRAME:
        return read_frame(received, segment, content) ? KVSHM_OK : KVSHM_CORRUPT;
    case KVS_RECORD_PIECE:
        return read_piece(received, segment, content) ? KVSHM_OK : KVSHM_CORRUPT;
    case KVS_RECORD_COUNTERS:
        return read_counters(received, segment->header, content) ? KVSHM_OK : KVSHM_CORRUPT;
    default:
        return KVSHM_CORRUPT;
    }
}

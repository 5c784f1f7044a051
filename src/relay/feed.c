/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/feed.h"

#include <string.h>

#include "shm/frame_check.h"
#include "shm/limits.h"
#include "shm/mailbox.h"
#include "shm/segment_leader.h"
#include "shm/segment_rank.h"
#include "src/base/clock.h"

struct span {
    void *start;
    uint64_t bytes;
};

enum {
    N_SPANS = 10,
    MAIL_RECORD_BYTES = 4096
};

static void list_spans(const struct kvs_frame *frame, struct span spans[N_SPANS])
{
    const struct kvs_frame_head *head = frame->head;
    const struct span all[N_SPANS] = {
        {frame->entries, head->n_entries * sizeof(*frame->entries)},
        {frame->released, head->n_released * sizeof(*frame->released)},
        {frame->started, head->n_started * sizeof(*frame->started)},
        {frame->edits, head->n_edits * sizeof(*frame->edits)},
        {frame->copies, head->n_copies * sizeof(*frame->copies)},
        {frame->clears, head->n_clears * sizeof(*frame->clears)},
        {frame->transfers, head->n_transfers * sizeof(*frame->transfers)},
        {frame->moves, head->n_moves * sizeof(*frame->moves)},
        {frame->model_id, head->model_id_bytes},
        {frame->payload, head->payload_bytes},
    };

    memcpy(spans, all, sizeof(all));
}

static int32_t *cells_of(const struct kvs_segment *segment, const struct kvs_frame *frame,
                         const struct kvs_edit *edit)
{
    return frame->tables[edit->group] +
           (size_t)edit->row * segment->shape.groups[edit->group].row_width + edit->start;
}

/* A rank that sees a message takes the steps before it as published, so these must be of one
 * moment. */
static struct kvs_feed look(const struct kvs_header *header)
{
    struct kvs_feed now = {.closed = atomic_load(&header->closed)};

    now.aborted = atomic_load(&header->aborted);
    now.committed = atomic_load(&header->committed);
    do {
        now.published = atomic_load(&header->published);
        now.message_head = atomic_load(&header->message_head);
    } while (now.published != atomic_load(&header->published));
    now.reserved = atomic_load(&header->reserved);
    return now;
}

/* `committed` only rides along, for inspectors. */
static bool differs(struct kvs_feed now, const struct kvs_feed *feed)
{
    now.committed = feed->committed;
    return memcmp(&now, feed, sizeof(now)) != 0;
}

bool kvs_feed_has_news(const struct kvs_feed *feed, const struct kvs_segment *segment)
{
    return differs(look(segment->header), feed);
}

static enum kvshm_status write_frame(const struct kvs_segment *segment, uint64_t step,
                                     struct kvs_writer *writer)
{
    const struct kvs_frame *frame = &segment->frames[kvs_segment_ring_entry(segment, step)];
    struct span spans[N_SPANS];
    struct kvs_frame_sums sums;

    if (kvs_frame_check(frame, &segment->params, &segment->shape, step, &sums))
        return KVSHM_CORRUPT;
    kvs_writer_record(writer, KVS_RECORD_FRAME, 0);
    kvs_writer_put(writer, frame->head, sizeof(*frame->head));
    list_spans(frame, spans);
    for (size_t i = 0; i < N_SPANS; i++)
        kvs_writer_put(writer, spans[i].start, spans[i].bytes);
    for (const struct kvs_edit *edit = frame->edits; edit < frame->edits + frame->head->n_edits;
         edit++)
        kvs_writer_put(writer, cells_of(segment, frame, edit), edit->n_ids * sizeof(int32_t));
    return KVSHM_OK;
}

static void write_mail(const struct kvs_segment *segment, uint64_t position, uint64_t end,
                       struct kvs_writer *writer)
{
    char buffer[MAIL_RECORD_BYTES];

    for (size_t bytes; position < end; position += bytes) {
        bytes = kvs_min64(end - position, sizeof(buffer));
        kvs_mailbox_read(segment, position, buffer, bytes);
        kvs_writer_record(writer, KVS_RECORD_MAIL, 0);
        kvs_writer_put(writer, &(uint32_t){(uint32_t)bytes}, sizeof(uint32_t));
        kvs_writer_put(writer, buffer, bytes);
    }
}

enum kvshm_status kvs_feed_write(struct kvs_feed *feed, struct kvs_segment *segment,
                                 struct kvs_writer *writer)
{
    const struct kvs_feed now = look(segment->header);
    enum kvshm_status status = KVSHM_OK;

    if (!differs(now, feed))
        return KVSHM_OK;
    if (now.reserved && !feed->reserved && !(status = kvs_segment_map_ring(segment))) {
        kvs_writer_record(writer, KVS_RECORD_SHAPE, 0);
        kvs_writer_put(writer, &segment->shape, sizeof(segment->shape));
    }
    for (uint64_t step = feed->published + 1; !status && step <= now.published; step++)
        status = write_frame(segment, step, writer);
    write_mail(segment, feed->message_head, now.message_head, writer);
    kvs_writer_record(writer, KVS_RECORD_COUNTERS, 0);
    kvs_writer_put(writer, &now, sizeof(now));
    *feed = now;
    return status;
}

static enum kvshm_status read_shape(struct kvs_feed *feed, struct kvs_segment *segment,
                                    struct kvs_reader *content)
{
    struct kvs_shape shape;

    if (feed->reserved || !kvs_reader_get(content, &shape, sizeof(shape)) ||
        kvs_shape_check(&shape))
        return KVSHM_CORRUPT;
    shape.events = (struct kvs_event_shape){0};
    feed->reserved = 1;
    return kvs_segment_add_pool(segment, &shape, 0);
}

/* The slot's tables have missed the edits of the other slots' frames. The last step's have them. */
static void catch_up(const struct kvs_segment *segment, uint64_t step)
{
    const struct kvs_frame *into = &segment->frames[kvs_segment_ring_entry(segment, step)];
    const struct kvs_frame *last = &segment->frames[kvs_segment_ring_entry(segment, step - 1)];

    for (const struct kvs_frame *frame = segment->frames;
         frame < segment->frames + segment->params.steps_in_flight; frame++)
        for (uint32_t i = 0; frame != into && i < frame->head->n_edits; i++)
            memcpy(cells_of(segment, into, &frame->edits[i]),
                   cells_of(segment, last, &frame->edits[i]),
                   frame->edits[i].n_cells * sizeof(int32_t));
}

static bool read_frame(struct kvs_feed *feed, const struct kvs_segment *segment,
                       struct kvs_reader *content)
{
    uint64_t step = ++feed->published;
    uint32_t ring_entry = kvs_segment_ring_entry(segment, step);
    const struct kvs_frame *frame = &segment->frames[ring_entry];
    struct span spans[N_SPANS];
    struct kvs_frame_sums sums;

    if (!feed->reserved || !kvs_reader_get(content, frame->head, sizeof(*frame->head)) ||
        !kvs_frame_counts_fit(frame->head, &segment->params, &segment->shape))
        return false;
    list_spans(frame, spans);
    for (size_t i = 0; i < N_SPANS; i++)
        if (!kvs_reader_get(content, spans[i].start, spans[i].bytes))
            return false;
    if (kvs_frame_check(frame, &segment->params, &segment->shape, step, &sums))
        return false;

    catch_up(segment, step);
    for (const struct kvs_edit *edit = frame->edits; edit < frame->edits + frame->head->n_edits;
         edit++) {
        int32_t *cells = cells_of(segment, frame, edit);

        if (!kvs_reader_get(content, cells, edit->n_ids * sizeof(*cells)))
            return false;
        memset(cells + edit->n_ids, 0, (edit->n_cells - edit->n_ids) * sizeof(*cells));
    }
    atomic_store(&segment->header->published_ns[ring_entry], kvs_now_ns());
    return true;
}

static bool read_mail(struct kvs_feed *feed, const struct kvs_segment *segment,
                      struct kvs_reader *content)
{
    uint32_t bytes;

    if (!kvs_reader_get(content, &bytes, sizeof(bytes)) || bytes > content->left ||
        bytes > segment->params.message_bytes)
        return false;
    kvs_mailbox_write(segment, feed->message_head, content->at, bytes);
    feed->message_head += bytes;
    atomic_store(&segment->header->mailed_ns, kvs_now_ns());
    return true;
}

/* All the data is in place. Whoever sees a step must see the messages before it, so they go first.
 */
static bool read_counters(struct kvs_feed *feed, struct kvs_header *header,
                          struct kvs_reader *content)
{
    struct kvs_feed now;

    if (!kvs_reader_get(content, &now, sizeof(now)) || now.published != feed->published ||
        now.message_head != feed->message_head || now.reserved != feed->reserved)
        return false;
    *feed = now;
    atomic_store(&header->reserved, now.reserved);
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
    if (type == KVS_RECORD_SHAPE)
        return read_shape(feed, segment, content);

    bool is_sound = type == KVS_RECORD_FRAME  ? read_frame(feed, segment, content)
                    : type == KVS_RECORD_MAIL ? read_mail(feed, segment, content)
                                              : type == KVS_RECORD_COUNTERS &&
                                                    read_counters(feed, segment->header, content);
    return is_sound ? KVSHM_OK : KVSHM_CORRUPT;
}

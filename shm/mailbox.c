/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/mailbox.h"

#include <string.h>

#include "src/base/error.h"

/* A span of the stream is at most two runs: one up to the ring's end, one from its start. */
struct span {
    char *ring;
    size_t offset;
    size_t first_bytes;
};

static struct span span_at(const struct kvs_segment *segment, uint64_t position, size_t bytes)
{
    size_t offset = position % segment->params.message_bytes;

    return (struct span){segment->control.start + KVS_REGION_BYTES, offset,
                         kvs_min64(bytes, segment->params.message_bytes - offset)};
}

void kvs_mailbox_write(const struct kvs_segment *segment, uint64_t position, const void *from,
                       size_t bytes)
{
    struct span span = span_at(segment, position, bytes);

    memcpy(span.ring + span.offset, from, span.first_bytes);
    memcpy(span.ring, (const char *)from + span.first_bytes, bytes - span.first_bytes);
}

void kvs_mailbox_read(const struct kvs_segment *segment, uint64_t position, void *to, size_t bytes)
{
    struct span span = span_at(segment, position, bytes);

    memcpy(to, span.ring + span.offset, span.first_bytes);
    memcpy((char *)to + span.first_bytes, span.ring, bytes - span.first_bytes);
}

void kvs_mailbox_erase(const struct kvs_segment *segment, uint64_t position, size_t bytes)
{
    struct span span = span_at(segment, position, bytes);

    memset(span.ring + span.offset, 0, span.first_bytes);
    memset(span.ring, 0, bytes - span.first_bytes);
}

enum kvshm_status kvs_mailbox_peek(const struct kvs_segment *segment, uint64_t tail, uint64_t head,
                                   struct kvs_piece *piece)
{
    kvs_mailbox_read(segment, tail, piece, sizeof(*piece));
    if (head - tail > segment->params.message_bytes ||
        sizeof(*piece) + piece->piece_bytes > head - tail ||
        piece->message_bytes > KVSHM_MAX_BYTES ||
        (uint64_t)piece->offset + piece->piece_bytes > piece->message_bytes)
        return KVS_FAIL(KVSHM_CORRUPT, "the message at byte %" PRIu64 " is out of bounds", tail);
    return KVSHM_OK;
}

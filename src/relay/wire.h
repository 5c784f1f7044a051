/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What relays send each other. A message is its sender's clock and then records, all in the
 * sender's byte order and padded to 4 bytes. One with no records is a heartbeat.
 */
#ifndef KVS_RELAY_WIRE_H
#define KVS_RELAY_WIRE_H

#include <stdbool.h>

#include <kvshm/types.h>

enum kvs_record_type {
    /* From the leader's host. */
    KVS_RECORD_GROUP, /* struct kvs_params; the index is KVS_FORMAT */
    KVS_RECORD_SHAPE,
    KVS_RECORD_FRAME,
    KVS_RECORD_MAIL,
    KVS_RECORD_COUNTERS,
    /* To it. The index is a rank. */
    KVS_RECORD_REPLY,
    KVS_RECORD_REPORTS,
    KVS_RECORD_BYE,
    /* Either way. */
    KVS_RECORD_PART,
    KVS_RECORD_END /* a text; the index says whether the sender was told to stop */
};

struct kvs_record {
    uint16_t type;
    uint16_t index;
    uint32_t bytes; /* that follow */
};

struct kvs_writer {
    char *data;
    size_t bytes;
    size_t room;
    size_t record_at;
    bool has_failed; /* out of memory, or past the 2 GiB that a message can have */
};

/* Begin a message. */
void kvs_writer_reset(struct kvs_writer *writer);

/* Begin a record, which has all that is put from now until the next. */
void kvs_writer_record(struct kvs_writer *writer, enum kvs_record_type type, uint32_t index);
void kvs_writer_put(struct kvs_writer *writer, const void *data, size_t bytes);

static inline bool kvs_writer_is_empty(const struct kvs_writer *writer)
{
    return writer->bytes <= sizeof(uint64_t);
}

struct kvs_reader {
    const char *at;
    size_t left;
};

/* Takes what one put has written. False if there is less. */
bool kvs_reader_get(struct kvs_reader *reader, void *to, size_t bytes);

/* Takes the next record, and gives a reader for its content. */
bool kvs_reader_record(struct kvs_reader *reader, struct kvs_record *record,
                       struct kvs_reader *content);

#endif

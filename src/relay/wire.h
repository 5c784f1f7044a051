/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Building and parsing the messages that relays send each other. A message is its sender's clock
 * and then any number of records; one with no records is a heartbeat. Everything is in the sender's
 * byte order, and padded to 4 bytes. records.h says which records there are and what they hold.
 */
#ifndef KVS_RELAY_WIRE_H
#define KVS_RELAY_WIRE_H

#include <stdbool.h>

#include <kvshm/types.h>

struct kvs_record {
    uint16_t type;  /* enum kvs_record_type */
    uint16_t index; /* its meaning depends on the type */
    uint32_t bytes; /* of the content, which follows */
};

/* One member of a struct. Its size is a multiple of 4. */
struct kvs_field {
    uint32_t offset;
    uint32_t bytes;
};

/* A struct on the wire: these members in this order, wherever the struct has them in memory. */
struct kvs_fields {
    const struct kvs_field *list;
    uint32_t count;
    uint32_t struct_bytes;
};

/* The fields in which two structs differ: bit i stands for field i, of at most 32. */
uint32_t kvs_fields_compare(const struct kvs_fields *fields, const void *a, const void *b);

/* A writer starts as all zeros. Its calls cannot fail; check has_failed before sending. */
struct kvs_writer {
    char *data; /* for the caller to free */
    size_t bytes;
    size_t room;
    size_t record_at;
    bool has_failed; /* out of memory, or past the 2 GiB that a message can have */
};

/* Begin a message. */
void kvs_writer_reset(struct kvs_writer *writer);

/* Begin a record. Its content is all that is put from now until the next record. */
void kvs_writer_record(struct kvs_writer *writer, uint32_t type, uint32_t index);

/* Add `bytes` for the caller to fill at once. NULL if the writer has failed. */
void *kvs_writer_reserve(struct kvs_writer *writer, size_t bytes);

void kvs_writer_put(struct kvs_writer *writer, const void *data, size_t bytes);

/* Put an array of structs, field by field. */
void kvs_writer_put_structs(struct kvs_writer *writer, const struct kvs_fields *fields,
                            const void *structs, size_t count);

/* Put `changed`, a result of kvs_fields_compare(), and then those fields of one struct. */
void kvs_writer_put_changes(struct kvs_writer *writer, const struct kvs_fields *fields,
                            const void *from, uint32_t changed);

static inline bool kvs_writer_is_empty(const struct kvs_writer *writer)
{
    return writer->bytes <= sizeof(uint64_t);
}

struct kvs_reader {
    const char *at;
    size_t left;
};

/* Take the next record, and give a reader for its content. False if the message is cut short. */
bool kvs_reader_record(struct kvs_reader *reader, struct kvs_record *record,
                       struct kvs_reader *content);

/* Each takes what one call of the matching put has written. False if there is less than that. */
bool kvs_reader_get(struct kvs_reader *reader, void *to, size_t bytes);
bool kvs_reader_get_structs(struct kvs_reader *reader, const struct kvs_fields *fields,
                            void *structs, size_t count);
bool kvs_reader_get_changes(struct kvs_reader *reader, const struct kvs_fields *fields, void *to);

#endif

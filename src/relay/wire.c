/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/wire.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/clock.h"

enum {
    ALIGN_BYTES = 4
};

/* Most fields are numbers, and with a constant size the compiler needs no call for those. */
static void copy_field(void *to, const void *from, uint32_t bytes)
{
    if (bytes == sizeof(uint32_t))
        memcpy(to, from, sizeof(uint32_t));
    else if (bytes == sizeof(uint64_t))
        memcpy(to, from, sizeof(uint64_t));
    else
        memcpy(to, from, bytes);
}

static size_t wire_bytes(const struct kvs_fields *fields)
{
    size_t bytes = 0;

    for (uint32_t i = 0; i < fields->count; i++)
        bytes += fields->list[i].bytes;
    return bytes;
}

uint32_t kvs_fields_compare(const struct kvs_fields *fields, const void *a, const void *b)
{
    uint32_t changed = 0;

    for (uint32_t i = 0; i < fields->count; i++) {
        const struct kvs_field field = fields->list[i];

        if (memcmp((const char *)a + field.offset, (const char *)b + field.offset, field.bytes) !=
            0)
            changed |= 1U << i;
    }
    return changed;
}

/* Lengthen the message, with its padding zeroed. NULL if the writer has failed. */
static char *extend(struct kvs_writer *writer, size_t bytes)
{
    size_t start = writer->bytes;
    size_t end = start + kvs_round_up(bytes, ALIGN_BYTES);

    if (end > writer->room && !writer->has_failed) {
        char *grown = end <= INT32_MAX ? realloc(writer->data, end + end / 2) : NULL;

        writer->has_failed = !grown;
        writer->data = grown ? grown : writer->data;
        writer->room = grown ? end + end / 2 : writer->room;
    }
    if (writer->has_failed)
        return NULL;
    if (bytes)
        memset(writer->data + end - ALIGN_BYTES, 0, ALIGN_BYTES);
    writer->bytes = end;
    return writer->data + start;
}

static void append(struct kvs_writer *writer, const void *data, size_t bytes)
{
    char *to = extend(writer, bytes);

    if (to)
        memcpy(to, data, bytes);
}

void kvs_writer_reset(struct kvs_writer *writer)
{
    writer->bytes = 0;
    append(writer, &(uint64_t){kvs_now_ns()}, sizeof(uint64_t));
}

void kvs_writer_record(struct kvs_writer *writer, uint32_t type, uint32_t index)
{
    writer->record_at = writer->bytes;
    append(writer, &(struct kvs_record){(uint16_t)type, (uint16_t)index, 0},
           sizeof(struct kvs_record));
}

void *kvs_writer_reserve(struct kvs_writer *writer, size_t bytes)
{
    char *to = extend(writer, bytes);

    if (to)
        ((struct kvs_record *)(writer->data + writer->record_at))->bytes =
            (uint32_t)(writer->bytes - writer->record_at - sizeof(struct kvs_record));
    return to;
}

void kvs_writer_put(struct kvs_writer *writer, const void *data, size_t bytes)
{
    void *to = bytes ? kvs_writer_reserve(writer, bytes) : NULL;

    if (to)
        memcpy(to, data, bytes);
}

void kvs_writer_put_structs(struct kvs_writer *writer, const struct kvs_fields *fields,
                            const void *structs, size_t count)
{
    const struct kvs_field *end = fields->list + fields->count;
    const char *from = structs;
    char *to = kvs_writer_reserve(writer, count * wire_bytes(fields));

    for (size_t i = 0; to && i < count; i++, from += fields->struct_bytes) {
        for (const struct kvs_field *field = fields->list; field < end; field++) {
            copy_field(to, from + field->offset, field->bytes);
            to += field->bytes;
        }
    }
}

void kvs_writer_put_changes(struct kvs_writer *writer, const struct kvs_fields *fields,
                            const void *from, uint32_t changed)
{
    kvs_writer_put(writer, &changed, sizeof(changed));
    for (uint32_t i = 0; i < fields->count; i++)
        if (changed & 1U << i)
            kvs_writer_put(writer, (const char *)from + fields->list[i].offset,
                           fields->list[i].bytes);
}

bool kvs_reader_get(struct kvs_reader *reader, void *to, size_t bytes)
{
    size_t taken = kvs_round_up(bytes, ALIGN_BYTES);

    if (taken > reader->left)
        return false;
    if (bytes)
        memcpy(to, reader->at, bytes);
    reader->at += taken;
    reader->left -= taken;
    return true;
}

bool kvs_reader_record(struct kvs_reader *reader, struct kvs_record *record,
                       struct kvs_reader *content)
{
    if (!kvs_reader_get(reader, record, sizeof(*record)) || record->bytes > reader->left)
        return false;
    *content = (struct kvs_reader){reader->at, record->bytes};
    reader->at += record->bytes;
    reader->left -= record->bytes;
    return true;
}

bool kvs_reader_get_structs(struct kvs_reader *reader, const struct kvs_fields *fields,
                            void *structs, size_t count)
{
    const struct kvs_field *end = fields->list + fields->count;
    size_t bytes = count * wire_bytes(fields);
    const char *from = reader->at;
    char *to = structs;

    if (bytes > reader->left)
        return false;
    for (size_t i = 0; i < count; i++, to += fields->struct_bytes) {
        for (const struct kvs_field *field = fields->list; field < end; field++) {
            copy_field(to + field->offset, from, field->bytes);
            from += field->bytes;
        }
    }
    reader->at += bytes;
    reader->left -= bytes;
    return true;
}

bool kvs_reader_get_changes(struct kvs_reader *reader, const struct kvs_fields *fields, void *to)
{
    uint32_t changed;

    if (!kvs_reader_get(reader, &changed, sizeof(changed)) || (uint64_t)changed >> fields->count)
        return false;
    for (uint32_t i = 0; i < fields->count; i++)
        if ((changed & 1U << i) &&
            !kvs_reader_get(reader, (char *)to + fields->list[i].offset, fields->list[i].bytes))
            return false;
    return true;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/wire.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/clock.h"

enum {
    ALIGN_BYTES = 4
};

static void append(struct kvs_writer *writer, const void *data, size_t bytes)
{
    size_t end = writer->bytes + kvs_round_up(bytes, ALIGN_BYTES);

    if (end > writer->room && !writer->has_failed) {
        char *grown = end <= INT32_MAX ? realloc(writer->data, end + end / 2) : NULL;

        writer->has_failed = !grown;
        writer->data = grown ? grown : writer->data;
        writer->room = grown ? end + end / 2 : writer->room;
    }
    if (writer->has_failed || !bytes)
        return;
    memset(writer->data + end - ALIGN_BYTES, 0, ALIGN_BYTES);
    memcpy(writer->data + writer->bytes, data, bytes);
    writer->bytes = end;
}

void kvs_writer_reset(struct kvs_writer *writer)
{
    writer->bytes = 0;
    append(writer, &(uint64_t){kvs_now_ns()}, sizeof(uint64_t));
}

void kvs_writer_record(struct kvs_writer *writer, enum kvs_record_type type, uint32_t index)
{
    writer->record_at = writer->bytes;
    append(writer, &(struct kvs_record){(uint16_t)type, (uint16_t)index, 0},
           sizeof(struct kvs_record));
}

void kvs_writer_put(struct kvs_writer *writer, const void *data, size_t bytes)
{
    append(writer, data, bytes);
    if (!writer->has_failed)
        ((struct kvs_record *)(writer->data + writer->record_at))->bytes =
            (uint32_t)(writer->bytes - writer->record_at - sizeof(struct kvs_record));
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

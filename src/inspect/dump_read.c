/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reads a dump, which is untrusted input. Memory use is bounded by a multiple of the file's size.
 */
#include "src/inspect/dump_read.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/sha256.h"
#include "src/inspect/dump_format.h"
#include "src/inspect/report.h"

#define MAX_FILE_BYTES (UINT64_C(1) << 33)

/* After an error every read returns zero, so has_failed needs checking only at the end. */
struct reader {
    const uint8_t *at;
    const uint8_t *end;
    bool has_failed;
};

static uint64_t fail(struct reader *reader)
{
    reader->has_failed = true;
    reader->at = reader->end;
    return 0;
}

/* Read an unsigned LEB128 number, and fail if it is above `most`. */
static uint64_t get_number(struct reader *reader, uint64_t most)
{
    uint64_t value = 0;

    for (unsigned shift = 0; shift < 64 && reader->at < reader->end; shift += 7) {
        uint8_t digit = *reader->at++;

        value |= (uint64_t)(digit & 0x7f) << shift;
        if (digit < 0x80)
            return value <= most && (shift < 63 || digit < 2) ? value : fail(reader);
    }
    return fail(reader);
}

/* Read a count of items. Each takes at least a byte, so it cannot exceed the bytes left. */
static size_t get_count(struct reader *reader)
{
    uint64_t count = get_number(reader, UINT32_MAX);

    return count <= (size_t)(reader->end - reader->at) ? count : fail(reader);
}

/* Read a length, and return a reader for that many bytes. */
static struct reader get_span(struct reader *reader)
{
    size_t bytes = get_count(reader);

    reader->at += bytes;
    return (struct reader){reader->at - bytes, reader->at, false};
}

static void get_field(struct kvshm_report *report, struct reader *reader,
                      const struct kvs_dump_field *field, char *record)
{
    void *member = record + field->offset;

    if (field->type == KVS_FIELD_U32) {
        *(uint32_t *)member = (uint32_t)get_number(reader, UINT32_MAX);
    } else if (field->type == KVS_FIELD_U64) {
        *(uint64_t *)member = get_number(reader, UINT64_MAX);
    } else if (field->type == KVS_FIELD_TEXT) {
        const struct reader text = get_span(reader);

        *(const char **)member =
            kvs_report_text(report, (const char *)text.at, (size_t)(text.end - text.at));
    } else {
        struct kvshm_row_report *row = (void *)record;
        size_t n_ids = get_count(reader);
        int32_t *ids = kvs_report_alloc(report, n_ids, sizeof(*ids));

        for (row->blocks = ids; ids && row->n_blocks < n_ids; row->n_blocks++)
            ids[row->n_blocks] = (int32_t)(uint32_t)get_number(reader, UINT32_MAX);
    }
}

/* The first pass: count the records of each type, and allocate the report's arrays. */
static enum kvshm_status allocate_records(struct kvshm_report *report, struct reader reader)
{
    uint64_t counts[KVS_DUMP_TYPES] = {0};

    while (reader.at < reader.end) {
        uint64_t type = get_number(&reader, UINT64_MAX);

        get_span(&reader);
        if (type < KVS_DUMP_TYPES)
            counts[type]++;
    }
    if (reader.has_failed || !counts[KVS_DUMP_REPORT])
        return KVS_FAIL(KVSHM_CORRUPT, "its records are malformed");
    for (unsigned t = 0; t < KVS_DUMP_TYPES; t++) {
        const struct kvs_dump_type *type = &kvs_dump_types[t];

        if (counts[t] > type->most)
            return KVS_FAIL(KVSHM_CORRUPT, "it has %" PRIu64 " %s records, and the limit is %u",
                            counts[t], type->name, type->most);
        if (t != KVS_DUMP_REPORT)
            kvs_dump_set(
                report, t,
                (struct kvs_dump_array){kvs_report_alloc(report, counts[t], type->record_bytes),
                                        (uint32_t)counts[t]});
    }
    return kvs_report_status(report);
}

/* The second pass. Record types and trailing fields of a later release are skipped. */
static enum kvshm_status read_records(struct kvshm_report *report, struct reader reader)
{
    size_t n_read[KVS_DUMP_TYPES] = {0};

    while (reader.at < reader.end) {
        uint64_t t = get_number(&reader, UINT64_MAX);
        struct reader fields = get_span(&reader);

        if (t >= KVS_DUMP_TYPES)
            continue;

        const struct kvs_dump_type *type = &kvs_dump_types[t];
        char *record =
            (char *)kvs_dump_get(report, (unsigned)t).records + n_read[t]++ * type->record_bytes;
        for (size_t i = 0; i < type->n_fields && (i < type->n_required || fields.at < fields.end);
             i++)
            get_field(report, &fields, &type->fields[i], record);
        if (fields.has_failed)
            return KVS_FAIL(KVSHM_CORRUPT, "%s record %zu is malformed", type->name, n_read[t]);
    }
    return kvs_report_status(report);
}

static bool is_sound(const struct kvshm_histogram *histogram)
{
    uint64_t bound_ns = 0;
    uint64_t room = UINT64_MAX;

    for (uint32_t i = 0; i < histogram->n_buckets; i++) {
        const struct kvshm_bucket *bucket = &histogram->buckets[i];

        if (bucket->bound_ns <= bound_ns || bucket->count > room)
            return false;
        bound_ns = bucket->bound_ns;
        room -= bucket->count;
    }
    return !histogram->n_buckets || bound_ns == UINT64_MAX;
}

/* Check what always holds for a report from a live segment, so that its users need not. */
static enum kvshm_status check_counts(const struct kvshm_report *report)
{
    uint32_t n_blocks = report->pool ? report->pool->n_blocks : 0;
    uint64_t n_usable =
        (uint64_t)report->active_blocks + report->cached_blocks + report->empty_blocks;
    bool agree = report->n_groups == (report->pool ? report->pool->n_groups : 0) &&
                 n_usable + (report->pool != NULL) == n_blocks && (!report->pool || n_usable) &&
                 report->min_free_blocks <= n_usable &&
                 report->culprit < (int32_t)report->n_ranks &&
                 report->n_blocks == (report->flags & KVSHM_REPORT_WHOLE ? n_blocks : 0);

    agree &= is_sound(&report->step_time) && is_sound(&report->first_token_time);
    agree &= !report->n_request_names || report->n_request_names == report->n_rows;
    for (uint32_t i = 0; i < report->n_rows; i++)
        agree &= report->rows[i].group < report->n_groups;
    return agree ? KVSHM_OK : KVS_FAIL(KVSHM_CORRUPT, "its records contradict each other");
}

static enum kvshm_status check_magic(const uint8_t *bytes, size_t n_bytes)
{
    if (n_bytes >= KVS_DUMP_MAGIC_BYTES && memcmp(bytes, KVS_DUMP_MAGIC, KVS_DUMP_MAGIC_BYTES) == 0)
        return KVSHM_OK;
    if (n_bytes >= 2 && bytes[0] == 0x1f && bytes[1] == 0x8b)
        return KVS_FAIL(KVSHM_CORRUPT, "it is compressed: run gunzip first");
    if (n_bytes && memmem(bytes, kvs_min64(n_bytes, KVS_DUMP_MAGIC_BYTES + 4), "kvshm dump", 10))
        return KVS_FAIL(KVSHM_CORRUPT, "it was cut short, or copied as text, which a dump is not");
    return KVS_FAIL(KVSHM_CORRUPT, "it is %s", n_bytes ? "not a kvshm dump" : "empty");
}

/* Check the magic, the format number and the checksum. *reader gets the records between them. */
static enum kvshm_status open_envelope(const uint8_t *bytes, size_t n_bytes, struct reader *reader)
{
    uint8_t digest[SHA256_DIGEST_SIZE];
    struct sha256_ctx sha;

    if (check_magic(bytes, n_bytes))
        return KVSHM_CORRUPT;
    *reader = (struct reader){bytes + KVS_DUMP_MAGIC_BYTES, bytes + n_bytes, false};

    uint64_t format = get_number(reader, UINT64_MAX);
    if (!reader->has_failed && format != KVS_DUMP_FORMAT)
        return KVS_FAIL(KVSHM_CORRUPT, "it has format %" PRIu64 ", and kvshm %s reads %u", format,
                        kvshm_version(), KVS_DUMP_FORMAT);
    if ((size_t)(reader->end - reader->at) >= sizeof(digest)) {
        reader->end -= sizeof(digest);
        sha256_init(&sha);
        sha256_update(&sha, (size_t)(reader->end - bytes), bytes);
        kvs_sha256_finish(&sha, digest);
        if (memcmp(digest, reader->end, sizeof(digest)) == 0)
            return KVSHM_OK;
    }
    return KVS_FAIL(KVSHM_CORRUPT, "it is truncated or damaged: its checksum is wrong");
}

enum kvshm_status kvs_dump_parse(const uint8_t *bytes, size_t n_bytes,
                                 const struct kvshm_report **report)
{
    struct kvshm_report *made = kvs_report_create();
    struct reader reader;
    enum kvshm_status status = kvs_report_status(made);

    if (!status)
        status = open_envelope(bytes, n_bytes, &reader);
    if (!status)
        status = allocate_records(made, reader);
    if (!status)
        status = read_records(made, reader);
    if (!status)
        status = check_counts(made);
    if (status)
        kvshm_report_free(made);
    else
        *report = made;
    return status;
}

/* Read until end of file, since a pipe has no size. Stop after 64 KiB if the magic is wrong. */
static enum kvshm_status read_file(int fd, uint8_t **bytes, size_t *n_bytes)
{
    for (size_t room = 0;;) {
        if (*n_bytes == room) {
            if (room && check_magic(*bytes, room))
                return KVSHM_CORRUPT;
            if (room >= MAX_FILE_BYTES)
                return KVS_FAIL(KVSHM_TOO_LARGE, "a dump has less than 8 GiB");

            uint8_t *more = realloc(*bytes, room = kvs_max64(2 * room, 1 << 16));
            if (!more)
                return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %zu bytes", room);
            *bytes = more;
        }

        ssize_t got = read(fd, *bytes + *n_bytes, room - *n_bytes);
        if (got == 0)
            return KVSHM_OK;
        if (got < 0 && errno != EINTR)
            return KVS_FAIL_OS(errno, "cannot read it");
        *n_bytes += got > 0 ? (size_t)got : 0;
    }
}

enum kvshm_status kvshm_report_load(const char *path, const struct kvshm_report **report)
{
    uint8_t *bytes = NULL;
    size_t n_bytes = 0;

    if (!path || !report)
        return KVS_FAIL_NULL("path or report");
    *report = NULL;

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return KVS_FAIL_OS(errno, "cannot open %s", path);

    enum kvshm_status status = read_file(fd, &bytes, &n_bytes);
    if (!status)
        status = kvs_dump_parse(bytes, n_bytes, report);
    close(fd);
    free(bytes);
    return status ? KVS_FAIL(status, "%s: %s", path, kvshm_last_error()) : KVSHM_OK;
}

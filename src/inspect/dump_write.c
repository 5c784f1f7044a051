/* SPDX-License-Identifier: Apache-2.0 */
/* Writes a dump to a temporary file, and renames that, so that nobody sees half a dump. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shm/name.h"
#include "src/base/error.h"
#include "src/base/sha256.h"
#include "src/inspect/dump_format.h"

/* With a NULL file it only counts bytes, to find the length that goes in front of a record. */
struct writer {
    FILE *file;
    struct sha256_ctx sha;
    uint64_t bytes;
};

static void put_bytes(struct writer *writer, const void *data, size_t bytes)
{
    writer->bytes += bytes;
    if (writer->file) {
        sha256_update(&writer->sha, bytes, data);
        fwrite_unlocked(data, 1, bytes, writer->file);
    }
}

/* Write an unsigned LEB128 number. */
static void put_number(struct writer *writer, uint64_t value)
{
    uint8_t digits[10];
    size_t n = 0;

    for (; value >= 0x80; value >>= 7)
        digits[n++] = (uint8_t)(value | 0x80);
    digits[n++] = (uint8_t)value;
    put_bytes(writer, digits, n);
}

static void put_field(struct writer *writer, const struct kvs_dump_field *field, const char *record)
{
    const void *member = record + field->offset;
    const struct kvshm_row_report *row = (const void *)record;

    if (field->type == KVS_FIELD_U32) {
        put_number(writer, *(const uint32_t *)member);
    } else if (field->type == KVS_FIELD_U64) {
        put_number(writer, *(const uint64_t *)member);
    } else if (field->type == KVS_FIELD_TEXT) {
        const char *text = *(const char *const *)member;

        put_number(writer, strlen(text));
        put_bytes(writer, text, strlen(text));
    } else {
        put_number(writer, row->n_blocks);
        for (uint32_t i = 0; i < row->n_blocks; i++)
            put_number(writer, (uint32_t)row->blocks[i]);
    }
}

static void put_record(struct writer *writer, const struct kvs_dump_type *type, const char *record)
{
    struct writer counter;

    counter.file = NULL;
    counter.bytes = 0;
    for (size_t i = 0; i < type->n_fields; i++)
        put_field(&counter, &type->fields[i], record);
    put_number(writer, (uint64_t)(type - kvs_dump_types));
    put_number(writer, counter.bytes);
    for (size_t i = 0; i < type->n_fields; i++)
        put_field(writer, &type->fields[i], record);
}

/* Closes fd. Returns zero or an errno value. */
static int write_dump(const struct kvshm_report *report, int fd)
{
    struct writer writer = {.file = fdopen(fd, "w")};
    uint8_t digest[SHA256_DIGEST_SIZE];

    if (!writer.file) {
        close(fd);
        return ENOMEM;
    }
    sha256_init(&writer.sha);
    put_bytes(&writer, KVS_DUMP_MAGIC, KVS_DUMP_MAGIC_BYTES);
    put_number(&writer, KVS_DUMP_FORMAT);
    for (unsigned t = 0; t < KVS_DUMP_TYPES; t++) {
        const struct kvs_dump_array array = kvs_dump_get(report, t);

        for (size_t i = 0; i < array.n; i++)
            put_record(&writer, &kvs_dump_types[t],
                       (const char *)array.records + i * kvs_dump_types[t].record_bytes);
    }
    kvs_sha256_finish(&writer.sha, digest);
    put_bytes(&writer, digest, sizeof(digest));

    int error = fflush(writer.file) != 0 || ferror(writer.file) || fsync(fd) != 0 ? errno : 0;
    return fclose(writer.file) != 0 && !error ? errno : error;
}

enum kvshm_status kvshm_report_save(const struct kvshm_report *report, const char *path)
{
    char target[PATH_MAX];
    char temporary[PATH_MAX + 32];
    struct stat old;

    if (!report || !path)
        return KVS_FAIL_NULL("report or path");
    /*
     * rename() would replace a pipe, /dev/null or a link: refuse the first two, and resolve a link.
     */
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode))
        return KVS_FAIL(KVSHM_INVALID, "cannot write a dump to %s: it is not a regular file", path);
    if (!realpath(path, target) && snprintf(target, sizeof(target), "%s", path) >= PATH_MAX)
        return KVS_FAIL_OS(ENAMETOOLONG, "cannot write a dump to %.200s", path);

    const char *slash = strrchr(target, '/');
    snprintf(temporary, sizeof(temporary), "%.*s.kvshm-%016" PRIx64,
             slash ? (int)(slash + 1 - target) : 0, target, kvs_random());

    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int error = fd < 0 ? errno : write_dump(report, fd);
    if (!error && rename(temporary, target) != 0)
        error = errno;
    if (error && fd >= 0)
        unlink(temporary);
    return error ? KVS_FAIL_OS(error, "cannot write a dump to %s", path) : KVSHM_OK;
}

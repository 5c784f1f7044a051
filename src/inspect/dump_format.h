/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A dump is a report in a file. docs/troubleshooting.md has the format; the tables here give each
 * record's fields. A later release may append fields and add types, and must change nothing else.
 */
#ifndef KVS_INSPECT_DUMP_FORMAT_H
#define KVS_INSPECT_DUMP_FORMAT_H

#include <stddef.h>

#include <kvshm/inspect.h>

#define KVS_DUMP_MAGIC       "kvshm dump\r\n"
#define KVS_DUMP_MAGIC_BYTES (sizeof(KVS_DUMP_MAGIC) - 1)
#define KVS_DUMP_FORMAT      1U

struct kvs_dump_field {
    enum {
        KVS_FIELD_U32,
        KVS_FIELD_U64,
        KVS_FIELD_TEXT,
        KVS_FIELD_IDS /* a row's blocks, with their count */
    } type;
    size_t offset;
};

/* A type's number is its place in kvs_dump_types. */
enum {
    KVS_DUMP_REPORT,
    KVS_DUMP_POOL,
    KVS_DUMP_RANK,
    KVS_DUMP_GROUP,
    KVS_DUMP_ROW,
    KVS_DUMP_BLOCK,
    KVS_DUMP_FINDING,
    KVS_DUMP_CELL,
    KVS_DUMP_STEP_BUCKET,
    KVS_DUMP_FIRST_TOKEN_BUCKET,
    KVS_DUMP_STORE,
    KVS_DUMP_REQUEST_NAME,
    KVS_DUMP_TYPES
};

struct kvs_dump_type {
    const char *name;
    const struct kvs_dump_field *fields;
    size_t n_fields;
    size_t n_required; /* the fields that the first release wrote; later ones may be absent */
    size_t record_bytes;
    uint32_t most; /* the most records of this type in one dump */
};

extern const struct kvs_dump_type kvs_dump_types[KVS_DUMP_TYPES];

/* A report's records of one type. */
struct kvs_dump_array {
    void *records;
    uint32_t n;
};

/* Get or set a report's array of one type. KVS_DUMP_REPORT is the report, and cannot be set. */
struct kvs_dump_array kvs_dump_get(const struct kvshm_report *report, unsigned type);
void kvs_dump_set(struct kvshm_report *report, unsigned type, struct kvs_dump_array array);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Typed access to the fields of a configuration, with the defaults of its class in transformers.
 *
 * No call here returns a status. The first failure sets the message and *status, and every call
 * still returns a value that is safe to compute with. So the caller checks once, at the end.
 */
#ifndef KVS_MODEL_FIELDS_H
#define KVS_MODEL_FIELDS_H

#include <json.h>
#include <stdbool.h>

#include "src/base/error.h"

/* The largest count or dimension. A product of three, in bytes, stays far below 2^64. */
#define KVS_FIELD_MAX_SIZE (1U << 18)

struct kvs_default {
    const char *name; /* NULL ends a list */
    uint32_t value;
};

struct kvs_fields {
    json_object *object;                /* NULL has no fields */
    const struct kvs_default *defaults; /* for fields that are absent, not for null; may be NULL */
    enum kvshm_status *status;
};

/* Fail with KVSHM_INVALID and this message, unless something has failed before. */
#define KVS_REFUSE(fields, ...)                                                                    \
    ((void)(*(fields)->status || (*(fields)->status = KVS_FAIL(KVSHM_INVALID, __VA_ARGS__))))

/* Refuse a value, with the message "NAME is VALUE, but must be EXPECTED". */
void kvs_fields_refuse_value(const struct kvs_fields *fields, const char *name, json_object *value,
                             const char *expected);

/* NULL if the field is absent or null. */
json_object *kvs_fields_get(const struct kvs_fields *fields, const char *name);

/* The fields of a nested object. There are none if it is absent or null. */
struct kvs_fields kvs_fields_section(const struct kvs_fields *fields, const char *name);

/* A number from 0 to KVSHM_MAX_TOKENS. It is 0 if the field is null, or absent with no default. */
uint32_t kvs_fields_optional(const struct kvs_fields *fields, const char *name);

/* A number from 1 to KVSHM_MAX_TOKENS, which the file or the defaults must have. */
uint32_t kvs_fields_tokens(const struct kvs_fields *fields, const char *name);

/* The same up to KVS_FIELD_MAX_SIZE. */
uint32_t kvs_fields_size(const struct kvs_fields *fields, const char *name);

/* Whether the file has a value for the field, or leaves it to a default. */
bool kvs_fields_has(const struct kvs_fields *fields, const char *name);

/* These two return `fallback` if the field is absent or null. */
bool kvs_fields_flag(const struct kvs_fields *fields, const char *name, bool fallback);
const char *kvs_fields_text(const struct kvs_fields *fields, const char *name,
                            const char *fallback);

/* The length of a list, which is 0 if it is absent or null. */
size_t kvs_fields_length(const struct kvs_fields *fields, const char *name);

#endif

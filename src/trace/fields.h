/* SPDX-License-Identifier: Apache-2.0 */
/* The fields of a request, and the keys or columns under which traces have them. */
#ifndef KVS_TRACE_FIELDS_H
#define KVS_TRACE_FIELDS_H

#include <json.h>

enum field {
    FIELD_INPUT_LENGTH,
    FIELD_OUTPUT_LENGTH,
    FIELD_TIMESTAMP,
    FIELD_DELAY,
    FIELD_SESSION,
    FIELD_CHAT,
    FIELD_PARENT_CHAT,
    FIELD_IDS,
    FIELD_OUTPUT_IDS,
    FIELD_TOKENS,
    FIELD_OUTPUT_TOKENS,
    N_FIELDS
};

/* The value under one key. It is NULL if the row lacks the key, or has null or NaN there. */
struct keyed_value {
    const char *key;
    json_object *value;
};

struct keyed_value value_under(json_object *row, const char *key);

/* The value under the first of the field's keys that has one. */
struct keyed_value field_of(json_object *row, enum field field);

/*
 * Find the key that a CSV column stands for, and its field. Case and punctuation do not count.
 * Returns NULL for any other column.
 */
const char *key_of_column(const char *column, enum field *field);

#endif

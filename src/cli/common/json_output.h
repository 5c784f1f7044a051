/* SPDX-License-Identifier: Apache-2.0 */
/* The output of --json: objects that are built from arrays of fields. */
#ifndef KVS_CLI_COMMON_JSON_OUTPUT_H
#define KVS_CLI_COMMON_JSON_OUTPUT_H

#include <json.h>
#include <stddef.h>
#include <stdint.h>

/*
 * One key of a JSON object, such as {"steps", .count = 12}. `type` selects the member that is read.
 */
struct field {
    const char *key;
    enum {
        FIELD_COUNT,
        FIELD_REAL, /* printed with three decimals */
        FIELD_TEXT,
        FIELD_BOOL, /* true if `count` is not zero */
        FIELD_JSON  /* the new object takes ownership of `json`; NULL gives null */
    } type;
    uint64_t count;
    double real;
    const char *text;
    json_object *json;
};

/* The caller owns the result. */
json_object *fields_to_json(const struct field *fields, size_t n_fields);

/* Print the object on one line of standard output, and free it. */
void print_object(json_object *object);

/* Print the fields as one object on one line of standard output. */
void print_json(const struct field *fields, size_t n_fields);

#endif

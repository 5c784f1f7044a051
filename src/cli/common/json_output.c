/* SPDX-License-Identifier: Apache-2.0 */
/* Builds and prints JSON objects with json-c. */
#include "src/cli/common/json_output.h"

#include <json.h>
#include <stdio.h>

#include "src/cli/common/memory.h"

static json_object *to_json(const struct field *field)
{
    char digits[64];

    switch (field->type) {
    case FIELD_COUNT:
        return json_object_new_uint64(field->count);
    case FIELD_REAL:
        snprintf(digits, sizeof(digits), "%.3f", field->real);
        return json_object_new_double_s(field->real, digits);
    case FIELD_BOOL:
        return json_object_new_boolean(field->count != 0);
    default:
        return json_object_new_string(field->text);
    }
}

json_object *fields_to_json(const struct field *fields, size_t n_fields)
{
    json_object *object = must_exist(json_object_new_object());

    for (const struct field *field = fields; field < fields + n_fields; field++)
        json_object_object_add(object, field->key,
                               field->type == FIELD_JSON ? field->json
                                                         : must_exist(to_json(field)));
    return object;
}

void print_object(json_object *object)
{
    puts(must_exist((void *)json_object_to_json_string_ext(
        object, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE)));
    json_object_put(object);
}

void print_json(const struct field *fields, size_t n_fields)
{
    print_object(fields_to_json(fields, n_fields));
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/model/fields.h"

#include <string.h>

void kvs_fields_refuse_value(const struct kvs_fields *fields, const char *name, json_object *value,
                             const char *expected)
{
    KVS_REFUSE(fields, "%s is %.80s, but must be %s", name,
               json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE), expected);
}

json_object *kvs_fields_get(const struct kvs_fields *fields, const char *name)
{
    return json_object_object_get(fields->object, name);
}

static json_object *get_typed(const struct kvs_fields *fields, const char *name, json_type type,
                              const char *expected)
{
    json_object *value = kvs_fields_get(fields, name);

    if (!value || json_object_is_type(value, type))
        return value;
    kvs_fields_refuse_value(fields, name, value, expected);
    return NULL;
}

struct kvs_fields kvs_fields_section(const struct kvs_fields *fields, const char *name)
{
    return (struct kvs_fields){get_typed(fields, name, json_type_object, "an object"), NULL,
                               fields->status};
}

/* Zero if there is none, or if the file has the field. */
static uint32_t default_of(const struct kvs_fields *fields, const char *name)
{
    if (json_object_object_get_ex(fields->object, name, NULL))
        return 0;
    for (const struct kvs_default *d = fields->defaults; d && d->name; d++)
        if (strcmp(d->name, name) == 0)
            return d->value;
    return 0;
}

bool kvs_fields_has(const struct kvs_fields *fields, const char *name)
{
    return kvs_fields_get(fields, name) || default_of(fields, name);
}

static uint32_t number(const struct kvs_fields *fields, const char *name, uint32_t least,
                       uint32_t most)
{
    json_object *value = get_typed(fields, name, json_type_int, "a whole number");
    int64_t n = value ? json_object_get_int64(value) : default_of(fields, name);

    if (n >= least && n <= most)
        return (uint32_t)n;
    if (value)
        KVS_REFUSE(fields, "%s is %" PRId64 ", but must be from %u to %u", name, n, least, most);
    else
        KVS_REFUSE(fields, "it has no %s", name);
    return least;
}

uint32_t kvs_fields_optional(const struct kvs_fields *fields, const char *name)
{
    return number(fields, name, 0, KVSHM_MAX_TOKENS);
}

uint32_t kvs_fields_tokens(const struct kvs_fields *fields, const char *name)
{
    return number(fields, name, 1, KVSHM_MAX_TOKENS);
}

uint32_t kvs_fields_size(const struct kvs_fields *fields, const char *name)
{
    return number(fields, name, 1, KVS_FIELD_MAX_SIZE);
}

bool kvs_fields_flag(const struct kvs_fields *fields, const char *name, bool fallback)
{
    json_object *value = get_typed(fields, name, json_type_boolean, "true or false");

    return value ? json_object_get_boolean(value) : fallback;
}

const char *kvs_fields_text(const struct kvs_fields *fields, const char *name, const char *fallback)
{
    json_object *value = get_typed(fields, name, json_type_string, "a string");

    if (!value)
        return fallback;

    const char *text = json_object_get_string(value);
    if (strlen(text) != (size_t)json_object_get_string_len(value))
        kvs_fields_refuse_value(fields, name, value, "free of NUL characters");
    return text;
}

size_t kvs_fields_length(const struct kvs_fields *fields, const char *name)
{
    json_object *value = get_typed(fields, name, json_type_array, "a list");

    return value ? json_object_array_length(value) : 0;
}

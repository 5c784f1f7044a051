/* SPDX-License-Identifier: Apache-2.0 */
/* Lists the keys of each field. */
#include "src/trace/fields.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>

enum {
    MAX_KEYS = 5
};

/* Mooncake's key is first. Those in capitals are the columns of Azure's and BurstGPT's traces. */
static const char *const keys[N_FIELDS][MAX_KEYS + 1] = {
    [FIELD_INPUT_LENGTH] = {"input_length", "input_tokens", "prompt_tokens", "ContextTokens",
                            "Request tokens"},
    [FIELD_OUTPUT_LENGTH] = {"output_length", "output_tokens", "completion_tokens",
                             "GeneratedTokens", "Response tokens"},
    [FIELD_TIMESTAMP] = {"timestamp", "created_time", "TIMESTAMP", "Timestamp"},
    [FIELD_DELAY] = {"delay", "delay_ms"},
    [FIELD_SESSION] = {"session_id", "Session ID"},
    [FIELD_CHAT] = {"chat_id"},
    [FIELD_PARENT_CHAT] = {"parent_chat_id"},
    [FIELD_IDS] = {"hash_ids"},
    [FIELD_OUTPUT_IDS] = {"output_hash_ids"},
    [FIELD_TOKENS] = {"prompt_token_ids"},
    [FIELD_OUTPUT_TOKENS] = {"output_token_ids"},
};

struct keyed_value value_under(json_object *row, const char *key)
{
    json_object *value = json_object_object_get(row, key);
    bool is_nan =
        json_object_is_type(value, json_type_double) && isnan(json_object_get_double(value));

    return (struct keyed_value){key, is_nan ? NULL : value};
}

struct keyed_value field_of(json_object *row, enum field field)
{
    for (const char *const *key = keys[field]; *key; key++) {
        struct keyed_value found = value_under(row, *key);

        if (found.value)
            return found;
    }
    return (struct keyed_value){keys[field][0], NULL};
}

static const char *next_letter(const char *text)
{
    while (*text && !isalnum((unsigned char)*text))
        text++;
    return text;
}

static bool have_same_letters(const char *a, const char *b)
{
    for (;; a++, b++) {
        a = next_letter(a);
        b = next_letter(b);
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return !*a && !*b;
    }
}

const char *key_of_column(const char *column, enum field *field)
{
    for (*field = 0; *field < N_FIELDS; (*field)++)
        for (const char *const *key = keys[*field]; *key; key++)
            if (have_same_letters(column, *key))
                return *key;
    return NULL;
}

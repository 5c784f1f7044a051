/* SPDX-License-Identifier: Apache-2.0 */
#include "src/model/length.h"

#include <string.h>

#include "src/base/arith.h"
#include "src/base/opts.h"

/* The least of the lengths that the file has, unless model_max_length overrules them. */
static uint32_t stated_tokens(const struct kvs_fields *fields)
{
    static const char *const others[] = {
        "n_positions",         "max_seq_len",    "seq_length", "max_target_positions",
        "max_sequence_length", "max_seq_length", "seq_len",
    };
    uint32_t n_tokens = kvs_fields_tokens(fields, "max_position_embeddings");

    for (size_t i = 0; i < KVS_COUNT(others); i++)
        if (kvs_fields_has(fields, others[i]))
            n_tokens = kvs_min(n_tokens, kvs_fields_tokens(fields, others[i]));
    return kvs_or_default(kvs_fields_optional(fields, "model_max_length"), n_tokens);
}

static uint32_t scale(const struct kvs_fields *rope, uint32_t n_tokens)
{
    json_object *factor = kvs_fields_get(rope, "factor");
    double scaled = factor ? n_tokens * json_object_get_double(factor) : n_tokens;

    if (scaled >= 1 && scaled <= KVSHM_MAX_TOKENS)
        return (uint32_t)scaled;
    kvs_fields_refuse_value(rope, "the RoPE factor", factor, "one that gives 1 to 2^26 tokens");
    return n_tokens;
}

uint32_t kvs_length_read(const struct kvs_fields *fields, bool is_scaled)
{
    uint32_t n_tokens = stated_tokens(fields);
    struct kvs_fields rope = kvs_fields_section(
        fields, kvs_fields_has(fields, "rope_scaling") ? "rope_scaling" : "rope_parameters");
    const char *type =
        kvs_fields_text(&rope, "rope_type", kvs_fields_text(&rope, "type", "default"));

    if (is_scaled || strcmp(type, "llama3") == 0 || strcmp(type, "yarn") == 0 ||
        strcmp(type, "deepseek_yarn") == 0)
        return n_tokens;
    if (strcmp(type, "longrope") == 0)
        return kvs_or_default(kvs_fields_optional(fields, "original_max_position_embeddings"),
                              n_tokens);
    if (strcmp(type, "default") != 0 && strcmp(type, "linear") != 0 && strcmp(type, "dynamic") != 0)
        KVS_REFUSE(fields, "kvshm does not know the rope_type \"%.80s\"", type);
    return scale(&rope, n_tokens);
}

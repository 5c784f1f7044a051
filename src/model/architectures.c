/* SPDX-License-Identifier: Apache-2.0 */
/*
 * To add a model, give it a row in `architectures`, a folder in tests/models and a line in
 * tests/vllm/model_cases.py. Where vLLM and transformers differ, the rules here are vLLM's.
 */
#include "src/model/architectures.h"

#include <stdio.h>
#include <string.h>

#include "src/base/arith.h"

/* ---- Lists that have an item for each layer ---- */

static json_object *own_item(const struct kvs_stack *stack, const char *list)
{
    size_t length = kvs_fields_length(&stack->fields, list);

    if (length == stack->depth)
        return json_object_array_get_idx(kvs_fields_get(&stack->fields, list), stack->number);
    KVS_REFUSE(&stack->fields, "%s has %zu items for %u layers", list, length, stack->depth);
    return NULL;
}

static bool is_text(json_object *value, const char *text)
{
    return json_object_is_type(value, json_type_string) &&
           strcmp(json_object_get_string(value), text) == 0;
}

/* Whether layer_types gives this layer that type, not full attention. `fallback` if there is none.
 */
static bool has_type(const struct kvs_stack *stack, const char *type, bool fallback)
{
    if (!kvs_fields_has(&stack->fields, "layer_types"))
        return fallback;

    json_object *item = own_item(stack, "layer_types");
    if (!is_text(item, type) && !is_text(item, "full_attention")) {
        char expected[64];

        snprintf(expected, sizeof(expected), "full_attention or %s", type);
        kvs_fields_refuse_value(&stack->fields, "an item of layer_types", item, expected);
    }
    return is_text(item, type);
}

/* Whether this layer comes before the last of its period, whose length is in that field. */
static bool is_within_period(const struct kvs_stack *stack, const char *name)
{
    return (stack->number + 1) % kvs_fields_size(&stack->fields, name) != 0;
}

static void add_window_if(struct kvs_stack *stack, bool is_sliding)
{
    kvs_stack_add_attention(stack, "window",
                            is_sliding ? kvs_fields_optional(&stack->fields, "sliding_window") : 0);
}

/* ---- The models ---- */

static void add_llama_layer(struct kvs_stack *stack)
{
    add_window_if(stack, has_type(stack, "sliding_attention", true));
}

static const struct kvs_default llama4_defaults[] = {
    {"num_hidden_layers", 48},           {"num_attention_heads", 40},
    {"num_key_value_heads", 8},          {"head_dim", 128},
    {"max_position_embeddings", 131072}, {"attention_chunk_size", 8192},
    {"no_rope_layer_interval", 4},       {NULL, 0},
};

/* Layers with RoPE attend within chunks. In spite of its name, no_rope_layers has a 1 for those. */
static void add_llama4_layer(struct kvs_stack *stack)
{
    bool has_rope = is_within_period(stack, "no_rope_layer_interval");

    if (kvs_fields_length(&stack->fields, "no_rope_layers")) {
        json_object *item = own_item(stack, "no_rope_layers");

        if (!json_object_is_type(item, json_type_int))
            kvs_fields_refuse_value(&stack->fields, "an item of no_rope_layers", item, "0 or 1");
        has_rope = json_object_get_boolean(item);
    }
    kvs_stack_add_attention(stack, "chunked",
                            has_rope ? kvs_fields_optional(&stack->fields, "attention_chunk_size")
                                     : 0);
}

static const struct kvs_default qwen3_defaults[] = {
    {"num_key_value_heads", 32}, {"head_dim", 128}, {"sliding_window", 4096},
    {"max_window_layers", 28},   {NULL, 0},
};

static void add_qwen3_layer(struct kvs_stack *stack)
{
    const struct kvs_fields *fields = &stack->fields;
    bool has_window = kvs_fields_flag(fields, "use_sliding_window", false) &&
                      kvs_fields_optional(fields, "sliding_window");
    bool is_late = stack->number >= kvs_fields_optional(fields, "max_window_layers");

    add_window_if(stack, has_type(stack, "sliding_attention", is_late) && has_window);
    if (stack->layers[stack->number].span_tokens != stack->layers[0].span_tokens)
        KVS_REFUSE(fields, "use_sliding_window must apply to all layers of Qwen 3 or to none");
}

static const struct kvs_default qwen3_moe_defaults[] = {
    {"num_key_value_heads", 4},
    {"sliding_window", 4096},
    {NULL, 0},
};

/* This class has no max_window_layers, although checkpoints state one. */
static void add_qwen3_moe_layer(struct kvs_stack *stack)
{
    bool has_window = kvs_fields_flag(&stack->fields, "use_sliding_window", false);

    if (has_type(stack, "sliding_attention", has_window) != has_window)
        KVS_REFUSE(&stack->fields, "layer_types disagrees with use_sliding_window");
    add_window_if(stack, has_window);
}

static const struct kvs_default qwen3_next_defaults[] = {
    {"num_key_value_heads", 2},
    {"head_dim", 256},
    {"full_attention_interval", 4},
    {NULL, 0},
};

static void add_qwen3_next_layer(struct kvs_stack *stack)
{
    if (has_type(stack, "linear_attention", is_within_period(stack, "full_attention_interval")))
        kvs_stack_add_gated_delta_net(stack);
    else
        add_window_if(stack, false);
}

static const struct kvs_default gpt_oss_defaults[] = {
    {"num_key_value_heads", 8},
    {"head_dim", 64},
    {"sliding_window", 128},
    {NULL, 0},
};

static void add_gpt_oss_layer(struct kvs_stack *stack)
{
    bool is_sliding = stack->number % 2 == 0;

    if (has_type(stack, "sliding_attention", is_sliding) != is_sliding)
        KVS_REFUSE(&stack->fields, "layer_types must alternate, starting with sliding_attention");
    kvs_stack_share(stack, "num_key_value_heads"); /* vLLM cannot replicate this model's heads */
    add_window_if(stack, is_sliding);
}

static const struct kvs_default gemma3_defaults[] = {
    {"num_hidden_layers", 26},           {"num_attention_heads", 8},
    {"num_key_value_heads", 4},          {"head_dim", 256},
    {"max_position_embeddings", 131072}, {"sliding_window", 4096},
    {"sliding_window_pattern", 6},       {NULL, 0},
};

static void add_gemma3_layer(struct kvs_stack *stack)
{
    add_window_if(stack, has_type(stack, "sliding_attention",
                                  is_within_period(stack, "sliding_window_pattern")));
}

static void add_deepseek_v32_layer(struct kvs_stack *stack)
{
    kvs_fields_tokens(&stack->fields, "index_topk"); /* without it, this would pass for V3 */
    kvs_stack_add_mla(stack);
}

static const struct kvs_default nemotron_h_defaults[] = {
    {"num_key_value_heads", 8}, {"head_dim", 128}, {"n_groups", 8}, {"conv_kernel", 4}, {NULL, 0},
};

/* Newer files list the layers' types. Older ones have a pattern, with a letter for each layer. */
static size_t count_nemotron_h_layers(const struct kvs_fields *fields)
{
    if (kvs_fields_has(fields, "layers_block_type"))
        return kvs_fields_length(fields, "layers_block_type");
    if (!kvs_fields_has(fields, "hybrid_override_pattern"))
        KVS_REFUSE(fields, "it has neither layers_block_type nor hybrid_override_pattern");
    return strlen(kvs_fields_text(fields, "hybrid_override_pattern", ""));
}

static int nemotron_h_letter(const struct kvs_stack *stack)
{
    static const struct {
        const char *type;
        char letter;
    } types[] = {{"mamba", 'M'},     {"linear_attention", 'M'},
                 {"attention", '*'}, {"full_attention", '*'},
                 {"mlp", '-'},       {"moe", 'E'}};

    if (!kvs_fields_has(&stack->fields, "layers_block_type"))
        return kvs_fields_text(&stack->fields, "hybrid_override_pattern", "")[stack->number];
    for (size_t i = 0; i < KVS_COUNT(types); i++)
        if (is_text(own_item(stack, "layers_block_type"), types[i].type))
            return types[i].letter;
    return 0;
}

static void add_nemotron_h_layer(struct kvs_stack *stack)
{
    const struct kvs_fields *fields = &stack->fields;
    int letter = nemotron_h_letter(stack);

    /* The code that comes with older checkpoints has this name for head_dim. vLLM ignores it. */
    if (kvs_fields_has(fields, "attention_head_dim") &&
        kvs_fields_size(fields, "attention_head_dim") != kvs_fields_size(fields, "head_dim"))
        KVS_REFUSE(fields, "attention_head_dim disagrees with head_dim");
    if (letter == 'M')
        kvs_stack_add_mamba2(stack);
    else if (letter == '*')
        add_window_if(stack, true);
    else if (letter != '-' && letter != 'E')
        KVS_REFUSE(fields, "layer %u is none of Mamba (M), attention (*), MLP (-) and MoE (E)",
                   stack->number);
}

static const struct kvs_architecture architectures[] = {
    {"deepseek_v3", "DeepseekV3ForCausalLM", .add_layer = kvs_stack_add_mla},
    {"deepseek_v32", "DeepseekV32ForCausalLM", .add_layer = add_deepseek_v32_layer},
    {"gemma3", "Gemma3ForConditionalGeneration", .text_type = "gemma3_text",
     .defaults = gemma3_defaults, .add_layer = add_gemma3_layer, .has_scaled_length = true,
     .avoids_fp16 = true},
    {"gemma3_text", "Gemma3ForCausalLM", .defaults = gemma3_defaults, .add_layer = add_gemma3_layer,
     .has_scaled_length = true, .avoids_fp16 = true},
    {"gpt_oss", "GptOssForCausalLM", .defaults = gpt_oss_defaults, .add_layer = add_gpt_oss_layer},
    {"llama", "LlamaForCausalLM", .add_layer = add_llama_layer},
    {"llama4", "Llama4ForConditionalGeneration", .text_type = "llama4_text",
     .defaults = llama4_defaults, .add_layer = add_llama4_layer},
    {"llama4_text", "Llama4ForCausalLM", .defaults = llama4_defaults,
     .add_layer = add_llama4_layer},
    {"nemotron_h", "NemotronHForCausalLM", .defaults = nemotron_h_defaults,
     .add_layer = add_nemotron_h_layer, .count_layers = count_nemotron_h_layers},
    {"qwen3", "Qwen3ForCausalLM", .defaults = qwen3_defaults, .add_layer = add_qwen3_layer},
    {"qwen3_moe", "Qwen3MoeForCausalLM", .defaults = qwen3_moe_defaults,
     .add_layer = add_qwen3_moe_layer},
    {"qwen3_next", "Qwen3NextForCausalLM", .defaults = qwen3_next_defaults,
     .add_layer = add_qwen3_next_layer},
};

/* ---- Telling which model a file is of ---- */

static void refuse_type(const struct kvs_fields *top, const char *type)
{
    char known[KVS_ERROR_BYTES] = "";

    for (size_t i = 0; i < KVS_COUNT(architectures); i++)
        snprintf(known + strlen(known), sizeof(known) - strlen(known), "%s%s", i ? ", " : "",
                 architectures[i].type);
    KVS_REFUSE(top, "kvshm does not know the model_type \"%.80s\", only %s", type, known);
}

/* An embedding model or a drafter can have a known model_type, and yet another cache. */
static void check_classes(const struct kvs_architecture *architecture, const struct kvs_fields *top)
{
    for (size_t i = 0; i < kvs_fields_length(top, "architectures"); i++) {
        json_object *item = json_object_array_get_idx(kvs_fields_get(top, "architectures"), i);

        if (!is_text(item, architecture->class_name))
            KVS_REFUSE(top, "kvshm does not know the architecture %.80s, and reads %s only as %s",
                       json_object_to_json_string(item), architecture->type,
                       architecture->class_name);
    }
}

const struct kvs_architecture *kvs_architecture_find(const struct kvs_fields *top)
{
    const char *type = kvs_fields_text(top, "model_type", NULL);

    if (!type) {
        KVS_REFUSE(top, "it has no model_type, so it is no Hugging Face config.json");
        return NULL;
    }
    for (size_t i = 0; i < KVS_COUNT(architectures); i++) {
        if (strcmp(architectures[i].type, type) == 0) {
            check_classes(&architectures[i], top);
            return &architectures[i];
        }
    }
    refuse_type(top, type);
    return NULL;
}

static void refuse_variants(const struct kvs_fields *fields)
{
    static const char *const unknown[] = {
        "block_configs",   "compress_ratios",    "dual_chunk_attention_config",
        "index_topk_freq", "index_topk_pattern", "per_layer_config",
    };

    for (size_t i = 0; i < KVS_COUNT(unknown); i++)
        if (kvs_fields_has(fields, unknown[i]))
            KVS_REFUSE(fields, "kvshm does not know the cache of a model with %s", unknown[i]);
    if (!kvs_fields_flag(fields, "is_causal", true) ||
        kvs_fields_flag(fields, "use_bidirectional_attention", false))
        KVS_REFUSE(fields, "its attention is bidirectional, so it has no KV cache");
}

struct kvs_fields kvs_architecture_fields(const struct kvs_architecture *architecture,
                                          const struct kvs_fields *top)
{
    struct kvs_fields fields = *top;

    if (architecture->text_type) {
        fields = kvs_fields_section(top, "text_config");

        const char *type = kvs_fields_text(&fields, "model_type", architecture->text_type);
        if (!fields.object)
            KVS_REFUSE(top, "it has no text_config");
        if (strcmp(type, architecture->text_type) != 0)
            KVS_REFUSE(top, "its text_config has the model_type \"%.80s\", not %s", type,
                       architecture->text_type);
    }
    fields.defaults = architecture->defaults;
    refuse_variants(&fields);
    return fields;
}

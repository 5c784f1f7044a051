/* SPDX-License-Identifier: Apache-2.0 */
#include "src/model/mixers.h"

#include <string.h>

#include "src/base/arith.h"

/* FlashMLA, and the indexer of sparse attention, take only pages of this many tokens. */
#define FLASH_MLA_BLOCK_TOKENS 64U

/* FlashInfer's gated delta rule can store a state in mid-prefill only at multiples of this. */
#define DELTA_NET_CHUNK_TOKENS 64U

/* Sparse attention stores a float32 scale for each run of this many fp8 elements. */
#define SCALED_ELEMENTS 128U

static void add(struct kvs_stack *stack, const char *kind, uint32_t span_tokens, uint64_t bytes,
                uint32_t flags)
{
    if (bytes > KVSHM_MAX_BYTES)
        KVS_REFUSE(&stack->fields,
                   "layer %u would take %" PRIu64 " bytes for one token or state, which is over %u",
                   stack->number, bytes, KVSHM_MAX_BYTES);
    if (stack->n_layers == KVSHM_MAX_LAYERS)
        KVS_REFUSE(&stack->fields, "it has over %u layers with KV", KVSHM_MAX_LAYERS);
    if (*stack->fields.status)
        return;
    stack->numbers[stack->n_layers] = stack->number;
    stack->layers[stack->n_layers++] = (struct kvshm_layer_opts){
        .size = sizeof(struct kvshm_layer_opts),
        .flags = flags,
        .kind = kind,
        .span_tokens = span_tokens,
        .bytes = (uint32_t)bytes,
    };
}

uint32_t kvs_stack_share(const struct kvs_stack *stack, const char *name)
{
    uint32_t total = kvs_fields_size(&stack->fields, name);

    if (total % stack->n_ranks)
        KVS_REFUSE(&stack->fields, "%s is %u, which %u tensor-parallel ranks do not divide", name,
                   total, stack->n_ranks);
    return total / stack->n_ranks;
}

/* The first name if the file has that field, and else the second. */
static const char *either(const struct kvs_fields *fields, const char *first, const char *second)
{
    return kvs_fields_has(fields, first) ? first : second;
}

static uint32_t head_elements(const struct kvs_fields *fields, uint32_t n_heads)
{
    if (kvs_fields_has(fields, "head_dim"))
        return kvs_fields_size(fields, "head_dim");

    uint32_t hidden = kvs_fields_size(fields, "hidden_size");
    if (hidden % n_heads)
        KVS_REFUSE(fields, "it has no head_dim, and %u heads do not divide a hidden_size of %u",
                   n_heads, hidden);
    return hidden / n_heads;
}

void kvs_stack_add_attention(struct kvs_stack *stack, const char *kind, uint32_t span_tokens)
{
    const struct kvs_fields *fields = &stack->fields;
    const char *kv_name = either(fields, "num_key_value_heads", "num_attention_heads");
    uint32_t n_heads = kvs_fields_size(fields, "num_attention_heads");
    uint32_t n_kv_heads = kvs_fields_size(fields, kv_name);

    if (n_heads % n_kv_heads)
        KVS_REFUSE(fields, "num_key_value_heads is %u, which does not divide %u attention heads",
                   n_kv_heads, n_heads);
    kvs_stack_share(stack, "num_attention_heads");

    /* With more ranks than KV heads, several ranks keep the same head. */
    uint64_t n_own = stack->n_ranks % n_kv_heads ? kvs_stack_share(stack, kv_name) : 1;
    add(stack, span_tokens ? kind : "full", span_tokens,
        2 * n_own * head_elements(fields, n_heads) * stack->kv->bytes,
        n_kv_heads == 1 ? KVSHM_GROUP_REPLICATED : 0);
}

static uint64_t scaled_fp8_bytes(uint64_t n_elements)
{
    return n_elements + n_elements / SCALED_ELEMENTS * kvs_fp32.bytes;
}

void kvs_stack_add_mla(struct kvs_stack *stack)
{
    const struct kvs_fields *fields = &stack->fields;
    uint64_t latent = kvs_fields_size(fields, "kv_lora_rank");
    uint64_t rope = kvs_fields_size(fields, "qk_rope_head_dim");
    uint64_t bytes = (latent + rope) * stack->kv->bytes;
    bool is_sparse = kvs_fields_has(fields, "index_topk");
    bool is_fp8 = stack->kv->bytes == 1;

    kvs_stack_share(stack, "num_attention_heads");
    /* vLLM's fp8_ds_mla keeps the RoPE part in bf16. It exists for these sizes only. */
    if (is_sparse && is_fp8) {
        if (latent != 512 || rope != 64)
            KVS_REFUSE(
                fields,
                "sparse attention in fp8 needs a kv_lora_rank of 512 and a qk_rope_head_dim of 64");
        bytes = scaled_fp8_bytes(latent) + rope * kvs_bf16.bytes;
    }
    add(stack, "full", 0, bytes, KVSHM_GROUP_REPLICATED);
    if (is_sparse)
        add(stack, "full", 0, scaled_fp8_bytes(kvs_fields_size(fields, "index_head_dim")),
            KVSHM_GROUP_REPLICATED);
    if (is_sparse || is_fp8)
        stack->block_tokens = kvs_max(stack->block_tokens, FLASH_MLA_BLOCK_TOKENS);
}

/* A state is the recurrence's own, and the earlier inputs of a convolution over `channels`. */
static void add_state(struct kvs_stack *stack, uint64_t recurrent_bytes, uint64_t channels,
                      const char *kernel_name)
{
    uint32_t n_inputs = kvs_fields_size(&stack->fields, kernel_name) - 1;

    add(stack, "mamba", 0, recurrent_bytes + channels * n_inputs * stack->activation->bytes, 0);
}

void kvs_stack_add_gated_delta_net(struct kvs_stack *stack)
{
    uint64_t key_heads = kvs_stack_share(stack, "linear_num_key_heads");
    uint64_t value_heads = kvs_stack_share(stack, "linear_num_value_heads");
    uint64_t key_dim = kvs_fields_size(&stack->fields, "linear_key_head_dim");
    uint64_t values = value_heads * kvs_fields_size(&stack->fields, "linear_value_head_dim");

    add_state(stack, values * key_dim * stack->activation->bytes, 2 * key_heads * key_dim + values,
              "linear_conv_kernel_dim");
    stack->block_tokens = kvs_max(stack->block_tokens, DELTA_NET_CHUNK_TOKENS);
}

static uint32_t ssm_element_bytes(const struct kvs_stack *stack)
{
    const char *name = kvs_fields_text(&stack->fields, "mamba_ssm_cache_dtype", "float32");
    const struct kvs_element *element =
        strcmp(name, "auto") == 0 ? stack->activation : kvs_element_find(name);

    if (element && element->bytes > 1)
        return element->bytes;
    KVS_REFUSE(&stack->fields,
               "mamba_ssm_cache_dtype is \"%.80s\", but must be auto, bfloat16, float16 or float32",
               name);
    return 1;
}

void kvs_stack_add_mamba2(struct kvs_stack *stack)
{
    const struct kvs_fields *fields = &stack->fields;
    const char *groups_name = either(fields, "mamba_n_groups", "n_groups");
    uint64_t n_heads = kvs_stack_share(stack, "mamba_num_heads");
    uint64_t inner = n_heads * kvs_fields_size(fields, "mamba_head_dim");
    uint64_t state_size = kvs_fields_size(fields, "ssm_state_size");
    /* A single group is copied to every rank. Several must be split. */
    uint64_t n_groups =
        kvs_fields_size(fields, groups_name) == 1 ? 1 : kvs_stack_share(stack, groups_name);

    add_state(stack, inner * state_size * ssm_element_bytes(stack),
              inner + 2 * n_groups * state_size, either(fields, "mamba_d_conv", "conv_kernel"));
}

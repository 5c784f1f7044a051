/* SPDX-License-Identifier: Apache-2.0 */
/* From a checkpoint's config.json to its layers, their pipeline stages, and a layout. */
#include <kvshm/model.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/opts.h"
#include "src/cache/config/options.h"
#include "src/model/architectures.h"
#include "src/model/json_file.h"
#include "src/model/length.h"

#define CONFIG_FILE   "config.json"
#define MODELOPT_FILE "hf_quant_config.json"

/* The public part comes first, so that its address is the allocation's. */
struct reading {
    struct kvshm_model model;
    struct kvshm_model_opts opts;
    struct kvshm_pool_opts pool;
    char path[PATH_MAX + sizeof(CONFIG_FILE) + 1]; /* of the file, also if a folder was given */
    enum kvshm_status status;                      /* of all its kvs_fields */
    struct kvs_stack stack;
};

static enum kvshm_status read_opts(struct reading *reading, const struct kvshm_model_opts *given)
{
    struct kvshm_model_opts *opts = &reading->opts;

    if (kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_model_opts") ||
        kvs_opts_copy(&reading->pool, sizeof(reading->pool), opts->pool, "kvshm_pool_opts"))
        return KVSHM_INVALID;
    if (!opts->path || !*opts->path || strlen(opts->path) >= PATH_MAX)
        return KVS_FAIL(KVSHM_INVALID, "it takes the path of a config.json, or of its folder");
    opts->n_ranks = kvs_or_default(opts->n_ranks, 1);
    opts->n_stages = kvs_or_default(opts->n_stages, 1);

    const struct kvs_range ranges[] = {
        {"n_ranks", opts->n_ranks, 1, KVSHM_MAX_RANKS},
        {"n_stages", opts->n_stages, 1, KVSHM_MAX_STAGES},
        {"unused", opts->unused, 0, 0},
    };
    if (kvs_opts_ranges(ranges, KVS_COUNT(ranges)))
        return KVSHM_INVALID;
    if (opts->n_ranks % opts->n_stages)
        return KVS_FAIL(KVSHM_INVALID, "%u stages do not divide %u ranks", opts->n_stages,
                        opts->n_ranks);
    reading->stack.n_ranks = opts->n_ranks / opts->n_stages;

    if (opts->kv_type && strcasecmp(opts->kv_type, "auto") != 0 &&
        !(reading->stack.kv = kvs_element_find(opts->kv_type)))
        return KVS_FAIL(KVSHM_INVALID,
                        "the KV type is \"%.80s\", but must be auto, bf16, fp16, fp32 or fp8",
                        opts->kv_type);
    return KVSHM_OK;
}

static void find_file(struct reading *reading)
{
    const char *path = reading->opts.path;
    struct stat info;

    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode))
        snprintf(reading->path, sizeof(reading->path), "%s%s" CONFIG_FILE, path,
                 path[strlen(path) - 1] == '/' ? "" : "/");
    else
        snprintf(reading->path, sizeof(reading->path), "%s", path);
}

/* ModelOpt's checkpoints may describe their quantization in a file beside config.json. */
static const struct kvs_element *read_modelopt_file(struct reading *reading, bool is_mla)
{
    struct kvs_fields quantization = {.status = &reading->status};
    const char *slash = strrchr(reading->path, '/');
    char path[sizeof(reading->path) + sizeof(MODELOPT_FILE)];

    snprintf(path, sizeof(path), "%.*s" MODELOPT_FILE, slash ? (int)(slash - reading->path) + 1 : 0,
             reading->path);
    if (reading->status || access(path, F_OK) != 0)
        return NULL;
    reading->status = kvs_json_file_read(path, &quantization.object);

    const struct kvs_element *element = kvs_element_of_quantization(&quantization, is_mla);
    json_object_put(quantization.object);
    if (reading->status)
        kvs_set_error(MODELOPT_FILE " beside it: %s", kvshm_last_error());
    return element;
}

/* The element type that the checkpoint's quantization gives its KV, or NULL. */
static const struct kvs_element *read_quantization(struct reading *reading,
                                                   const struct kvs_fields *top)
{
    const struct kvs_fields *text = &reading->stack.fields;
    const struct kvs_fields places[] = {
        kvs_fields_section(top, "quantization_config"),
        kvs_fields_section(text, "quantization_config"),
        kvs_fields_section(top, "compression_config"),
    };
    bool is_mla = kvs_fields_has(text, "kv_lora_rank");

    for (size_t i = 0; i < KVS_COUNT(places); i++)
        if (places[i].object)
            return kvs_element_of_quantization(&places[i], is_mla);
    return read_modelopt_file(reading, is_mla);
}

static void choose_elements(struct reading *reading, const struct kvs_architecture *architecture,
                            const struct kvs_fields *top)
{
    struct kvs_stack *stack = &reading->stack;

    if (stack->kv == &kvs_fp32)
        stack->activation = &kvs_fp32;
    else if (architecture->avoids_fp16)
        stack->activation = &kvs_bf16;
    else
        stack->activation = kvs_element_of_model(top, &stack->fields);
    if (!stack->kv)
        stack->kv = read_quantization(reading, top);
    if (!stack->kv)
        stack->kv = stack->activation;
    if (stack->kv == &kvs_fp8_ds_mla && !kvs_fields_has(&stack->fields, "index_topk"))
        KVS_REFUSE(top, "fp8_ds_mla is a KV type of sparse MLA only; use fp8");
}

static void add_layers(struct kvs_stack *stack, const struct kvs_architecture *architecture)
{
    const struct kvs_fields *fields = &stack->fields;
    size_t depth = architecture->count_layers ? architecture->count_layers(fields)
                                              : kvs_fields_size(fields, "num_hidden_layers");

    if (depth > KVSHM_MAX_LAYERS)
        KVS_REFUSE(fields, "it has %zu layers, which is over %u", depth, KVSHM_MAX_LAYERS);
    stack->depth = (uint32_t)depth;
    stack->block_tokens = KVS_DEFAULT_BLOCK_TOKENS;
    for (stack->number = 0; stack->number < stack->depth && !*fields->status; stack->number++)
        architecture->add_layer(stack);
}

/* As in vLLM, the layers that are left over go to the stages just before the last, one to each. */
static uint32_t stage_depth(uint32_t depth, uint32_t n_stages, uint32_t stage)
{
    uint32_t n_later = n_stages - 1 - stage;

    return depth / n_stages + (n_later >= 1 && n_later <= depth % n_stages);
}

static enum kvshm_status split_stages(struct reading *reading)
{
    struct kvshm_model *model = &reading->model;
    struct kvs_stack *stack = &reading->stack;

    for (uint32_t stage = 0, end = 0, i = 0; stage < reading->opts.n_stages; stage++) {
        uint64_t token_bytes = 0;
        uint64_t state_bytes = 0;

        end += stage_depth(stack->depth, reading->opts.n_stages, stage);
        for (; i < stack->n_layers && stack->numbers[i] < end; i++) {
            struct kvshm_layer_opts *layer = &stack->layers[i];

            layer->stage = stage;
            *(strcmp(layer->kind, "mamba") == 0 ? &state_bytes : &token_bytes) += layer->bytes;
        }
        if (!token_bytes && !state_bytes)
            return KVS_FAIL(KVSHM_INVALID, "of its %u layers, stage %u would have none with KV",
                            stack->depth, stage);
        model->token_bytes = kvs_max64(model->token_bytes, token_bytes);
        model->state_bytes = kvs_max64(model->state_bytes, state_bytes);
    }
    return KVSHM_OK;
}

static enum kvshm_status read_config(struct reading *reading, const struct kvs_fields *top)
{
    const struct kvs_architecture *architecture = kvs_architecture_find(top);
    struct kvs_stack *stack = &reading->stack;

    if (!architecture)
        return KVSHM_INVALID;
    stack->fields = kvs_architecture_fields(architecture, top);
    choose_elements(reading, architecture, top);
    add_layers(stack, architecture);
    reading->model = (struct kvshm_model){
        .type = architecture->type,
        .kv_type = stack->kv->name,
        .layers = stack->layers,
        .layer_numbers = stack->numbers,
        .n_layers = stack->n_layers,
        .max_seq_tokens = kvs_length_read(&stack->fields, architecture->has_scaled_length),
        .block_tokens = stack->block_tokens,
    };
    return reading->status ? reading->status : split_stages(reading);
}

static enum kvshm_status lay_out(struct reading *reading)
{
    struct kvshm_model *model = &reading->model;
    struct kvshm_pool_opts *pool = &reading->pool;
    uint64_t free_bytes[KVSHM_MAX_RANKS];
    const struct kvshm_layout_opts opts = {
        .size = sizeof(opts),
        .n_layers = model->n_layers,
        .layers = model->layers,
        .pool = pool,
        .free_bytes = reading->opts.kv_bytes ? free_bytes : NULL,
        .n_ranks = reading->opts.kv_bytes ? reading->opts.n_ranks : 0,
    };

    for (uint32_t rank = 0; rank < opts.n_ranks; rank++)
        free_bytes[rank] = reading->opts.kv_bytes;
    pool->size = sizeof(*pool);
    pool->max_seq_tokens = kvs_or_default(pool->max_seq_tokens, model->max_seq_tokens);
    pool->block_tokens = kvs_or_default(pool->block_tokens, model->block_tokens);
    return kvshm_layout_create(&opts, &model->layout);
}

static enum kvshm_status read_model(struct reading *reading, const struct kvshm_model_opts *opts)
{
    struct kvs_fields top = {.status = &reading->status};

    if (read_opts(reading, opts))
        return KVS_FAIL(KVSHM_INVALID, "cannot read a model: %s", kvshm_last_error());
    find_file(reading);

    enum kvshm_status status = kvs_json_file_read(reading->path, &top.object);
    if (!status)
        status = read_config(reading, &top);
    json_object_put(top.object);
    if (!status && (reading->opts.kv_bytes || reading->pool.n_blocks))
        status = lay_out(reading);
    return status ? KVS_FAIL(status, "%.1024s: %s", reading->path, kvshm_last_error()) : KVSHM_OK;
}

enum kvshm_status kvshm_model_read(const struct kvshm_model_opts *opts,
                                   const struct kvshm_model **model)
{
    if (!model)
        return KVS_FAIL_NULL("model");
    *model = NULL;

    struct reading *reading = calloc(1, sizeof(*reading));
    if (!reading)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a model");

    enum kvshm_status status = read_model(reading, opts);
    if (status)
        free(reading);
    else
        *model = &reading->model;
    return status;
}

void kvshm_model_free(const struct kvshm_model *model)
{
    if (model)
        kvshm_layout_free(model->layout);
    free((void *)model);
}

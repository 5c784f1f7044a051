/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/layout/layers.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/opts.h"

static enum kvshm_status copy_layer(struct kvshm_layer_opts *layer, const struct kvs_kind **kind,
                                    const struct kvshm_layout_opts *opts, uint32_t number)
{
    enum kvshm_status status =
        kvs_opts_copy_item(layer, sizeof(*layer), opts->layers, number, "kvshm_layer_opts");
    const struct kvs_range ranges[] = {
        {"span_tokens", layer->span_tokens, 0, KVSHM_MAX_TOKENS},
        {"block_tokens", layer->block_tokens, 0, KVSHM_MAX_TOKENS},
        {"stage", layer->stage, 0, KVSHM_MAX_STAGES - 1},
        {"unused", layer->unused, 0, 0},
    };

    if (!status)
        status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (!status)
        status = kvs_kind_find(layer->kind, kind);
    if (!status && (*kind)->span && !layer->span_tokens)
        return KVS_FAIL(KVSHM_INVALID, "%s needs span_tokens: %s", (*kind)->name, (*kind)->span);
    return status;
}

/* A layer that looked further back than its source would read blocks that are long released. */
static enum kvshm_status read_sharer(struct kvs_layers *layers,
                                     const struct kvshm_layout_opts *opts,
                                     const struct kvshm_layer_opts *layer,
                                     const struct kvs_kind *kind, uint32_t number)
{
    uintptr_t offset = (uintptr_t)layer->source - (uintptr_t)opts->layers;
    uintptr_t source_number = offset / opts->layers->size;
    const struct kvs_kind *source_kind;
    struct kvshm_layer_opts source;

    if (offset % opts->layers->size || source_number >= number)
        return KVS_FAIL(KVSHM_INVALID, "its source is no earlier layer of the same array");
    if (copy_layer(&source, &source_kind, opts, (uint32_t)source_number))
        return KVSHM_INVALID;
    if (source_kind != kind || source.span_tokens != layer->span_tokens ||
        source.stage != layer->stage ||
        (layer->block_tokens && layer->block_tokens != source.block_tokens))
        return KVS_FAIL(KVSHM_INVALID,
                        "its source, layer %u, has another kind, span, stage or block_tokens",
                        (uint32_t)source_number);
    layers->sources[number] = layers->sources[source_number];
    return KVSHM_OK;
}

/* The least that holds a run and the drafts, and divides the usual block sizes if the run does. */
static uint32_t circular_tokens(uint32_t run_tokens, uint32_t draft_tokens)
{
    uint32_t n_tokens = run_tokens;

    while (n_tokens < run_tokens + draft_tokens)
        n_tokens *= 2;
    return n_tokens;
}

/* Compressed layers and full ones hold the same blocks, unless only the latter are sharded. */
static const struct kvs_kind *rules_of(const struct kvs_kind *kind,
                                       const struct kvshm_layout_opts *opts)
{
    return kind->compresses && opts->cp_ranks <= 1 ? kind->compresses : kind;
}

static bool can_join(const struct kvs_family *a, const struct kvs_family *b,
                     const struct kvshm_layout_opts *opts)
{
    return rules_of(a->kind, opts) == rules_of(b->kind, opts) && a->is_compact == b->is_compact &&
           (a->span_tokens == b->span_tokens || a->kind->compresses || b->kind->compresses) &&
           a->checkpoint_align == b->checkpoint_align && a->fixed_tokens == b->fixed_tokens;
}

/* A cache group's slots are those of the least compression that all its layers' are made of. */
static enum kvshm_status join(struct kvs_family *family, const struct kvs_family *layer)
{
    uint64_t run_tokens = kvs_lcm(family->run_tokens, layer->run_tokens);

    if (run_tokens > KVSHM_MAX_TOKENS || family->fixed_tokens % run_tokens)
        return KVS_FAIL(KVSHM_INVALID, "its blocks cannot have whole slots of %u tokens",
                        layer->run_tokens);
    family->run_tokens = (uint32_t)run_tokens;
    family->token_bytes = kvs_max(family->token_bytes, layer->token_bytes);
    if (family->kind->compresses && layer->kind->compresses) {
        family->span_tokens = kvs_gcd(family->span_tokens, layer->span_tokens);
    } else if (family->kind->compresses) {
        family->kind = layer->kind;
        family->span_tokens = layer->span_tokens;
    }
    return KVSHM_OK;
}

static enum kvshm_status read_layer(struct kvs_layers *layers, const struct kvshm_layout_opts *opts,
                                    const struct kvshm_pool_opts *pool, uint32_t number)
{
    struct kvshm_layer_opts layer;
    const struct kvs_kind *kind;

    if (copy_layer(&layer, &kind, opts, number))
        return KVSHM_INVALID;
    if (layer.source)
        return read_sharer(layers, opts, &layer, kind, number);
    if (!layer.bytes)
        return KVS_FAIL(KVSHM_INVALID, "it has no bytes");
    /* In the pool, a circular buffer would take a whole block that nobody can ever hit. */
    if (kind->is_circular) {
        layer.flags |= KVSHM_GROUP_COMPACT;
        layer.block_tokens = kvs_or_default(layer.block_tokens,
                                            circular_tokens(layer.span_tokens, pool->draft_tokens));
    }

    uint32_t tokens_per_slot = kind->compresses ? layer.span_tokens : 1;
    const struct kvs_family own = {
        .kind = kind,
        .span_tokens = layer.span_tokens,
        .checkpoint_align = layer.checkpoint_align,
        .fixed_tokens = layer.block_tokens,
        .is_compact = layer.flags & KVSHM_GROUP_COMPACT,
        .run_tokens = tokens_per_slot,
        .token_bytes = kvs_ceil_div(layer.bytes, tokens_per_slot),
    };
    uint32_t f = 0;
    while (f < layers->n_families && !can_join(&layers->families[f], &own, opts))
        f++;
    if (f == KVSHM_MAX_GROUPS)
        return KVS_FAIL(KVSHM_INVALID, "it would need more than %u groups", KVSHM_MAX_GROUPS);
    if (f == layers->n_families)
        layers->families[layers->n_families++] = own;

    layers->sources[number] = number;
    layers->layers[layers->n_layers++] =
        (struct kvs_layer){number, f, layer.stage, layer.flags, layer.bytes, tokens_per_slot, 0};
    layers->n_stages = kvs_max(layers->n_stages, layer.stage + 1);
    layers->stage_starts[layer.stage + 1]++;
    return join(&layers->families[f], &own);
}

static int compare_layers(const void *first, const void *second)
{
    const struct kvs_layer *a = first;
    const struct kvs_layer *b = second;
    uint64_t a_bytes = (uint64_t)a->bytes * b->tokens_per_slot;
    uint64_t b_bytes = (uint64_t)b->bytes * a->tokens_per_slot;

    if (a->family != b->family)
        return a->family < b->family ? -1 : 1;
    if (a->stage != b->stage)
        return a->stage < b->stage ? -1 : 1;
    if (a_bytes != b_bytes)
        return a_bytes > b_bytes ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

enum kvshm_status kvs_layers_read(struct kvs_layers *layers, const struct kvshm_layout_opts *opts,
                                  const struct kvshm_pool_opts *pool)
{
    for (uint32_t i = 0; i < opts->n_layers; i++)
        if (read_layer(layers, opts, pool, i))
            return KVS_FAIL(KVSHM_INVALID, "layer %u: %s", i, kvshm_last_error());
    for (uint32_t s = 0; s < layers->n_stages; s++) {
        if (!layers->stage_starts[s + 1])
            return KVS_FAIL(KVSHM_INVALID, "stage %u has no layer with KV", s);
        layers->stage_starts[s + 1] += layers->stage_starts[s];
    }

    qsort(layers->layers, layers->n_layers, sizeof(*layers->layers), compare_layers);
    for (struct kvs_layer *l = layers->layers; l < layers->layers + layers->n_layers; l++) {
        struct kvs_family *family = &layers->families[l->family];

        if (l > layers->layers && l[-1].family == l->family && l[-1].stage == l->stage)
            l->turn = l[-1].turn + 1;
        family->depth = kvs_max(family->depth, l->turn + 1);
    }
    return KVSHM_OK;
}

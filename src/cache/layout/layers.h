/* SPDX-License-Identifier: Apache-2.0 */
/* A model's layers, checked and sorted into families. This is the input of a layout. */
#ifndef KVS_CACHE_LAYOUT_LAYERS_H
#define KVS_CACHE_LAYOUT_LAYERS_H

#include "src/cache/kinds/kind.h"

/* Layers that can share a cache group, since they hold and release blocks by the same rules. */
struct kvs_family {
    const struct kvs_kind *kind;
    uint32_t span_tokens;
    uint32_t checkpoint_align;
    uint32_t fixed_tokens; /* the block size that its layers demand, or zero */
    bool is_compact;
    uint32_t run_tokens; /* a block must be a multiple of this, to have whole slots in all layers */
    uint32_t token_bytes; /* the most that a layer has for a token, or for a state */
    uint32_t depth;       /* the most layers that it has in one stage */
};

struct kvs_layer {
    uint32_t number; /* in the caller's array */
    uint32_t family;
    uint32_t stage;
    uint32_t flags;
    uint32_t bytes;
    uint32_t tokens_per_slot;
    uint32_t turn; /* how many layers of its family and stage are sorted before it */
};

struct kvs_layers {
    /* Those with KV of their own, by family, then by stage, and then the largest first. */
    struct kvs_layer layers[KVSHM_MAX_LAYERS];
    uint32_t n_layers;
    struct kvs_family families[KVSHM_MAX_GROUPS]; /* in the order of their first layers */
    uint32_t n_families;
    uint32_t n_stages;
    uint32_t stage_starts[KVSHM_MAX_STAGES + 1]; /* how many layers the stages before each have */
    uint32_t sources[KVSHM_MAX_LAYERS]; /* for each of the caller's layers, whose KV it reads */
};

/* `layers` is zeroed. `pool` has its defaults. KVSHM_INVALID names the layer. */
enum kvshm_status kvs_layers_read(struct kvs_layers *layers, const struct kvshm_layout_opts *opts,
                                  const struct kvshm_pool_opts *pool);

static inline uint64_t kvs_layer_page_bytes(const struct kvs_layers *layers,
                                            const struct kvs_layer *layer, uint32_t block_tokens)
{
    if (layers->families[layer->family].kind->is_recurrent)
        return layer->bytes;
    return (uint64_t)(block_tokens / layer->tokens_per_slot) * layer->bytes;
}

#endif

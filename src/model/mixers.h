/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a transformer layer keeps on one rank, for each way to mix tokens: attention, MLA, and the
 * two recurrences. Each call appends to a stack of layers, and fails as those of fields.h do.
 */
#ifndef KVS_MODEL_MIXERS_H
#define KVS_MODEL_MIXERS_H

#include <kvshm/pool.h>

#include "src/model/element.h"

struct kvs_stack {
    struct kvs_fields fields;             /* the text model's */
    const struct kvs_element *kv;         /* of the KV cache */
    const struct kvs_element *activation; /* what the model computes in */
    uint32_t n_ranks;                     /* in one stage */
    uint32_t depth;                       /* how many transformer layers there are */
    uint32_t number;                      /* the transformer layer that is being added */

    /* The results. */
    struct kvshm_layer_opts layers[KVSHM_MAX_LAYERS];
    uint32_t numbers[KVSHM_MAX_LAYERS];
    uint32_t n_layers;
    uint32_t block_tokens; /* raised where a kernel needs larger blocks */
};

/* One rank's share of a field that counts heads. The ranks must divide it. */
uint32_t kvs_stack_share(const struct kvs_stack *stack, const char *name);

/* `kind` is "window" or "chunked". Without a span, it is full attention. */
void kvs_stack_add_attention(struct kvs_stack *stack, const char *kind, uint32_t span_tokens);

/* With index_topk, the attention is sparse, and its indexer's keys are a second layer. */
void kvs_stack_add_mla(struct kvs_stack *stack);

void kvs_stack_add_gated_delta_net(struct kvs_stack *stack);
void kvs_stack_add_mamba2(struct kvs_stack *stack);

#endif

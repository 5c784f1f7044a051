/* SPDX-License-Identifier: Apache-2.0 */
/* The models that kvshm knows, and which layer of each is of which kind. */
#ifndef KVS_MODEL_ARCHITECTURES_H
#define KVS_MODEL_ARCHITECTURES_H

#include "src/model/mixers.h"

struct kvs_architecture {
    const char *type;       /* model_type */
    const char *class_name; /* in `architectures` */
    const char *text_type;  /* if it is multimodal: the model_type of its text_config */
    /* Those that checkpoints rely on. Any other field that a layer needs must be in the file. */
    const struct kvs_default *defaults;
    /* Add what transformer layer stack->number keeps, if anything. */
    void (*add_layer)(struct kvs_stack *stack);
    /* Optional. By default the number of transformer layers is num_hidden_layers. */
    size_t (*count_layers)(const struct kvs_fields *fields);
    bool has_scaled_length; /* max_position_embeddings includes any RoPE scaling */
    bool avoids_fp16;       /* it overflows in fp16, so vLLM runs such a checkpoint in bf16 */
};

/* Returns NULL, and refuses the model by name, if it is not known. */
const struct kvs_architecture *kvs_architecture_find(const struct kvs_fields *top);

/* The text model's fields. It refuses any that change the cache in a way that is not known. */
struct kvs_fields kvs_architecture_fields(const struct kvs_architecture *architecture,
                                          const struct kvs_fields *top);

#endif

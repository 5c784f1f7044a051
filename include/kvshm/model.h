/* SPDX-License-Identifier: Apache-2.0 */
/* A model's layers and pool, from its Hugging Face config.json. See kvshm_model_read(3). */
#ifndef KVSHM_MODEL_H
#define KVSHM_MODEL_H

#include <kvshm/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_model_opts {
    uint32_t size;
    uint32_t n_ranks; /* of all stages together; default 1 */
    const char *path; /* config.json, or its folder; required */
    /*
     * "bf16", "fp16", "fp32", "fp8", or a spelling of these that vLLM's --kv-cache-dtype has. The
     * default, "auto", is the checkpoint's. With "fp32", recurrent states are 32 bits wide too.
     */
    const char *kv_type;
    uint32_t n_stages; /* of a pipeline, among which the layers are split as in vLLM; default 1 */
    uint32_t unused;
    /* Optional, and without groups. Its max_seq_tokens and block_tokens default to the model's. */
    const struct kvshm_pool_opts *pool;
    uint64_t kv_bytes; /* the memory for KV on each GPU; optional */
};

struct kvshm_model {
    const char *type;    /* the file's model_type */
    const char *kv_type; /* "bf16", "fp16", "fp32", "fp8" or "fp8_e5m2" */
    /* Those that keep KV or a state, in the model's order, as kvshm_layout_create() takes them. */
    const struct kvshm_layer_opts *layers;
    /* For each, the transformer layer that it belongs to. An indexer follows its layer's MLA. */
    const uint32_t *layer_numbers;
    uint32_t n_layers;
    uint32_t max_seq_tokens; /* the longest sequence that the file allows */
    uint32_t block_tokens;   /* the usual kernels of this model take multiples of this block size */
    uint32_t unused;
    /* On one rank. In a pipeline, each of these two is that of the stage where it is largest. */
    uint64_t token_bytes;              /* one token's KV, in all attention layers */
    uint64_t state_bytes;              /* one sequence's recurrent states */
    const struct kvshm_layout *layout; /* NULL unless kv_bytes or the pool's n_blocks was given */
};

/*
 * KVSHM_INVALID: the model is not known, the file makes no sense, or the ranks cannot share its
 * heads. KVSHM_SYSTEM: the file cannot be read. KVSHM_NEVER_FITS: kv_bytes is too little.
 */
enum kvshm_status kvshm_model_read(const struct kvshm_model_opts *opts,
                                   const struct kvshm_model **model);

/* Frees all that the model points to, its layout too. Accepts NULL. */
void kvshm_model_free(const struct kvshm_model *model);

#ifdef __cplusplus
}
#endif
#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The element types of KV and of states: those that a caller names, and a checkpoint's own. */
#ifndef KVS_MODEL_ELEMENT_H
#define KVS_MODEL_ELEMENT_H

#include "src/model/fields.h"

struct kvs_element {
    const char *name;
    uint32_t bytes;
};

extern const struct kvs_element kvs_bf16, kvs_fp16, kvs_fp32, kvs_fp8;

/* fp8 under the name that vLLM has for it in sparse MLA, and only there. */
extern const struct kvs_element kvs_fp8_ds_mla;

/* By kvshm's name or by vLLM's. NULL if it is not known. */
const struct kvs_element *kvs_element_find(const char *name);

/* What the model computes in, as with vLLM's --dtype auto. `text` has the text model's fields. */
const struct kvs_element *kvs_element_of_model(const struct kvs_fields *top,
                                               const struct kvs_fields *text);

/* What a quantization_config asks the KV to be stored in, or NULL if it does not say. */
const struct kvs_element *kvs_element_of_quantization(const struct kvs_fields *quantization,
                                                      bool is_mla);

#endif

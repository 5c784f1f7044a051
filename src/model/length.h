/* SPDX-License-Identifier: Apache-2.0 */
/* A model's maximum sequence length, as vLLM derives its default max_model_len. */
#ifndef KVS_MODEL_LENGTH_H
#define KVS_MODEL_LENGTH_H

#include "src/model/fields.h"

/* With is_scaled, the file's length already includes the factor of any RoPE scaling. */
uint32_t kvs_length_read(const struct kvs_fields *fields, bool is_scaled);

#endif

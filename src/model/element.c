/* SPDX-License-Identifier: Apache-2.0 */
#include "src/model/element.h"

#include <string.h>
#include <strings.h>

#include "src/base/arith.h"

const struct kvs_element kvs_bf16 = {"bf16", 2};
const struct kvs_element kvs_fp16 = {"fp16", 2};
const struct kvs_element kvs_fp32 = {"fp32", 4};
const struct kvs_element kvs_fp8 = {"fp8", 1};
const struct kvs_element kvs_fp8_ds_mla = {"fp8", 1};
static const struct kvs_element fp8_e5m2 = {"fp8_e5m2", 1};

const struct kvs_element *kvs_element_find(const char *name)
{
    static const struct {
        const char *name;
        const struct kvs_element *element;
    } spellings[] = {
        {"bf16", &kvs_bf16},     {"bfloat16", &kvs_bf16},
        {"fp16", &kvs_fp16},     {"float16", &kvs_fp16},
        {"fp32", &kvs_fp32},     {"float32", &kvs_fp32},
        {"fp8", &kvs_fp8},       {"fp8_e4m3", &kvs_fp8},
        {"fp8_inc", &kvs_fp8},   {"fp8_ds_mla", &kvs_fp8_ds_mla},
        {"fp8_e5m2", &fp8_e5m2},
    };

    for (size_t i = 0; i < KVS_COUNT(spellings); i++)
        if (strcasecmp(spellings[i].name, name) == 0)
            return spellings[i].element;
    return NULL;
}

static const char *dtype_of(const struct kvs_fields *fields, const char *fallback)
{
    return kvs_fields_text(fields, "dtype", kvs_fields_text(fields, "torch_dtype", fallback));
}

const struct kvs_element *kvs_element_of_model(const struct kvs_fields *top,
                                               const struct kvs_fields *text)
{
    const char *name = dtype_of(top, dtype_of(text, "bfloat16"));
    const struct kvs_element *element = kvs_element_find(name);

    if (!element || element->bytes == 1)
        KVS_REFUSE(top, "its dtype is \"%.80s\", but must be bfloat16, float16 or float32", name);
    return element == &kvs_fp16 ? &kvs_fp16 : &kvs_bf16; /* float32 weights are cast down */
}

static bool is_fp8_scheme(const struct kvs_fields *scheme)
{
    return kvs_fields_optional(scheme, "num_bits") == 8 &&
           strcmp(kvs_fields_text(scheme, "type", ""), "float") == 0 &&
           !kvs_fields_flag(scheme, "dynamic", false);
}

const struct kvs_element *kvs_element_of_quantization(const struct kvs_fields *quantization,
                                                      bool is_mla)
{
    /* ModelOpt's own file has the same fields one level down. */
    struct kvs_fields inner = kvs_fields_section(quantization, "quantization");
    const struct kvs_fields *fields = inner.object ? &inner : quantization;
    const char *name =
        kvs_fields_get(fields, "kv_cache_scheme") ? "kv_cache_scheme" : "kv_cache_quant_algo";
    json_object *value = kvs_fields_get(fields, name);
    const struct kvs_fields scheme = {value, NULL, fields->status};

    /* vLLM applies this method's scheme in ordinary attention only. */
    if (!value || (is_mla && strcmp(kvs_fields_text(quantization, "quant_method", ""),
                                    "compressed-tensors") == 0))
        return NULL;
    if (json_object_is_type(value, json_type_object)
            ? !is_fp8_scheme(&scheme)
            : strcasecmp(json_object_get_string(value), "fp8") != 0)
        kvs_fields_refuse_value(fields, name, value, "static FP8, unless the KV type is given");
    return &kvs_fp8;
}

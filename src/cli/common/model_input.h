/* SPDX-License-Identifier: Apache-2.0 */
/* Reading the model that the command line of kvshm replay or kvshm size names. */
#ifndef KVS_CLI_COMMON_MODEL_INPUT_H
#define KVS_CLI_COMMON_MODEL_INPUT_H

#include <kvshm/kvshm.h>

struct model_args {
    const char *path;
    const char *kv_type;
};

/* The items for a command's array of struct option_spec, and their lines of its help. */
/* clang-format off */
#define MODEL_OPTIONS(args)                                                                        \
    {"model", .text = &(args)->path},                                                              \
    {"kv-type", .text = &(args)->kv_type}
/* clang-format on */

#define MODEL_HELP                                                                                 \
    "  --model CONFIG        a Hugging Face config.json or its folder, for the layers\n"           \
    "  --kv-type TYPE        auto, bf16, fp16, fp32 or fp8 (default: auto, the model's)\n"

/* n_groups is how often --group was given. Both return an exit status. */
int check_model_args(const struct model_args *args, uint32_t n_groups);

/* `opts` has all but the path and the KV type. The caller frees *model. */
int load_model(const struct model_args *args, struct kvshm_model_opts opts,
               const struct kvshm_model **model);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Reads a model through the library, and prints its errors. */
#include "src/cli/common/model_input.h"

#include "src/cli/common/errors.h"

int check_model_args(const struct model_args *args, uint32_t n_groups)
{
    if (args->path && n_groups)
        return FAIL(EXIT_USAGE, "--model gives the cache groups, so leave out --group");
    if (args->kv_type && !args->path)
        return FAIL(EXIT_USAGE, "--kv-type needs --model");
    return EXIT_OK;
}

int load_model(const struct model_args *args, struct kvshm_model_opts opts,
               const struct kvshm_model **model)
{
    opts.size = sizeof(opts);
    opts.path = args->path;
    opts.kv_type = args->kv_type;
    return kvshm_model_read(&opts, model) ? FAIL(EXIT_USAGE, "%s", kvshm_last_error()) : EXIT_OK;
}

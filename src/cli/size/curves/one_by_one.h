/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size without a simulation: the hits of a trace's prompts, served one at a time. */
#ifndef KVS_CLI_SIZE_CURVES_ONE_BY_ONE_H
#define KVS_CLI_SIZE_CURVES_ONE_BY_ONE_H

#include "src/cli/size/args.h"

/* Returns an exit status. */
int size_one_by_one(const struct size_args *args, const struct trace *trace);

#endif

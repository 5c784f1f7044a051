/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size with a simulation, which runs once for each combination of the choices. */
#ifndef KVS_CLI_SIZE_SWEEP_SWEEP_H
#define KVS_CLI_SIZE_SWEEP_SWEEP_H

#include "src/cli/size/args.h"

/* Returns an exit status. */
int size_by_simulation(const struct size_args *args, const struct trace *trace);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Serving a trace on a virtual clock. docs/sizing.md says what is modelled, and what is not. */
#ifndef KVS_CLI_SIMULATE_SIMULATE_H
#define KVS_CLI_SIMULATE_SIMULATE_H

#include "src/cli/common/progress_bar.h"
#include "src/cli/simulate/scenario.h"

/* The same scenario always has the same outcome. Returns an exit status. */
int simulate(const struct scenario *scenario, struct progress_bar *bar, struct outcome *outcome);

#endif

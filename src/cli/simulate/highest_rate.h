/* SPDX-License-Identifier: Apache-2.0 */
/* Searching for the highest rate of requests at which a scenario meets a latency target. */
#ifndef KVS_CLI_SIMULATE_HIGHEST_RATE_H
#define KVS_CLI_SIMULATE_HIGHEST_RATE_H

#include "src/cli/common/progress_bar.h"
#include "src/cli/simulate/scenario.h"

/* A typical search takes this many runs. */
#define RATE_SEARCH_RUNS 7U

/* The target is met at `met`, and missed at `missed`, which is at most 5% higher. */
struct rate_bounds {
    double met;    /* zero if it is missed even at a 256th of the first rate */
    double missed; /* zero if it is met even at 256 times the first rate */
};

bool meets_target(const struct outcome *outcome, struct latency_target target);

/* `bounds` starts with what is known, which is at least one rate. Returns an exit status. */
int find_highest_rate(const struct scenario *scenario, struct latency_target target,
                      struct progress_bar *bar, struct rate_bounds *bounds);

#endif

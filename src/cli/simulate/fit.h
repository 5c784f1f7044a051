/* SPDX-License-Identifier: Apache-2.0 */
/* Fitting the prices of a step's work to the steps of a recording. */
#ifndef KVS_CLI_SIMULATE_FIT_H
#define KVS_CLI_SIMULATE_FIT_H

#include "src/cli/simulate/step_cost.h"
#include "src/trace/recording.h"

#define FIT_MIN_STEPS 20U

struct fit {
    struct step_cost cost; /* no price is negative */
    uint64_t n_steps;      /* that it used */
    uint64_t n_outliers;   /* that it left out, such as a step that compiled a kernel */
    double error;          /* the sum of those steps' errors, over the sum of their times */
};

struct fit fit_step_cost(const struct recorded_step *steps, uint64_t n_steps);

#endif

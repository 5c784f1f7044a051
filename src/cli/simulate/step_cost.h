/* SPDX-License-Identifier: Apache-2.0 */
/* The time that a step takes: a sum of five terms, each a count of work times its price. */
#ifndef KVS_CLI_SIMULATE_STEP_COST_H
#define KVS_CLI_SIMULATE_STEP_COST_H

#include <stdint.h>

#include <kvshm/types.h>

#include "src/trace/recording.h"

enum cost_term {
    COST_STEP,     /* once: reading the weights, launching the kernels */
    COST_SEQUENCE, /* for each entry: sampling */
    COST_TOKEN,    /* for each new token: the matrix products */
    COST_CONTEXT,  /* for each token of each entry's sequence: reading its KV */
    COST_PAIR,     /* for each new token and each token up to it: attention */
    N_COST_TERMS
};

extern const char *const cost_term_names[N_COST_TERMS];

struct step_cost {
    double seconds[N_COST_TERMS];
};

/* Count a step's work. Entries without tokens only start a load, and are left out. */
struct recorded_step count_work(const struct kvshm_entry *entries, uint32_t n_entries);

/* The count of each term. */
void step_terms(const struct recorded_step *work, double terms[N_COST_TERMS]);

double step_seconds(const struct step_cost *cost, const struct recorded_step *work);

/* Parse a text such as step=8ms,token=40us over the terms that it names. Returns an exit status. */
int step_cost_parse(struct step_cost *cost, const char *text);

struct step_cost_text {
    char text[160];
};

/* In the form that step_cost_parse() reads. */
struct step_cost_text step_cost_format(const struct step_cost *cost);

#endif

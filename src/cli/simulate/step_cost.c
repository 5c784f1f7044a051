/* SPDX-License-Identifier: Apache-2.0 */
/* Counts and prices a step's work, and reads and writes the prices as text. */
#include "src/cli/simulate/step_cost.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"

const char *const cost_term_names[N_COST_TERMS] = {"step", "sequence", "token", "context", "pair"};

struct recorded_step count_work(const struct kvshm_entry *entries, uint32_t n_entries)
{
    struct recorded_step work = {0};

    for (const struct kvshm_entry *entry = entries; entry < entries + n_entries; entry++) {
        uint64_t n_new = entry->n_tokens;

        if (!n_new)
            continue;
        work.n_seqs++;
        work.n_tokens += entry->n_tokens;
        work.context_tokens += entry->computed_tokens + n_new;
        work.pairs += n_new * entry->computed_tokens + n_new * (n_new + 1) / 2;
    }
    return work;
}

void step_terms(const struct recorded_step *work, double terms[N_COST_TERMS])
{
    terms[COST_STEP] = work->n_tokens > 0;
    terms[COST_SEQUENCE] = work->n_seqs;
    terms[COST_TOKEN] = work->n_tokens;
    terms[COST_CONTEXT] = (double)work->context_tokens;
    terms[COST_PAIR] = (double)work->pairs;
}

double step_seconds(const struct step_cost *cost, const struct recorded_step *work)
{
    double terms[N_COST_TERMS];
    double seconds = 0;

    step_terms(work, terms);
    for (int term = 0; term < N_COST_TERMS; term++)
        seconds += terms[term] * cost->seconds[term];
    return seconds;
}

static bool parse_term(struct step_cost *cost, const char *name, const char *value)
{
    for (int term = 0; term < N_COST_TERMS; term++)
        if (value && strcmp(name, cost_term_names[term]) == 0)
            return parse_seconds("--step-cost", value, &cost->seconds[term]);
    return FAIL(false,
                "--step-cost takes prices for step, sequence, token, context and pair, as in "
                "step=8ms,token=40us, not \"%s\"",
                name);
}

int step_cost_parse(struct step_cost *cost, const char *text)
{
    char *copy = must_exist(strdup(text));
    bool is_valid = true;

    for (char *rest = copy; is_valid && rest;) {
        char *value = strsep(&rest, ",");
        const char *name = strsep(&value, "=");

        is_valid = parse_term(cost, name, value);
    }
    free(copy);
    return is_valid ? EXIT_OK : EXIT_USAGE;
}

struct step_cost_text step_cost_format(const struct step_cost *cost)
{
    struct step_cost_text result = {""};
    int n = 0;

    for (int term = 0; term < N_COST_TERMS; term++)
        if (cost->seconds[term] > 0)
            n += snprintf(result.text + n, sizeof(result.text) - (size_t)n, "%s%s=%s", n ? "," : "",
                          cost_term_names[term], in_time_units(cost->seconds[term]).text);
    return result;
}

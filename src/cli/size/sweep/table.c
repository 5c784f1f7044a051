/* SPDX-License-Identifier: Apache-2.0 */
/* Prints a study as a few lines on the engine, and a table with a line for each row. */
#include <stdio.h>

#include "src/cli/size/sweep/as_recorded.h"
#include "src/cli/size/sweep/report.h"

/* The first columns are the axes. */
enum column {
    COLUMN_HITS = N_AXES,
    COLUMN_IN_POOL,
    COLUMN_IN_MEMORY,
    COLUMN_ON_DISK,
    COLUMN_TTFT_P50,
    COLUMN_TTFT_P99,
    COLUMN_TBT_P50,
    COLUMN_TBT_P99,
    COLUMN_PREEMPTIONS,
    COLUMN_HIGHEST,
    N_COLUMNS
};

static const char *const headings[N_COLUMNS][2] = {
    {"", "Pool"},   {"Store", "memory"}, {"Store", "disk"},    {"", "Replicas"},
    {"", "Req/s"},  {"", "Hits"},        {"in", "pool"},       {"in", "memory"},
    {"on", "disk"}, {"TTFT", "p50"},     {"TTFT", "p99"},      {"TBT", "p50"},
    {"TBT", "p99"}, {"Pre-", "empted"},  {"Highest", "req/s"},
};

static bool is_shown(const struct study *study, int column)
{
    switch (column) {
    case AXIS_POOL:
    case COLUMN_HITS:
        return true;
    case AXIS_MEMORY:
    case COLUMN_IN_POOL:
    case COLUMN_IN_MEMORY:
        return study_uses(study, AXIS_MEMORY);
    case AXIS_DISK:
    case COLUMN_ON_DISK:
        return study_uses(study, AXIS_DISK);
    case AXIS_REPLICAS:
        return study->args->replicas.n;
    case COLUMN_HIGHEST:
        return study_has_target(study);
    default:
        return study->is_timed;
    }
}

static struct number_text as_share(uint64_t part, uint64_t whole)
{
    struct number_text result;

    snprintf(result.text, sizeof(result.text), "%.1f%%", percent(part, whole));
    return result;
}

static struct number_text as_latency(double seconds)
{
    return seconds > 0 ? in_time_units(seconds) : (struct number_text){"-"};
}

static struct number_text as_highest(struct rate_bounds bounds)
{
    struct number_text result = {"none"};

    if (bounds.met > 0)
        snprintf(result.text, sizeof(result.text), "%s%.20s", bounds.missed > 0 ? "" : "over ",
                 in_three_digits(bounds.met).text);
    return result;
}

static struct number_text cell(const struct row *row, int column)
{
    const struct outcome *outcome = &row->outcome;
    const double latencies[] = {outcome->first_token.p50_s, outcome->first_token.p99_s,
                                outcome->between_tokens.p50_s, outcome->between_tokens.p99_s};

    if (column < N_AXES)
        return row->chosen[column]->label;
    if (column == COLUMN_HITS)
        return as_share(outcome_hit_tokens(outcome), outcome->prompt_tokens);
    if (column <= COLUMN_ON_DISK)
        return as_share(outcome->hit_tokens[KVSHM_TIER_POOL + column - COLUMN_IN_POOL],
                        outcome->prompt_tokens);
    if (column <= COLUMN_TBT_P99)
        return as_latency(latencies[column - COLUMN_TTFT_P50]);
    return column == COLUMN_HIGHEST ? as_highest(row->highest) : with_commas(outcome->preemptions);
}

/* Zero for a column that is not shown. */
static int width_of(const struct study *study, int column)
{
    size_t width =
        strlen(headings[column][strlen(headings[column][1]) > strlen(headings[column][0])]);

    for (const struct row *row = study->rows; row < study->rows + study->n_rows; row++)
        if (strlen(cell(row, column).text) > width)
            width = strlen(cell(row, column).text);
    return is_shown(study, column) ? (int)width + (column ? 2 : 0) : 0;
}

static void print_notes(const struct study *study, const struct row *row)
{
    const struct outcome *outcome = &row->outcome;
    double served = (double)outcome->n_requests / outcome->seconds;
    bool is_pool_short = outcome->longest_tokens < study->base.pool.max_seq_tokens;

    if (outcome->refused)
        printf("  (%s refused: %s is %s tokens)", with_commas(outcome->refused).text,
               is_pool_short ? "the most that the pool holds" : "the maximum length",
               with_commas(is_pool_short ? outcome->longest_tokens : study->max_len).text);
    if (study->is_timed && served < 0.75 * row->chosen[AXIS_RATE]->amount)
        printf("  (served at %s a second)", in_three_digits(served).text);
    if (row_outruns_disk(study, row))
        printf("  (KV is made faster than the disk takes it)");
}

static void print_rows(const struct study *study)
{
    int widths[N_COLUMNS];

    for (int column = 0; column < N_COLUMNS; column++)
        widths[column] = width_of(study, column);
    for (int line = 0; line < 2; line++) {
        if (!line && !study->is_timed && !study_uses(study, AXIS_MEMORY))
            continue;
        for (int column = 0; column < N_COLUMNS; column++)
            printf("%*.*s", widths[column], widths[column], headings[column][line]);
        putchar('\n');
    }
    for (const struct row *row = study->rows; row < study->rows + study->n_rows; row++) {
        for (int column = 0; column < N_COLUMNS; column++)
            printf("%*.*s", widths[column], widths[column], cell(row, column).text);
        print_notes(study, row);
        putchar('\n');
    }
}

static void print_inputs(const struct study *study)
{
    const struct trace *trace = study->base.trace;
    const struct kvshm_model *model = study->model;

    printf("Trace   %s requests, with %s prompt tokens\n", with_commas(trace->n_requests).text,
           with_commas(study->rows->outcome.prompt_tokens).text);
    if (trace->recording) {
        const struct as_recorded recorded = as_recorded(trace->recording);

        printf("        as recorded, %s hit, and TTFT was %s at p50 and %s at p99\n",
               as_share(recorded.hit_tokens, recorded.prompt_tokens).text,
               as_latency(recorded.first_token.p50_s).text,
               as_latency(recorded.first_token.p99_s).text);
    }
    if (model) {
        printf("Model   %s in %s on %u GPU%s, each with %s for a token", model->type,
               model->kv_type, study->n_ranks, study->n_ranks == 1 ? "" : "s",
               in_units(model->token_bytes).text);
        if (model->state_bytes)
            printf(" and %s for a state", in_units(model->state_bytes).text);
        putchar('\n');
    }
    printf("Engine  blocks of %u tokens, up to %s sequences and %s tokens in a step\n",
           study_block_tokens(study), with_commas(study->base.pool.max_seqs).text,
           with_commas(study->base.pool.max_step_tokens).text);
    if (study->is_timed)
        printf("Cost    %s\n", step_cost_format(&study->base.cost).text);
    if (study->fit.n_steps)
        printf("        the fit to %s steps is off by %.0f%% on average, and leaves out %s more\n",
               with_commas(study->fit.n_steps).text, 100 * study->fit.error,
               with_commas(study->fit.n_outliers).text);
}

void print_study_table(const struct study *study)
{
    print_inputs(study);
    putchar('\n');
    print_rows(study);
    if (!study->is_timed)
        puts("\nSteps took no time, so running requests left the whole pool to the cache.\n"
             "A loaded engine hits less. For that and for latencies, add --step-cost or --fit.");
}

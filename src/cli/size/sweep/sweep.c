/* SPDX-License-Identifier: Apache-2.0 */
/* Lists the combinations, simulates each, and reports. */
#include "src/cli/size/sweep/sweep.h"

#include <stdlib.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/simulate/simulate.h"
#include "src/cli/size/sweep/report.h"
#include "src/cli/size/sweep/study.h"

#define MAX_ROWS 1024U

/* A disk with no memory before it is left out. */
static int list_rows(struct study *study)
{
    uint64_t n_combinations = 1;

    for (int axis = 0; axis < N_AXES; axis++)
        n_combinations *= study->axes[axis].n;
    if (n_combinations > MAX_ROWS)
        return FAIL(EXIT_USAGE, "the lists have %s combinations, and the most is %s",
                    with_commas(n_combinations).text, with_commas(MAX_ROWS).text);

    study->rows = must_alloc(n_combinations, sizeof(*study->rows));
    for (uint32_t i = 0; i < n_combinations; i++) {
        struct row row = {0};
        uint32_t rest = i;

        for (int axis = N_AXES; axis--; rest /= study->axes[axis].n)
            row.chosen[axis] = &study->axes[axis].items[rest % study->axes[axis].n];
        if (row.chosen[AXIS_MEMORY]->amount > 0 || row.chosen[AXIS_DISK]->amount == 0)
            study->rows[study->n_rows++] = row;
    }
    return EXIT_OK;
}

static struct scenario scenario_of(const struct study *study, const struct row *row)
{
    struct scenario scenario = study->base;

    scenario.pool.n_blocks = (uint32_t)row->chosen[AXIS_POOL]->amount;
    scenario.pool.host_blocks = (uint64_t)row->chosen[AXIS_MEMORY]->amount;
    scenario.disk_blocks = (uint64_t)row->chosen[AXIS_DISK]->amount;
    scenario.n_replicas = (uint32_t)row->chosen[AXIS_REPLICAS]->amount;
    scenario.rate = row->chosen[AXIS_RATE]->amount;
    return scenario;
}

/* Rows that differ only in their rate share one search, which the last of them runs. */
static bool searches(const struct study *study, const struct row *row)
{
    const struct choices *rates = &study->axes[AXIS_RATE];

    return study_has_target(study) && row->chosen[AXIS_RATE] == &rates->items[rates->n - 1];
}

static uint32_t count_runs(const struct study *study, const struct row *row)
{
    return (1 + searches(study, row) * RATE_SEARCH_RUNS) *
           (row->chosen[AXIS_DISK]->amount > 0 ? 2 : 1);
}

static int search(const struct study *study, struct row *last, struct progress_bar *bar)
{
    const struct scenario scenario = scenario_of(study, last);
    const struct latency_target target = study->args->target;
    struct row *first = last + 1 - study->axes[AXIS_RATE].n;
    struct rate_bounds bounds = {0};

    for (const struct row *row = first; row <= last && bounds.missed == 0; row++)
        *(meets_target(&row->outcome, target) ? &bounds.met : &bounds.missed) =
            row->chosen[AXIS_RATE]->amount;

    int status = find_highest_rate(&scenario, target, bar, &bounds);
    for (struct row *row = first; row <= last; row++)
        row->highest = bounds;
    return status;
}

static int run_row(const struct study *study, struct row *row, struct progress_bar *bar)
{
    const struct scenario scenario = scenario_of(study, row);
    int status = simulate(&scenario, bar, &row->outcome);

    return status || !searches(study, row) ? status : search(study, row, bar);
}

/* After a failure, as for a pool that /dev/shm cannot hold, keep the rows that are done. */
static int run_rows(struct study *study)
{
    struct progress_bar bar = {0};
    uint32_t n_runs = 0;

    for (uint32_t i = 0; i < study->n_rows; i++)
        bar.n_parts += count_runs(study, &study->rows[i]);
    for (uint32_t i = 0; i < study->n_rows; i++) {
        int status = run_row(study, &study->rows[i], &bar);

        if (status) {
            study->n_rows = i - i % study->axes[AXIS_RATE].n;
            return status;
        }
        bar.n_done = n_runs += count_runs(study, &study->rows[i]);
    }
    return EXIT_OK;
}

static int run_study(struct study *study)
{
    const struct size_args *args = study->args;
    int status = list_rows(study);

    if (status || (args->plot && (status = check_plot(study))))
        return status;
    status = run_rows(study);
    if (study->n_rows)
        (args->json ? print_study_json : print_study_table)(study);
    return status || !args->plot ? status : plot_study(study);
}

int size_by_simulation(const struct size_args *args, const struct trace *trace)
{
    struct study *study = must_alloc(1, sizeof(*study));
    int status = study_init(study, args, trace);

    if (!status)
        status = run_study(study);
    study_free(study);
    free(study);
    return status;
}

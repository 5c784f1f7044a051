/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Prints a report as Prometheus metrics. Label values are not escaped: the only text from outside
 * is the worker group's name, which cannot contain a quote or a backslash.
 */
#include "src/cli/inspect/metrics.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/report.h"

static const char help[] =
    "usage: kvshm metrics NAME\n"
    "\n"
    "Print a group's figures in Prometheus's text format. It never delays the group.\n";

struct metric {
    const char *name;
    const char *help;
    uint64_t value;
};

/* Print the HELP and TYPE lines. A name that ends in _total is a counter, and any other a gauge. */
static void print_head(const char *name, const char *text)
{
    const char *last_word = strrchr(name, '_');
    bool counts = last_word && strcmp(last_word, "_total") == 0;

    printf("# HELP kvshm_%s %s.\n# TYPE kvshm_%s %s\n", name, text, name,
           counts ? "counter" : "gauge");
}

static void print_metrics(const struct kvshm_report *report, const struct metric *metrics, size_t n)
{
    for (const struct metric *metric = metrics; metric < metrics + n; metric++) {
        print_head(metric->name, metric->help);
        printf("kvshm_%s{group=\"%s\"} %" PRIu64 "\n", metric->name, report->name, metric->value);
    }
}

static void print_pool(const struct kvshm_report *report)
{
    const struct metric metrics[] = {
        {"min_free_blocks", "The fewest blocks that were ever free", report->min_free_blocks},
        {"pinned_blocks", "Active blocks that the engine has pinned", report->pinned_blocks},
        {"rows", "Sequences that can hold blocks at once", report->pool->max_seqs},
        {"used_rows", "Sequences that hold blocks", report->used_rows},
        {"open_transfers", "Loads and saves that have not ended", report->open_transfers},
        {"epoch", "The model's epoch", report->epoch},
        {"admissions_total", "Sequences that were admitted", report->admissions},
        {"readmissions_total", "Further admissions of a sequence, as after a preemption",
         report->readmissions},
        {"prompt_tokens_total", "Tokens that were looked up at a sequence's first admission",
         report->prompt_tokens},
        {"hit_tokens_total", "Those of them that came from any tier of the cache",
         report->hit_tokens},
        {"evictions_total", "Cached blocks that were reused", report->evictions},
        {"loaded_tokens_total", "Tokens loaded from another tier", report->loaded_tokens},
        {"saved_blocks_total", "Blocks saved to another tier", report->saved_blocks},
        {"pauses_total", "Pauses of the leader for an inspector", report->pauses},
    };
    const struct metric states[] = {
        {"active", .value = report->active_blocks},
        {"cached", .value = report->cached_blocks},
        {"empty", .value = report->empty_blocks},
    };

    print_head("blocks", "Blocks of the pool in each state, without the null block");
    for (size_t i = 0; i < COUNT(states); i++)
        printf("kvshm_blocks{group=\"%s\",state=\"%s\"} %" PRIu64 "\n", report->name,
               states[i].name, states[i].value);
    print_metrics(report, metrics, COUNT(metrics));
}

static void print_rank_metrics(const struct kvshm_report *report)
{
    static const struct metric metrics[] = {
        {"rank_alive", "Whether the rank's process lives", 0},
        {"rank_lag_steps", "Published steps that the rank has not finished", 0},
        {"rank_phase_age_seconds", "How long the rank has been in its phase", 0},
        {"rank_restarts_total", "Processes that were this rank before", 0},
    };

    for (size_t i = 0; report->n_ranks && i < COUNT(metrics); i++) {
        print_head(metrics[i].name, metrics[i].help);
        for (uint32_t r = 0; r < report->n_ranks; r++) {
            const struct kvshm_rank_report *rank = &report->ranks[r];
            uint64_t lag = report->published > rank->done ? report->published - rank->done : 0;
            const double values[COUNT(metrics)] = {rank->is_alive, (double)lag,
                                                   (double)rank->age_ms / 1000, rank->restarts};

            printf("kvshm_%s{group=\"%s\",rank=\"%u\"} %.15g\n", metrics[i].name, report->name, r,
                   values[i]);
        }
    }
}

int cmd_metrics(int argc, char **argv)
{
    const struct command_line line = {"metrics", help, NULL, 0, false};
    const struct kvshm_report *report;
    enum kvshm_status status =
        report_on_group(*parse_operands(&line, argc, argv, 1, "a group's name"), 0, &report);

    if (status)
        return fail_with(status);

    const struct metric metrics[] = {
        {"healthy", "Whether no member is dead or stalled", report->health == KVSHM_OK},
        {"ready", "Whether the group can run a step", report->is_ready},
        {"stalled", "Whether a member has held up the others for the group's stall_ms",
         report->health == KVSHM_STALLED},
        {"leader_alive", "Whether the leader's process lives", report->leader_is_alive},
        {"leader_restarts_total", "Leaders that have adopted the group", report->leader_restarts},
        {"published_steps_total", "Steps handed to the ranks", report->published},
        {"committed_steps_total", "Steps committed or discarded", report->committed},
        {"shm_bytes", "Shared memory of the group", report->shm_bytes},
    };
    print_metrics(report, metrics, COUNT(metrics));
    if (report->pool)
        print_pool(report);
    print_rank_metrics(report);
    kvshm_report_free(report);
    return EXIT_OK;
}

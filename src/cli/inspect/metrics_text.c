/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Prints reports as Prometheus metrics. Label values are not escaped: the only text from outside
 * is a worker group's or a store's name, which cannot contain a quote, a backslash or a newline.
 */
#include "src/cli/inspect/metrics_text.h"

#include <inttypes.h>
#include <stdbool.h>

#include "src/cli/common/memory.h"
#include "src/cli/inspect/metrics_page.h"
#include "src/cli/inspect/metrics_store.h"

#define NS_PER_S UINT64_C(1000000000)

/* A series for each of the cases, whose name is the value of `label`. */
static void add_cases(struct page *page, const char *group, const struct metric *metric,
                      const char *label, const struct metric *cases, size_t n)
{
    for (size_t i = 0; i < n; i++)
        fprintf(stream_of_metric(page, metric), "kvshm_%s{group=\"%s\",%s=\"%s\"} %" PRIu64 "\n",
                metric->name, group, label, cases[i].name, cases[i].value);
}

static void add_histogram(struct page *page, const char *group, const char *name, const char *help,
                          const struct kvshm_histogram *histogram)
{
    FILE *out = stream_of(page, name, help, "histogram");
    uint64_t count = 0;

    for (uint32_t i = 0; i < histogram->n_buckets; i++) {
        const struct kvshm_bucket *bucket = &histogram->buckets[i];
        char bound[32] = "+Inf";

        if (bucket->bound_ns != UINT64_MAX)
            snprintf(bound, sizeof(bound), "%.12g", (double)bucket->bound_ns / NS_PER_S);
        count += bucket->count;
        fprintf(out, "kvshm_%s_bucket{group=\"%s\",le=\"%s\"} %" PRIu64 "\n", name, group, bound,
                count);
    }
    fprintf(out, "kvshm_%s_sum{group=\"%s\"} %" PRIu64 ".%09" PRIu64 "\n", name, group,
            histogram->sum_ns / NS_PER_S, histogram->sum_ns % NS_PER_S);
    fprintf(out, "kvshm_%s_count{group=\"%s\"} %" PRIu64 "\n", name, group, count);
}

static void add_presence(struct page *page, const struct scraped_group *group)
{
    enum kvshm_status status = group->status;
    bool is_known =
        !status || status == KVSHM_STALE || status == KVSHM_WAIT || status == KVSHM_CORRUPT;
    const struct metric up = {"up", "Whether the group is there and can be read, live or dead",
                              !status};
    const struct metric down = {"down", "Whether kvshm_up is 0 for that reason", 0};
    const struct metric reasons[] = {
        {"absent", .value = status == KVSHM_STALE},
        {"starting", .value = status == KVSHM_WAIT},
        {"corrupt", .value = status == KVSHM_CORRUPT},
        {"inaccessible", .value = !is_known},
    };

    add_metrics(page, group->name, &up, 1);
    add_cases(page, group->name, &down, "reason", reasons, COUNT(reasons));
}

static void add_health(struct page *page, const struct kvshm_report *report)
{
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

    add_metrics(page, report->name, metrics, COUNT(metrics));
}

static void add_pool(struct page *page, const struct kvshm_report *report)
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
    const struct metric blocks = {"blocks",
                                  "Blocks of the pool in each state, without the null block", 0};
    const struct metric states[] = {
        {"active", .value = report->active_blocks},
        {"cached", .value = report->cached_blocks},
        {"empty", .value = report->empty_blocks},
    };

    add_cases(page, report->name, &blocks, "state", states, COUNT(states));
    add_metrics(page, report->name, metrics, COUNT(metrics));
}

static void add_traffic(struct page *page, const struct kvshm_report *report)
{
    const struct metric metrics[] = {
        {"waiting_seqs", "Sequences that wait to run, new or preempted", report->waiting_seqs},
        {"waiting_tokens", "Tokens of the sequences that wait", report->waiting_tokens},
        {"preemptions_total", "Preemptions of a running sequence", report->preemptions},
        {"generated_tokens_total", "Output tokens that were committed", report->generated_tokens},
    };

    add_metrics(page, report->name, metrics, COUNT(metrics));
    add_histogram(
        page, report->name, "step_duration_seconds",
        "From a step's publication, or the previous step's end if that is later, to its end",
        &report->step_time);
    add_histogram(page, report->name, "time_to_first_token_seconds",
                  "From a sequence's creation to its first output token",
                  &report->first_token_time);
}

static void add_ranks(struct page *page, const struct kvshm_report *report)
{
    static const struct metric metrics[] = {
        {"rank_alive", "Whether the rank's process lives", 0},
        {"rank_lag_steps", "Published steps that the rank has not finished", 0},
        {"rank_phase_age_seconds", "How long the rank has been in its phase", 0},
        {"rank_restarts_total", "Processes that were this rank before", 0},
        {"rank_stalled", "Whether the group has stalled, and this rank is the cause", 0},
    };

    for (uint32_t r = 0; r < report->n_ranks; r++) {
        const struct kvshm_rank_report *rank = &report->ranks[r];
        uint64_t lag = report->published > rank->done ? report->published - rank->done : 0;
        const double values[COUNT(metrics)] = {
            rank->is_alive, (double)lag, (double)rank->age_ms / 1000, rank->restarts,
            report->health == KVSHM_STALLED && report->culprit == (int32_t)r};

        for (size_t i = 0; i < COUNT(metrics); i++)
            fprintf(stream_of_metric(page, &metrics[i]),
                    "kvshm_%s{group=\"%s\",rank=\"%u\"} %.15g\n", metrics[i].name, report->name, r,
                    values[i]);
    }
}

bool print_metrics(FILE *out, const struct scrape *scrape)
{
    struct page page = {0};

    for (size_t i = 0; i < scrape->n_groups; i++) {
        const struct kvshm_report *report = scrape->groups[i].report;

        add_presence(&page, &scrape->groups[i]);
        if (!report)
            continue;
        add_health(&page, report);
        if (report->pool) {
            add_pool(&page, report);
            add_traffic(&page, report);
        }
        add_ranks(&page, report);
    }
    add_stores(&page, scrape);
    return finish_page(&page, out);
}

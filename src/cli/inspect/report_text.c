/* SPDX-License-Identifier: Apache-2.0 */
/* Prints the parts of a report as text. */
#include "src/cli/inspect/report_text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/inspect/histogram.h"
#include "src/cli/inspect/report.h"
#include "src/cli/inspect/store_text.h"

enum {
    SHORT_ROW_CHARS = 36
};

void print_ranks(FILE *out, const struct kvshm_report *report, uint32_t most)
{
    int32_t lagging = report_lagging_rank(report);

    if (report->n_ranks)
        fputs("  Rank      Pid         Step         Done  Phase\n", out);
    for (uint32_t r = 0; r < report->n_ranks; r++) {
        const struct kvshm_rank_report *rank = &report->ranks[r];

        if (r >= most && (int32_t)r != lagging)
            continue;
        fprintf(out, "%c %4u %8u %12s %12s  %s", (int32_t)r == lagging ? '>' : ' ', r, rank->pid,
                with_commas(rank->step).text, with_commas(rank->done).text, rank->phase);
        if (rank->pid)
            fprintf(out, " for %.1f s%s", (double)rank->age_ms / 1000,
                    rank->is_alive || strcmp(rank->phase, "detached") == 0 ? "" : ", DEAD");
        if (*rank->host)
            fprintf(out, ", on %s", rank->host);
        if (rank->restarts)
            fprintf(out, ", restart %u", rank->restarts);
        fputs((int32_t)r == lagging ? "  <- behind\n" : "\n", out);
    }
}

void print_use(FILE *out, const struct kvshm_report *report)
{
    uint32_t total = report->pool->n_blocks - 1;

    fprintf(out, "  Blocks    %s active (%.0f%%), %s cached, %s empty; fewest free: %s",
            with_commas(report->active_blocks).text, percent(report->active_blocks, total),
            with_commas(report->cached_blocks).text, with_commas(report->empty_blocks).text,
            with_commas(report->min_free_blocks).text);
    fprintf(out, report->pinned_blocks ? "; %s pinned\n" : "\n",
            with_commas(report->pinned_blocks).text);
    fprintf(out, "  Rows      %s of %s in use; %s admitted, %s admitted again\n",
            with_commas(report->used_rows).text, with_commas(report->pool->max_seqs).text,
            with_commas(report->admissions).text, with_commas(report->readmissions).text);
    fprintf(out, "  Hits      %.1f%% of %s prompt tokens; %s blocks evicted\n",
            percent(report->hit_tokens, report->prompt_tokens),
            with_commas(report->prompt_tokens).text, with_commas(report->evictions).text);
    if (report->host_blocks || report->open_transfers || report->saved_blocks ||
        report->loaded_tokens)
        fprintf(out, "  Transfers %s open; %s tokens loaded, %s blocks saved\n",
                with_commas(report->open_transfers).text, with_commas(report->loaded_tokens).text,
                with_commas(report->saved_blocks).text);
    if (report->step_time.n_buckets) /* an older dump has none of these, which is not zero */
        fprintf(out, "  Queue     %s waiting, with %s tokens; %s preempted; %s tokens generated\n",
                with_commas(report->waiting_seqs).text, with_commas(report->waiting_tokens).text,
                with_commas(report->preemptions).text, with_commas(report->generated_tokens).text);
}

static void print_percentiles(FILE *out, const char *what, const struct kvshm_histogram *histogram,
                              const struct kvshm_histogram *before)
{
    static const unsigned percentiles[] = {50, 99};

    if (!histogram_count(histogram, before)) {
        fprintf(out, "no %s", what);
        return;
    }
    fputs(what, out);
    for (size_t i = 0; i < COUNT(percentiles); i++) {
        const struct quantile found = histogram_quantile(histogram, before, percentiles[i] / 100.0);
        bool is_short = found.seconds < 0.9995; /* or it would be rounded to 1e+03 ms */

        fprintf(out, "%s p%u %s%.3g %s", i ? "," : "", percentiles[i], found.is_above ? ">" : "",
                found.seconds * (is_short ? 1000 : 1), is_short ? "ms" : "s");
    }
}

void print_times(FILE *out, const struct kvshm_report *report, const struct kvshm_report *before)
{
    if (!report->step_time.n_buckets)
        return;

    fputs("  Times     ", out);
    print_percentiles(out, "step", &report->step_time, before ? &before->step_time : NULL);
    fputs("; ", out);
    print_percentiles(out, "first token", &report->first_token_time,
                      before ? &before->first_token_time : NULL);
    fputc('\n', out);
}

static void print_configuration(const struct kvshm_report *report)
{
    const struct kvshm_pool_info *pool = report->pool;

    printf("  Pool      %s blocks, %s eviction, epoch %" PRIu64,
           with_commas(pool->n_blocks - 1).text, report->eviction, report->epoch);
    if (report->host_blocks)
        printf("; %s host blocks", with_commas(report->host_blocks).text);
    printf("\n  Limits    %s tokens in a sequence, %s in a step; %u steps in flight\n",
           with_commas(pool->max_seq_tokens).text, with_commas(pool->max_step_tokens).text,
           pool->steps_in_flight);
    if (pool->n_stages > 1)
        printf("  Pipeline  %u stages of %u ranks\n", pool->n_stages,
               report->n_ranks / pool->n_stages);
    for (uint32_t g = 0; g < report->n_groups; g++) {
        const struct kvshm_group_report *group = &report->groups[g];

        printf("  Group %-3u %s", g, group->kind);
        if (group->span_tokens)
            printf(" of %s tokens", with_commas(group->span_tokens).text);
        printf(", %s tokens in a block, %s blocks in a row%s\n",
               with_commas(group->block_tokens).text, with_commas(group->row_width).text,
               group->flags & KVSHM_GROUP_COMPACT ? ", compact" : "");
    }
}

static void print_node(const char *what, uint32_t node)
{
    if (node != KVSHM_NO_NODE)
        printf(", %s on node %u", what, node);
}

static void print_placement(const struct kvshm_report *report)
{
    if (report->node != KVSHM_NO_NODE)
        printf("\n  The segment is on node %u.\n", report->node);
    if (*report->warning)
        printf("  Warning: %s\n", report->warning);
    for (uint32_t r = 0; r < report->n_ranks; r++) {
        const struct kvshm_rank_report *rank = &report->ranks[r];

        if (!*rank->cpus)
            continue;
        printf("  Rank %u has CPUs %s", r, rank->cpus);
        print_node("its GPU", rank->gpu_node);
        print_node("staging", rank->staging_node);
        print_node("its host tier", rank->tier_node);
        printf(".%s%s\n", *rank->warning ? " Warning: " : "", rank->warning);
    }
}

void print_report(const struct kvshm_report *report)
{
    time_t seconds = (time_t)(report->time_ms / 1000);
    char when[32] = "an unknown time";
    struct tm utc;

    if (gmtime_r(&seconds, &utc))
        strftime(when, sizeof(when), "%F %T UTC", &utc);
    printf("Group \"%s\" is %s, as of %s.\n", report->name, report_state(report), when);
    if (*report->trouble)
        printf("  %s\n", report->trouble);
    if (*report->awaited)
        printf("  It is not ready: %s.\n", report->awaited);
    printf("\n  %-9s pid %u, %s", report->is_relayed ? "Relay" : "Leader", report->leader_pid,
           report->leader_is_alive ? "alive"
           : report->health        ? "DEAD"
                                   : "handing over");
    if (report->leader_restarts)
        printf(", restart %u", report->leader_restarts);
    printf("; step %s published, %s committed\n", with_commas(report->published).text,
           with_commas(report->committed).text);
    printf("  Segment   %.1f MiB; a stall takes %g s; ", (double)report->shm_bytes / (1 << 20),
           report->stall_ms / 1000.0);
    if (report->recovery_ms)
        printf("ranks wait %g s for a new leader\n", report->recovery_ms / 1000.0);
    else
        printf("a death ends the group\n");
    if (!report->is_relayed)
        printf("  Model     %s\n", *report->model_id ? report->model_id : "not stated");
    if (report->pool) {
        print_configuration(report);
        print_use(stdout, report);
        print_times(stdout, report, NULL);
        print_store(stdout, report);
    } else {
        printf("  Pool      %s\n",
               report->is_relayed ? "on the leader's host" : "not reserved yet");
    }

    if (report->n_ranks)
        putchar('\n');
    print_ranks(stdout, report, UINT32_MAX);
    for (uint32_t r = 0; r < report->n_ranks; r++)
        if (report->ranks[r].failed_step)
            printf("  Rank %u failed step %s: %s\n", r,
                   with_commas(report->ranks[r].failed_step).text, report->ranks[r].failure);
    print_placement(report);
}

void print_findings(const struct kvshm_report *report)
{
    for (uint32_t i = 0; i < report->n_findings; i++)
        printf("  %-11s %s\n", report->findings[i].invariant, report->findings[i].text);
}

/* Print a row's block ids, with runs shortened to 7-9, 12-10 or null*3. */
static void print_cells(const struct kvshm_row_report *row, bool whole)
{
    const int32_t *ids = row->blocks;
    int n_chars = 0;

    for (uint32_t i = 0, n; i < row->n_blocks; i += n) {
        int64_t stride = ids[i] && i + 1 < row->n_blocks ? (int64_t)ids[i + 1] - ids[i] : 0;

        if (n_chars >= SHORT_ROW_CHARS && !whole) {
            fputs(" ...", stdout);
            break;
        }
        for (n = 1; i + n < row->n_blocks &&
                    (ids[i] ? stride * (stride < 0 ? -1 : 1) == 1 && ids[i + n] : true) &&
                    ids[i + n] == ids[i] + n * stride;)
            n++;
        if (n == 1)
            n_chars += printf(" %d", ids[i]);
        else
            n_chars += ids[i] ? printf(" %d-%d", ids[i], ids[i + n - 1]) : printf(" null*%u", n);
    }
    putchar('\n');
}

/* The width of the column of names, with its margin. Zero if no row to show has a name. */
static int measure_names(const struct kvshm_report *report, const char *request)
{
    size_t width = 0;

    for (uint32_t i = 0; i < report->n_request_names; i++) {
        size_t bytes = strnlen(report->request_names[i], KVSHM_MAX_REQUEST_NAME);

        if (bytes > width && row_is_of(report, &report->rows[i], request))
            width = bytes < strlen("Name") ? strlen("Name") : bytes;
    }
    return width ? (int)width + 2 : 0;
}

void print_rows(const struct kvshm_report *report, const char *request)
{
    int name_width = measure_names(report, request);
    uint32_t n = 0;

    for (const struct kvshm_row_report *row = report->rows; row < report->rows + report->n_rows;
         row++) {
        if (!row_is_of(report, row, request))
            continue;
        if (!n++)
            printf("%s   Row  Request  %-*sState     Prompt     Hit Group Blocks  Ids\n",
                   request ? "" : "\n", name_width, name_width ? "Name" : "");
        if (row->group == 0 || n == 1 || row[-1].row != row->row)
            printf("  %4u %8" PRIu64 "  %-*s%-8s %7u %7u", row->row, row->request_id, name_width,
                   row_name(report, row), row_state(row), row->prompt_tokens, row->hit_tokens);
        else
            printf("%*s", 41 + name_width, "");
        printf(" %5u %6u ", row->group, row->n_blocks);
        print_cells(row, request);
    }
}

void print_block(const struct kvshm_report *report, uint32_t id)
{
    const struct kvshm_block_report *block = &report->blocks[id];

    printf("Block %u is %s", id, block_state(block));
    if (block->has_key)
        printf(", with a key in group %u from step %s", block->group,
               with_commas(block->written_step).text);
    printf(". It has %u hold%s%s\n", block->holds, block->holds == 1 ? "" : "s",
           block->holds ? ":" : ".");
    for (const struct kvshm_row_report *row = report->rows; row < report->rows + report->n_rows;
         row++)
        for (uint32_t cell = 0; cell < row->n_blocks; cell++)
            if (row_has_block(report, row, cell, id))
                printf("  request %" PRIu64 " (%s%s%s), in cell %u of row %u in group %u\n",
                       row->request_id, row_name(report, row), *row_name(report, row) ? ", " : "",
                       row_state(row), cell, row->row, row->group);
    if (block->pins)
        printf("  %u by copies, transfers or a pin\n", block->pins);
}

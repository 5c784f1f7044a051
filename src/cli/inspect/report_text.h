/* SPDX-License-Identifier: Apache-2.0 */
/* Printing a report for people. A function without `out` prints to standard output. */
#ifndef KVS_CLI_INSPECT_REPORT_TEXT_H
#define KVS_CLI_INSPECT_REPORT_TEXT_H

#include <stdint.h>
#include <stdio.h>

#include <kvshm/kvshm.h>

/* A line for each of the first `most` ranks, and for the rank that lags. */
void print_ranks(FILE *out, const struct kvshm_report *report, uint32_t most);

/* The counts of blocks, rows, hits, transfers and the queue. The report must have a pool. */
void print_use(FILE *out, const struct kvshm_report *report);

/*
 * The p50 and p99 of step time and time to the first token: since the report `before`, or if that
 * is NULL, since the worker group began.
 */
void print_times(FILE *out, const struct kvshm_report *report, const struct kvshm_report *before);

/* The summary: everything but the rows and the audit's findings. */
void print_report(const struct kvshm_report *report);

void print_findings(const struct kvshm_report *report);

/* The start of every block-table row, or the rows of that request in full. */
void print_rows(const struct kvshm_report *report, const char *request);

/* A block, and the requests that hold it. `id` must be below report->n_blocks. */
void print_block(const struct kvshm_report *report, uint32_t id);

#endif

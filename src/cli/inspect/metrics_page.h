/* SPDX-License-Identifier: Apache-2.0 */
/* A page of metrics in Prometheus's text format, whose samples can be added in any order. */
#ifndef KVS_CLI_INSPECT_METRICS_PAGE_H
#define KVS_CLI_INSPECT_METRICS_PAGE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum {
    MAX_FAMILIES = 80
};

/* The format wants all groups' samples of a metric together, so each family collects its own. */
struct family {
    const char *name;
    FILE *stream;
    char *text;
    size_t bytes;
};

/* Zeroed at first. */
struct page {
    struct family families[MAX_FAMILIES];
    size_t n_families;
};

struct metric {
    const char *name;
    const char *help;
    uint64_t value;
};

/* Where a family's samples go. The first call for a name writes its HELP and TYPE lines. */
FILE *stream_of(struct page *page, const char *name, const char *help, const char *type);

/* A name that ends in _total is a counter, and any other a gauge. */
FILE *stream_of_metric(struct page *page, const struct metric *metric);

/* A sample of each metric, with `labels` between its braces. */
void add_samples(struct page *page, const char *labels, const struct metric *metrics, size_t n);

/* The same with the one label `group`. */
void add_metrics(struct page *page, const char *group, const struct metric *metrics, size_t n);

/* Print and free the page. False if memory ran out or a write failed. */
bool finish_page(struct page *page, FILE *out);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Summarizing the samples of a benchmark. */
#ifndef KVS_CLI_BENCH_SPREAD_H
#define KVS_CLI_BENCH_SPREAD_H

#include <stddef.h>

struct spread {
    double median;
    double p99;
    double mean;
};

/* Sorts the samples in place. There must be at least one. */
struct spread spread_of(double *samples, size_t n);

#endif

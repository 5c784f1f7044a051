/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Counts and quantiles of a report's histogram. Each call leaves out the times that are already in
 * `before`, which is an earlier copy of the same histogram, or NULL.
 */
#ifndef KVS_CLI_INSPECT_HISTOGRAM_H
#define KVS_CLI_INSPECT_HISTOGRAM_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

struct quantile {
    double seconds;
    bool is_above; /* it is in the bucket without a bound, and `seconds` is where that begins */
};

uint64_t histogram_count(const struct kvshm_histogram *histogram,
                         const struct kvshm_histogram *before);

/*
 * An estimate for a `fraction` above 0 and up to 1, or zero if there are no times. It interpolates
 * within a bucket, as Prometheus's histogram_quantile() does.
 */
struct quantile histogram_quantile(const struct kvshm_histogram *histogram,
                                   const struct kvshm_histogram *before, double fraction);

#endif

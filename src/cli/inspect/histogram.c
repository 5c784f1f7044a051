/* SPDX-License-Identifier: Apache-2.0 */
/* Estimates quantiles from the buckets of a histogram. */
#include "src/cli/inspect/histogram.h"

static uint64_t count_in(const struct kvshm_histogram *histogram,
                         const struct kvshm_histogram *before, uint32_t bucket)
{
    uint64_t count = histogram->buckets[bucket].count;
    uint64_t earlier = before && bucket < before->n_buckets ? before->buckets[bucket].count : 0;

    return count > earlier ? count - earlier : 0;
}

uint64_t histogram_count(const struct kvshm_histogram *histogram,
                         const struct kvshm_histogram *before)
{
    uint64_t count = 0;

    for (uint32_t i = 0; i < histogram->n_buckets; i++)
        count += count_in(histogram, before, i);
    return count;
}

struct quantile histogram_quantile(const struct kvshm_histogram *histogram,
                                   const struct kvshm_histogram *before, double fraction)
{
    double wanted = fraction * (double)histogram_count(histogram, before);
    uint64_t n_below = 0;
    double low_s = 0;

    for (uint32_t i = 0; i < histogram->n_buckets; i++) {
        uint64_t count = count_in(histogram, before, i);
        double high_s = (double)histogram->buckets[i].bound_ns / 1e9;

        if (count && (double)(n_below + count) >= wanted) {
            if (histogram->buckets[i].bound_ns == UINT64_MAX)
                return (struct quantile){low_s, true};
            return (struct quantile){
                low_s + (high_s - low_s) * (wanted - (double)n_below) / (double)count, false};
        }
        n_below += count;
        low_s = high_s;
    }
    return (struct quantile){0, false};
}

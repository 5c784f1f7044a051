/* SPDX-License-Identifier: Apache-2.0 */
/* A histogram of times, in the leader's totals. Its rules are those of struct kvs_totals. */
#ifndef KVS_SHM_HISTOGRAM_H
#define KVS_SHM_HISTOGRAM_H

#include <stdatomic.h>
#include <stdint.h>

#include "src/base/clock.h"

/* Six buckets for each power of ten from 0.1 ms to 700 s, and one for all longer times. */
#define KVS_HISTOGRAM_BUCKETS 43U

struct kvs_histogram {
    _Atomic uint64_t sum_ns;
    _Atomic uint64_t counts[KVS_HISTOGRAM_BUCKETS]; /* each time is counted in one bucket */
};

/* The longest time that goes into a bucket. */
static inline uint64_t kvs_histogram_bound_ns(uint32_t bucket)
{
    static const uint8_t tenths[] = {10, 15, 20, 30, 50, 70};
    static const uint32_t powers[] = {1, 10, 100, 1000, 10000, 100000, 1000000};

    if (bucket >= KVS_HISTOGRAM_BUCKETS - 1)
        return UINT64_MAX;
    return 10 * KVS_US * tenths[bucket % 6] * powers[bucket / 6];
}

/* There is only one writer, so this needs no atomic read-modify-write. */
static inline void kvs_total_add(_Atomic uint64_t *total, uint64_t n)
{
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + n,
                          memory_order_relaxed);
}

static inline void kvs_histogram_add(struct kvs_histogram *histogram, uint64_t ns)
{
    uint32_t bucket = 0;

    while (ns > kvs_histogram_bound_ns(bucket))
        bucket++;
    kvs_total_add(&histogram->counts[bucket], 1);
    kvs_total_add(&histogram->sum_ns, ns);
}

#endif

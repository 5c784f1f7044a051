/* SPDX-License-Identifier: Apache-2.0 */
/* Percentiles of any number of latencies, in a fixed space, to within 0.4%. */
#ifndef KVS_CLI_SIMULATE_LATENCIES_H
#define KVS_CLI_SIMULATE_LATENCIES_H

#include <stdint.h>

enum {
    LATENCY_OCTAVES = 48, /* from a microsecond up */
    LATENCY_BUCKETS_PER_OCTAVE = 256,
    N_LATENCY_BUCKETS = LATENCY_OCTAVES * LATENCY_BUCKETS_PER_OCTAVE
};

/* A zeroed struct is empty. */
struct latencies {
    uint64_t n;
    struct {
        uint64_t n;
        double sum_s;
    } buckets[N_LATENCY_BUCKETS];
};

/* Both are zero if there was no latency. */
struct percentiles {
    double p50_s;
    double p99_s;
};

void latencies_add(struct latencies *latencies, double seconds);

struct percentiles latencies_percentiles(const struct latencies *latencies);

#endif

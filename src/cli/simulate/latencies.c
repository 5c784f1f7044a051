/* SPDX-License-Identifier: Apache-2.0 */
/* A histogram with logarithmic buckets. A percentile is the mean of the bucket that it is in. */
#include "src/cli/simulate/latencies.h"

#include <math.h>

void latencies_add(struct latencies *latencies, double seconds)
{
    int octave;
    double fraction = frexp(1 + seconds * 1e6, &octave); /* from 0.5 to under 1 */
    int bucket = octave > LATENCY_OCTAVES
                     ? N_LATENCY_BUCKETS - 1
                     : (int)((octave + 2 * fraction - 2) * LATENCY_BUCKETS_PER_OCTAVE);

    latencies->n++;
    latencies->buckets[bucket].n++;
    latencies->buckets[bucket].sum_s += seconds;
}

/* The least latency that `share` percent of them do not exceed. */
static double percentile(const struct latencies *latencies, uint64_t share)
{
    uint64_t n_below = 0;

    for (int bucket = 0; latencies->n && bucket < N_LATENCY_BUCKETS; bucket++) {
        n_below += latencies->buckets[bucket].n;
        if (100 * n_below >= share * latencies->n)
            return latencies->buckets[bucket].sum_s / (double)latencies->buckets[bucket].n;
    }
    return 0;
}

struct percentiles latencies_percentiles(const struct latencies *latencies)
{
    return (struct percentiles){percentile(latencies, 50), percentile(latencies, 99)};
}

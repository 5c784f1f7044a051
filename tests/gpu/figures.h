/* SPDX-License-Identifier: Apache-2.0 */
/* What the timed checks report. */
#ifndef TESTS_GPU_FIGURES_H
#define TESTS_GPU_FIGURES_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

static inline int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* It sorts the samples. */
static inline double percentile(uint64_t *samples, size_t n_samples, size_t percent)
{
    size_t index = n_samples * percent / 100;

    qsort(samples, n_samples, sizeof(*samples), by_value);
    return (double)samples[index];
}

/* stages.sh looks for these words, in the form "(target ...: missed)". */
static inline const char *verdict(bool is_met)
{
    return is_met ? "met" : "missed";
}

#endif

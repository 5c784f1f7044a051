/* SPDX-License-Identifier: Apache-2.0 */
/* Finds the median, the 99th percentile and the mean of samples. */
#include "src/cli/bench/spread.h"

#include <stdlib.h>

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

struct spread spread_of(double *samples, size_t n)
{
    double sum = 0;

    for (size_t i = 0; i < n; i++)
        sum += samples[i];
    qsort(samples, n, sizeof(*samples), compare_doubles);
    return (struct spread){samples[n / 2], samples[n * 99 / 100], sum / (double)n};
}

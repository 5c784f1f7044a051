/* SPDX-License-Identifier: Apache-2.0 */
/* Finds the median and the 99th percentile of samples. */
#include "src/cli/bench/spread.h"

#include <stdlib.h>

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

struct spread spread_of(double *samples, size_t n)
{
    qsort(samples, n, sizeof(*samples), compare_doubles);
    return (struct spread){samples[n / 2], samples[n * 99 / 100]};
}

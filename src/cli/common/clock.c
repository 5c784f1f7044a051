/* SPDX-License-Identifier: Apache-2.0 */
/* Measures time and sleeps. */
#include "src/cli/common/clock.h"

#include <stdint.h>
#include <time.h>

double now_s(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sleep_ms(double ms)
{
    int64_t ns = (int64_t)(ms * 1e6);
    struct timespec left = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};

    if (ns)
        nanosleep(&left, NULL);
}

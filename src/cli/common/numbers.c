/* SPDX-License-Identifier: Apache-2.0 */
/* Formats numbers for people. */
#include "src/cli/common/numbers.h"

#include <inttypes.h>
#include <stdio.h>

struct number_text with_commas(uint64_t value)
{
    struct number_text result;
    char digits[24];
    int n = snprintf(digits, sizeof(digits), "%" PRIu64, value);
    char *at = result.text;

    for (int i = 0; i < n; i++) {
        if (i > 0 && (n - i) % 3 == 0)
            *at++ = ',';
        *at++ = digits[i];
    }
    *at = '\0';
    return result;
}

struct number_text in_units(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct number_text result;
    double value = (double)bytes;
    size_t unit = 0;

    for (; value >= 1024; unit++)
        value /= 1024;
    snprintf(result.text, sizeof(result.text), "%.4g %s", value, units[unit]);
    return result;
}

struct number_text in_three_digits(double value)
{
    struct number_text result;

    snprintf(result.text, sizeof(result.text), value < 0.0001 || value >= 100 ? "%.0f" : "%.3g",
             value);
    return result;
}

const char *const time_units[N_TIME_UNITS] = {"s", "ms", "us", "ns", "ps"};

struct number_text in_time_units(double seconds)
{
    struct number_text result;
    double value = seconds;
    size_t unit = 0;

    for (; value > 0 && value < 0.9995 && unit + 1 < N_TIME_UNITS; unit++)
        value *= 1000;
    snprintf(result.text, sizeof(result.text), "%.28s%s", in_three_digits(value).text,
             time_units[unit]);
    return result;
}

double percent(uint64_t part, uint64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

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

double percent(uint64_t part, uint64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

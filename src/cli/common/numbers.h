/* SPDX-License-Identifier: Apache-2.0 */
/* Formatting numbers for people. */
#ifndef KVS_CLI_COMMON_NUMBERS_H
#define KVS_CLI_COMMON_NUMBERS_H

#include <stdint.h>

struct number_text {
    char text[32];
};

/* with_commas(1234567).text is "1,234,567". The text is valid until the end of the expression. */
struct number_text with_commas(uint64_t value);

/* in_units(1610612736).text is "1.5 GiB", and valid for as long. */
struct number_text in_units(uint64_t bytes);

/* in_three_digits(3.4567).text is "3.46". From 1,000 up it has all digits, and no exponent. */
struct number_text in_three_digits(double value);

#define N_TIME_UNITS 5U

/* From "s" down to "ps", each a thousandth of the last. */
extern const char *const time_units[N_TIME_UNITS];

/* in_time_units(0.01234).text is "12.3ms". It never has an exponent. */
struct number_text in_time_units(double seconds);

/* 100 * part / whole, or zero if whole is zero. */
double percent(uint64_t part, uint64_t whole);

#endif

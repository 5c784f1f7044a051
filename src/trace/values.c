/* SPDX-License-Identifier: Apache-2.0 */
/* Checks and converts single values. */
#include "src/trace/values.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

#include "src/trace/fields.h"
#include "src/trace/text.h"

#define EXACT_DOUBLE_LIMIT 9007199254740992.0 /* 2^53 */
#define DIGITS             "0123456789"

enum {
    HEX_ID_DIGITS = 16
};

const char *value_shown(json_object *value)
{
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
}

bool value_is_number(json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           (json_object_is_type(value, json_type_double) &&
            isfinite(json_object_get_double(value)));
}

static bool is_whole(json_object *value, uint64_t *whole)
{
    if (json_object_is_type(value, json_type_int)) {
        *whole = json_object_get_uint64(value);
        return json_object_get_int64(value) >= 0;
    }
    if (!value_is_number(value) || json_object_get_double(value) < 0)
        return false;

    double real = json_object_get_double(value);
    if (real < EXACT_DOUBLE_LIMIT) {
        *whole = (uint64_t)real;
        return (double)*whole == real;
    }

    const char *digits = json_object_get_string(value);
    char *end;
    errno = 0;
    *whole = strtoull(digits, &end, 10);
    return !errno && strcmp(end, ".0") == 0;
}

static enum kvshm_status read_up_to(const struct text *text, struct keyed_value from, uint64_t most,
                                    uint64_t *count)
{
    if (from.value && (!is_whole(from.value, count) || *count > most))
        return ROW_FAIL(text, "%s is %.40s, not a whole number from 0 to %" PRIu64, from.key,
                        value_shown(from.value), most);
    return KVSHM_OK;
}

enum kvshm_status read_count(const struct text *text, struct keyed_value from, uint32_t *count)
{
    uint64_t whole = *count;
    enum kvshm_status status = read_up_to(text, from, UINT32_MAX, &whole);

    *count = (uint32_t)whole;
    return status;
}

enum kvshm_status read_large_count(const struct text *text, struct keyed_value from,
                                   uint64_t *count)
{
    return read_up_to(text, from, UINT64_MAX, count);
}

enum kvshm_status read_milliseconds(const struct text *text, struct keyed_value from,
                                    double *seconds)
{
    if (!from.value)
        return KVSHM_OK;
    if (!value_is_number(from.value) || json_object_get_double(from.value) < 0)
        return ROW_FAIL(text, "%s is %.40s, not a number of milliseconds from 0 up", from.key,
                        value_shown(from.value));
    *seconds = json_object_get_double(from.value) / 1000;
    return KVSHM_OK;
}

uint64_t value_as_id(json_object *value)
{
    uint64_t whole;

    if (is_whole(value, &whole))
        return whole;

    const char *text = json_object_get_string(value);
    bool is_string = json_object_is_type(value, json_type_string);
    size_t bytes = is_string ? (size_t)json_object_get_string_len(value) : strlen(text);
    if (is_string && bytes == HEX_ID_DIGITS && strspn(text, DIGITS "abcdefABCDEF") == bytes)
        return strtoull(text, NULL, 16);
    return XXH3_64bits(text, bytes);
}

bool parse_date(const char *date, double *seconds)
{
    struct tm parts = {0};
    double fraction = 0;

    if (strspn(date, DIGITS) != 4)
        return false;

    const char *rest = strptime(date, date[4] == '/' ? "%Y/%m/%d" : "%Y-%m-%d", &parts);
    if (!rest || (*rest != 'T' && *rest != ' ') || !(rest = strptime(rest + 1, "%T", &parts)))
        return false;
    if (*rest == '.' || *rest == ',') {
        double weight = 1;

        for (rest++; *rest >= '0' && *rest <= '9'; rest++)
            fraction += (*rest - '0') * (weight /= 10);
    }
    if (*rest && strcmp(rest, " UTC") != 0 && (!(rest = strptime(rest, "%z", &parts)) || *rest))
        return false;

    long offset_s = parts.tm_gmtoff;
    int day = parts.tm_mday;
    *seconds = (double)(timegm(&parts) - offset_s) + fraction;
    return parts.tm_mday == day; /* timegm() turns February 30 into a day in March */
}

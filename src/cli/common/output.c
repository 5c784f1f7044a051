/* SPDX-License-Identifier: Apache-2.0 */
#include <errno.h>
#include <json.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "src/cli/common/cli.h"

void complain(const char *format, ...)
{
    char line[4096];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);

    for (unsigned char *at = (unsigned char *)line; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) /* a C1 control in UTF-8 */
            at[0] = at[1] = '?';
        else if (*at < 0x20 || *at == 0x7f)
            *at = '?';
    }
    fprintf(stderr, "kvshm: %s\n", line);
}

int fail_with(enum kvshm_status status)
{
    complain("%s", kvshm_last_error());
    return status == KVSHM_INVALID ? EXIT_USAGE : EXIT_FAILED;
}

int flush_output(int exit_status)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return FAIL(EXIT_FAILED, "cannot write to standard output: %s", strerror(errno));
    return exit_status;
}

static void *must(void *memory, size_t count, size_t item_bytes)
{
    if (!memory)
        exit(FAIL(EXIT_FAILED, "out of memory for %zu items of %zu bytes", count, item_bytes));
    return memory;
}

void *must_alloc(size_t count, size_t item_bytes)
{
    return must(calloc(count ? count : 1, item_bytes), count, item_bytes);
}

void *must_resize(void *items, size_t count, size_t item_bytes)
{
    return must(reallocarray(items, count ? count : 1, item_bytes), count, item_bytes);
}

static json_object *to_json(const struct field *field)
{
    char digits[64];

    switch (field->type) {
    case FIELD_COUNT:
        return json_object_new_uint64(field->count);
    case FIELD_REAL:
        snprintf(digits, sizeof(digits), "%.3f", field->real);
        return json_object_new_double_s(field->real, digits);
    case FIELD_BOOL:
        return json_object_new_boolean(field->count != 0);
    default:
        return json_object_new_string(field->text);
    }
}

json_object *fields_to_json(const struct field *fields, size_t n_fields)
{
    json_object *object = must(json_object_new_object(), 1, 1);

    for (const struct field *field = fields; field < fields + n_fields; field++)
        json_object_object_add(object, field->key,
                               field->type == FIELD_JSON ? field->json
                                                         : must(to_json(field), 1, 1));
    return object;
}

void print_object(json_object *object)
{
    puts(must((void *)json_object_to_json_string_ext(object, JSON_C_TO_STRING_SPACED |
                                                                 JSON_C_TO_STRING_NOSLASHESCAPE),
              1, 1));
    json_object_put(object);
}

void print_json(const struct field *fields, size_t n_fields)
{
    print_object(fields_to_json(fields, n_fields));
}

struct with_commas with_commas(uint64_t value)
{
    struct with_commas result;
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

double percent(uint64_t part, uint64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

double now_s(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

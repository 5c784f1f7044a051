/* SPDX-License-Identifier: Apache-2.0 */
/* Formats the message of a failed call or of a warning. */
#include "src/trace/error.h"

#include <stdarg.h>
#include <stdio.h>

void trace_error_set(struct trace_error *error, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(error->text, sizeof(error->text), format, args);
    va_end(args);
}

void trace_warn(void (*warn)(const char *message), const char *format, ...)
{
    struct trace_error warning;
    va_list args;

    va_start(args, format);
    vsnprintf(warning.text, sizeof(warning.text), format, args);
    va_end(args);
    warn(warning.text);
}

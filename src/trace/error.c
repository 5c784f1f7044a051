/* SPDX-License-Identifier: Apache-2.0 */
/* Formats the message of a failed call. */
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

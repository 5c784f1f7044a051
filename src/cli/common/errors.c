/* SPDX-License-Identifier: Apache-2.0 */
/* Prints error messages, and maps library statuses to exit statuses. */
#include "src/cli/common/errors.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps each thread's last error message. Also has the names of the statuses, and the version. */
#include "src/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "src/base/text.h"

static _Thread_local char last_error[KVS_ERROR_BYTES];

void kvs_set_error(const char *format, ...)
{
    char text[KVS_ERROR_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    kvs_make_printable(text); /* a message can quote text from the caller or from a rank */
    memcpy(last_error, text, strlen(text) + 1);
}

void kvs_set_os_error(int error, const char *format, ...)
{
    char text[KVS_ERROR_BYTES];
    char reason[128];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    kvs_set_error("%s: %s", text, strerror_r(error, reason, sizeof(reason)));
}

void kvs_save_error(struct kvs_error_text *saved)
{
    memcpy(saved->text, last_error, sizeof(last_error));
}

const char *kvshm_last_error(void)
{
    return last_error;
}

const char *kvshm_status_name(enum kvshm_status status)
{
    static const char *const names[] = {
        [KVSHM_OK] = "ok",
        [KVSHM_WAIT] = "wait for a step",
        [KVSHM_NO_ROOM] = "no room",
        [KVSHM_NEVER_FITS] = "never fits",
        [KVSHM_ROW_FULL] = "row full",
        [KVSHM_STALE] = "stale handle",
        [KVSHM_INVALID] = "invalid argument",
        [KVSHM_TOO_LARGE] = "too large",
        [KVSHM_TIMED_OUT] = "timed out",
        [KVSHM_PEER_DEAD] = "peer dead",
        [KVSHM_CLOSED] = "closed",
        [KVSHM_MESSAGE] = "message waiting",
        [KVSHM_STEP_FAILED] = "step failed",
        [KVSHM_BUSY] = "in use",
        [KVSHM_NO_MEMORY] = "out of memory",
        [KVSHM_CORRUPT] = "corrupt",
        [KVSHM_DEVICE] = "device error",
        [KVSHM_SYSTEM] = "system error",
        [KVSHM_STALLED] = "stalled",
    };

    return (size_t)status < sizeof(names) / sizeof(names[0]) ? names[status] : "unknown status";
}

const char *kvshm_version(void)
{
    return PACKAGE_VERSION;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The message behind kvshm_last_error(). */
#ifndef KVS_BASE_ERROR_H
#define KVS_BASE_ERROR_H

#include <inttypes.h>

#include <kvshm/types.h>

#define KVS_ERROR_BYTES (768 + 2 * KVSHM_MAX_MODEL_ID) /* a message can quote two of those */

#define KVS_PRINTF(format_at, args_at) __attribute__((cold, format(printf, format_at, args_at)))

/* Replace the message. The arguments may include kvshm_last_error(), to put context around it. */
void kvs_set_error(const char *format, ...) KVS_PRINTF(1, 2);

/* The same, followed by the text of an errno value. */
void kvs_set_os_error(int error, const char *format, ...) KVS_PRINTF(2, 3);

/* For work on the side, which puts the caller's message back afterwards. */
struct kvs_error_text {
    char text[KVS_ERROR_BYTES];
};

void kvs_save_error(struct kvs_error_text *saved);

/* Set the message and yield a status. Macros, so that compilers can see which status it is. */
#define KVS_FAIL(status, ...)   (kvs_set_error(__VA_ARGS__), (status))
#define KVS_FAIL_OS(error, ...) (kvs_set_os_error(error, __VA_ARGS__), KVSHM_SYSTEM)
#define KVS_FAIL_NULL(what)     KVS_FAIL(KVSHM_INVALID, "%s: %s is NULL", __func__, what)

#endif

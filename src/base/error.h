/* SPDX-License-Identifier: Apache-2.0 */
/* Setting the message that kvshm_last_error() returns on this thread. */
#ifndef KVS_BASE_ERROR_H
#define KVS_BASE_ERROR_H

#include <inttypes.h>

#include <kvshm/types.h>

#define KVS_ERROR_BYTES (768 + 2 * KVSHM_MAX_MODEL_ID) /* a message can quote two model ids */

#define KVS_PRINTF(format_at, args_at) __attribute__((cold, format(printf, format_at, args_at)))

/* Replace the message. The arguments may include kvshm_last_error(), to put context around it. */
void kvs_set_error(const char *format, ...) KVS_PRINTF(1, 2);

/* Like kvs_set_error(), and append ": " and the text of the errno value `error`. */
void kvs_set_os_error(int error, const char *format, ...) KVS_PRINTF(2, 3);

/*
 * A copy of the message, for clean-up that must not replace the caller's error. Restore it with
 * kvs_set_error("%s", saved.text).
 */
struct kvs_error_text {
    char text[KVS_ERROR_BYTES];
};

void kvs_save_error(struct kvs_error_text *saved);

/*
 * Set the message and evaluate to a status: return KVS_FAIL(KVSHM_INVALID, "no rank %u", r); These
 * are macros so that compilers and analyzers can see which status it is.
 */
#define KVS_FAIL(status, ...)   (kvs_set_error(__VA_ARGS__), (status))
#define KVS_FAIL_OS(error, ...) (kvs_set_os_error(error, __VA_ARGS__), KVSHM_SYSTEM)
#define KVS_FAIL_NULL(what)     KVS_FAIL(KVSHM_INVALID, "%s: %s is NULL", __func__, what)

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Loading the trace that the command line of kvshm replay or kvshm size names. */
#ifndef KVS_CLI_COMMON_TRACE_INPUT_H
#define KVS_CLI_COMMON_TRACE_INPUT_H

#include <stdint.h>

#include "src/trace/trace.h"

/*
 * Load up to `limit` requests of the built-in workload `synthetic`, or of the file at `path` if
 * that is NULL. Returns an exit status. Call trace_free() after a failure too.
 */
int load_trace(struct trace *trace, const char *synthetic, const char *path, uint32_t limit);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a trace in the Mooncake format or one of its dialects. docs/replay.md describes them. */
#ifndef KVS_TRACE_READ_H
#define KVS_TRACE_READ_H

#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"
#include "src/trace/trace.h"

/*
 * Read up to `limit` requests into an empty trace, from a file or from standard input for "-". If
 * trace->tokens_per_id is zero, infer it from the rows. Call trace_free() after a failure too.
 */
enum kvshm_status trace_read(struct trace *trace, const char *path, uint32_t limit,
                             struct trace_error *error);

#endif

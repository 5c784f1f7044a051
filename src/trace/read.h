/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a trace file in any of the formats that docs/traces.md describes. */
#ifndef KVS_TRACE_READ_H
#define KVS_TRACE_READ_H

#include <kvshm/status.h>

#include "src/trace/error.h"
#include "src/trace/options.h"
#include "src/trace/trace.h"

/*
 * Read a file, or standard input for "-", into an empty trace. Call trace_free() after a failure
 * too.
 */
enum kvshm_status trace_read(struct trace *trace, const char *path,
                             const struct trace_options *options, struct trace_error *error);

#endif

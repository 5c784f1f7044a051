/* SPDX-License-Identifier: Apache-2.0 */
/* The built-in workloads, which are the same on every run. */
#ifndef KVS_TRACE_SYNTHETIC_H
#define KVS_TRACE_SYNTHETIC_H

#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"
#include "src/trace/trace.h"

/*
 * Add up to `limit` requests of the workload "chat", "agent" or "decode" to an empty trace. Call
 * trace_free() after a failure too.
 */
enum kvshm_status trace_synthesize(struct trace *trace, const char *workload, uint32_t limit,
                                   struct trace_error *error);

#endif

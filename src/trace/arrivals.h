/* SPDX-License-Identifier: Apache-2.0 */
/* Turning a trace's timestamps into seconds since its earliest one. */
#ifndef KVS_TRACE_ARRIVALS_H
#define KVS_TRACE_ARRIVALS_H

#include <stdbool.h>

#include <kvshm/status.h>

#include "src/trace/fields.h"
#include "src/trace/options.h"
#include "src/trace/text.h"
#include "src/trace/trace.h"

/* What the rows so far say about the unit. A zeroed struct is the start. */
struct arrivals {
    double format_unit_s; /* the unit that the format prescribes, or zero */
    bool is_mooncake;     /* it is JSON with Mooncake's keys, so it should be in milliseconds */
    bool has_dates;
    bool has_numbers;
    bool has_fractions;
};

/* Store the timestamp, if there is one, in its own unit. */
enum kvshm_status arrivals_read(struct arrivals *arrivals, const struct text *text,
                                struct keyed_value timestamp, struct trace_request *request);

/* Convert all of them. It warns if the unit is not sure. `file` is for that message. */
void arrivals_finish(const struct arrivals *arrivals, const struct trace_options *options,
                     const char *file, struct trace *trace);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Reading what kvshm record writes besides the requests, into trace->recording. */
#ifndef KVS_TRACE_RECORDING_ROWS_H
#define KVS_TRACE_RECORDING_ROWS_H

#include <json.h>
#include <stdbool.h>

#include <kvshm/status.h>

#include "src/trace/text.h"
#include "src/trace/trace.h"

/* Create trace->recording from the first row's "engine". */
enum kvshm_status recording_start(struct trace *trace, const struct text *text,
                                  json_object *engine);

/* Whether a row is a step or the count of losses, and not a request. */
bool recording_owns_row(json_object *row);

enum kvshm_status recording_read_row(struct recording *recording, const struct text *text,
                                     json_object *row);

/* Add the result that is in the row of the trace's last request. */
enum kvshm_status recording_read_result(struct trace *trace, const struct text *text,
                                        json_object *row);

/* Sort the requests, which were written as they finished, by arrival. Ties keep their order. */
void recording_sort_requests(struct trace *trace);

#endif

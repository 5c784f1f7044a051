/* SPDX-License-Identifier: Apache-2.0 */
/* Adding the request of one row to a trace. */
#ifndef KVS_TRACE_REQUEST_ROWS_H
#define KVS_TRACE_REQUEST_ROWS_H

#include <json.h>
#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/arrivals.h"
#include "src/trace/id_size.h"
#include "src/trace/sessions.h"
#include "src/trace/text.h"
#include "src/trace/trace.h"

/* What the rows so far have shown. */
struct request_rows {
    struct trace *trace;
    const struct text *text;
    struct id_size id_size;
    struct arrivals arrivals;
    struct sessions sessions;
    bool has_whole_prompts; /* the format says so */
    bool has_output_ids;
    uint64_t n_empty;
    uint64_t n_without_output;
    char unknown_list[48]; /* the first other key that has an array, in a row without ids */
};

/* An empty request is counted, and not added. */
enum kvshm_status request_rows_add(struct request_rows *rows, json_object *row);

#endif

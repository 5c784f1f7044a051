/* SPDX-License-Identifier: Apache-2.0 */
/* Reading JSON objects ("rows") one at a time, from JSON Lines or from one JSON array. */
#ifndef KVS_TRACE_JSON_ROWS_H
#define KVS_TRACE_JSON_ROWS_H

#include <json.h>
#include <stdbool.h>

#include <kvshm/status.h>

#include "src/trace/text.h"

/* Set `text` and zero the rest. */
struct json_rows {
    struct text *text;
    json_tokener *tokener;
    bool is_array;
    bool is_cut_off; /* the failure was that the file ends inside a row */
};

/*
 * Parse the next row, which the caller frees with json_object_put(). At the end, *row is NULL.
 * An integer of 19 digits or more comes as a real, whose text is those digits and ".0".
 */
enum kvshm_status json_rows_next(struct json_rows *rows, json_object **row);

void json_rows_free(struct json_rows *rows);

#endif

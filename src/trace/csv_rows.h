/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a CSV file as the rows that a JSON trace would have. */
#ifndef KVS_TRACE_CSV_ROWS_H
#define KVS_TRACE_CSV_ROWS_H

#include <json.h>

#include <kvshm/status.h>

#include "src/trace/text.h"

struct csv_rows;

/* Read up to the header. Call csv_rows_close() after a failure too. */
enum kvshm_status csv_rows_open(struct text *text, struct csv_rows **rows);

/*
 * Parse the next row, which the caller frees with json_object_put(). It has the cells that are not
 * empty, of the columns that fields.h knows. At the end, *row is NULL.
 */
enum kvshm_status csv_rows_next(struct csv_rows *rows, json_object **row);

/* Accepts NULL. */
void csv_rows_close(struct csv_rows *rows);

#endif

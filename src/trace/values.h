/* SPDX-License-Identifier: Apache-2.0 */
/* Reading one value of a row: a count, a duration, an id or a date. */
#ifndef KVS_TRACE_VALUES_H
#define KVS_TRACE_VALUES_H

#include <json.h>
#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/fields.h"
#include "src/trace/text.h"

/* The value as JSON, for a message. */
const char *value_shown(json_object *value);

bool value_is_number(json_object *value);

/* Read a whole number, such as 5 or 5.0. These three leave the result alone if there is no value.
 */
enum kvshm_status read_count(const struct text *text, struct keyed_value from, uint32_t *count);
enum kvshm_status read_large_count(const struct text *text, struct keyed_value from,
                                   uint64_t *count);
enum kvshm_status read_milliseconds(const struct text *text, struct keyed_value from,
                                    double *seconds);

/* An unsigned 64-bit number, or 16 hexadecimal digits, is its own id. Anything else is hashed. */
uint64_t value_as_id(json_object *value);

/* Parse a date and time, year first, into seconds since 1970. Without a zone it is in UTC. */
bool parse_date(const char *date, double *seconds);

#endif

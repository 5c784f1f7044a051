/* SPDX-License-Identifier: Apache-2.0 */
/* Converting a report to JSON, with the keys that kvshm(1) lists. The caller owns each result. */
#ifndef KVS_CLI_INSPECT_REPORT_JSON_H
#define KVS_CLI_INSPECT_REPORT_JSON_H

#include <json.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

/* The summary: everything but the rows and the audit's findings. */
json_object *report_to_json(const struct kvshm_report *report);

/* An array of all sequences with their block-table rows, or only of those of that request. */
json_object *rows_to_json(const struct kvshm_report *report, const char *request);

json_object *findings_to_json(const struct kvshm_report *report);

/* A block, and the requests that hold it. `id` must be below report->n_blocks. */
json_object *block_to_json(const struct kvshm_report *report, uint32_t id);

#endif

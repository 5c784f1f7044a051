/* SPDX-License-Identifier: Apache-2.0 */
/* What the commands that look into a group share. */
#ifndef KVS_CLI_INSPECT_REPORT_H
#define KVS_CLI_INSPECT_REPORT_H

#include <json.h>

#include "src/cli/common/cli.h"

/* ---- report.c ---- */

/* Parse a command's options, and exit unless n_operands follow. `wanted` describes those. */
char **parse_operands(const struct command_line *line, int argc, char **argv, int n_operands,
                      const char *wanted);

/* One report of a group. Leaves the library's message. */
enum kvshm_status report_on_group(const char *name, uint32_t flags,
                                  const struct kvshm_report **report);

/* Whether any member lives. */
bool report_has_live_member(const struct kvshm_report *report);

/* One word: "starting", "healthy", "stalled", "dead", "broken" or "closed". */
const char *report_state(const struct kvshm_report *report);

/* The rank that holds the others up, or -1. */
int32_t report_lagging_rank(const struct kvshm_report *report);

/* "active", "cached" or "empty". */
const char *block_state(const struct kvshm_block_report *block);

const char *row_state(const struct kvshm_row_report *row);

/* A compact group's ids are its own, not the pool's. */
static inline bool row_has_block(const struct kvshm_report *report,
                                 const struct kvshm_row_report *row, uint32_t cell, uint32_t id)
{
    return (uint32_t)row->blocks[cell] == id &&
           !(report->groups[row->group].flags & KVSHM_GROUP_COMPACT);
}

/* ---- report_text.c ---- */

void print_ranks(FILE *out, const struct kvshm_report *report, uint32_t most);
void print_use(FILE *out, const struct kvshm_report *report);
void print_report(const struct kvshm_report *report);
void print_findings(const struct kvshm_report *report);

/* Every row, or with an id only that request's, whole. */
void print_rows(const struct kvshm_report *report, const uint64_t *request_id);
void print_block(const struct kvshm_report *report, uint32_t id);

/* ---- report_json.c ---- */

/* The summary, without sequences and findings. */
json_object *report_to_json(const struct kvshm_report *report);
json_object *rows_to_json(const struct kvshm_report *report, const uint64_t *request_id);
json_object *findings_to_json(const struct kvshm_report *report);
json_object *block_to_json(const struct kvshm_report *report, uint32_t id);

#endif

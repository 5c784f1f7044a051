/* SPDX-License-Identifier: Apache-2.0 */
/* Getting a report on a worker group, and deriving the states that the commands show from it. */
#ifndef KVS_CLI_INSPECT_REPORT_H
#define KVS_CLI_INSPECT_REPORT_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

/*
 * Open the group, take one report with these KVSHM_REPORT_ flags, and close it. Prints nothing:
 * after a failure the reason is in kvshm_last_error().
 */
enum kvshm_status report_on_group(const char *name, uint32_t flags,
                                  const struct kvshm_report **report);

bool report_has_live_member(const struct kvshm_report *report);

/* "starting", "healthy", "stalled", "dead", "broken" or "closed". */
const char *report_state(const struct kvshm_report *report);

/* The rank that has stalled, or else the one furthest behind. -1 if no rank holds up the others. */
int32_t report_lagging_rank(const struct kvshm_report *report);

/* "active", "cached" or "empty". */
const char *block_state(const struct kvshm_block_report *block);

/* "running", "draining" or "ownerless". */
const char *row_state(const struct kvshm_row_report *row);

/* The request_name of a row's sequence, or "". */
const char *row_name(const struct kvshm_report *report, const struct kvshm_row_report *row);

/*
 * Whether `request` is the row's request_id, its name, or the part of its name before a '-'. That
 * part is what a client of vLLM knows. NULL matches every row.
 */
bool row_is_of(const struct kvshm_report *report, const struct kvshm_row_report *row,
               const char *request);

/*
 * Whether that cell of a block-table row holds block `id` of the pool. It never does in a compact
 * cache group, which numbers its blocks separately.
 */
static inline bool row_has_block(const struct kvshm_report *report,
                                 const struct kvshm_row_report *row, uint32_t cell, uint32_t id)
{
    return (uint32_t)row->blocks[cell] == id &&
           !(report->groups[row->group].flags & KVSHM_GROUP_COMPACT);
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Gets a report on a worker group, and names the states of the group, its blocks and its rows. */
#include "src/cli/inspect/report.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    COPY_TIMEOUT_MS = 5000
};

enum kvshm_status report_on_group(const char *name, uint32_t flags,
                                  const struct kvshm_report **report)
{
    struct kvshm_inspector *inspector;
    enum kvshm_status status = kvshm_inspector_open(name, &inspector);

    if (!status)
        status = kvshm_inspector_report(inspector, flags, COPY_TIMEOUT_MS, report);
    kvshm_inspector_close(inspector);
    return status;
}

bool report_has_live_member(const struct kvshm_report *report)
{
    bool has_live_member = report->leader_is_alive;

    for (uint32_t r = 0; r < report->n_ranks; r++)
        has_live_member |= report->ranks[r].is_alive != 0;
    return has_live_member;
}

const char *report_state(const struct kvshm_report *report)
{
    bool is_whole = report->leader_is_alive && (report->pool || report->is_relayed);

    for (uint32_t r = 0; r < report->n_ranks; r++)
        is_whole &= report->ranks[r].is_alive != 0;
    if (!report_has_live_member(report))
        return "dead";
    if (report->health == KVSHM_OK)
        return is_whole ? "healthy" : "starting";
    if (report->health == KVSHM_STALLED)
        return "stalled";
    return report->health == KVSHM_CLOSED ? "closed" : "broken";
}

int32_t report_lagging_rank(const struct kvshm_report *report)
{
    uint64_t least = UINT64_MAX;
    uint64_t most = 0;
    int32_t lagging = -1;

    if (report->health == KVSHM_STALLED && report->culprit != KVSHM_NOBODY)
        return report->culprit < 0 ? -1 : report->culprit;
    for (uint32_t r = 0; r < report->n_ranks; r++) {
        uint64_t progress = report->ranks[r].step + report->ranks[r].done;

        lagging = progress < least ? (int32_t)r : lagging;
        least = progress < least ? progress : least;
        most = progress > most ? progress : most;
    }
    return least < most || report->health == KVSHM_STALLED ? lagging : -1;
}

const char *block_state(const struct kvshm_block_report *block)
{
    return block->holds ? "active" : block->has_key ? "cached" : "empty";
}

const char *row_state(const struct kvshm_row_report *row)
{
    return row->state == KVSHM_SEQ_RUNNING    ? "running"
           : row->state == KVSHM_SEQ_DRAINING ? "draining"
                                              : "ownerless";
}

const char *row_name(const struct kvshm_report *report, const struct kvshm_row_report *row)
{
    return report->n_request_names ? report->request_names[row - report->rows] : "";
}

static bool is_number(const char *text, uint64_t number)
{
    errno = 0;
    return !text[strspn(text, "0123456789")] && strtoull(text, NULL, 10) == number && !errno;
}

bool row_is_of(const struct kvshm_report *report, const struct kvshm_row_report *row,
               const char *request)
{
    if (!request)
        return true;

    const char *name = row_name(report, row);
    size_t n = strnlen(request, KVSHM_MAX_REQUEST_NAME);
    return n && (is_number(request, row->request_id) ||
                 (strncmp(name, request, n) == 0 && (!name[n] || name[n] == '-')));
}

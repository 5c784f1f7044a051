/* SPDX-License-Identifier: Apache-2.0 */
/* Requests a hand-over, and polls the worker group until a new leader is ready. */
#include "src/cli/inspect/hand_over.h"

#include <stdio.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/report.h"

static const char help[] =
    "usage: kvshm hand-over NAME [--timeout SECONDS]\n"
    "\n"
    "Have `kvshm run` start its --leader command again, as after an upgrade. The old\n"
    "leader gets SIGTERM, and its successor adopts the ranks and the cache. This spends\n"
    "none of --restart, and works without it. Exits with 0 once the group is ready.\n"
    "\n"
    "  --timeout SECONDS   how long to wait for that (default: 300)\n";

/* A new leader that fails may be restarted, so give up only at the group's end or the timeout. */
static int wait_for_successor(struct kvshm_inspector *inspector, const struct kvshm_report *before,
                              double timeout_s)
{
    for (double deadline_s = now_s() + timeout_s;;) {
        const struct kvshm_report *report;
        enum kvshm_status status = kvshm_inspector_report(inspector, 0, 0, &report);
        int exit_status = -1;

        if (status)
            return fail_with(status);
        if (report->leader_restarts != before->leader_restarts && report->is_ready) {
            printf("Group \"%s\" has a new leader (pid %u), with %s cached blocks.\n", report->name,
                   report->leader_pid, with_commas(report->cached_blocks).text);
            exit_status = EXIT_OK;
        } else if (report->health == KVSHM_CLOSED || !report_has_live_member(report)) {
            exit_status = FAIL(EXIT_FAILED, "the hand-over has failed: %s", report->trouble);
        } else if (now_s() >= deadline_s) {
            exit_status =
                FAIL(EXIT_FAILED, "group \"%s\" has no new leader that is ready after %g s",
                     report->name, timeout_s);
        }
        kvshm_report_free(report);
        if (exit_status >= 0)
            return exit_status;
        sleep_ms(10);
    }
}

int cmd_hand_over(int argc, char **argv)
{
    double timeout_s = 300;
    const struct option_spec options[] = {{"timeout", .real = &timeout_s, .most = 86400}};
    const struct command_line line = {"hand-over", help, options, COUNT(options), false};
    const char *name = *parse_operands(&line, argc, argv, 1, "a group's name");
    const struct kvshm_report *before = NULL;
    struct kvshm_inspector *inspector;
    enum kvshm_status status = kvshm_inspector_open(name, &inspector);

    if (!status)
        status = kvshm_inspector_report(inspector, 0, 0, &before);
    if (!status)
        status = kvshm_group_hand_over(name);

    int exit_status = status ? fail_with(status) : wait_for_successor(inspector, before, timeout_s);
    kvshm_report_free(before);
    kvshm_inspector_close(inspector);
    return exit_status;
}

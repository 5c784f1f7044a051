/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm ls, rm and health. None of them makes a running leader pause. */
#include "src/cli/inspect/groups.h"

#include <json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/names.h"
#include "src/cli/inspect/report.h"
#include "src/cli/inspect/report_json.h"

static const char ls_help[] = "usage: kvshm ls [--json]\n"
                              "\n"
                              "List the groups in /dev/shm, live or dead.\n";

static const char rm_help[] =
    "usage: kvshm rm NAME\n"
    "\n"
    "Remove what a dead group has left in /dev/shm. A live group is refused.\n";

static const char health_help[] =
    "usage: kvshm health NAME [--ready]\n"
    "\n"
    "Exit with 0 if the group is there, with no member dead or stalled, and else with 1\n"
    "and the reason. It never delays the group, so it suits a container's probe.\n"
    "\n"
    "  --ready   also exit with 1 unless it can run a step now, for a readiness probe\n";

static void print_line(const struct kvshm_report *report, int width)
{
    printf("%-*s  %-10s %8u %5u %12s %9.1f", width, report->name, report_state(report),
           report->leader_pid, report->n_ranks, with_commas(report->published).text,
           (double)report->shm_bytes / (1 << 20));
    if (report->pool)
        printf("  %.0f%% of %s", percent(report->active_blocks, report->pool->n_blocks - 1),
               with_commas(report->pool->n_blocks - 1).text);
    putchar('\n');
}

/* A worker group that cannot be read is listed too, because it takes up room in /dev/shm. */
static void list_group(const char *name, json_object *groups, int width)
{
    const struct kvshm_report *report = NULL;
    enum kvshm_status status = report_on_group(name, 0, &report);
    const struct field unreadable[] = {
        {"name", FIELD_TEXT, .text = name},
        {"state", FIELD_TEXT, .text = "unreadable"},
        {"trouble", FIELD_TEXT, .text = kvshm_last_error()},
    };

    if (status == KVSHM_STALE) /* it was removed after the names were listed */
        return;
    if (groups)
        json_object_array_add(groups, status ? fields_to_json(unreadable, COUNT(unreadable))
                                             : report_to_json(report));
    else if (status)
        printf("%-*s  unreadable %s\n", width, name, kvshm_last_error());
    else
        print_line(report, width);
    kvshm_report_free(report);
}

int cmd_ls(int argc, char **argv)
{
    struct names names;
    bool json = false;
    int width = 4;
    const struct option_spec options[] = {{"json", .flag = &json}};

    parse_operands(&(struct command_line){"ls", ls_help, options, COUNT(options), false}, argc,
                   argv, 0, "no operand");

    enum kvshm_status status = list_names(&names);
    if (status)
        return fail_with(status);
    for (size_t i = 0; i < names.n; i++)
        width = (int)strlen(names.items[i]) > width ? (int)strlen(names.items[i]) : width;

    json_object *groups = json ? json_object_new_array() : NULL;
    if (!json && names.n)
        printf("%-*s  State        Leader Ranks         Step       MiB  Active blocks\n", width,
               "Name");
    for (size_t i = 0; i < names.n; i++)
        list_group(names.items[i], groups, width);
    if (json)
        print_json(&(struct field){"groups", FIELD_JSON, .json = groups}, 1);
    free(names.items);
    return EXIT_OK;
}

int cmd_rm(int argc, char **argv)
{
    const struct command_line line = {"rm", rm_help, NULL, 0, false};
    enum kvshm_status status =
        kvshm_group_remove(*parse_operands(&line, argc, argv, 1, "a group's name"));

    return status ? fail_with(status) : EXIT_OK;
}

int cmd_health(int argc, char **argv)
{
    bool asks_ready = false;
    const struct option_spec options[] = {{"ready", .flag = &asks_ready}};
    const struct command_line line = {"health", health_help, options, COUNT(options), false};
    const char *name = *parse_operands(&line, argc, argv, 1, "a group's name");
    const struct kvshm_report *report;
    enum kvshm_status status = report_on_group(name, 0, &report);

    if (status)
        return fail_with(status);

    int exit_status = report->health ? FAIL(EXIT_FAILED, "%s", report->trouble) : EXIT_OK;
    if (!exit_status && asks_ready && !report->is_ready)
        exit_status = FAIL(EXIT_FAILED, "group \"%s\" is not ready: %s", name, report->awaited);
    if (!exit_status)
        printf("Group \"%s\" is %s.\n", name, asks_ready ? "ready" : report_state(report));

    int32_t lagging = exit_status ? -1 : report_lagging_rank(report);
    if (lagging >= 0 && report->ranks[lagging].age_ms >= 1000)
        printf("Rank %d is behind, and has been %s for %.1f s. A stall takes %g s.\n", lagging,
               report->ranks[lagging].phase, (double)report->ranks[lagging].age_ms / 1000,
               report->stall_ms / 1000.0);
    kvshm_report_free(report);
    return exit_status;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm inspect, check and dump, and chooses what to show of the report. */
#include "src/cli/inspect/inspect.h"

#include <json.h>
#include <stdio.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/report.h"
#include "src/cli/inspect/report_json.h"
#include "src/cli/inspect/report_text.h"

static const char inspect_help[] =
    "usage: kvshm inspect (NAME | FILE) [OPTION...]\n"
    "\n"
    "Show a group, live or dead, or a dump of one: its configuration, its members,\n"
    "its pool and its sequences. A busy leader pauses for this, for 50 ms at most.\n"
    "\n"
    "  --json         print one JSON object\n"
    "  --request ID   show only that request's rows, whole; ID is its number, its name,\n"
    "                 or the part of its name before a '-'\n"
    "  --block ID     show only that block, and who holds it\n"
    "  --brief        leave out the sequences and the audit, which need the pause\n";

static const char check_help[] =
    "usage: kvshm check (NAME | FILE) [--json]\n"
    "\n"
    "Audit the cache of a group, live or dead, or show the audit in a dump. Names each\n"
    "broken invariant, and exits with 1 if there is any.\n";

static const char dump_help[] =
    "usage: kvshm dump NAME FILE [--brief]\n"
    "\n"
    "Save all that inspect and check can show, for a bug report. The file has no\n"
    "tokens and no keys, and every later kvshm opens it.\n"
    "\n"
    "  --brief   leave out the sequences, the blocks and the audit, which need a pause\n";

/*
 * Get a report on the worker group of that name, or if there is none, from the dump at that path.
 */
static int fetch(const char *operand, bool is_brief, const struct kvshm_report **report)
{
    enum kvshm_status status = report_on_group(operand, is_brief ? 0 : KVSHM_REPORT_WHOLE, report);

    if (status == KVSHM_INVALID || (status == KVSHM_STALE && access(operand, F_OK) == 0))
        return kvshm_report_load(operand, report) ? FAIL(EXIT_USAGE, "%s", kvshm_last_error())
                                                  : EXIT_OK;
    if (status == KVSHM_TIMED_OUT)
        return FAIL(EXIT_FAILED, "%s; inspect --brief and dump --brief need no copy",
                    kvshm_last_error());
    return status ? fail_with(status) : EXIT_OK;
}

/* A brief dump has no rows or findings, which must not be mistaken for "nothing found". */
static int refuse_brief_dump(const struct kvshm_report *report, const char *operand)
{
    if (report->flags & KVSHM_REPORT_WHOLE)
        return EXIT_OK;
    return FAIL(EXIT_USAGE, "%s: this dump was made without an audit, sequences or blocks",
                operand);
}

static int show_block(const struct kvshm_report *report, uint32_t id, bool json)
{
    if (id >= report->n_blocks)
        return FAIL(EXIT_USAGE, "there is no block %u: group \"%s\" shows %u, with the null block",
                    id, report->name, report->n_blocks);
    if (json)
        print_object(block_to_json(report, id));
    else
        print_block(report, id);
    return EXIT_OK;
}

static int show_request(const struct kvshm_report *report, const char *request, bool json)
{
    uint32_t i = 0;

    while (i < report->n_rows && !row_is_of(report, &report->rows[i], request))
        i++;
    if (i == report->n_rows)
        return FAIL(EXIT_FAILED, "request %s has no row in group \"%s\"", request, report->name);
    if (json)
        print_json(&(struct field){"sequences", FIELD_JSON, .json = rows_to_json(report, request)},
                   1);
    else
        print_rows(report, request);
    return EXIT_OK;
}

static void show_all(const struct kvshm_report *report, bool json, bool is_brief)
{
    if (json) {
        json_object *object = report_to_json(report);

        json_object_object_add(object, "sequences", is_brief ? NULL : rows_to_json(report, NULL));
        json_object_object_add(object, "findings", is_brief ? NULL : findings_to_json(report));
        print_object(object);
        return;
    }
    print_report(report);
    if (is_brief) {
        printf("\nThis report is brief: it has no sequences and no audit.\n");
        return;
    }
    print_rows(report, NULL);
    if (report->n_findings)
        printf("\nThe audit finds:\n");
    print_findings(report);
}

int cmd_inspect(int argc, char **argv)
{
    const struct kvshm_report *report;
    const char *request = NULL;
    uint32_t block = 0;
    bool json = false;
    bool is_brief = false;
    const struct option_spec options[] = {
        {"json", .flag = &json},
        {"brief", .flag = &is_brief},
        {"request", .text = &request},
        {"block", .count = &block, .least = 1, .most = KVSHM_MAX_BLOCKS},
    };
    const struct command_line line = {"inspect", inspect_help, options, COUNT(options), false};
    char **operands = parse_operands(&line, argc, argv, 1, "a group's name or a dump");

    if ((request != NULL) + (block != 0) + is_brief > 1)
        return FAIL(EXIT_USAGE, "inspect takes only one of --request, --block and --brief");

    int status = fetch(operands[0], is_brief, &report);
    if (status)
        return status;
    if (!block && !request)
        show_all(report, json, is_brief || !(report->flags & KVSHM_REPORT_WHOLE));
    else if (!(status = refuse_brief_dump(report, operands[0])))
        status = block ? show_block(report, block, json) : show_request(report, request, json);
    kvshm_report_free(report);
    return status;
}

static void print_verdict(const struct kvshm_report *report)
{
    if (report->n_findings)
        printf("Group \"%s\" breaks these invariants at step %s:\n", report->name,
               with_commas(report->published).text);
    else if (report->pool)
        printf("Group \"%s\" passes its audit at step %s: %s blocks, %s rows in use.\n",
               report->name, with_commas(report->published).text,
               with_commas(report->n_blocks - 1).text, with_commas(report->used_rows).text);
    else
        printf("Group \"%s\" has no pool yet, so there is nothing to audit.\n", report->name);
    print_findings(report);
}

int cmd_check(int argc, char **argv)
{
    const struct kvshm_report *report;
    bool json = false;
    const struct option_spec options[] = {{"json", .flag = &json}};
    const struct command_line line = {"check", check_help, options, COUNT(options), false};
    const char *operand = *parse_operands(&line, argc, argv, 1, "a group's name or a dump");
    int status = fetch(operand, false, &report);

    if (status)
        return status;
    status = refuse_brief_dump(report, operand);
    if (!status && json) {
        const struct field fields[] = {
            {"name", FIELD_TEXT, .text = report->name},
            {"step", .count = report->published},
            {"findings", FIELD_JSON, .json = findings_to_json(report)},
        };

        print_json(fields, COUNT(fields));
    } else if (!status) {
        print_verdict(report);
    }
    status = report->n_findings ? EXIT_FAILED : status;
    kvshm_report_free(report);
    return status;
}

int cmd_dump(int argc, char **argv)
{
    const struct kvshm_report *report;
    bool is_brief = false;
    const struct option_spec options[] = {{"brief", .flag = &is_brief}};
    const struct command_line line = {"dump", dump_help, options, COUNT(options), false};
    char **operands = parse_operands(&line, argc, argv, 2, "a group's name and a file");
    int exit_status = fetch(operands[0], is_brief, &report);

    if (exit_status)
        return exit_status;

    enum kvshm_status status = kvshm_report_save(report, operands[1]);
    kvshm_report_free(report);
    return status ? fail_with(status) : EXIT_OK;
}

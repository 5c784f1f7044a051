/* SPDX-License-Identifier: Apache-2.0 */
/* Prints the report on a store, as text or as JSON. */
#include "src/cli/store/stats.h"

#include <stdio.h>

#include <kvshm/store.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/common/store_json.h"

static const char help[] =
    "usage: kvshm store stats NAME [--json]\n"
    "\n"
    "Show a store's server and its tiers. Exits with 1 until a server is ready, and while\n"
    "it is stopped or dead, so this can be a container's probe.\n";

static void print_use(const char *title, const char *dir, const struct kvshm_tier_report *tier)
{
    printf("  %-9s %s of %s (%.0f%%) in %s\n", title, in_units(tier->used_bytes).text,
           in_units(tier->capacity_bytes).text, percent(tier->used_bytes, tier->capacity_bytes),
           dir);
    printf("            %s objects, %s evicted\n", with_commas(tier->objects).text,
           with_commas(tier->evictions).text);
}

static void print_traffic(const struct kvshm_tier_report *tier)
{
    printf("            %s written, %s read; %s writes dropped, %s corrupt, %s errors\n",
           with_commas(tier->writes).text, with_commas(tier->reads).text,
           with_commas(tier->dropped_writes).text, with_commas(tier->corrupt_objects).text,
           with_commas(tier->errors).text);
}

static void print_as_text(const struct kvshm_store_report *report)
{
    printf("Store \"%s\" is %s.\n", report->name, report->is_serving ? "served" : "not served");
    printf("  Server    %s %d, start %u\n", report->is_serving ? "pid" : "last pid",
           report->server_pid, report->server_starts);
    printf("  Clients   %u; %s objects reserved, %s queued\n", report->n_clients,
           with_commas(report->reserved_objects).text, with_commas(report->queued_objects).text);
    print_use("Memory", report->memory_dir, &report->memory);
    printf("            %s written; %s writes dropped\n", with_commas(report->memory.writes).text,
           with_commas(report->memory.dropped_writes).text);
    if (*report->disk_dir) {
        print_use("Disk", report->disk_dir, &report->disk);
        print_traffic(&report->disk);
    }
    if (report->has_remote) {
        printf("  Remote    %s\n", report->remote_is_up ? "up" : "down");
        print_traffic(&report->remote);
    }
    if (*report->warning)
        printf("  Warning   %s\n", report->warning);
}

int cmd_store_stats(int argc, char **argv)
{
    bool json = false;
    const struct option_spec options[] = {{"json", .flag = &json}};
    const struct command_line line = {"store stats", help, options, COUNT(options), false};
    const char *name = *parse_operands(&line, argc, argv, 1, "a store's name");
    const struct kvshm_store_report *report;
    enum kvshm_status status = kvshm_store_inspect(name, &report);

    if (status)
        return fail_with(status);
    if (json)
        print_object(store_to_json(report));
    else
        print_as_text(report);

    bool is_serving = report->is_serving;
    kvshm_store_report_free(report);
    if (is_serving)
        return EXIT_OK;
    fflush(stdout); /* so that the reason comes last */
    return FAIL(EXIT_FAILED, "the server of store \"%s\" is starting, stopped or gone", name);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm metrics, and chooses between printing and serving. */
#include "src/cli/inspect/metrics.h"

#include <stdio.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"
#include "src/cli/inspect/metrics_http.h"
#include "src/cli/inspect/metrics_text.h"
#include "src/cli/inspect/scrape.h"

static const char help[] =
    "usage: kvshm metrics (NAME | --all) [--listen [ADDRESS:]PORT]\n"
    "\n"
    "Print the figures of a group and its store in Prometheus's text format. It never\n"
    "delays either.\n"
    "\n"
    "  --all                     cover every group and every store on this host\n"
    "  --listen [ADDRESS:]PORT   serve them at /metrics until SIGINT or SIGTERM, whether\n"
    "                            the groups are there or not. ADDRESS is an IP address\n"
    "                            (default: 127.0.0.1), and port 0 picks a free one.\n";

static int print_once(const char *name)
{
    struct scrape scrape;
    enum kvshm_status status = scrape_take(&scrape, name);

    if (!status && name)
        status = scrape.groups->status;

    int exit_status = status ? fail_with(status) : EXIT_OK;
    /* main() reports a failed write. */
    if (!status && !print_metrics(stdout, &scrape) && !ferror(stdout))
        exit_status = FAIL(EXIT_FAILED, "out of memory for the metrics");
    scrape_free(&scrape);
    return exit_status;
}

static int serve(const char *name, const char *address)
{
    struct scrape scrape;
    enum kvshm_status status = scrape_take(&scrape, name);

    scrape_free(&scrape);
    if (status) /* such as an invalid name, which would fail every scrape */
        return fail_with(status);
#ifdef HAVE_MHD
    return serve_metrics(name, address);
#else
    (void)address;
    return FAIL(EXIT_FAILED, "this kvshm was built without libmicrohttpd (Debian: "
                             "libmicrohttpd-dev), so it can only print metrics");
#endif
}

int cmd_metrics(int argc, char **argv)
{
    bool covers_all = false;
    const char *address = NULL;
    const struct option_spec options[] = {{"all", .flag = &covers_all},
                                          {"listen", .text = &address}};
    const struct command_line line = {"metrics", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);

    if (argc - first + covers_all != 1)
        return FAIL(EXIT_USAGE, "metrics takes a group's name or --all; see kvshm metrics --help");

    const char *name = covers_all ? NULL : argv[first];
    return address ? serve(name, address) : print_once(name);
}

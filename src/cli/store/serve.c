/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm store serve, and runs the server until a signal comes. */
#include "src/cli/store/serve.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include <kvshm/store.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"

static const char help[] =
    "usage: kvshm store serve NAME --memory SIZE [OPTION...]\n"
    "\n"
    "Serve a store until SIGINT or SIGTERM, and print one line once it is ready. The\n"
    "shared memory stays afterwards, and the next server with the same sizes adopts it.\n"
    "\n"
    "  --memory SIZE      the room for KV in shared memory, such as 512M or 1.5GiB\n"
    "  --memory-dir DIR   where that is, on a tmpfs or a hugetlbfs (default: /dev/shm)\n"
    "  --disk DIR         also keep the KV in this folder\n"
    "  --disk-size SIZE   the most that its files take, such as 2T\n"
    "  --remote URL       also keep it on Valkey or Redis, as in redis://cache:6379;\n"
    "                     a password goes in $KVSHM_REMOTE_PASSWORD\n"
    "  --eviction POLICY  of the memory and the disk: adaptive (default) or lru\n";

static void warn(void *context, const char *text)
{
    const struct kvshm_store_server_opts *opts = context;

    complain("store \"%s\": %s", opts->name, text);
}

static void print_ready(const struct kvshm_store_server_opts *opts)
{
    printf("Store \"%s\" is ready (pid %d): %s of memory", opts->name, getpid(),
           in_units(opts->memory_bytes).text);
    if (opts->disk_dir)
        printf(", %s of disk", in_units(opts->disk_bytes).text);
    puts(opts->remote_url ? ", and a remote." : ".");
    fflush(stdout);
}

static int serve(const struct kvshm_store_server_opts *opts)
{
    struct kvshm_store_server *server;

    catch_interrupts();
    signal(SIGPIPE, SIG_IGN); /* a reader of the log that leaves must not end the store */

    enum kvshm_status status = kvshm_store_server_create(opts, &server);
    if (!status)
        print_ready(opts);
    while (!status && !was_interrupted())
        status = kvshm_store_server_run(server, INTERRUPT_POLL_MS);

    int exit_status = status ? fail_with(status) : EXIT_OK;
    kvshm_store_server_close(server);
    return exit_status;
}

int cmd_store_serve(int argc, char **argv)
{
    struct kvshm_store_server_opts opts = {.size = sizeof(opts), .warn = warn, .context = &opts};
    const struct option_spec options[] = {
        {"memory", .bytes = &opts.memory_bytes}, {"memory-dir", .text = &opts.memory_dir},
        {"disk", .text = &opts.disk_dir},        {"disk-size", .bytes = &opts.disk_bytes},
        {"remote", .text = &opts.remote_url},    {"eviction", .text = &opts.eviction},
    };
    const struct command_line line = {"store serve", help, options, COUNT(options), false};

    opts.name = *parse_operands(&line, argc, argv, 1, "a store's name");
    if (!opts.memory_bytes)
        return FAIL(EXIT_USAGE, "store serve needs --memory, such as --memory 8G");
    if (!opts.disk_dir != !opts.disk_bytes)
        return FAIL(EXIT_USAGE,
                    "--disk and --disk-size go together, as in --disk DIR --disk-size 100G");
    return serve(&opts);
}

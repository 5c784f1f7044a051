/* SPDX-License-Identifier: Apache-2.0 */
/* Finds the action of kvshm store, and has the two short ones: check and rm. */
#include "src/cli/store/store.h"

#include <stdio.h>
#include <string.h>

#include <kvshm/store.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/options.h"
#include "src/cli/store/serve.h"
#include "src/cli/store/stats.h"

static const char help[] =
    "usage: kvshm store (serve | stats | check | rm) NAME [OPTION...]\n"
    "\n"
    "A store keeps KV for all of a user's groups on this host, and outlives them.\n"
    "\n"
    "  serve   run its server, with memory, and with a disk or a remote behind that\n"
    "  stats   show its tiers, and say whether it is served\n"
    "  check   audit its indexes, and verify the checksums on its disk\n"
    "  rm      remove its shared memory, once its server has ended\n"
    "\n"
    "`kvshm store serve --help` lists the options of serve, and so for the others.\n";

static const char check_help[] =
    "usage: kvshm store check NAME\n"
    "\n"
    "Have a running server audit its indexes, and read every object on the store's disk\n"
    "against its checksum. Changes nothing, and exits with 1 if anything is wrong.\n";

static const char rm_help[] =
    "usage: kvshm store rm NAME\n"
    "\n"
    "Remove the shared memory of a store whose server is not running. Its disk stays.\n";

static int cmd_store_check(int argc, char **argv)
{
    const struct command_line line = {"store check", check_help, NULL, 0, false};
    const char *name = *parse_operands(&line, argc, argv, 1, "a store's name");
    uint64_t n_objects;
    enum kvshm_status status = kvshm_store_check(name, &n_objects);

    if (status)
        return fail_with(status);
    printf("Store \"%s\" passes its check. Objects read from its disk: %s.\n", name,
           with_commas(n_objects).text);
    return EXIT_OK;
}

static int cmd_store_rm(int argc, char **argv)
{
    const struct command_line line = {"store rm", rm_help, NULL, 0, false};
    enum kvshm_status status =
        kvshm_store_remove(*parse_operands(&line, argc, argv, 1, "a store's name"));

    return status ? fail_with(status) : EXIT_OK;
}

/*
 * Messages quote the words that they refuse, and a URL may have a password. So the only URL that
 * gets to the parser is the value of serve's --remote, which the library never quotes.
 */
static bool has_stray_url(int argc, char **argv)
{
    bool takes_url = strcmp(argv[1], "serve") == 0;

    for (int i = 1; i < argc; i++) {
        bool is_value = argv[i - 1][0] == '-' && !strchr(argv[i - 1], '=');
        bool is_option = takes_url && !is_value;

        if (is_option && strcmp(argv[i], "--remote") == 0)
            i++;
        else if (strstr(argv[i], "://") &&
                 !(is_option && strncmp(argv[i], "--remote=", strlen("--remote=")) == 0))
            return true;
    }
    return false;
}

int cmd_store(int argc, char **argv)
{
    static const struct {
        const char *name;
        int (*run)(int argc, char **argv);
    } actions[] = {
        {"serve", cmd_store_serve},
        {"stats", cmd_store_stats},
        {"check", cmd_store_check},
        {"rm", cmd_store_rm},
    };

    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        fputs(help, stdout);
        return EXIT_OK;
    }
    if (has_stray_url(argc, argv))
        return FAIL(EXIT_USAGE, "a URL goes only after --remote; see kvshm store serve --help");
    for (size_t i = 0; i < COUNT(actions); i++)
        if (strcmp(argv[1], actions[i].name) == 0)
            return actions[i].run(argc - 1, argv + 1);
    return FAIL(EXIT_USAGE, "store takes serve, stats, check or rm, not \"%s\"", argv[1]);
}

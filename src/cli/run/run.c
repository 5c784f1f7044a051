/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm run, and turns --leader into a shell script. */
#include "src/cli/run/run.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/hosts.h"
#include "src/cli/common/launch.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"

static const char help[] =
    "usage: kvshm run -n RANKS [OPTION...] -- PROGRAM [ARG...]\n"
    "\n"
    "Start PROGRAM once for each rank, all in one process group, and exit with the\n"
    "status of the first member that fails. Members find their place in\n"
    "$KVSHM_NAME, $KVSHM_RANKS and $KVSHM_RANK.\n"
    "\n"
    "  -n, --ranks RANKS    how many ranks\n"
    "  --leader 'COMMAND'   run this shell command as the leader (default: rank 0 leads)\n"
    "  --name NAME          the group's name (default: a fresh one)\n"
    "  --restart N          start a member that fails or hangs again, up to N times in all\n"
    "                       (a leader calls kvshm_leader_wait_ranks after a death;\n"
    "                       ranks wait $KVSHM_RECOVERY_MS for one, by default 300000)\n"
    "  --mpi                under mpirun, one process on each host: RANKS is per host\n"
    "  --grace SECONDS      the time for each stage of stopping (default: 2)\n";

/*
 * Return the script that /bin/sh runs for --leader. The caller frees it.
 *
 * A single program is run with exec, so that the leader's pid and exit status are the program's.
 * For anything longer the shell stays, and gets every signal that its command gets. The shell's
 * exit counts as the leader's, so it must not die first. The traps make it wait for the running
 * command, and then exit with that command's status without starting another.
 */
static char *leader_script(const char *command)
{
    static const char traps[] = "trap exit HUP INT QUIT TERM; trap : USR1 USR2; ";
    int word = (int)strcspn(command, " \t");
    bool is_lone =
        word && !strpbrk(command, ";&|\n#") && (int)strcspn(command, "'\"\\=$`(){}<>!") >= word;
    size_t bytes = 3 * strlen(command) + 2 * sizeof(traps);
    char *script = must_alloc(bytes, 1);

    if (is_lone)
        snprintf(script, bytes, "case $(command -v %.*s) in */*) exec %s\nesac; ", word, command,
                 command);
    stpcpy(stpcpy(script + strlen(script), traps), command);
    return script;
}

int cmd_run(int argc, char **argv)
{
    struct kvshm_launch_opts opts = {.size = sizeof(opts)};
    const char *leader = NULL;
    double grace_s = -1;
    uint32_t restarts = 0;
    struct hosts hosts = {0};
    bool mpi = false;
    const struct option_spec options[] = {
        {"ranks", 'n', .count = &opts.n_ranks, .least = 1, .most = KVSHM_MAX_RANKS},
        {"leader", .text = &leader},
        {"name", .text = &opts.name},
        {"restart", .count = &restarts, .most = UINT32_MAX},
        {"grace", .real = &grace_s, .most = 86400},
        {"mpi", .flag = &mpi},
    };
    const struct command_line line = {"run", help, options, COUNT(options), true};
    int first = parse_options(&line, argc, argv);

    if (!opts.n_ranks || first == argc)
        return FAIL(EXIT_USAGE, "run needs %s; see kvshm run --help",
                    opts.n_ranks ? "a program" : "-n RANKS");
    if (leader && !leader[strspn(leader, " \t\n")])
        return FAIL(EXIT_USAGE, "--leader needs a command");
    if (mpi && find_hosts(&hosts, opts.n_ranks, restarts))
        return EXIT_USAGE;

    char *leader_argv[] = {"/bin/sh", "-c", leader ? leader_script(leader) : NULL, NULL};
    opts.restarts = restarts;
    opts.rank_argv = argv + first;
    opts.leader_argv = leader ? leader_argv : NULL;
    if (grace_s >= 0)
        opts.grace_ms = grace_s < 0.001 ? 1 : (uint64_t)(grace_s * 1000);

    struct group_result result;
    int status = run_group(&opts, &hosts, &result);
    free(leader_argv[2]);
    if (status)
        return status;
    if (result.outcome.overdue)
        complain("ended processes that were still running after the grace period (see --grace)");
    if (result.outcome.status && result.outcome.status != 128 + result.forwarded_signo)
        complain_of_member(&result);
    point_to_leftovers(&result);
    return pass_on_interrupt(result.outcome.status);
}

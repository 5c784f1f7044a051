/* SPDX-License-Identifier: Apache-2.0 */
/* The kvshm command: finds the subcommand in argv[1], and runs it. */
#include <stdio.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/bench/bench.h"
#include "src/cli/bench/rank.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/events/events.h"
#include "src/cli/inspect/groups.h"
#include "src/cli/inspect/hand_over.h"
#include "src/cli/inspect/inspect.h"
#include "src/cli/inspect/metrics.h"
#include "src/cli/inspect/top.h"
#include "src/cli/record/record.h"
#include "src/cli/replay/leader.h"
#include "src/cli/replay/rank.h"
#include "src/cli/replay/replay.h"
#include "src/cli/run/run.h"
#include "src/cli/size/size.h"
#include "src/cli/store/store.h"

static const char help[] =
    "usage: kvshm COMMAND [OPTION...]\n"
    "\n"
    "The paged KV-cache manager of a tensor-parallel LLM worker group.\n"
    "\n"
    "  run        start an engine's leader and ranks as one group\n"
    "  hand-over  replace a group's leader, and keep its ranks and its cache\n"
    "  replay     serve a request trace on a real group, and verify its cache\n"
    "  size       predict a trace's hits and latencies for a model and its memory\n"
    "  record     write a trace of a live group's requests and steps\n"
    "  ls         list the groups on this host\n"
    "  health     say whether a group is well, or ready, for a container's probes\n"
    "  top        watch a group's ranks and its pool\n"
    "  inspect    show a group, live or dead, or a dump\n"
    "  check      audit a group's cache\n"
    "  dump       save a group's state for a bug report\n"
    "  metrics    print or serve groups' figures for Prometheus\n"
    "  rm         remove a dead group\n"
    "  events     follow which keys a group has cached, for a cache-aware router\n"
    "  store      serve, show, check or remove a store of KV that groups share\n"
    "  bench      time the library\n"
    "\n"
    "`kvshm COMMAND --help` lists a command's options, and --version gives the release.\n"
    "A first try: kvshm replay --synthetic chat -n 4\n";

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"run", cmd_run},
    {"hand-over", cmd_hand_over},
    {"replay", cmd_replay},
    {"size", cmd_size},
    {"record", cmd_record},
    {"ls", cmd_ls},
    {"health", cmd_health},
    {"top", cmd_top},
    {"inspect", cmd_inspect},
    {"check", cmd_check},
    {"dump", cmd_dump},
    {"metrics", cmd_metrics},
    {"rm", cmd_rm},
    {"events", cmd_events},
    {"store", cmd_store},
    {"bench", cmd_bench},
    /* Not for users: kvshm replay and kvshm bench start their members with these. */
    {"as-replay-leader", member_replay_leader},
    {"as-replay-rank", member_replay_rank},
    {"as-bench-rank", member_bench_rank},
};

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        fputs(help, stdout);
        return EXIT_OK;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("kvshm %s\n", kvshm_version());
        return EXIT_OK;
    }
    for (size_t i = 0; i < COUNT(commands); i++)
        if (strcmp(argv[1], commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    return FAIL(EXIT_USAGE, "there is no command \"%s\"; see kvshm --help", argv[1]);
}

int main(int argc, char **argv)
{
    return flush_output(dispatch(argc, argv));
}

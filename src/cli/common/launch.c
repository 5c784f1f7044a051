/* SPDX-License-Identifier: Apache-2.0 */
/* Runs a worker group through kvshm_launch_start(), forwards signals to it, and reports its end. */
#include "src/cli/common/launch.h"

#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/hosts.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/programs.h"

static struct kvshm_launch *_Atomic running_launch;
static volatile sig_atomic_t stop_signo;
static volatile sig_atomic_t interrupted_at_terminal;

/*
 * The kernel discards SIGTSTP for the members, whose session has no terminal. So on Ctrl-Z, stop
 * them with SIGSTOP, stop this process, and continue them when it is continued.
 */
static void forward(int signo, siginfo_t *info, void *context)
{
    (void)context;
    if (signo == SIGTSTP) {
        kvshm_launch_signal(running_launch, SIGSTOP);
        raise(SIGSTOP);
        signo = SIGCONT;
    } else if (!stop_signo && signo != SIGUSR1 && signo != SIGUSR2) {
        stop_signo = signo;
        interrupted_at_terminal = signo == SIGINT && info->si_code == SI_KERNEL;
    }
    kvshm_launch_signal(running_launch, signo);
}

/* Install the handler. The signals in *caught stay blocked until there is a group to get them. */
static void catch_signals(sigset_t *caught)
{
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
    struct sigaction action = {.sa_sigaction = forward, .sa_flags = SA_SIGINFO};
    struct sigaction hangup;

    sigaction(SIGHUP, NULL, &hangup);
    sigemptyset(caught);
    for (size_t i = 0; i < COUNT(forwarded); i++)
        if (forwarded[i] != SIGHUP || hangup.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(caught, forwarded[i]);
    sigprocmask(SIG_BLOCK, caught, NULL);
    for (size_t i = 0; i < COUNT(forwarded); i++)
        if (sigismember(caught, forwarded[i]))
            sigaction(forwarded[i], &action, NULL);
}

int pass_on_interrupt(int exit_status)
{
    if (interrupted_at_terminal && exit_status == 128 + SIGINT) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
    return exit_status;
}

struct description {
    char text[128];
};

static struct description describe(const struct kvshm_exit *outcome)
{
    struct description made;
    char who[32] = "the leader";

    if (outcome->rank == KVSHM_THE_RELAY)
        snprintf(who, sizeof(who), "the relay");
    else if (outcome->rank != KVSHM_THE_LEADER)
        snprintf(who, sizeof(who), "rank %d", outcome->rank);
    if (outcome->has_stalled)
        snprintf(made.text, sizeof(made.text),
                 "%s (pid %d) was killed, since the group had stalled", who, outcome->pid);
    else if (outcome->signo)
        snprintf(made.text, sizeof(made.text), "%s (pid %d) was ended by signal %d (%s)", who,
                 outcome->pid, outcome->signo, strsignal(outcome->signo));
    else
        snprintf(made.text, sizeof(made.text), "%s (pid %d) exited with status %d", who,
                 outcome->pid, outcome->status);
    return made;
}

static int run_to_end(const struct kvshm_launch_opts *opts, struct group_result *result)
{
    const struct kvshm_exit *outcome;
    struct kvshm_launch *launch;
    sigset_t caught;

    catch_signals(&caught);

    enum kvshm_status status = kvshm_launch_start(opts, &launch);
    if (status)
        return fail_with(status);
    running_launch = launch;
    sigprocmask(SIG_UNBLOCK, &caught, NULL);
    do {
        status = kvshm_launch_wait(launch, UINT32_MAX, &outcome);
        if (status == KVSHM_WAIT && !outcome->status)
            complain("the leader (pid %d) has handed the group over", outcome->pid);
        else if (status == KVSHM_WAIT)
            complain("%s; restart %u of %" PRIu64, describe(outcome).text, outcome->restarts,
                     opts->restarts);
    } while (status == KVSHM_TIMED_OUT || status == KVSHM_WAIT);
    running_launch = NULL;

    int exit_status = status ? fail_with(status) : EXIT_OK;
    if (!status) {
        *result = (struct group_result){.outcome = *outcome, .forwarded_signo = stop_signo};
        snprintf(result->name, sizeof(result->name), "%s", kvshm_launch_name(launch));
    }
    kvshm_launch_close(launch);
    return exit_status;
}

int run_group(const struct kvshm_launch_opts *opts, const struct hosts *hosts,
              struct group_result *result)
{
    struct kvshm_launch_opts own = *opts;
    char name[2 * KVSHM_MAX_NAME];
    char path[PATH_MAX];
    char host_ranks[16];

    if (!hosts->n_hosts)
        return run_to_end(opts, result);
    if (!find_relay(path))
        return FAIL(EXIT_USAGE,
                    "--mpi needs %s, which is built where there is MPI (Debian: libopenmpi-dev)",
                    path);
    snprintf(host_ranks, sizeof(host_ranks), "%u", own.n_ranks);
    own.relay_argv = (char *[]){path, host_ranks, NULL};
    own.first_rank = hosts->host * own.n_ranks;
    own.group_ranks = hosts->n_hosts * own.n_ranks;
    if (hosts->host)
        own.leader_argv = NULL;
    if (hosts->host && own.name) { /* several "hosts" can share one /dev/shm */
        snprintf(name, sizeof(name), "%s.host%u", opts->name, hosts->host);
        own.name = name;
    }

    int status = run_to_end(&own, result);
    if (!status)
        result->hosts = *hosts;
    return status;
}

void complain_of_member(const struct group_result *result)
{
    char node[64] = "";

    gethostname(node, sizeof(node) - 1);
    if (result->hosts.n_hosts)
        complain("host %u (%s): %s", result->hosts.host, node, describe(&result->outcome).text);
    else
        complain("%s", describe(&result->outcome).text);
}

void point_to_leftovers(const struct group_result *result)
{
    if (result->outcome.has_remains)
        complain("the group stays for a post-mortem: kvshm inspect %s, then kvshm rm %s",
                 result->name, result->name);
}

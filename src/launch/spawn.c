/* SPDX-License-Identifier: Apache-2.0 */
/* Forks a member, sets up its process group, input and signals, and runs its program. */
#include "src/launch/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Only the member that leads gets standard input. If all shared it, each would read pieces. */
static bool set_input(const struct kvs_launch_spec *spec, int32_t rank)
{
    if (spec->passes_input && rank == (spec->leader_argv ? KVSHM_THE_LEADER : 0))
        return true;

    int null = open("/dev/null", O_RDONLY);
    return null == STDIN_FILENO ||
           (null >= 0 && dup2(null, STDIN_FILENO) == STDIN_FILENO && close(null) == 0);
}

/* Runs in the forked child, and returns only if it fails. */
static void become_member(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid,
                          pid_t supervisor)
{
    const struct kvs_member_place place = {spec->name.text, rank, spec->first_rank, spec->n_ranks,
                                           spec->group_ranks};
    sigset_t none;

    /* getppid() catches a supervisor that died before the prctl(), which sends no signal. */
    if ((setpgid(0, pgid) != 0 && setpgid(0, 0) != 0) || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 ||
        getppid() != supervisor || !set_input(spec, rank))
        return;

    /*
     * Ignored and blocked signals stay so across exec, and then forwarding them would do nothing.
     */
    for (int signo = 1; signo < NSIG; signo++)
        signal(signo, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    kvs_environment_exec(&spec->environment, &place, kvs_launch_spec_argv(spec, rank));
}

int kvs_spawn_member(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid, pid_t *pid)
{
    pid_t supervisor = getpid();
    int failure[2]; /* exec closes it; a failure writes errno into it */
    int error = 0;

    if (pipe2(failure, O_CLOEXEC) != 0)
        return errno;

    pid_t child = fork();
    if (child == 0) {
        become_member(spec, rank, pgid, supervisor);
        error = errno;
        _exit(write(failure[1], &error, sizeof(error)) == sizeof(error) ? 127 : 126);
    }
    if (child < 0)
        error = errno;
    close(failure[1]);
    if (child > 0 && read(failure[0], &error, sizeof(error)) != sizeof(error))
        *pid = child;
    close(failure[0]);
    return error;
}

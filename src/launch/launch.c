/* SPDX-License-Identifier: Apache-2.0 */
/* The launcher's side: it forks the keeper, and talks to it. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "shm/name_reservation.h"
#include "src/base/arith.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/launch/supervisor.h"

enum {
    DEFAULT_GRACE_MS = 2000,
    START_TIMEOUT_MS = 600000,
    DAY_MS = 86400000
};

struct kvshm_launch {
    struct kvs_name name;
    uint64_t grace_ms;
    int socket;
    pid_t supervisor; /* zero once it is reaped */
    struct kvs_supervisor_report report;
    bool supervisor_died;
};

static enum kvshm_status read_spec(struct kvs_launch_spec *spec,
                                   const struct kvshm_launch_opts *given)
{
    struct kvshm_launch_opts opts;
    enum kvshm_status status = kvs_opts_copy(&opts, sizeof(opts), given, "kvshm_launch_opts");

    if (status)
        return status;
    if (!opts.rank_argv || !opts.rank_argv[0] || (opts.leader_argv && !opts.leader_argv[0]) ||
        (opts.relay_argv && !opts.relay_argv[0]))
        return KVS_FAIL(KVSHM_INVALID, "rank_argv, leader_argv or relay_argv names no program");

    *spec = (struct kvs_launch_spec){
        .n_ranks = kvs_or_default(opts.n_ranks, 1),
        .rank_argv = opts.rank_argv,
        .leader_argv = opts.first_rank ? opts.relay_argv : opts.leader_argv,
        .relay_argv = opts.first_rank ? NULL : opts.relay_argv,
        .replaces_leader = opts.leader_argv && !opts.relay_argv,
        .first_rank = opts.first_rank,
        .group_ranks = kvs_or_default(opts.group_ranks, kvs_or_default(opts.n_ranks, 1)),
        .restarts = (uint32_t)opts.restarts,
        .grace_ms = opts.grace_ms ? opts.grace_ms : DEFAULT_GRACE_MS,
        /* Job control cannot keep another session from reading a background job's terminal. */
        .passes_input = tcgetpgrp(STDIN_FILENO) < 0 || tcgetpgrp(STDIN_FILENO) == getpgrp(),
    };
    const struct kvs_range ranges[] = {
        {"n_ranks", spec->n_ranks, 1, KVSHM_MAX_RANKS},
        {"grace_ms", spec->grace_ms, 1, DAY_MS},
        {"group_ranks", spec->group_ranks, (uint64_t)spec->first_rank + spec->n_ranks,
         opts.relay_argv ? KVSHM_MAX_RANKS : spec->n_ranks},
        {"restarts", opts.restarts, 0, opts.relay_argv ? 0 : UINT32_MAX},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    return status ? status : kvs_name_choose(opts.name, &spec->name);
}

/* Signals are blocked across the fork, or the caller's handlers could run in the keeper. */
static enum kvshm_status fork_supervisor(struct kvshm_launch *launch,
                                         const struct kvs_launch_spec *spec)
{
    pid_t launcher = getpid();
    sigset_t all;
    sigset_t old;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return KVS_FAIL_OS(errno, "cannot make a socket pair");

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pid_t supervisor = fork();
    int error = errno;
    if (supervisor == 0) {
        close(ends[0]);
        kvs_supervisor_run(spec, ends[1], launcher);
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);

    close(ends[1]);
    launch->socket = ends[0];
    if (supervisor < 0)
        return KVS_FAIL_OS(error, "cannot fork");
    launch->supervisor = supervisor;
    return KVSHM_OK;
}

static void reap_supervisor(struct kvshm_launch *launch)
{
    while (waitpid(launch->supervisor, NULL, 0) < 0 && errno == EINTR)
        continue;
    launch->supervisor = 0;
}

/* The kernel kills the members with their keeper. Their children are left to us. */
static void clean_up_after_supervisor(struct kvshm_launch *launch)
{
    uint64_t deadline_ns = kvs_deadline_ns(1000);
    pid_t pgid = launch->report.pgid;

    reap_supervisor(launch);
    launch->supervisor_died = true;
    if (pgid)
        kill(-pgid, SIGKILL);
    while ((kvs_name_check_free(launch->name.text) == KVSHM_BUSY ||
            kvs_name_has_live_rank(launch->name.text)) &&
           kvs_now_ns() < deadline_ns)
        kvs_sleep_ns(KVS_MS);
    kvs_leftovers_erase(launch->name.text);
}

static enum kvshm_status fail_supervisor_died(const struct kvshm_launch *launch)
{
    return KVS_FAIL(KVSHM_PEER_DEAD, "the keeper of group \"%s\" was killed, and the group with it",
                    launch->name.text);
}

static enum kvshm_status receive_report(struct kvshm_launch *launch, uint64_t timeout_ms)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    struct pollfd pending = {launch->socket, POLLIN, 0};

    for (;;) {
        ssize_t got = recv(launch->socket, &launch->report, sizeof(launch->report), MSG_DONTWAIT);
        uint64_t now_ns = kvs_now_ns();

        if (got == sizeof(launch->report))
            return KVSHM_OK;
        if (got == 0) {
            clean_up_after_supervisor(launch);
            return fail_supervisor_died(launch);
        }
        /* The keeper exited with signals unread. Its report comes after this error. */
        if (errno == ECONNRESET)
            continue;
        if (now_ns >= deadline_ns)
            return KVS_FAIL(KVSHM_TIMED_OUT, "group \"%s\" is still running", launch->name.text);

        struct timespec left = kvs_timespec(deadline_ns - now_ns);
        ppoll(&pending, 1, &left, NULL);
    }
}

static enum kvshm_status check_started(struct kvshm_launch *launch,
                                       const struct kvs_launch_spec *spec)
{
    const struct kvs_supervisor_report *report = &launch->report;
    enum kvshm_status status = receive_report(launch, START_TIMEOUT_MS);

    if (status || !report->error)
        return status;

    reap_supervisor(launch);
    kvs_set_os_error(report->error, "cannot run \"%.200s\"",
                     kvs_launch_spec_argv(spec, report->outcome.rank)[0]);
    switch (report->error) {
    case EAGAIN:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
        return KVSHM_SYSTEM;
    default:
        return KVSHM_INVALID;
    }
}

enum kvshm_status kvshm_launch_start(const struct kvshm_launch_opts *opts,
                                     struct kvshm_launch **launch)
{
    struct kvs_launch_spec spec;

    if (!launch)
        return KVS_FAIL_NULL("launch");
    *launch = NULL;

    enum kvshm_status status = read_spec(&spec, opts);
    if (status)
        return KVS_FAIL(status, "cannot start a group: %s", kvshm_last_error());
    /* Or our ranks might attach to that group. */
    status = kvs_name_check_free(spec.name.text);
    if (!status)
        status = kvs_name_reserve(spec.name.text, spec.replaces_leader, &spec.name_fd);
    if (status)
        return KVS_FAIL(status, "cannot start group \"%s\": %s", spec.name.text,
                        kvshm_last_error());
    kvs_leftovers_sweep();

    struct kvshm_launch *made = malloc(sizeof(*made));
    if (!made) {
        close(spec.name_fd);
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot start a group: out of memory");
    }
    *made = (struct kvshm_launch){.name = spec.name, .grace_ms = spec.grace_ms, .socket = -1};

    status = kvs_launch_spec_make_env(&spec);
    if (!status)
        status = fork_supervisor(made, &spec);
    if (!status)
        status = check_started(made, &spec);
    kvs_launch_spec_free_env(&spec);
    close(spec.name_fd);
    if (status)
        kvshm_launch_close(made);
    else
        *launch = made;
    return status;
}

const char *kvshm_launch_name(const struct kvshm_launch *launch)
{
    return launch ? launch->name.text : NULL;
}

enum kvshm_status kvshm_launch_signal(struct kvshm_launch *launch, int signo)
{
    int saved_errno = errno;

    if (!launch || signo < 1 || signo >= NSIG)
        return KVSHM_INVALID;

    enum kvshm_status status = KVSHM_OK;
    if (send(launch->socket, &signo, sizeof(signo), MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
        status = errno == EAGAIN ? KVSHM_BUSY : KVSHM_CLOSED;
    errno = saved_errno;
    return status;
}

enum kvshm_status kvshm_launch_wait(struct kvshm_launch *launch, uint32_t timeout_ms,
                                    const struct kvshm_exit **outcome)
{
    if (!launch || !outcome)
        return KVS_FAIL_NULL("launch or outcome");
    if (launch->supervisor_died)
        return fail_supervisor_died(launch);

    if (launch->supervisor) {
        enum kvshm_status status = receive_report(launch, timeout_ms);

        if (status)
            return status;
        if (!launch->report.is_restart)
            reap_supervisor(launch);
    }
    *outcome = &launch->report.outcome;
    if (launch->report.is_restart)
        return KVS_FAIL(KVSHM_WAIT, "a member of group \"%s\" is being restarted",
                        launch->name.text);
    return KVSHM_OK;
}

void kvshm_launch_close(struct kvshm_launch *launch)
{
    if (!launch)
        return;

    if (launch->supervisor) {
        enum kvshm_status status;

        kvshm_launch_signal(launch, SIGTERM);
        /* Longer than the keeper's stages together, so only a keeper that is stuck times out. */
        do
            status = receive_report(launch, 3 * launch->grace_ms + 20000);
        while (!status && launch->report.is_restart);
        if (!status) {
            reap_supervisor(launch);
        } else if (launch->supervisor) {
            kill(launch->supervisor, SIGKILL);
            clean_up_after_supervisor(launch);
        }
    }
    if (launch->socket >= 0)
        close(launch->socket);
    free(launch);
}

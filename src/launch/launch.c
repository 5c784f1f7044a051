/* SPDX-License-Identifier: Apache-2.0 */
/* The public launch calls. They fork the supervisor, send it signals, and read its reports. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "shm/name_reservation.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/launch/process_tree.h"
#include "src/launch/supervisor.h"

enum {
    START_TIMEOUT_MS = 600000
};

struct kvshm_launch {
    struct kvs_name name;
    uint64_t grace_ms;
    int socket;
    pid_t supervisor; /* zero once it is reaped */
    struct kvs_supervisor_report report;
    bool supervisor_died;
};

/* Signals are blocked across the fork, or the caller's handlers could run in the supervisor. */
static enum kvshm_status fork_supervisor(struct kvshm_launch *launch,
                                         const struct kvs_launch_spec *spec, int name_fd)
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
        kvs_supervisor_run(spec, name_fd, ends[1], launcher);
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

/*
 * The supervisor has died, and the kernel has killed the members with it. Kill their children, wait
 * up to a second until no process is in the worker group, and erase its tokens.
 */
static void clean_up_after_supervisor(struct kvshm_launch *launch)
{
    uint64_t deadline_ns = kvs_deadline_ns(1000);
    pid_t pgid = launch->report.pgid;

    if (!pgid) /* it died before its first report; it had made a session for the members */
        kvs_kill_session(launch->supervisor);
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
        /* The supervisor exited with signals unread. Its last report follows this error. */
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

/*
 * Stop what has started, and remove the shared objects that a leader has made in the meantime. The
 * supervisor does both, unless it was killed. Keeps kvshm_last_error().
 */
static void undo_start(struct kvshm_launch *launch)
{
    const struct kvs_name name = launch->name;
    bool was_forked = launch->supervisor || launch->supervisor_died;
    struct kvs_error_text cause;

    kvs_save_error(&cause);
    kvshm_launch_close(launch);
    if (was_forked)
        kvs_name_reclaim(name.text);
    kvs_set_error("%s", cause.text);
}

/* Fork the supervisor, and wait until it has started every member. */
static enum kvshm_status start_group(const struct kvs_launch_spec *spec, int name_fd,
                                     struct kvshm_launch **launch)
{
    struct kvshm_launch *made = malloc(sizeof(*made));

    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot start a group: out of memory");
    *made = (struct kvshm_launch){.name = spec->name, .grace_ms = spec->grace_ms, .socket = -1};

    enum kvshm_status status = fork_supervisor(made, spec, name_fd);
    if (!status)
        status = check_started(made, spec);
    if (status)
        undo_start(made);
    else
        *launch = made;
    return status;
}

/* Refuses the name of a live worker group too, since our ranks might attach to that one. */
static enum kvshm_status reserve_name(const struct kvs_launch_spec *spec, int *name_fd)
{
    enum kvshm_status status = kvs_name_check_free(spec->name.text);

    if (!status)
        status = kvs_name_reserve(spec->name.text, spec->replaces_leader, name_fd);
    if (status)
        kvs_set_error("cannot start group \"%s\": %s", spec->name.text, kvshm_last_error());
    return status;
}

enum kvshm_status kvshm_launch_start(const struct kvshm_launch_opts *opts,
                                     struct kvshm_launch **launch)
{
    struct kvs_launch_spec spec;
    int name_fd;

    if (!launch)
        return KVS_FAIL_NULL("launch");
    *launch = NULL;

    enum kvshm_status status = kvs_launch_spec_init(&spec, opts);
    if (status)
        return KVS_FAIL(status, "cannot start a group: %s", kvshm_last_error());

    status = reserve_name(&spec, &name_fd);
    if (!status) {
        kvs_leftovers_sweep();
        status = start_group(&spec, name_fd, launch);
        close(name_fd);
    }
    kvs_launch_spec_destroy(&spec);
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
        /* This is longer than all stages of stopping, so only a stuck supervisor times out. */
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

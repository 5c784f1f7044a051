/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The supervisor's event loop. It waits for signals, exits and the launcher, passes them to
 * restart.c and shutdown.c, and reports the outcome.
 */
#include "src/launch/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "src/base/arith.h"
#include "src/base/clock.h"
#include "src/launch/members.h"
#include "src/launch/restart.h"
#include "src/launch/shutdown.h"

enum {
    TICK_MS = 100,
    KILL_TIMEOUT_MS = 10000 /* in addition to grace_ms */
};

struct supervisor {
    const struct kvs_launch_spec *spec;
    int name_fd;
    int socket;  /* to the launcher, or -1 once that has died */
    int signals; /* a signalfd */
    pid_t launcher;
    struct kvs_members members;
    struct kvs_shutdown shutdown;
    struct kvs_restarts restarts;
    struct kvshm_exit first_failure; /* its status is zero while there is none */
    bool has_crashed;                /* a member failed for good, before anyone asked for a stop */
};

static bool is_running(const struct supervisor *supervisor)
{
    return supervisor->shutdown.stage == KVS_STAGE_RUNNING;
}

static void note_failure(struct supervisor *supervisor, struct kvshm_exit failure)
{
    if (!supervisor->first_failure.status)
        supervisor->first_failure = failure;
}

static void handle_exit(struct supervisor *supervisor, uint32_t member, struct kvshm_exit exit)
{
    struct kvs_restarts *restarts = &supervisor->restarts;
    struct kvs_shutdown *shutdown = &supervisor->shutdown;

    exit.has_stalled = kvs_restarts_killed(restarts, member);

    bool will_restart = is_running(supervisor) && kvs_restarts_schedule(restarts, member, &exit);
    if (restarts->restarts_all) {
        kvs_shutdown_enter(shutdown, KVS_STAGE_STOPPING_ALL);
    } else if (!will_restart) {
        if (exit.status && !kvs_shutdown_caused(shutdown, &exit)) {
            note_failure(supervisor, exit);
            supervisor->has_crashed |= !shutdown->was_requested;
        }
        kvs_shutdown_after_exit(shutdown, member, exit.status,
                                kvs_restarts_pending_failure(restarts, 0) != NULL);
    }
}

/* Handle every member that has exited. Returns whether any child is left. */
static bool reap(struct supervisor *supervisor)
{
    enum kvs_reaped reaped;
    struct kvshm_exit exit;
    uint32_t member;

    while ((reaped = kvs_members_reap(&supervisor->members, &member, &exit)) == KVS_REAPED_MEMBER)
        handle_exit(supervisor, member, exit);
    return reaped == KVS_CHILDREN_RUNNING;
}

static void handle_signal(struct supervisor *supervisor, int signo)
{
    if (signo == SIGHUP || signo == SIGINT || signo == SIGQUIT || signo == SIGTERM) {
        kvs_shutdown_request(&supervisor->shutdown, signo);
        return;
    }
    if (signo == SIGSTOP || signo == SIGCONT)
        kvs_restarts_set_suspended(&supervisor->restarts, signo == SIGSTOP);
    kvs_members_signal_all(&supervisor->members, signo);
}

static void handle_launcher_death(struct supervisor *supervisor)
{
    close(supervisor->socket);
    supervisor->socket = -1;
    kvs_shutdown_hurry(&supervisor->shutdown);
}

/* Sleep until a child exits, a signal comes or the launcher writes, and handle the latter two. */
static void wait_for_events(struct supervisor *supervisor, int timeout_ms)
{
    struct pollfd fds[] = {{supervisor->signals, POLLIN, 0}, {supervisor->socket, POLLIN, 0}};
    struct signalfd_siginfo info;
    int signo;

    poll(fds, KVS_COUNT(fds), timeout_ms);
    /* `pkill kvshm` signals this process too. Treat that like a signal from the launcher. */
    while (read(supervisor->signals, &info, sizeof(info)) == sizeof(info))
        if (info.ssi_signo != SIGCHLD)
            handle_signal(supervisor, (int)info.ssi_signo);
    if (supervisor->socket < 0)
        return;

    ssize_t got =
        fds[1].revents ? recv(supervisor->socket, &signo, sizeof(signo), MSG_DONTWAIT) : -1;
    if (got == sizeof(signo))
        handle_signal(supervisor, signo);
    /* A forked child of a dead launcher can keep the socket open, so check the parent too. */
    else if (got == 0 || getppid() != supervisor->launcher)
        handle_launcher_death(supervisor);
}

/* Returns zero or an errno value. */
static int start_member(struct supervisor *supervisor, uint32_t member)
{
    struct kvs_supervisor_report notice = {.pgid = supervisor->members.pgid, .is_restart = 1};

    /* If the launcher does not read these, drop them and do not block. */
    if (kvs_restarts_begin(&supervisor->restarts, member, &notice.outcome))
        send(supervisor->socket, &notice, sizeof(notice), MSG_NOSIGNAL | MSG_DONTWAIT);

    int error = kvs_members_start(&supervisor->members, member);
    if (error)
        note_failure(supervisor, kvs_members_describe_exit(&supervisor->members, member, 127, 0));
    return error;
}

/*
 * Returns zero or an errno value. Nothing is reaped in between, so the process group stays even if
 * its first member exits at once.
 */
static int start_all_members(struct supervisor *supervisor)
{
    int error = 0;

    kvs_shutdown_reset(&supervisor->shutdown);
    kvs_restarts_reset(&supervisor->restarts);
    for (uint32_t i = 0; !error && i < supervisor->spec->n_members; i++)
        error = start_member(supervisor, i);
    return error;
}

static void restart_members(struct supervisor *supervisor)
{
    for (uint32_t i = 0; is_running(supervisor) && i < supervisor->spec->n_members; i++) {
        if (kvs_restarts_prepare(&supervisor->restarts, i) && start_member(supervisor, i) != 0) {
            supervisor->has_crashed = true;
            kvs_shutdown_enter(&supervisor->shutdown, KVS_STAGE_STOPPING_LEADER);
        }
    }
}

/* Run until no child is left, or the last grace period is over. */
static void supervise(struct supervisor *supervisor)
{
    for (;;) {
        bool has_children = reap(supervisor);

        if (is_running(supervisor))
            kvs_restarts_poll(&supervisor->restarts);
        restart_members(supervisor);
        if ((!has_children && !supervisor->members.n_alive) ||
            supervisor->shutdown.stage == KVS_STAGE_KILLING)
            return;

        uint64_t left_ms =
            is_running(supervisor) ? TICK_MS : kvs_shutdown_poll(&supervisor->shutdown);
        if (left_ms)
            wait_for_events(supervisor, (int)kvs_min64(left_ms, TICK_MS));
    }
}

/* A member that even SIGKILL does not end, such as one stuck in a GPU driver, counts as failed. */
static void kill_the_rest(struct supervisor *supervisor)
{
    struct kvs_members *members = &supervisor->members;
    uint64_t deadline_ns = kvs_deadline_ns(supervisor->spec->grace_ms + KILL_TIMEOUT_MS);

    kvs_shutdown_enter(&supervisor->shutdown, KVS_STAGE_KILLING);
    while (reap(supervisor) && kvs_now_ns() < deadline_ns) {
        kvs_members_signal_all(members, SIGKILL);
        kvs_sleep_ns(KVS_MS);
    }

    for (uint32_t i = 0; i < supervisor->spec->n_members; i++) {
        struct kvshm_exit exit = kvs_members_describe_exit(members, i, 128 + SIGKILL, SIGKILL);

        exit.has_stalled = kvs_restarts_killed(&supervisor->restarts, i);
        if (members->pids[i])
            note_failure(supervisor, exit);
    }
}

static bool should_restart_all(const struct supervisor *supervisor)
{
    return supervisor->restarts.restarts_all && !supervisor->members.n_alive &&
           !supervisor->shutdown.was_requested;
}

/* If the worker group stopped before a failed member was restarted, report that failure. */
static void note_pending_failures(struct supervisor *supervisor)
{
    for (uint32_t i = 0; i < supervisor->spec->n_members; i++) {
        const struct kvshm_exit *failure = kvs_restarts_pending_failure(&supervisor->restarts, i);

        if (failure)
            note_failure(supervisor, *failure);
    }
}

/*
 * Remove the shared objects. After a crash keep them for a post-mortem, and only erase the tokens
 * in them. Returns whether any are kept.
 */
static bool clean_up_objects(const struct supervisor *supervisor)
{
    const char *name = supervisor->spec->name.text;

    if (!supervisor->has_crashed) {
        kvs_name_reclaim(name);
        return false;
    }
    kvs_leftovers_erase(name);
    return kvs_name_leftovers(name) != KVS_LEFTOVERS_NONE;
}

static void send_report(const struct supervisor *supervisor, int error, bool has_leftovers)
{
    struct kvs_supervisor_report report = {
        .error = error, .pgid = supervisor->members.pgid, .outcome = supervisor->first_failure};

    report.outcome.overdue = supervisor->shutdown.is_overdue;
    report.outcome.restarts = supervisor->restarts.count;
    report.outcome.has_remains = has_leftovers;
    if (supervisor->socket >= 0)
        send(supervisor->socket, &report, sizeof(report), MSG_NOSIGNAL);
}

/*
 * Close the descriptors that came from the launcher, or we would hold its sockets and pipes open
 * until the worker group ends. If members can be started again, keep those that they inherit, which
 * are the ones without FD_CLOEXEC.
 */
static void close_inherited(const struct supervisor *supervisor)
{
    bool may_respawn = supervisor->spec->restarts || supervisor->spec->replaces_leader;
    int name_fd = supervisor->name_fd;
    int top = supervisor->socket > supervisor->signals ? supervisor->socket : supervisor->signals;

    top = name_fd > top ? name_fd : top;

    if (may_respawn || syscall(SYS_close_range, top + 1, ~0U, 0) != 0)
        top = (int)kvs_min64((uint64_t)sysconf(_SC_OPEN_MAX), 1 << 16);
    for (int fd = 0; fd <= top; fd++)
        if (fd != supervisor->socket && fd != supervisor->signals && fd != name_fd &&
            !(may_respawn && fcntl(fd, F_GETFD) <= 0))
            close(fd);
}

/*
 * Returns zero or an errno value. setsid() keeps the terminal's Ctrl-C from the members, so that
 * they get it through the launcher, the leader first.
 */
static int set_up(struct supervisor *supervisor)
{
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < KVS_COUNT(watched); i++)
        sigaddset(&set, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "kvshm-keeper");
    supervisor->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (supervisor->signals < 0 || setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return errno;
    return 0;
}

void kvs_supervisor_run(const struct kvs_launch_spec *spec, int name_fd, int socket, pid_t launcher)
{
    struct supervisor supervisor = {.spec = spec,
                                    .name_fd = name_fd,
                                    .socket = socket,
                                    .launcher = launcher,
                                    .members = {.spec = spec}};

    kvs_shutdown_init(&supervisor.shutdown, &supervisor.members);
    kvs_restarts_init(&supervisor.restarts, &supervisor.members);

    int error = set_up(&supervisor);
    if (!error)
        error = start_all_members(&supervisor);
    close_inherited(&supervisor);
    if (!error) {
        send_report(&supervisor, 0, false);
        supervise(&supervisor);
    }
    kill_the_rest(&supervisor);
    while (should_restart_all(&supervisor)) {
        if (start_all_members(&supervisor) == 0)
            supervise(&supervisor);
        kill_the_rest(&supervisor);
    }
    note_pending_failures(&supervisor);

    /* After a failed start, the members died only because we killed them, which is no crash. */
    if (error)
        supervisor.has_crashed = false;

    bool has_leftovers = clean_up_objects(&supervisor);
    close(name_fd);
    send_report(&supervisor, error, has_leftovers);
    _exit(0);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/launch/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "src/base/arith.h"
#include "src/base/clock.h"
#include "src/launch/watch.h"

enum {
    TICK_MS = 100,
    ORPHANED_GRACE_MS = 1000
};

/* Each stage ends with its grace period at the latest. */
enum stage {
    RUNNING,
    LEAVING,         /* the leader exited well, so the rest may be leaving of their own accord */
    STOPPING_LEADER, /* it has the signal */
    STOPPING_ALL,    /* everyone has */
    OVER,
};

struct supervisor {
    const struct kvs_launch_spec *spec;
    int socket;
    int signals;
    pid_t launcher;
    pid_t pids[2 + KVSHM_MAX_RANKS]; /* in the order of starting, leader first, relay last; zero
                                        when gone */
    uint32_t n_members;
    uint32_t n_alive;
    enum stage stage;
    uint64_t stage_ends_ns;
    int stop_signo;
    bool leader_is_through; /* so what our signals do to the ranks is no failure of theirs */
    bool is_stopping;       /* it was told to, so nothing is restarted and no end is a crash */
    bool has_crashed;
    bool starts_over; /* the stages are run through only to start all members again */
    bool was_open;    /* the group has been seen to exist */
    struct kvshm_exit due[2 + KVSHM_MAX_RANKS]; /* how each ended that is to be started again */
    uint64_t due_ns;                            /* until when they wait for their strays to end */
    struct kvs_supervisor_report report;

    struct kvs_watch watch;
    uint64_t restarted_at[2 + KVSHM_MAX_RANKS]; /* the watch's `rank_wait` at each one's restart */
    bool is_suspended; /* the members are, so their standing still is no stall */
    bool kills_for_stall;
    struct {
        uint64_t ending;    /* the one whose leader is being ended, as the watch names it */
        uint64_t ending_ns; /* when that leader's grace period is over */
        uint64_t served;    /* the last one whose leader has exited */
        pid_t leader_pid;   /* of that leader itself, which can outlast a wrapper around it */
        bool successor_is_due;
    } hand_over;
};

static int32_t rank_of(const struct supervisor *supervisor, uint32_t member)
{
    const struct kvs_launch_spec *spec = supervisor->spec;
    uint32_t index = member - (spec->leader_argv != NULL);

    if (index < spec->n_ranks)
        return (int32_t)(spec->first_rank + index);
    return member || spec->first_rank ? KVSHM_THE_RELAY : KVSHM_THE_LEADER;
}

/* The process group, and whatever has left it. */
static void signal_all(const struct supervisor *supervisor, int signo)
{
    pid_t pgid = supervisor->report.pgid;

    if (!pgid)
        return;
    kill(-pgid, signo);
    if (kvs_signal_descendants(getpid(), pgid, signo))
        return;
    for (uint32_t i = 0; i < supervisor->n_members; i++)
        if (supervisor->pids[i] && getpgid(supervisor->pids[i]) != pgid)
            kill(supervisor->pids[i], signo);
}

/* The member may be a shell or a wrapper, with the real leader below it. */
static void signal_leader(const struct supervisor *supervisor, int signo)
{
    kill(supervisor->pids[0],
         SIGSTOP); /* so that it has the signal before it sees a child die of it */
    kvs_signal_descendants(supervisor->pids[0], 0, signo);
    kill(supervisor->pids[0], signo);
    signal_all(supervisor, SIGCONT);
}

/* Stages only advance, so a repeated signal never lengthens the wait. */
static void enter(struct supervisor *supervisor, enum stage stage)
{
    if (stage == STOPPING_LEADER && !supervisor->pids[0])
        stage = STOPPING_ALL;
    if (stage <= supervisor->stage)
        return;

    if (stage == STOPPING_LEADER) {
        signal_leader(supervisor, supervisor->stop_signo);
    } else if (stage == STOPPING_ALL) {
        signal_all(supervisor, supervisor->stop_signo);
        signal_all(supervisor, SIGCONT);
    }
    supervisor->stage = stage;
    supervisor->stage_ends_ns = kvs_deadline_ns(supervisor->spec->grace_ms);
}

static struct kvshm_exit exit_of(const struct supervisor *supervisor, uint32_t member, int status,
                                 int signo)
{
    return (struct kvshm_exit){status, signo, rank_of(supervisor, member),
                               .pid = supervisor->pids[member],
                               .has_stalled = member == 0 && supervisor->kills_for_stall};
}

static void note_failure(struct supervisor *supervisor, struct kvshm_exit failure)
{
    struct kvshm_exit *outcome = &supervisor->report.outcome;

    failure.overdue = outcome->overdue;
    failure.restarts = outcome->restarts;
    if (!outcome->status)
        *outcome = failure;
}

static uint32_t count_due(const struct supervisor *supervisor)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < supervisor->n_members; i++)
        n += supervisor->due[i].status != 0;
    return n;
}

static bool is_open(const struct supervisor *supervisor)
{
    return kvs_name_leftovers(supervisor->spec->name.text) == KVS_LEFTOVERS_OPEN;
}

/* Whether anything is left but a relay. */
static bool has_engine(const struct supervisor *supervisor)
{
    return supervisor->n_alive >
           (supervisor->spec->relay_argv && supervisor->pids[supervisor->n_members - 1]);
}

/* A successor that fails before it adopts the group finds the same hand-over, which is served. */
static bool is_handing_over(const struct supervisor *supervisor,
                            const struct kvs_group_state *state)
{
    return supervisor->spec->replaces_leader && supervisor->stage == RUNNING && state->hand_over &&
           state->hand_over != supervisor->hand_over.served;
}

/* Whatever its status, it was meant to end. */
static void note_hand_over(struct supervisor *supervisor, const struct kvs_group_state *state)
{
    supervisor->hand_over.served = state->hand_over;
    supervisor->hand_over.leader_pid = state->leader_pid;
    supervisor->hand_over.successor_is_due = true;
    supervisor->due[0] = exit_of(supervisor, 0, 0, 0);
    supervisor->due_ns = kvs_max64(kvs_now_ns(), supervisor->hand_over.ending_ns) +
                         supervisor->spec->grace_ms * KVS_MS;
    supervisor->pids[0] = 0;
    supervisor->n_alive--;
}

/* Whether the others could not just wait for the failed member's successor. */
static bool must_start_over(const struct supervisor *supervisor, uint32_t member, int status,
                            const struct kvs_group_state *state)
{
    /* It gave up before it had rejoined, as when its model or options are refused. So would the
     * next. */
    if (status < 128 && state->rank_wait && state->rank_wait == supervisor->restarted_at[member])
        return true;
    return member == 0 && (!is_open(supervisor) || state->has_stalled_rank);
}

static void note_exit(struct supervisor *supervisor, uint32_t member, int wait_status)
{
    struct kvs_group_state state = {0};

    if (supervisor->stage == RUNNING)
        state = kvs_watch_poll(&supervisor->watch, &supervisor->spec->name);
    if (member == 0 && is_handing_over(supervisor, &state)) {
        note_hand_over(supervisor, &state);
        return;
    }

    int signo = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    int status = signo ? 128 + signo : WEXITSTATUS(wait_status);
    bool our_doing = supervisor->leader_is_through && supervisor->stage >= STOPPING_ALL &&
                     (status == 128 + supervisor->stop_signo || signo == SIGKILL);
    bool restarts = status && supervisor->stage == RUNNING &&
                    (uint64_t)supervisor->report.outcome.restarts + count_due(supervisor) <
                        supervisor->spec->restarts;

    if (restarts) {
        supervisor->due[member] = exit_of(supervisor, member, status, signo);
        supervisor->due_ns = kvs_deadline_ns(supervisor->spec->grace_ms);
        supervisor->starts_over = must_start_over(supervisor, member, status, &state);
    } else if (status && !our_doing && !supervisor->starts_over) {
        note_failure(supervisor, exit_of(supervisor, member, status, signo));
        supervisor->has_crashed |= !supervisor->is_stopping;
    }
    supervisor->pids[member] = 0;
    supervisor->n_alive--;
    if (supervisor->starts_over)
        enter(supervisor, STOPPING_ALL);
    if (restarts || supervisor->starts_over)
        return;
    supervisor->leader_is_through |=
        member == 0 && (supervisor->spec->leader_argv || supervisor->stage != RUNNING);

    if (status || (member == 0 && supervisor->stage == STOPPING_LEADER))
        enter(supervisor, STOPPING_LEADER);
    else if ((member == 0 && supervisor->spec->leader_argv) ||
             (!has_engine(supervisor) && !supervisor->due[0].status))
        enter(supervisor, LEAVING);
}

/* Returns whether any child is left. */
static bool reap(struct supervisor *supervisor)
{
    int wait_status;
    pid_t pid;

    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
        for (uint32_t i = 0; i < supervisor->n_members; i++)
            if (supervisor->pids[i] == pid)
                note_exit(supervisor, i, wait_status);
    return pid == 0;
}

static void forward(struct supervisor *supervisor, int signo)
{
    if (signo != SIGHUP && signo != SIGINT && signo != SIGQUIT && signo != SIGTERM) {
        if (signo == SIGSTOP || signo == SIGCONT) {
            supervisor->is_suspended = signo == SIGSTOP;
            supervisor->watch.awake_since_ns = kvs_now_ns();
        }
        signal_all(supervisor, signo);
        return;
    }
    supervisor->is_stopping = true;
    if (supervisor->stage < STOPPING_LEADER) {
        supervisor->stop_signo = signo;
        enter(supervisor, STOPPING_LEADER);
    }
}

/* Nobody is left to wait for an orderly end. */
static void abandon(struct supervisor *supervisor)
{
    close(supervisor->socket);
    supervisor->socket = -1;
    supervisor->is_stopping = true;
    enter(supervisor, STOPPING_ALL);
    supervisor->stage_ends_ns =
        kvs_min64(supervisor->stage_ends_ns, kvs_deadline_ns(ORPHANED_GRACE_MS));
}

static void handle_events(struct supervisor *supervisor, int timeout_ms)
{
    struct pollfd fds[] = {{supervisor->signals, POLLIN, 0}, {supervisor->socket, POLLIN, 0}};
    struct signalfd_siginfo info;
    int signo;

    poll(fds, KVS_COUNT(fds), timeout_ms);
    /* A signal aimed at the keeper as well as the launcher, as by pkill, only stops the group. */
    while (read(supervisor->signals, &info, sizeof(info)) == sizeof(info))
        if (info.ssi_signo != SIGCHLD)
            forward(supervisor, (int)info.ssi_signo);
    if (supervisor->socket < 0)
        return;

    ssize_t got =
        fds[1].revents ? recv(supervisor->socket, &signo, sizeof(signo), MSG_DONTWAIT) : -1;
    if (got == sizeof(signo))
        forward(supervisor, signo);
    /* A forked child of the launcher can keep the socket open, hence the second test. */
    else if (got == 0 || getppid() != supervisor->launcher)
        abandon(supervisor);
}

/* End a leader that is to hand over, and under --restart one that hangs. Its exit does the rest. */
static void watch_leader(struct supervisor *supervisor)
{
    const struct kvs_group_state state =
        kvs_watch_poll(&supervisor->watch, &supervisor->spec->name);
    pid_t pid = supervisor->pids[0];

    if (!pid || supervisor->is_suspended)
        return;
    if (!is_handing_over(supervisor, &state)) {
        /* The launcher's caller may be the leader, and is not ours to kill. */
        if (state.is_hung && supervisor->spec->restarts &&
            (state.leader_pid == pid || kvs_descends_from(state.leader_pid, pid))) {
            supervisor->kills_for_stall = true;
            signal_leader(supervisor, SIGKILL);
        }
    } else if (supervisor->hand_over.ending != state.hand_over) {
        supervisor->hand_over.ending = state.hand_over;
        supervisor->hand_over.ending_ns = kvs_deadline_ns(supervisor->spec->grace_ms);
        if (!state.leader_has_left)
            signal_leader(supervisor, SIGTERM);
    } else if (kvs_now_ns() >= supervisor->hand_over.ending_ns) {
        signal_leader(supervisor, SIGKILL);
    }
}

static bool is_due(const struct supervisor *supervisor, uint32_t member)
{
    return supervisor->due[member].status ||
           (member == 0 && supervisor->hand_over.successor_is_due);
}

static void announce_restart(struct supervisor *supervisor, uint32_t member)
{
    struct kvs_supervisor_report notice = {
        .pgid = supervisor->report.pgid, .is_restart = 1, .outcome = supervisor->due[member]};

    supervisor->report.outcome.restarts += supervisor->due[member].status != 0;
    notice.outcome.restarts = supervisor->report.outcome.restarts;
    send(supervisor->socket, &notice, sizeof(notice), MSG_NOSIGNAL | MSG_DONTWAIT);
    supervisor->due[member].status = 0;
    if (member == 0)
        supervisor->hand_over.successor_is_due = supervisor->kills_for_stall = false;
}

/* A process group lasts only as long as someone is in it, and members may leave it. */
static int start_member(struct supervisor *supervisor, uint32_t member)
{
    pid_t pgid = supervisor->n_alive ? supervisor->report.pgid : 0;

    supervisor->restarted_at[member] = 0;
    if (is_due(supervisor, member)) {
        supervisor->restarted_at[member] =
            kvs_watch_poll(&supervisor->watch, &supervisor->spec->name).rank_wait;
        announce_restart(supervisor, member);
    }

    int error = kvs_member_start(supervisor->spec, rank_of(supervisor, member), pgid,
                                 &supervisor->pids[member]);
    if (error) {
        note_failure(supervisor, exit_of(supervisor, member, 127, 0));
        return error;
    }
    supervisor->n_alive++;
    if (!pgid || kill(-pgid, 0) != 0)
        supervisor->report.pgid = supervisor->pids[member];
    return 0;
}

/* What the last process left running may hold its place, and a rank needs a group to join. */
static bool can_restart(struct supervisor *supervisor, uint32_t member)
{
    if (supervisor->hand_over.successor_is_due && kvs_now_ns() < supervisor->hand_over.ending_ns &&
        kvs_descends_from(supervisor->hand_over.leader_pid, getpid()))
        return false; /* its wrapper has died of the signal, and it is still finishing its requests
                       */

    bool has_orphans =
        kvs_kill_orphans(supervisor->pids, supervisor->n_members, rank_of(supervisor, member));

    if (has_orphans && kvs_now_ns() < supervisor->due_ns)
        return false;
    return member == 0 || (supervisor->pids[0] && (!supervisor->was_open || is_open(supervisor)));
}

/* Returns whether any child is left. */
static bool reap_and_restart(struct supervisor *supervisor)
{
    bool has_children = reap(supervisor);

    if (supervisor->spec->restarts && !supervisor->was_open)
        supervisor->was_open = is_open(supervisor);
    for (uint32_t i = 0; supervisor->stage == RUNNING && i < supervisor->n_members; i++) {
        if (is_due(supervisor, i) && can_restart(supervisor, i) &&
            start_member(supervisor, i) != 0) {
            supervisor->has_crashed = true;
            enter(supervisor, STOPPING_LEADER);
        }
    }
    return has_children || supervisor->n_alive;
}

static void watch(struct supervisor *supervisor)
{
    while (reap_and_restart(supervisor) && supervisor->stage != OVER) {
        uint64_t now_ns = kvs_now_ns();

        if (supervisor->stage == RUNNING) {
            if (supervisor->spec->restarts || supervisor->spec->replaces_leader)
                watch_leader(supervisor);
            handle_events(supervisor, TICK_MS);
        } else if (now_ns < supervisor->stage_ends_ns) {
            handle_events(
                supervisor,
                (int)kvs_min64(TICK_MS, (supervisor->stage_ends_ns - now_ns) / KVS_MS + 1));
        } else {
            supervisor->report.outcome.overdue = 1;
            enter(supervisor, supervisor->stage < STOPPING_ALL ? STOPPING_ALL : OVER);
        }
    }
}

/* Gives up on a process that even SIGKILL does not end, as one stuck in a driver. */
static void kill_the_rest(struct supervisor *supervisor)
{
    uint64_t deadline_ns = kvs_deadline_ns(supervisor->spec->grace_ms + 10000);

    supervisor->stage = OVER;
    while (reap(supervisor) && kvs_now_ns() < deadline_ns) {
        signal_all(supervisor, SIGKILL);
        kvs_sleep_ns(KVS_MS);
    }

    for (uint32_t i = 0; i < supervisor->n_members; i++)
        if (supervisor->pids[i])
            note_failure(supervisor, exit_of(supervisor, i, 128 + SIGKILL, SIGKILL));
    supervisor->starts_over &= !supervisor->n_alive;
}

/*
 * Without an exec we would hold the launcher's sockets and pipes open for the group's life. Those
 * that a restarted member inherits have to stay.
 */
static void close_inherited(const struct supervisor *supervisor)
{
    bool keeps_some = supervisor->spec->restarts || supervisor->spec->replaces_leader;
    int name_fd = supervisor->spec->name_fd;
    int top = supervisor->socket > supervisor->signals ? supervisor->socket : supervisor->signals;

    top = name_fd > top ? name_fd : top;

    if (keeps_some || syscall(SYS_close_range, top + 1, ~0U, 0) != 0)
        top = (int)kvs_min64((uint64_t)sysconf(_SC_OPEN_MAX), 1 << 16);
    for (int fd = 0; fd <= top; fd++)
        if (fd != supervisor->socket && fd != supervisor->signals && fd != name_fd &&
            !(keeps_some && fcntl(fd, F_GETFD) <= 0))
            close(fd);
}

/* In a session of its own, the group gets a terminal's Ctrl-C only through the launcher. */
static int set_up(struct supervisor *supervisor)
{
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < KVS_COUNT(watched); i++)
        sigaddset(&set, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "kvshm-supervise");
    supervisor->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (supervisor->signals < 0 || setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return errno;
    return 0;
}

/* Nobody is reaped meanwhile, so the process group outlives a first member that exits at once. */
static int start_members(struct supervisor *supervisor)
{
    int error = 0;

    supervisor->n_members = supervisor->spec->n_ranks + (supervisor->spec->leader_argv != NULL) +
                            (supervisor->spec->relay_argv != NULL);
    supervisor->stage = RUNNING;
    supervisor->starts_over = supervisor->leader_is_through = supervisor->was_open = false;
    for (uint32_t i = 0; !error && i < supervisor->n_members; i++)
        error = start_member(supervisor, i);
    return error;
}

static void send_report(const struct supervisor *supervisor)
{
    if (supervisor->socket >= 0)
        send(supervisor->socket, &supervisor->report, sizeof(supervisor->report), MSG_NOSIGNAL);
}

void kvs_supervisor_run(const struct kvs_launch_spec *spec, int socket, pid_t launcher)
{
    struct supervisor supervisor = {
        .spec = spec, .socket = socket, .launcher = launcher, .stop_signo = SIGTERM};

    kvs_watch_init(&supervisor.watch);
    supervisor.report.error = set_up(&supervisor);
    if (!supervisor.report.error)
        supervisor.report.error = start_members(&supervisor);
    close_inherited(&supervisor);
    if (!supervisor.report.error) {
        send_report(&supervisor);
        watch(&supervisor);
    }
    kill_the_rest(&supervisor);
    while (supervisor.starts_over && !supervisor.is_stopping) {
        if (start_members(&supervisor) == 0)
            watch(&supervisor);
        kill_the_rest(&supervisor);
    }

    for (uint32_t i = 0; i < supervisor.n_members; i++)
        if (supervisor.due[i].status) /* no restart made up for it */
            note_failure(&supervisor, supervisor.due[i]);
    if (supervisor.has_crashed) {
        kvs_leftovers_erase(spec->name.text);
        supervisor.report.outcome.has_remains =
            kvs_name_leftovers(spec->name.text) != KVS_LEFTOVERS_NONE;
    } else {
        kvs_name_reclaim(spec->name.text);
    }
    close(spec->name_fd);
    send_report(&supervisor);
    _exit(0);
}

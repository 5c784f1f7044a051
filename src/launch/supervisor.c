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

struct keeper {
    const struct kvs_crew *crew;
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
    struct kvs_keeper_report report;

    struct kvs_watch watch;
    uint64_t restarted_at[2 + KVSHM_MAX_RANKS]; /* the watch's `gathering` at each one's restart */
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

static int32_t rank_of(const struct keeper *keeper, uint32_t member)
{
    const struct kvs_crew *crew = keeper->crew;
    uint32_t index = member - (crew->leader_argv != NULL);

    if (index < crew->n_ranks)
        return (int32_t)(crew->first_rank + index);
    return member || crew->first_rank ? KVSHM_THE_RELAY : KVSHM_THE_LEADER;
}

/* The process group, and whatever has left it. */
static void signal_all(const struct keeper *keeper, int signo)
{
    pid_t pgid = keeper->report.pgid;

    if (!pgid)
        return;
    kill(-pgid, signo);
    if (kvs_signal_descendants(getpid(), pgid, signo))
        return;
    for (uint32_t i = 0; i < keeper->n_members; i++)
        if (keeper->pids[i] && getpgid(keeper->pids[i]) != pgid)
            kill(keeper->pids[i], signo);
}

/* The member may be a shell or a wrapper, with the real leader below it. */
static void signal_leader(const struct keeper *keeper, int signo)
{
    kill(keeper->pids[0], SIGSTOP); /* so that it has the signal before it sees a child die of it */
    kvs_signal_descendants(keeper->pids[0], 0, signo);
    kill(keeper->pids[0], signo);
    signal_all(keeper, SIGCONT);
}

/* Stages only advance, so a repeated signal never lengthens the wait. */
static void enter(struct keeper *keeper, enum stage stage)
{
    if (stage == STOPPING_LEADER && !keeper->pids[0])
        stage = STOPPING_ALL;
    if (stage <= keeper->stage)
        return;

    if (stage == STOPPING_LEADER) {
        signal_leader(keeper, keeper->stop_signo);
    } else if (stage == STOPPING_ALL) {
        signal_all(keeper, keeper->stop_signo);
        signal_all(keeper, SIGCONT);
    }
    keeper->stage = stage;
    keeper->stage_ends_ns = kvs_deadline_ns(keeper->crew->grace_ms);
}

static struct kvshm_exit exit_of(const struct keeper *keeper, uint32_t member, int status,
                                 int signo)
{
    return (struct kvshm_exit){status, signo, rank_of(keeper, member), .pid = keeper->pids[member],
                               .has_stalled = member == 0 && keeper->kills_for_stall};
}

static void note_failure(struct keeper *keeper, struct kvshm_exit failure)
{
    struct kvshm_exit *outcome = &keeper->report.outcome;

    failure.overdue = outcome->overdue;
    failure.restarts = outcome->restarts;
    if (!outcome->status)
        *outcome = failure;
}

static uint32_t count_due(const struct keeper *keeper)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < keeper->n_members; i++)
        n += keeper->due[i].status != 0;
    return n;
}

static bool is_open(const struct keeper *keeper)
{
    return kvs_name_remains(keeper->crew->name.text) == KVS_REMAINS_OPEN;
}

/* Whether anything is left but a relay. */
static bool has_engine(const struct keeper *keeper)
{
    return keeper->n_alive > (keeper->crew->relay_argv && keeper->pids[keeper->n_members - 1]);
}

/* A successor that fails before it adopts the group finds the same hand-over, which is served. */
static bool is_handing_over(const struct keeper *keeper, const struct kvs_watch_news *news)
{
    return keeper->crew->replaces_leader && keeper->stage == RUNNING && news->hand_over &&
           news->hand_over != keeper->hand_over.served;
}

/* Whatever its status, it was meant to end. */
static void note_hand_over(struct keeper *keeper, const struct kvs_watch_news *news)
{
    keeper->hand_over.served = news->hand_over;
    keeper->hand_over.leader_pid = news->leader_pid;
    keeper->hand_over.successor_is_due = true;
    keeper->due[0] = exit_of(keeper, 0, 0, 0);
    keeper->due_ns =
        kvs_max64(kvs_now_ns(), keeper->hand_over.ending_ns) + keeper->crew->grace_ms * KVS_MS;
    keeper->pids[0] = 0;
    keeper->n_alive--;
}

/* Whether the others could not just wait for the failed member's successor. */
static bool must_start_over(const struct keeper *keeper, uint32_t member, int status,
                            const struct kvs_watch_news *news)
{
    /* It gave up before it had rejoined, as when its model or options are refused. So would the
     * next. */
    if (status < 128 && news->gathering && news->gathering == keeper->restarted_at[member])
        return true;
    return member == 0 && (!is_open(keeper) || news->has_stalled_rank);
}

static void note_exit(struct keeper *keeper, uint32_t member, int wait_status)
{
    struct kvs_watch_news news = {0};

    if (keeper->stage == RUNNING)
        news = kvs_watch_look(&keeper->watch, &keeper->crew->name);
    if (member == 0 && is_handing_over(keeper, &news)) {
        note_hand_over(keeper, &news);
        return;
    }

    int signo = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    int status = signo ? 128 + signo : WEXITSTATUS(wait_status);
    bool our_doing = keeper->leader_is_through && keeper->stage >= STOPPING_ALL &&
                     (status == 128 + keeper->stop_signo || signo == SIGKILL);
    bool restarts =
        status && keeper->stage == RUNNING &&
        (uint64_t)keeper->report.outcome.restarts + count_due(keeper) < keeper->crew->restarts;

    if (restarts) {
        keeper->due[member] = exit_of(keeper, member, status, signo);
        keeper->due_ns = kvs_deadline_ns(keeper->crew->grace_ms);
        keeper->starts_over = must_start_over(keeper, member, status, &news);
    } else if (status && !our_doing && !keeper->starts_over) {
        note_failure(keeper, exit_of(keeper, member, status, signo));
        keeper->has_crashed |= !keeper->is_stopping;
    }
    keeper->pids[member] = 0;
    keeper->n_alive--;
    if (keeper->starts_over)
        enter(keeper, STOPPING_ALL);
    if (restarts || keeper->starts_over)
        return;
    keeper->leader_is_through |=
        member == 0 && (keeper->crew->leader_argv || keeper->stage != RUNNING);

    if (status || (member == 0 && keeper->stage == STOPPING_LEADER))
        enter(keeper, STOPPING_LEADER);
    else if ((member == 0 && keeper->crew->leader_argv) ||
             (!has_engine(keeper) && !keeper->due[0].status))
        enter(keeper, LEAVING);
}

/* Returns whether any child is left. */
static bool reap(struct keeper *keeper)
{
    int wait_status;
    pid_t pid;

    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
        for (uint32_t i = 0; i < keeper->n_members; i++)
            if (keeper->pids[i] == pid)
                note_exit(keeper, i, wait_status);
    return pid == 0;
}

static void forward(struct keeper *keeper, int signo)
{
    if (signo != SIGHUP && signo != SIGINT && signo != SIGQUIT && signo != SIGTERM) {
        if (signo == SIGSTOP || signo == SIGCONT) {
            keeper->is_suspended = signo == SIGSTOP;
            keeper->watch.awake_since_ns = kvs_now_ns();
        }
        signal_all(keeper, signo);
        return;
    }
    keeper->is_stopping = true;
    if (keeper->stage < STOPPING_LEADER) {
        keeper->stop_signo = signo;
        enter(keeper, STOPPING_LEADER);
    }
}

/* Nobody is left to wait for an orderly end. */
static void abandon(struct keeper *keeper)
{
    close(keeper->socket);
    keeper->socket = -1;
    keeper->is_stopping = true;
    enter(keeper, STOPPING_ALL);
    keeper->stage_ends_ns = kvs_min64(keeper->stage_ends_ns, kvs_deadline_ns(ORPHANED_GRACE_MS));
}

static void handle_events(struct keeper *keeper, int timeout_ms)
{
    struct pollfd fds[] = {{keeper->signals, POLLIN, 0}, {keeper->socket, POLLIN, 0}};
    struct signalfd_siginfo info;
    int signo;

    poll(fds, KVS_COUNT(fds), timeout_ms);
    /* A signal aimed at the keeper as well as the launcher, as by pkill, only stops the group. */
    while (read(keeper->signals, &info, sizeof(info)) == sizeof(info))
        if (info.ssi_signo != SIGCHLD)
            forward(keeper, (int)info.ssi_signo);
    if (keeper->socket < 0)
        return;

    ssize_t got = fds[1].revents ? recv(keeper->socket, &signo, sizeof(signo), MSG_DONTWAIT) : -1;
    if (got == sizeof(signo))
        forward(keeper, signo);
    /* A forked child of the launcher can keep the socket open, hence the second test. */
    else if (got == 0 || getppid() != keeper->launcher)
        abandon(keeper);
}

/* End a leader that is to hand over, and under --restart one that hangs. Its exit does the rest. */
static void watch_leader(struct keeper *keeper)
{
    const struct kvs_watch_news news = kvs_watch_look(&keeper->watch, &keeper->crew->name);
    pid_t pid = keeper->pids[0];

    if (!pid || keeper->is_suspended)
        return;
    if (!is_handing_over(keeper, &news)) {
        /* The launcher's caller may be the leader, and is not ours to kill. */
        if (news.is_hung && keeper->crew->restarts &&
            (news.leader_pid == pid || kvs_descends_from(news.leader_pid, pid))) {
            keeper->kills_for_stall = true;
            signal_leader(keeper, SIGKILL);
        }
    } else if (keeper->hand_over.ending != news.hand_over) {
        keeper->hand_over.ending = news.hand_over;
        keeper->hand_over.ending_ns = kvs_deadline_ns(keeper->crew->grace_ms);
        if (!news.has_left)
            signal_leader(keeper, SIGTERM);
    } else if (kvs_now_ns() >= keeper->hand_over.ending_ns) {
        signal_leader(keeper, SIGKILL);
    }
}

static bool is_due(const struct keeper *keeper, uint32_t member)
{
    return keeper->due[member].status || (member == 0 && keeper->hand_over.successor_is_due);
}

static void announce_restart(struct keeper *keeper, uint32_t member)
{
    struct kvs_keeper_report notice = {
        .pgid = keeper->report.pgid, .is_restart = 1, .outcome = keeper->due[member]};

    keeper->report.outcome.restarts += keeper->due[member].status != 0;
    notice.outcome.restarts = keeper->report.outcome.restarts;
    send(keeper->socket, &notice, sizeof(notice), MSG_NOSIGNAL | MSG_DONTWAIT);
    keeper->due[member].status = 0;
    if (member == 0)
        keeper->hand_over.successor_is_due = keeper->kills_for_stall = false;
}

/* A process group lasts only as long as someone is in it, and members may leave it. */
static int start_member(struct keeper *keeper, uint32_t member)
{
    pid_t pgid = keeper->n_alive ? keeper->report.pgid : 0;

    keeper->restarted_at[member] = 0;
    if (is_due(keeper, member)) {
        keeper->restarted_at[member] =
            kvs_watch_look(&keeper->watch, &keeper->crew->name).gathering;
        announce_restart(keeper, member);
    }

    int error =
        kvs_member_start(keeper->crew, rank_of(keeper, member), pgid, &keeper->pids[member]);
    if (error) {
        note_failure(keeper, exit_of(keeper, member, 127, 0));
        return error;
    }
    keeper->n_alive++;
    if (!pgid || kill(-pgid, 0) != 0)
        keeper->report.pgid = keeper->pids[member];
    return 0;
}

/* What the last process left running may hold its place, and a rank needs a group to join. */
static bool can_restart(struct keeper *keeper, uint32_t member)
{
    if (keeper->hand_over.successor_is_due && kvs_now_ns() < keeper->hand_over.ending_ns &&
        kvs_descends_from(keeper->hand_over.leader_pid, getpid()))
        return false; /* its wrapper has died of the signal, and it is still finishing its requests
                       */

    bool has_strays = kvs_kill_strays(keeper->pids, keeper->n_members, rank_of(keeper, member));

    if (has_strays && kvs_now_ns() < keeper->due_ns)
        return false;
    return member == 0 || (keeper->pids[0] && (!keeper->was_open || is_open(keeper)));
}

/* Returns whether any child is left. */
static bool reap_and_restart(struct keeper *keeper)
{
    bool has_children = reap(keeper);

    if (keeper->crew->restarts && !keeper->was_open)
        keeper->was_open = is_open(keeper);
    for (uint32_t i = 0; keeper->stage == RUNNING && i < keeper->n_members; i++) {
        if (is_due(keeper, i) && can_restart(keeper, i) && start_member(keeper, i) != 0) {
            keeper->has_crashed = true;
            enter(keeper, STOPPING_LEADER);
        }
    }
    return has_children || keeper->n_alive;
}

static void watch(struct keeper *keeper)
{
    while (reap_and_restart(keeper) && keeper->stage != OVER) {
        uint64_t now_ns = kvs_now_ns();

        if (keeper->stage == RUNNING) {
            if (keeper->crew->restarts || keeper->crew->replaces_leader)
                watch_leader(keeper);
            handle_events(keeper, TICK_MS);
        } else if (now_ns < keeper->stage_ends_ns) {
            handle_events(keeper,
                          (int)kvs_min64(TICK_MS, (keeper->stage_ends_ns - now_ns) / KVS_MS + 1));
        } else {
            keeper->report.outcome.overdue = 1;
            enter(keeper, keeper->stage < STOPPING_ALL ? STOPPING_ALL : OVER);
        }
    }
}

/* Gives up on a process that even SIGKILL does not end, as one stuck in a driver. */
static void kill_the_rest(struct keeper *keeper)
{
    uint64_t deadline_ns = kvs_deadline_ns(keeper->crew->grace_ms + 10000);

    keeper->stage = OVER;
    while (reap(keeper) && kvs_now_ns() < deadline_ns) {
        signal_all(keeper, SIGKILL);
        kvs_sleep_ns(KVS_MS);
    }

    for (uint32_t i = 0; i < keeper->n_members; i++)
        if (keeper->pids[i])
            note_failure(keeper, exit_of(keeper, i, 128 + SIGKILL, SIGKILL));
    keeper->starts_over &= !keeper->n_alive;
}

/*
 * Without an exec we would hold the launcher's sockets and pipes open for the group's life. Those
 * that a restarted member inherits have to stay.
 */
static void close_inherited(const struct keeper *keeper)
{
    bool keeps_some = keeper->crew->restarts || keeper->crew->replaces_leader;
    int name_fd = keeper->crew->name_fd;
    int top = keeper->socket > keeper->signals ? keeper->socket : keeper->signals;

    top = name_fd > top ? name_fd : top;

    if (keeps_some || syscall(SYS_close_range, top + 1, ~0U, 0) != 0)
        top = (int)kvs_min64((uint64_t)sysconf(_SC_OPEN_MAX), 1 << 16);
    for (int fd = 0; fd <= top; fd++)
        if (fd != keeper->socket && fd != keeper->signals && fd != name_fd &&
            !(keeps_some && fcntl(fd, F_GETFD) <= 0))
            close(fd);
}

/* In a session of its own, the group gets a terminal's Ctrl-C only through the launcher. */
static int set_up(struct keeper *keeper)
{
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < KVS_COUNT(watched); i++)
        sigaddset(&set, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "kvshm-keeper");
    keeper->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (keeper->signals < 0 || setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return errno;
    return 0;
}

/* Nobody is reaped meanwhile, so the process group outlives a first member that exits at once. */
static int start_members(struct keeper *keeper)
{
    int error = 0;

    keeper->n_members = keeper->crew->n_ranks + (keeper->crew->leader_argv != NULL) +
                        (keeper->crew->relay_argv != NULL);
    keeper->stage = RUNNING;
    keeper->starts_over = keeper->leader_is_through = keeper->was_open = false;
    for (uint32_t i = 0; !error && i < keeper->n_members; i++)
        error = start_member(keeper, i);
    return error;
}

static void send_report(const struct keeper *keeper)
{
    if (keeper->socket >= 0)
        send(keeper->socket, &keeper->report, sizeof(keeper->report), MSG_NOSIGNAL);
}

void kvs_keeper_run(const struct kvs_crew *crew, int socket, pid_t launcher)
{
    struct keeper keeper = {
        .crew = crew, .socket = socket, .launcher = launcher, .stop_signo = SIGTERM};

    kvs_watch_init(&keeper.watch);
    keeper.report.error = set_up(&keeper);
    if (!keeper.report.error)
        keeper.report.error = start_members(&keeper);
    close_inherited(&keeper);
    if (!keeper.report.error) {
        send_report(&keeper);
        watch(&keeper);
    }
    kill_the_rest(&keeper);
    while (keeper.starts_over && !keeper.is_stopping) {
        if (start_members(&keeper) == 0)
            watch(&keeper);
        kill_the_rest(&keeper);
    }

    for (uint32_t i = 0; i < keeper.n_members; i++)
        if (keeper.due[i].status) /* no restart made up for it */
            note_failure(&keeper, keeper.due[i]);
    if (keeper.has_crashed) {
        kvs_remains_erase(crew->name.text);
        keeper.report.outcome.has_remains = kvs_name_remains(crew->name.text) != KVS_REMAINS_NONE;
    } else {
        kvs_name_reclaim(crew->name.text);
    }
    close(crew->name_fd);
    send_report(&keeper);
    _exit(0);
}

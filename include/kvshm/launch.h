/* SPDX-License-Identifier: Apache-2.0 */
/* Start, watch and stop the processes of a worker group. See kvshm_launch_start(3). */
#ifndef KVSHM_LAUNCH_H
#define KVSHM_LAUNCH_H

#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_launch;

struct kvshm_launch_opts {
    uint32_t size;
    uint32_t n_ranks;         /* default 1 */
    const char *name;         /* default: a generated one */
    char *const *rank_argv;   /* required; ends with NULL; found through $PATH */
    char *const *leader_argv; /* default: none, and rank 0 or the caller leads */
    uint64_t grace_ms;        /* for each stage of stopping; default 2000 */
    uint64_t restarts; /* how many times a member that fails is started again; default none */
    /* For one host of several, as `kvshm run --mpi` sets them. Only the first has a leader. */
    char *const *relay_argv;
    uint32_t first_rank;
    uint32_t group_ranks; /* on all hosts; default n_ranks */
};

/*
 * Start every member, in one new process group.
 * KVSHM_INVALID: a program cannot be run.
 * KVSHM_BUSY: another launcher, or a live group that another process leads, has the name.
 */
enum kvshm_status kvshm_launch_start(const struct kvshm_launch_opts *opts,
                                     struct kvshm_launch **launch);

const char *kvshm_launch_name(const struct kvshm_launch *launch);

/*
 * SIGHUP, SIGINT, SIGQUIT and SIGTERM stop the group. The leader's process tree gets the signal
 * first. The other members get it once the leader has exited, or after grace_ms. Whatever still
 * runs after another grace_ms is killed. Any other signal goes to every member at once. This call
 * is async-signal-safe, so it does not set kvshm_last_error().
 */
enum kvshm_status kvshm_launch_signal(struct kvshm_launch *launch, int signo);

/* How the first member to fail ended. The status is zero if none did. */
struct kvshm_exit {
    int32_t status; /* as a shell gives it: the exit code, or 128 + signo */
    int32_t signo;  /* the signal that killed it, or 0 */
    int32_t rank;   /* or KVSHM_THE_LEADER or KVSHM_THE_RELAY */
    int32_t pid;
    int32_t overdue;      /* 1 if any process outlasted a grace period, even if none failed */
    uint32_t restarts;    /* so far; a failure that was restarted is not reported at the end */
    uint32_t has_remains; /* the group crashed, and its shared memory stays for inspection */
    uint32_t has_stalled; /* the launcher killed the member, since the group had stalled */
};

/*
 * Wait until all members and their descendants are gone.
 * KVSHM_WAIT: a member is being started again, and *outcome says how it ended; call again. After a
 * hand-over, its status is zero.
 */
enum kvshm_status kvshm_launch_wait(struct kvshm_launch *launch, uint32_t timeout_ms,
                                    const struct kvshm_exit **outcome);

/* Stop whatever still runs, as by SIGTERM, and wait for that. Accepts NULL. */
void kvshm_launch_close(struct kvshm_launch *launch);

#ifdef __cplusplus
}
#endif
#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The rules for starting members again. They apply only until the worker group begins to stop.
 *
 * 1. A member that fails is restarted alone, until spec->restarts are used up.
 * 2. If the others could not go on with its replacement, all are stopped and restarted. That counts
 *    as one restart.
 * 3. With spec->restarts, a leader that hangs is killed, and so fails.
 * 4. In a hand-over the leader gets SIGTERM, and SIGKILL after grace_ms. It is restarted whatever
 *    its exit status, and that does not count.
 */
#ifndef KVS_LAUNCH_RESTART_H
#define KVS_LAUNCH_RESTART_H

#include "src/launch/members.h"
#include "src/launch/watch.h"

/* Other files may read `count` and restarts_all. The rest is private to restart.c. */
struct kvs_restarts {
    uint32_t count;    /* so far */
    bool restarts_all; /* rule 2: the members are being stopped in order to start them again */

    const struct kvs_members *members;
    struct kvs_watch watch;
    struct {
        bool is_due;            /* it has exited, and is to be started again */
        struct kvshm_exit exit; /* how, with a status of zero after a hand-over */
        uint64_t rank_wait;     /* kvs_group_state.rank_wait at its last restart, or zero */
    } of[KVS_MAX_MEMBERS];
    uint64_t orphans_deadline_ns; /* until when a restart waits for a dead member's children */
    bool group_was_open;          /* the leader has created the worker group's objects */
    bool is_suspended;            /* the members are stopped by Ctrl-Z, which is no stall */
    bool killed_for_stall;        /* rule 3 has killed the leader */
    struct {
        uint64_t begun;       /* the last kvs_group_state.hand_over that we have acted on */
        uint64_t finished;    /* the last one whose old leader has exited */
        uint64_t deadline_ns; /* the end of the old leader's grace period */
        pid_t leader_pid;     /* of the old leader itself, which can outlive a wrapper around it */
    } hand_over;
};

void kvs_restarts_init(struct kvs_restarts *restarts, const struct kvs_members *members);

/* Call before all members are started, at first and under rule 2. */
void kvs_restarts_reset(struct kvs_restarts *restarts);

/*
 * Call when all members get SIGSTOP or SIGCONT, so that the time between is not taken for a stall.
 */
void kvs_restarts_set_suspended(struct kvs_restarts *restarts, bool is_suspended);

/* Apply rules 3 and 4, which may signal the leader. Call several times a second. */
void kvs_restarts_poll(struct kvs_restarts *restarts);

/* Whether this member's exit is the result of rule 3. */
bool kvs_restarts_killed(const struct kvs_restarts *restarts, uint32_t member);

/* A member has exited. Returns whether it will be restarted. May set restarts_all. */
bool kvs_restarts_schedule(struct kvs_restarts *restarts, uint32_t member,
                           const struct kvshm_exit *exit);

/* The failure for which a member awaits its restart, or NULL. */
const struct kvshm_exit *kvs_restarts_pending_failure(const struct kvs_restarts *restarts,
                                                      uint32_t member);

/*
 * Whether a member awaits its restart and can be started now. Kills what its last process left
 * running, and says no until that is gone.
 */
bool kvs_restarts_prepare(struct kvs_restarts *restarts, uint32_t member);

/*
 * Call just before any member is started. If that is a restart, count it, store in *previous how
 * the last process ended, and return true.
 */
bool kvs_restarts_begin(struct kvs_restarts *restarts, uint32_t member,
                        struct kvshm_exit *previous);

#endif

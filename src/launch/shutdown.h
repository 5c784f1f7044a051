/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Stopping a worker group in stages.
 *
 * The leader gets the signal first, so that it can finish its steps and close the group while its
 * ranks still work. The others get it once the leader has exited. A stage lasts for at most
 * grace_ms, and stages only advance, so a repeated signal never lengthens the wait.
 */
#ifndef KVS_LAUNCH_SHUTDOWN_H
#define KVS_LAUNCH_SHUTDOWN_H

#include "src/launch/members.h"

enum kvs_stage {
    KVS_STAGE_RUNNING,
    KVS_STAGE_DRAINING,        /* the engine has finished; the rest may exit by themselves */
    KVS_STAGE_STOPPING_LEADER, /* the leader has been signalled */
    KVS_STAGE_STOPPING_ALL,    /* every process has been signalled */
    KVS_STAGE_KILLING          /* the supervisor sends SIGKILL to whatever is left */
};

/* Other files may read the fields. Only shutdown.c writes them. */
struct kvs_shutdown {
    const struct kvs_members *members;
    enum kvs_stage stage;
    uint64_t stage_ends_ns;
    int signo;              /* SIGTERM, or the signal that the launcher forwarded */
    bool leader_has_exited; /* so ranks that die of our signals have not failed */
    bool was_requested;     /* by a signal, or by the launcher's death */
    bool is_overdue;        /* some process has outlasted a grace period */
};

void kvs_shutdown_init(struct kvs_shutdown *shutdown, const struct kvs_members *members);

/* Go back to KVS_STAGE_RUNNING, because all members are about to be started again. */
void kvs_shutdown_reset(struct kvs_shutdown *shutdown);

/* Advance to a stage and send its signals. Does nothing if that stage or a later one is reached. */
void kvs_shutdown_enter(struct kvs_shutdown *shutdown, enum kvs_stage stage);

/* The user has asked the worker group to stop, with this signal. */
void kvs_shutdown_request(struct kvs_shutdown *shutdown, int signo);

/* The launcher has died. Signal every process now, and give them a second at most. */
void kvs_shutdown_hurry(struct kvs_shutdown *shutdown);

/* Whether a member died of this shutdown's signals after the leader's exit, and so did not fail. */
bool kvs_shutdown_caused(const struct kvs_shutdown *shutdown, const struct kvshm_exit *exit);

/*
 * A member has exited with this status and will not be restarted. Advance the stage if that ends
 * the worker group. leader_is_due says that member 0 has failed and awaits its restart.
 */
void kvs_shutdown_after_exit(struct kvs_shutdown *shutdown, uint32_t member, int status,
                             bool leader_is_due);

/*
 * Outside KVS_STAGE_RUNNING: return the milliseconds that the stage has left. If there are none,
 * advance the stage and return zero.
 */
uint64_t kvs_shutdown_poll(struct kvs_shutdown *shutdown);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Decides when each stage of stopping begins, and sends its signals. */
#include "src/launch/shutdown.h"

#include <signal.h>

#include "src/base/arith.h"
#include "src/base/clock.h"

enum {
    HURRIED_GRACE_MS = 1000
};

void kvs_shutdown_init(struct kvs_shutdown *shutdown, const struct kvs_members *members)
{
    *shutdown = (struct kvs_shutdown){.members = members, .signo = SIGTERM};
}

void kvs_shutdown_reset(struct kvs_shutdown *shutdown)
{
    shutdown->stage = KVS_STAGE_RUNNING;
    shutdown->leader_has_exited = false;
}

void kvs_shutdown_enter(struct kvs_shutdown *shutdown, enum kvs_stage stage)
{
    const struct kvs_members *members = shutdown->members;

    if (stage == KVS_STAGE_STOPPING_LEADER && !members->pids[0])
        stage = KVS_STAGE_STOPPING_ALL;
    if (stage <= shutdown->stage)
        return;

    if (stage == KVS_STAGE_STOPPING_LEADER) {
        kvs_members_signal_leader(members, shutdown->signo);
    } else if (stage == KVS_STAGE_STOPPING_ALL) {
        kvs_members_signal_all(members, shutdown->signo);
        kvs_members_signal_all(members, SIGCONT);
    }
    shutdown->stage = stage;
    shutdown->stage_ends_ns = kvs_deadline_ns(members->spec->grace_ms);
}

void kvs_shutdown_request(struct kvs_shutdown *shutdown, int signo)
{
    shutdown->was_requested = true;
    if (shutdown->stage < KVS_STAGE_STOPPING_LEADER) {
        shutdown->signo = signo;
        kvs_shutdown_enter(shutdown, KVS_STAGE_STOPPING_LEADER);
    }
}

void kvs_shutdown_hurry(struct kvs_shutdown *shutdown)
{
    shutdown->was_requested = true;
    kvs_shutdown_enter(shutdown, KVS_STAGE_STOPPING_ALL);
    shutdown->stage_ends_ns = kvs_min64(shutdown->stage_ends_ns, kvs_deadline_ns(HURRIED_GRACE_MS));
}

bool kvs_shutdown_caused(const struct kvs_shutdown *shutdown, const struct kvshm_exit *exit)
{
    return shutdown->leader_has_exited && shutdown->stage >= KVS_STAGE_STOPPING_ALL &&
           (exit->status == 128 + shutdown->signo || exit->signo == SIGKILL);
}

void kvs_shutdown_after_exit(struct kvs_shutdown *shutdown, uint32_t member, int status,
                             bool leader_is_due)
{
    /* Without a leader process, member 0 is rank 0, and the other ranks may well outlast it. */
    bool is_leader_process = member == 0 && shutdown->members->spec->leader_argv;

    if (is_leader_process || (member == 0 && shutdown->stage != KVS_STAGE_RUNNING))
        shutdown->leader_has_exited = true;

    if (member == 0 && shutdown->stage == KVS_STAGE_STOPPING_LEADER)
        kvs_shutdown_enter(shutdown, KVS_STAGE_STOPPING_ALL);
    else if (status)
        kvs_shutdown_enter(shutdown, KVS_STAGE_STOPPING_LEADER);
    else if (is_leader_process || (!kvs_members_have_engine(shutdown->members) && !leader_is_due))
        kvs_shutdown_enter(shutdown, KVS_STAGE_DRAINING);
}

uint64_t kvs_shutdown_poll(struct kvs_shutdown *shutdown)
{
    uint64_t now_ns = kvs_now_ns();

    if (now_ns < shutdown->stage_ends_ns)
        return (shutdown->stage_ends_ns - now_ns) / KVS_MS + 1;
    shutdown->is_overdue = true;
    kvs_shutdown_enter(shutdown, shutdown->stage < KVS_STAGE_STOPPING_ALL ? KVS_STAGE_STOPPING_ALL
                                                                          : KVS_STAGE_KILLING);
    return 0;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Decides which members are started again, and when. restart.h has the numbered rules. */
#include "src/launch/restart.h"

#include <signal.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "src/base/arith.h"
#include "src/base/clock.h"
#include "src/launch/process_tree.h"

void kvs_restarts_init(struct kvs_restarts *restarts, const struct kvs_members *members)
{
    *restarts = (struct kvs_restarts){.members = members};
    kvs_watch_init(&restarts->watch, &members->spec->name);
}

void kvs_restarts_reset(struct kvs_restarts *restarts)
{
    restarts->restarts_all = false;
    restarts->group_was_open = false;
}

void kvs_restarts_set_suspended(struct kvs_restarts *restarts, bool is_suspended)
{
    restarts->is_suspended = is_suspended;
    kvs_watch_reset_stall_timer(&restarts->watch);
}

static bool group_is_open(const struct kvs_restarts *restarts)
{
    return kvs_name_leftovers(restarts->members->spec->name.text) == KVS_LEFTOVERS_OPEN;
}

/*
 * The segment shows a hand-over until a new leader adopts the group. If that one exits before then,
 * it has failed, and is not taken for another hand-over.
 */
static bool is_handing_over(const struct kvs_restarts *restarts,
                            const struct kvs_group_state *state)
{
    return restarts->members->spec->replaces_leader && state->hand_over &&
           state->hand_over != restarts->hand_over.finished;
}

/* Rule 3. A leader that is not below member 0 is the launcher's caller, which we must not kill. */
static void kill_hung_leader(struct kvs_restarts *restarts, const struct kvs_group_state *state)
{
    pid_t pid = restarts->members->pids[0];

    if (state->leader_pid == pid || kvs_descends_from(state->leader_pid, pid)) {
        restarts->killed_for_stall = true;
        kvs_members_signal_leader(restarts->members, SIGKILL);
    }
}

/* Rule 4. A leader that has handed over by itself is already exiting, and needs no SIGTERM. */
static void stop_old_leader(struct kvs_restarts *restarts, const struct kvs_group_state *state)
{
    if (restarts->hand_over.begun != state->hand_over) {
        restarts->hand_over.begun = state->hand_over;
        restarts->hand_over.deadline_ns = kvs_deadline_ns(restarts->members->spec->grace_ms);
        if (!state->leader_has_left)
            kvs_members_signal_leader(restarts->members, SIGTERM);
    } else if (kvs_now_ns() >= restarts->hand_over.deadline_ns) {
        kvs_members_signal_leader(restarts->members, SIGKILL);
    }
}

void kvs_restarts_poll(struct kvs_restarts *restarts)
{
    const struct kvs_launch_spec *spec = restarts->members->spec;

    if (!spec->restarts && !spec->replaces_leader)
        return;
    if (spec->restarts && !restarts->group_was_open)
        restarts->group_was_open = group_is_open(restarts);

    const struct kvs_group_state state = kvs_watch_poll(&restarts->watch);
    if (!restarts->members->pids[0] || restarts->is_suspended)
        return;
    if (is_handing_over(restarts, &state))
        stop_old_leader(restarts, &state);
    else if (state.is_hung && spec->restarts)
        kill_hung_leader(restarts, &state);
}

bool kvs_restarts_killed(const struct kvs_restarts *restarts, uint32_t member)
{
    return member == 0 && restarts->killed_for_stall;
}

const struct kvshm_exit *kvs_restarts_pending_failure(const struct kvs_restarts *restarts,
                                                      uint32_t member)
{
    const struct kvshm_exit *exit = &restarts->of[member].exit;

    return restarts->of[member].is_due && exit->status ? exit : NULL;
}

/* Rule 1. Restarts that are scheduled, and have not begun, are used up too. */
static bool has_restart_left(const struct kvs_restarts *restarts)
{
    const struct kvs_launch_spec *spec = restarts->members->spec;
    uint64_t n_used = restarts->count;

    for (uint32_t i = 0; i < spec->n_members; i++)
        n_used += kvs_restarts_pending_failure(restarts, i) != NULL;
    return n_used < spec->restarts;
}

/* Rule 2. */
static bool must_restart_all(const struct kvs_restarts *restarts, uint32_t member, int status,
                             const struct kvs_group_state *state)
{
    /*
     * A restarted member has exited by itself before it rejoined, as when the worker group refuses
     * its model or its options. The next one would be refused as well.
     */
    if (status < 128 && state->rank_wait && state->rank_wait == restarts->of[member].rank_wait)
        return true;
    /* A new leader would find no group to adopt, or would wait for a rank that hangs. */
    return member == 0 && (!group_is_open(restarts) || state->has_stalled_rank);
}

bool kvs_restarts_schedule(struct kvs_restarts *restarts, uint32_t member,
                           const struct kvshm_exit *exit)
{
    const struct kvs_group_state state = kvs_watch_poll(&restarts->watch);
    uint64_t grace_starts_ns = kvs_now_ns();
    struct kvshm_exit reported = *exit;

    if (member == 0 && is_handing_over(restarts, &state)) {
        restarts->hand_over.finished = state.hand_over;
        restarts->hand_over.leader_pid = state.leader_pid;
        grace_starts_ns = kvs_max64(grace_starts_ns, restarts->hand_over.deadline_ns);
        reported.status = reported.signo = 0;
    } else if (exit->status && has_restart_left(restarts)) {
        restarts->restarts_all = must_restart_all(restarts, member, exit->status, &state);
    } else {
        return false;
    }
    restarts->of[member].is_due = true;
    restarts->of[member].exit = reported;
    restarts->orphans_deadline_ns = grace_starts_ns + restarts->members->spec->grace_ms * KVS_MS;
    return true;
}

/*
 * Whether a hand-over's SIGTERM has ended a wrapper, while the leader below it finishes its work.
 */
static bool old_leader_is_finishing(const struct kvs_restarts *restarts)
{
    bool awaits_successor = restarts->of[0].is_due && !restarts->of[0].exit.status;

    return awaits_successor && kvs_now_ns() < restarts->hand_over.deadline_ns &&
           kvs_descends_from(restarts->hand_over.leader_pid, getpid());
}

bool kvs_restarts_prepare(struct kvs_restarts *restarts, uint32_t member)
{
    const struct kvs_members *members = restarts->members;

    if (!restarts->of[member].is_due || old_leader_is_finishing(restarts))
        return false;

    /* A child of the dead member may still hold that member's place in the worker group. */
    if (kvs_kill_orphans(members->pids, members->spec->n_members,
                         kvs_launch_spec_rank(members->spec, member)) &&
        kvs_now_ns() < restarts->orphans_deadline_ns)
        return false;

    /* A rank needs a running leader, which has not closed the worker group. */
    return member == 0 ||
           (members->pids[0] && (!restarts->group_was_open || group_is_open(restarts)));
}

bool kvs_restarts_begin(struct kvs_restarts *restarts, uint32_t member, struct kvshm_exit *previous)
{
    restarts->of[member].rank_wait = 0;
    if (!restarts->of[member].is_due)
        return false;

    restarts->of[member].is_due = false;
    restarts->of[member].rank_wait = kvs_watch_poll(&restarts->watch).rank_wait;
    restarts->count += restarts->of[member].exit.status != 0;
    if (member == 0)
        restarts->killed_for_stall = false;
    *previous = restarts->of[member].exit;
    previous->restarts = restarts->count;
    return true;
}

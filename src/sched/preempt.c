/* SPDX-License-Identifier: Apache-2.0 */
#include "src/sched/preempt.h"

static bool is_about_to_release(const struct kvs_request *request,
                                const struct kvshm_seq_info *info)
{
    return info && !request->holds && kvs_request_is_ending(request, info);
}

static bool any_is_about_to_release(struct kvs_pass *pass)
{
    for (uint32_t i = 0; pass->ending == KVS_ENDING_UNKNOWN && i < pass->running->n; i++) {
        const struct kvs_request *request = pass->running->items[i];

        if (request &&
            is_about_to_release(request, kvs_request_info(pass->planner->leader, request)))
            pass->ending = KVS_ENDING_SOME;
    }
    if (pass->ending == KVS_ENDING_UNKNOWN)
        pass->ending = KVS_ENDING_NONE;
    return pass->ending == KVS_ENDING_SOME;
}

/*
 * Returns false for a victim that is spared until its step has committed: one that is about to end,
 * or one that may end and must then still have its blocks.
 */
static bool take_victim(struct kvs_pass *pass)
{
    struct kvs_planner *planner = pass->planner;
    struct kvs_request *victim = pass->running->items[--pass->end];
    const struct kvshm_seq_info *info = kvs_request_info(planner->leader, victim);

    if (kvs_request_is_over(victim, info)) {
        kvs_request_set_drop(planner->requests, victim);
        return true;
    }
    if (kvs_request_is_ending(victim, info) ||
        (victim->holds && info->planned_tokens >= info->n_tokens))
        return false;
    planner->preemptions += info->state == KVSHM_SEQ_RUNNING;
    kvshm_seq_preempt(planner->leader, victim->seq);
    kvs_request_set_move(planner->requests, victim, KVS_PLACE_WAITING);
    return true;
}

/* Among equals, waiting for a request that is about to end costs less than computing one again. */
enum kvshm_status kvs_preempt_for_running(struct kvs_pass *pass)
{
    struct kvs_request *const *items = pass->running->items;

    if (items[pass->end - 1]->priority == items[pass->next]->priority &&
        any_is_about_to_release(pass))
        return KVSHM_WAIT;
    /* Alone, it gains nothing by starting again: only the engine can free blocks. */
    if (kvs_request_set_count_running(pass->planner->requests) == 1)
        return KVSHM_NO_ROOM;
    if (!take_victim(pass))
        return KVSHM_WAIT;
    return pass->next < pass->end ? KVSHM_OK : KVSHM_NO_ROOM;
}

enum kvshm_status kvs_preempt_last(struct kvs_pass *pass, uint32_t n)
{
    bool has_spared = false;

    while (n--)
        has_spared |= !take_victim(pass);
    return has_spared ? KVSHM_WAIT : KVSHM_OK;
}

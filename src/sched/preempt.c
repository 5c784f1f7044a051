/* SPDX-License-Identifier: Apache-2.0 */
#include "src/sched/preempt.h"

#include "src/base/arith.h"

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
    if (!take_victim(pass))
        return KVSHM_WAIT;
    return pass->next < pass->end ? KVSHM_OK : KVSHM_NO_ROOM;
}

/*
 * The most blocks that preempting a request can bring: those that it holds, which it may share, and
 * those that are reserved for the rest of its prompt.
 */
static uint64_t most_blocks(const struct kvs_planner *planner, const struct kvs_request *request)
{
    const struct kvshm_seq_info *info = kvs_request_info(planner->leader, request);
    uint64_t n = 0;

    for (uint32_t g = 0; info && g < planner->pool->n_groups; g++) {
        const int32_t *blocks;
        uint32_t n_cells = 0;

        kvshm_seq_blocks(planner->leader, request->seq, g, &blocks, &n_cells);
        for (uint32_t cell = 0; cell < n_cells; cell++)
            n += blocks[cell] != KVSHM_NULL_BLOCK;
        if (info->planned_tokens < request->output.prompt_tokens ||
            info->planned_tokens + 1 < info->n_tokens)
            n += kvs_ceil_div(info->n_tokens - info->planned_tokens, planner->pool->hash_tokens);
    }
    return n;
}

enum kvshm_status kvs_preempt_for_waiting(struct kvs_pass *pass, const struct kvs_request *request,
                                          uint64_t missing_blocks)
{
    struct kvs_request *const *items = pass->running->items;
    uint32_t first_victim = pass->end;
    uint64_t n_blocks = 0;
    bool has_spared = false;

    do {
        if (first_victim <= pass->next || items[first_victim - 1]->priority <= request->priority)
            return KVSHM_NO_ROOM;
        n_blocks += most_blocks(pass->planner, items[--first_victim]);
    } while (n_blocks < missing_blocks);
    while (pass->end > first_victim)
        has_spared |= !take_victim(pass);
    return has_spared ? KVSHM_WAIT : KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/sched/waiting.h"

#include "src/base/arith.h"
#include "src/sched/overtake.h"
#include "src/sched/preempt.h"

static struct kvs_refusal refusal_now(struct kvs_planner *planner,
                                      const struct kvs_request *request)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);

    return (struct kvs_refusal){request->seq, stats->cached_blocks + stats->empty_blocks,
                                stats->used_rows, kvs_request_set_count_running(planner->requests)};
}

/*
 * Whether admitting the request would fail as it did last time. An attempt looks up the whole
 * prompt, which is too slow for every decode step. So try again only when blocks or rows have come
 * free or are about to, or when a prefill may have lengthened the request's hit.
 */
static bool is_still_refused(const struct kvs_pass *pass, const struct kvs_request *request)
{
    struct kvs_refusal *then = &pass->planner->refusal;

    if (then->seq != request->seq || !pass->plan->n_entries ||
        pass->plan->n_tokens != pass->plan->n_samples)
        return false;

    const struct kvs_refusal now = refusal_now(pass->planner, request);
    if (now.n_free > then->n_free || now.used_rows != then->used_rows ||
        now.n_running != then->n_running)
        return false;
    /* What the less urgent take is still to be had, so with them any rise may be enough. */
    if (pass->next < pass->end)
        then->n_free = now.n_free;
    return true;
}

/* The running requests that are left are all less urgent, or they would have had their turn. */
static enum kvshm_status make_room(struct kvs_pass *pass, const struct kvs_request *request,
                                   const struct kvshm_slot_opts *opts, bool *lacks_room)
{
    const struct kvs_planner *planner = pass->planner;
    uint32_t n_victims;

    if (pass->next == pass->end)
        return KVSHM_NO_ROOM;

    enum kvshm_status status = kvshm_seq_count_victims(
        planner->leader, request->seq, planner->chunk_tokens, opts,
        pass->running->seqs + pass->next, pass->end - pass->next, &n_victims);
    *lacks_room = status != KVSHM_WAIT;
    return status ? status : kvs_preempt_last(pass, kvs_max(n_victims, 1));
}

/* Admit it, with as many preemptions as that takes and its priority allows. */
static enum kvshm_status admit(struct kvs_pass *pass, struct kvs_request *request, bool *lacks_room)
{
    struct kvs_planner *planner = pass->planner;
    struct kvshm_slot_opts opts = kvs_pass_slot_opts(pass);
    struct kvshm_entry entry;
    enum kvshm_status status;

    opts.flags |= KVSHM_SLOT_RESERVE;
    opts.external_tokens = request->has_committed ? 0 : request->external_tokens;
    while ((status = kvshm_seq_admit(planner->leader, request->seq, planner->chunk_tokens, &opts,
                                     &entry))) {
        const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);

        *lacks_room = stats->missing_blocks || stats->used_rows == planner->pool->max_seqs;
        if (status != KVSHM_NO_ROOM || (status = make_room(pass, request, &opts, lacks_room)))
            return status;
    }
    if (!request->has_committed)
        request->output.hit_tokens = entry.computed_tokens;
    kvs_note_admission(planner, request, request != planner->requests->waiting.items[0]);
    kvs_request_set_move(planner->requests, request, KVS_PLACE_RUNNING);
    return KVSHM_OK;
}

/* Nothing tells when a wait is over, unless it is for the store. */
static void defer(struct kvs_pass *pass, struct kvs_request *request)
{
    pass->planner->must_retry |= !kvshm_leader_stats(pass->planner->leader)->waits_for_store;
    kvs_request_set_defer(pass->planner->requests, request);
}

/* While the head is refused, so was the last search's choice, and another would be in vain. */
static struct kvs_request *next_to_admit(struct kvs_pass *pass, struct kvs_request *head)
{
    if (!kvs_may_overtake(pass, head) || is_still_refused(pass, head))
        return head;
    pass->searches_left--;
    return kvs_best_to_admit(pass->planner);
}

enum kvshm_status kvs_waiting_plan(struct kvs_pass *pass)
{
    struct kvs_planner *planner = pass->planner;
    struct kvs_request *head = planner->requests->waiting.items[0];
    struct kvs_request *request = next_to_admit(pass, head);
    const struct kvshm_seq_info *info = kvs_request_info(planner->leader, request);
    bool lacks_room = false;

    if (kvs_request_is_over(request, info)) {
        kvs_request_set_drop(planner->requests, request);
        return KVSHM_OK;
    }
    if (info->state == KVSHM_SEQ_RUNNING) { /* the engine has admitted it */
        kvs_request_set_move(planner->requests, request, KVS_PLACE_RUNNING);
        return KVSHM_OK;
    }
    if (info->state == KVSHM_SEQ_DRAINING || is_still_refused(pass, request)) {
        pass->admits = false;
        return KVSHM_OK;
    }

    enum kvshm_status status = admit(pass, request, &lacks_room);
    if (status == KVSHM_NO_ROOM)
        planner->refusal = refusal_now(planner, request);
    else if (planner->refusal.seq == request->seq)
        planner->refusal.seq = 0;

    if (status == KVSHM_NO_ROOM && request != head)
        pass->searches_left = 0; /* the head may fit, and must not wait for this one */
    else if (status == KVSHM_WAIT && lacks_room)
        kvs_pass_await_room(pass, request);
    else if (status == KVSHM_WAIT)
        defer(pass, request);
    else if (status == KVSHM_NO_ROOM || status == KVSHM_TOO_LARGE)
        pass->admits = false;
    else if (status == KVSHM_STALE) /* the engine has finished it, and keeps its handle */
        kvs_request_set_remove(planner->requests, request);
    else
        return status;
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/peers/ranks.h"

#include <stdio.h>

#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/stall.h"
#include "src/base/clock.h"
#include "src/base/error.h"

#define NO_RANK UINT32_MAX

struct waiting {
    struct kvs_ranks *ranks;
    const struct kvs_goal *goal;
    const struct kvs_rank *rank; /* the one that is being waited for */
};

static struct kvs_rank *rank_at(const struct kvs_ranks *ranks, uint32_t r)
{
    return kvs_segment_rank(ranks->segment, r);
}

void kvs_ranks_init(struct kvs_ranks *ranks, struct kvs_segment *segment, uint32_t spin_us)
{
    *ranks = (struct kvs_ranks){
        .segment = segment,
        .n_ranks = segment->params.n_ranks,
        .blamed = -1,
        .lost = -1,
        .spin_ns = kvs_spin_ns(spin_us, segment->params.n_ranks),
    };
    kvs_alarm_init(&ranks->alarm);
}

void kvs_ranks_wake(struct kvs_ranks *ranks)
{
    if (ranks->n_ranks)
        kvs_segment_wake_ranks(ranks->segment);
    else if (kvs_alarm_is_open(&ranks->alarm)) /* a step is done as soon as it is published */
        kvs_alarm_hasten(&ranks->alarm, kvs_now_ns());
}

void kvs_ranks_arm(struct kvs_ranks *ranks)
{
    if (kvs_alarm_renew(&ranks->alarm))
        ranks->awake_since_ns = kvs_now_ns();
    for (uint32_t r = 0; r < ranks->n_ranks; r++)
        kvs_wakeup_arm(&rank_at(ranks, r)->leader_wakeup);
}

/* Each acquire pairs with the rank's release of that counter. */
static bool has_reached(const struct kvs_rank *rank, const struct kvs_goal *goal)
{
    switch (goal->counter) {
    case KVS_GOAL_REPORTED:
        return atomic_load_explicit(&rank->capacity, memory_order_acquire) != 0;
    case KVS_GOAL_DONE:
        return atomic_load_explicit(&rank->done, memory_order_acquire) >= goal->value;
    case KVS_GOAL_READ:
        return atomic_load_explicit(&rank->message_tail, memory_order_acquire) >= goal->value;
    case KVS_GOAL_TRANSFERRED:
        return atomic_load_explicit(&rank->n_reports, memory_order_acquire) >= goal->value;
    case KVS_GOAL_UNFENCED:
        return atomic_load_explicit(&rank->n_orphans, memory_order_acquire) == 0;
    case KVS_GOAL_JOINED:
        return atomic_load_explicit(&rank->recovery_generation, memory_order_acquire) ==
               goal->value;
    default:
        return atomic_load_explicit(&rank->answered, memory_order_acquire) >= goal->value;
    }
}

enum kvshm_status kvs_ranks_blame(struct kvs_ranks *ranks, uint32_t r, enum kvshm_status status)
{
    ranks->blamed = (int32_t)r;
    kvs_health_blame(ranks->segment, r);
    return status;
}

static enum kvshm_status blame_delay(struct kvs_ranks *ranks, uint32_t r,
                                     const struct kvs_goal *goal, enum kvshm_status status)
{
    static const char *const duties[] = {
        [KVS_GOAL_REPORTED] = "reported",
        [KVS_GOAL_READ] = "read the earlier messages",
        [KVS_GOAL_TRANSFERRED] = "ended a transfer",
        [KVS_GOAL_UNFENCED] = "ended an earlier leader's transfers",
        [KVS_GOAL_JOINED] = "finished the steps and messages from before the restart",
        [KVS_GOAL_ANSWERED] = "replied to the message",
    };

    if (goal->counter == KVS_GOAL_DONE)
        kvs_set_error("has not finished step %" PRIu64, goal->value);
    else if (goal->counter == KVS_GOAL_JOINED && !kvs_liveness_is_held(ranks->segment->sync_fd, r))
        kvs_set_error("is gone, and no process has taken its place");
    else
        kvs_set_error("has not %s", duties[goal->counter]);
    return kvs_ranks_blame(ranks, r, status);
}

/* Copy the message into the header, unless an earlier one is there, for an inspector to show. */
static void note_trouble(struct kvs_ranks *ranks, uint32_t r)
{
    char *trouble = ranks->segment->header->trouble;

    ranks->blamed = (int32_t)r;
    if (!*trouble)
        snprintf(trouble, KVS_TROUBLE_BYTES, "%s", kvshm_last_error());
}

static enum kvshm_status report_loss(struct kvs_ranks *ranks, uint32_t r)
{
    ranks->lost = (int32_t)r;
    kvs_health_report_dead(ranks->segment, r);
    note_trouble(ranks, r);
    return KVSHM_PEER_DEAD;
}

static enum kvshm_status check_failure(struct kvs_ranks *ranks, uint32_t r, uint64_t step)
{
    const struct kvs_reply *reply = kvs_layout_reply(&ranks->segment->params, rank_at(ranks, r),
                                                     kvs_segment_ring_entry(ranks->segment, step));

    if (atomic_load_explicit(&reply->failed_step, memory_order_acquire) != step)
        return KVSHM_OK;

    /* When a rank dies, the others fail their collective with it. Report the death, not that. */
    uint32_t dead = kvs_health_first_dead(ranks->segment, false);
    if (dead < ranks->n_ranks && dead != r)
        return report_loss(ranks, dead);
    kvs_set_error("failed step %" PRIu64 ": %.*s", step,
                  (int)kvs_min(atomic_load(&reply->bytes), KVS_FAILURE_BYTES), reply->data);
    return kvs_ranks_blame(ranks, r, KVSHM_STEP_FAILED);
}

/* Check every rank for a failure of the goal's step. *busy_rank is the first that is not done. */
static enum kvshm_status find_failure(struct kvs_ranks *ranks, const struct kvs_goal *goal,
                                      uint32_t *busy_rank)
{
    *busy_rank = NO_RANK;
    for (uint32_t r = 0; r < ranks->n_ranks; r++) {
        if (!has_reached(rank_at(ranks, r), goal))
            *busy_rank = kvs_min(*busy_rank, r);
        enum kvshm_status status = check_failure(ranks, r, goal->value);
        if (status)
            return status;
    }
    return KVSHM_OK;
}

static bool is_over(void *context)
{
    const struct waiting *waiting = context;

    return has_reached(waiting->rank, waiting->goal);
}

/* Without recovery_ms, a recovery can only be for a hand-over, and nobody replaces a dead rank. */
static bool awaits_new_ranks(const struct kvs_ranks *ranks, const struct kvs_goal *goal)
{
    return goal->counter == KVS_GOAL_JOINED && ranks->segment->params.recovery_ms;
}

/* A dead rank, or n_ranks. One that has detached counts only if the goal still needs it. */
static uint32_t find_loss(const struct kvs_ranks *ranks, const struct kvs_goal *goal)
{
    const struct kvs_segment *segment = ranks->segment;

    if (awaits_new_ranks(ranks, goal))
        return segment->params.n_ranks;

    uint32_t r = kvs_health_first_dead(segment, false);
    for (uint32_t i = goal->first_rank; i < kvs_min(r, goal->end_rank); i++)
        if (kvs_health_is_gone(segment, i) && !has_reached(rank_at(ranks, i), goal))
            r = i;
    return r;
}

/* Looks at every rank: the one that we wait for may be stuck in a collective with the culprit. */
static enum kvshm_status check_peers(void *context, bool was_suspended)
{
    const struct waiting *waiting = context;
    const struct kvs_goal *goal = waiting->goal;
    struct kvs_ranks *ranks = waiting->ranks;
    const struct kvs_segment *segment = ranks->segment;
    struct kvs_stall stall;
    uint32_t r;

    if (was_suspended)
        ranks->awake_since_ns = kvs_now_ns();
    if (awaits_new_ranks(ranks, goal) &&
        kvs_health_first_unjoined(segment) == segment->params.n_ranks)
        return KVSHM_OK;
    enum kvshm_status status = goal->heed_failure ? find_failure(ranks, goal, &r) : KVSHM_OK;
    if (status)
        return status;

    r = find_loss(ranks, goal);
    if (r < segment->params.n_ranks)
        return report_loss(ranks, r);

    status = kvs_stall_find(segment, ranks->awake_since_ns, true, &stall);
    if (status)
        note_trouble(ranks, (uint32_t)stall.culprit);
    ranks->saw_stall |= status == KVSHM_STALLED;
    return status;
}

enum kvshm_status kvs_ranks_check_health(struct kvs_ranks *ranks)
{
    const struct kvs_goal no_goal = {0};

    return check_peers(&(struct waiting){.ranks = ranks, .goal = &no_goal}, false);
}

enum kvshm_status kvs_ranks_poll_step(struct kvs_ranks *ranks, uint64_t step)
{
    const struct kvs_goal goal = kvs_goal_for_all(ranks, KVS_GOAL_DONE, step);
    uint32_t busy_rank;
    enum kvshm_status status = find_failure(ranks, &goal, &busy_rank);

    if (status || busy_rank == NO_RANK)
        return status;
    status = check_peers(&(struct waiting){.ranks = ranks, .goal = &goal}, false);
    if (status)
        return status;
    return blame_delay(ranks, busy_rank, &goal, KVSHM_WAIT);
}

enum kvshm_status kvs_ranks_wait(struct kvs_ranks *ranks, const struct kvs_goal *goal,
                                 uint64_t deadline_ns)
{
    struct waiting waiting = {.ranks = ranks, .goal = goal};
    const struct kvs_wait wait = {is_over, check_peers, &waiting, ranks->spin_ns, deadline_ns};

    for (uint32_t r = goal->first_rank; r < goal->end_rank; r++) {
        struct kvs_rank *rank = rank_at(ranks, r);

        waiting.rank = rank;
        enum kvshm_status status = kvs_wakeup_wait(&rank->leader_wakeup, &wait);
        if (status == KVSHM_TIMED_OUT)
            return blame_delay(ranks, r, goal, status);
        if (!status && goal->heed_failure)
            status = check_failure(ranks, r, goal->value);
        if (status)
            return status;
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_ranks_check_present(struct kvs_ranks *ranks)
{
    uint32_t r = kvs_health_first_dead(ranks->segment, true);

    if (r < ranks->n_ranks)
        return report_loss(ranks, r);
    return kvs_ranks_have_loss(ranks) ? report_loss(ranks, (uint32_t)ranks->lost) : KVSHM_OK;
}

enum kvshm_status kvs_ranks_check_index(const struct kvs_ranks *ranks, uint32_t rank)
{
    if (rank >= ranks->n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has %u ranks, so no rank %u",
                        ranks->segment->name.text, ranks->n_ranks, rank);
    return KVSHM_OK;
}

enum kvshm_status kvs_ranks_reply(struct kvs_ranks *ranks, uint32_t rank, uint32_t ring_entry,
                                  const void **data, size_t *bytes)
{
    const struct kvs_params *params = &ranks->segment->params;
    const struct kvs_reply *reply = kvs_layout_reply(params, rank_at(ranks, rank), ring_entry);
    uint32_t claimed = atomic_load_explicit(&reply->bytes, memory_order_relaxed);

    if (claimed > params->reply_bytes) {
        kvs_set_error("claims a reply of %u bytes in room for %u", claimed, params->reply_bytes);
        return kvs_ranks_blame(ranks, rank, KVSHM_CORRUPT);
    }
    *data = reply->data;
    *bytes = claimed;
    return KVSHM_OK;
}

uint32_t kvs_ranks_capacity(const struct kvs_ranks *ranks, uint32_t *n_reported)
{
    uint32_t least = KVS_UNLIMITED;

    *n_reported = 0;
    for (uint32_t r = 0; r < ranks->n_ranks; r++) {
        uint32_t capacity = atomic_load(&rank_at(ranks, r)->capacity);

        if (capacity) {
            least = kvs_min(least, capacity);
            ++*n_reported;
        }
    }
    return least;
}

enum kvshm_status kvs_ranks_check_capacity(struct kvs_ranks *ranks, uint32_t n_blocks)
{
    for (uint32_t r = 0; r < ranks->n_ranks; r++) {
        uint32_t capacity = atomic_load(&rank_at(ranks, r)->capacity);

        if (capacity && capacity < n_blocks) {
            kvs_set_error("has room for %u blocks, not for a pool of %u", capacity, n_blocks);
            return kvs_ranks_blame(ranks, r, KVSHM_NEVER_FITS);
        }
    }
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/stall.h"

#include <stdio.h>

#include "shm/health.h"
#include "shm/mailbox.h"
#include "shm/recovery.h"
#include "shm/stages.h"
#include "src/base/clock.h"
#include "src/base/error.h"

/* Work that the leader or a rank has not done, and that the others are waiting for. */
struct delay {
    int32_t culprit;
    uint64_t since_ns; /* when the wait began, or the last progress since */
    char text[128];    /* goes before "for 300.0 s" */
};

#define DESCRIBE(delay, ...) snprintf((delay)->text, sizeof((delay)->text), __VA_ARGS__)

static void note_time(struct delay *delay, uint64_t time_ns)
{
    delay->since_ns = kvs_max64(delay->since_ns, time_ns);
}

/* When the oldest piece of a message that the rank has not read was sent, or zero. */
static uint64_t unread_since_ns(const struct kvs_segment *segment, const struct kvs_rank *rank)
{
    uint64_t tail = atomic_load(&rank->message_tail);
    struct kvs_piece piece;

    if (tail >= atomic_load(&segment->header->message_head))
        return 0;
    if (segment->header->is_relayed) /* the piece has another host's time */
        return atomic_load(&segment->header->mailed_ns);
    kvs_mailbox_read(segment, tail, &piece, sizeof(piece));
    atomic_thread_fence(memory_order_acquire);
    /* If the rank has read it meanwhile, it may have been erased under us. */
    return tail == atomic_load(&rank->message_tail) ? piece.sent_ns : kvs_now_ns();
}

static bool waits_for_message(const struct kvs_segment *segment, const struct kvs_rank *rank)
{
    return atomic_load(&rank->phase) == KVS_PHASE_LISTENING && !unread_since_ns(segment, rank);
}

static bool find_unjoined_rank(const struct kvs_segment *segment, struct delay *delay)
{
    uint32_t r = kvs_health_first_unjoined(segment);

    if (r == segment->params.n_ranks)
        return false;
    delay->culprit = (int32_t)r;
    note_time(delay, atomic_load(&segment->header->recovering_ns));
    note_time(delay, atomic_load(&kvs_segment_rank(segment, r)->mailed_ns));
    return DESCRIBE(delay, "a restart has waited");
}

/*
 * A rank that has not taken a step is further behind than one that has taken but not finished it.
 */
static uint64_t progress(const struct kvs_rank *rank)
{
    return atomic_load(&rank->done) + atomic_load(&rank->step);
}

/* Whether rank r may be waiting for the output of an earlier rank, which is of an earlier stage. */
static bool may_await(const struct kvs_segment *segment, uint32_t r, uint32_t earlier)
{
    return earlier < kvs_stage_of(&segment->params, r).first_rank &&
           atomic_load(&kvs_segment_rank(segment, r)->done) >=
               atomic_load(&kvs_segment_rank(segment, earlier)->done);
}

/* Blames the rank that is furthest behind, of those that are not waiting for a message. */
static bool find_unfinished_step(const struct kvs_segment *segment, struct delay *delay)
{
    uint64_t published = atomic_load(&segment->header->published);
    const struct kvs_rank *last = NULL;
    int32_t listener = -1;

    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);

        if (atomic_load(&rank->done) >= published)
            continue;
        note_time(delay, atomic_load(&rank->mailed_ns));
        if (waits_for_message(segment, rank)) {
            listener = (int32_t)r;
            continue;
        }
        if (atomic_load(&rank->phase) == KVS_PHASE_LISTENING)
            note_time(delay, unread_since_ns(segment, rank));
        if (!last ||
            (progress(rank) < progress(last) && !may_await(segment, r, (uint32_t)delay->culprit))) {
            last = rank;
            delay->culprit = (int32_t)r;
        }
    }
    if (!last)
        return false;

    uint64_t step = atomic_load(&last->done) + 1;
    note_time(delay,
              atomic_load(&segment->header->published_ns[kvs_segment_ring_entry(segment, step)]));
    if (listener >= 0)
        return DESCRIBE(delay, "with rank %d waiting for a message, step %" PRIu64 " has not moved",
                        listener, step);
    return DESCRIBE(delay, "step %" PRIu64 " has not moved", step);
}

/*
 * Nothing is expected of a rank before it has attached. While it is starting, it must answer
 * questions, but may leave other messages unread.
 */
static bool find_neglected_message(const struct kvs_segment *segment, struct delay *delay)
{
    const struct kvs_header *header = segment->header;
    uint64_t n_questions = atomic_load(&header->n_questions);
    uint64_t oldest_ns = UINT64_MAX;

    if (header->is_relayed || kvs_recovery_is_running(atomic_load(&header->recovery_generation)))
        return false;
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);
        uint32_t phase = atomic_load(&rank->phase);
        bool owes_reply = phase != KVS_PHASE_ABSENT && atomic_load(&rank->answered) < n_questions;
        uint64_t since_ns = owes_reply ? atomic_load(&header->questioned_ns) : 0;

        if (!owes_reply && phase >= KVS_PHASE_IDLE && phase <= KVS_PHASE_LISTENING)
            since_ns = unread_since_ns(segment, rank);
        if (!since_ns || (owes_reply && waits_for_message(segment, rank)))
            continue;
        note_time(delay, atomic_load(&rank->mailed_ns));
        if (since_ns < oldest_ns) {
            oldest_ns = since_ns;
            delay->culprit = (int32_t)r;
            DESCRIBE(delay, "it has not %s a message", owes_reply ? "replied to" : "read");
        }
    }
    note_time(delay, oldest_ns);
    return oldest_ns < UINT64_MAX;
}

/* An idle worker group may leave a transfer open, so only the leader's wait for it counts. */
static bool find_awaited_transfer(const struct kvs_segment *segment, struct delay *delay)
{
    const struct kvs_transfer_wait *wait = &segment->header->transfer_wait;
    uint64_t first_ns = atomic_load(&wait->first_ns);
    uint32_t r = atomic_load(&wait->rank);

    if (!first_ns || r >= segment->params.n_ranks ||
        atomic_load(&wait->last_ns) < first_ns + segment->params.stall_ms * KVS_MS)
        return false;
    delay->culprit = (int32_t)r;
    note_time(delay, first_ns);
    return DESCRIBE(delay, "it has not ended a transfer");
}

/* How long a beacon has not beaten. Work outside the steps may keep its other thread waiting. */
static uint64_t silence_ns(const struct kvs_rank *beacon)
{
    uint64_t beat_ns = atomic_load(&beacon->beat_ns);
    uint64_t now_ns = kvs_now_ns();

    if (!beat_ns || atomic_load(&beacon->beat) == KVSHM_BEAT_BUSY)
        return 0;
    return now_ns - kvs_min64(beat_ns, now_ns);
}

/* The beacon that has been silent for longest, if that is at least least_ns, or else -1. */
static int32_t most_silent(const struct kvs_segment *segment, uint64_t least_ns)
{
    int32_t found = -1;

    for (uint32_t r = 0; r < segment->params.n_beacons; r++) {
        uint64_t ns = silence_ns(kvs_segment_rank(segment, r));

        if (ns >= least_ns) {
            found = (int32_t)r;
            least_ns = ns;
        }
    }
    return found;
}

static bool find_silence(const struct kvs_segment *segment, uint64_t least_ns, struct delay *delay)
{
    delay->culprit = most_silent(segment, least_ns);
    if (delay->culprit < 0)
        return false;
    delay->since_ns = atomic_load(&kvs_segment_rank(segment, (uint32_t)delay->culprit)->beat_ns);
    return DESCRIBE(delay, "its process has not responded");
}

/* Lower for a beacon that is further behind. Within a phase, one that waits for others is ahead. */
static uint64_t beacon_progress(const struct kvs_rank *beacon)
{
    return 2 * atomic_load(&beacon->n_phases) + (atomic_load(&beacon->beat) == KVSHM_BEAT_WAITS);
}

/*
 * Blames a beacon that has fallen silent, or else the one that is furthest behind. If all are idle
 * and level, they have done what they were given, and the engine has not got their output.
 */
static bool blame_unrun_step(const struct kvs_segment *segment, uint64_t step, struct delay *delay)
{
    uint64_t least = UINT64_MAX;
    uint32_t last = 0;
    uint32_t n_level = 0;

    for (uint32_t r = 0; r < segment->params.n_beacons; r++) {
        uint64_t its = beacon_progress(kvs_segment_rank(segment, r));

        n_level = its < least ? 1 : n_level + (its == least);
        last = its < least ? r : last;
        least = kvs_min64(least, its);
    }
    delay->culprit = most_silent(segment, segment->params.stall_ms * KVS_MS / 2);
    if (delay->culprit >= 0)
        return DESCRIBE(delay, "its process does not respond, and step %" PRIu64 " has not moved",
                        step);
    if (n_level == segment->params.n_beacons &&
        (!n_level || atomic_load(&kvs_segment_rank(segment, last)->phase) != KVS_PHASE_RUNNING)) {
        delay->culprit = KVSHM_THE_LEADER;
        return DESCRIBE(delay, "the output of step %" PRIu64 " has not arrived", step);
    }
    delay->culprit = (int32_t)last;
    if (n_level > 1)
        return DESCRIBE(
            delay, "it is one of %u ranks that are equally far, and step %" PRIu64 " has not moved",
            n_level, step);
    return DESCRIBE(delay, "step %" PRIu64 " has not moved", step);
}

/* Silence that is a stall already comes first, or a new step would start the clock again. */
static bool find_unrun_step(const struct kvs_segment *segment, struct delay *delay)
{
    uint64_t step = atomic_load(&segment->header->running_step);
    bool has_work = step;

    if (find_silence(segment, segment->params.stall_ms * KVS_MS, delay))
        return true;
    note_time(delay, atomic_load(&segment->header->running_since_ns));
    for (uint32_t r = 0; r < segment->params.n_beacons; r++) {
        const struct kvs_rank *beacon = kvs_segment_rank(segment, r);

        if (!has_work && atomic_load(&beacon->phase) == KVS_PHASE_RUNNING) {
            has_work = true;
            step = atomic_load(&beacon->step);
        }
        note_time(delay, atomic_load(&beacon->worked_ns));
    }
    return has_work ? blame_unrun_step(segment, step, delay) : find_silence(segment, 1, delay);
}

/*
 * This runs once no rank is found late. The leader is not blamed while a rank has yet to report its
 * capacity, since it may be waiting for that. Nor is a new leader that is still starting, which may
 * take as long as the first one.
 */
static bool find_hung_leader(const struct kvs_segment *segment, struct delay *delay)
{
    const struct kvs_header *header = segment->header;
    uint64_t published = atomic_load(&header->published);
    uint64_t committed = atomic_load(&header->committed);
    int32_t listener = -1;

    if (header->is_relayed || !segment->params.n_ranks ||
        atomic_load(&header->successor_is_starting))
        return false;
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);

        if (!atomic_load(&rank->capacity))
            return false;
        note_time(delay, atomic_load(&rank->mailed_ns));
        listener = atomic_load(&rank->done) < published ? (int32_t)r : listener;
    }
    delay->culprit = KVSHM_THE_LEADER;
    note_time(delay, atomic_load(&header->recovering_ns));
    note_time(delay,
              atomic_load(&header->published_ns[kvs_segment_ring_entry(segment, published)]));
    if (kvs_recovery_is_running(atomic_load(&header->recovery_generation)))
        return DESCRIBE(delay, "a restart has waited for its kvshm_leader_wait_ranks");
    if (listener >= 0)
        return DESCRIBE(delay, "rank %d has waited for a message", listener);
    if (committed < published)
        return DESCRIBE(delay, "step %" PRIu64 " has been finished and not committed",
                        committed + 1);
    return atomic_load(&header->is_sending) && DESCRIBE(delay, "a message has been half sent");
}

/* The first delay found is the cause: those later in the list may only be waiting for it. */
static bool find_delay(const struct kvs_segment *segment, bool is_leader, struct delay *delay)
{
    static bool (*const finders[])(const struct kvs_segment *, struct delay *) = {
        find_unjoined_rank,    find_unfinished_step, find_neglected_message,
        find_awaited_transfer, find_unrun_step,      find_hung_leader};
    const size_t n_for_others = 2; /* the last ones can blame the leader */

    for (size_t i = 0; i < KVS_COUNT(finders) - (is_leader ? n_for_others : 0); i++) {
        delay->since_ns = 0;
        if (finders[i](segment, delay))
            return true;
    }
    return false;
}

enum kvshm_status kvs_stall_find(const struct kvs_segment *segment, uint64_t since_ns,
                                 bool is_leader, struct kvs_stall *stall)
{
    uint64_t stall_ns = segment->params.stall_ms * KVS_MS;
    uint64_t now_ns = kvs_now_ns();
    uint64_t declared_ns = 0;
    int32_t declarer = 0;
    struct delay delay;

    stall->due_ns = now_ns + stall_ns; /* a declared phase does not delay this: it can end early */
    if (!find_delay(segment, is_leader, &delay))
        return KVSHM_OK;
    note_time(&delay, since_ns);
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);
        uint64_t until_ns = atomic_load(&rank->declared_until_ns);

        note_time(&delay, atomic_load(&rank->worked_ns));
        declarer = until_ns > declared_ns ? (int32_t)r : declarer;
        declared_ns = kvs_max64(declared_ns, until_ns);
    }

    uint64_t due_ns = kvs_max64(kvs_min64(delay.since_ns, now_ns) + stall_ns, declared_ns);
    if (now_ns < due_ns) {
        stall->due_ns = kvs_min64(stall->due_ns, due_ns);
        return KVSHM_OK;
    }

    kvs_set_error("has stalled: %s for %.1f s", delay.text,
                  (double)(now_ns - delay.since_ns) / KVS_S);
    stall->culprit = due_ns == declared_ns && delay.culprit >= 0 ? declarer : delay.culprit;
    if (stall->culprit >= 0)
        kvs_health_blame(segment, (uint32_t)stall->culprit);
    else
        kvs_set_error("the leader of group \"%s\" (pid %d) %s", segment->name.text,
                      atomic_load(&segment->header->leader_pid), kvshm_last_error());
    return KVSHM_STALLED;
}

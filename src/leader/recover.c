/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's side of a recovery: see shm/recovery.h. It follows a rank's death, or a leader's. */
#include <unistd.h>

#include "shm/erase.h"
#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/recovery.h"
#include "src/base/clock.h"
#include "src/leader/peers/ranks.h"

enum kvshm_status kvs_recover_check(const struct kvshm_leader *leader)
{
    if (!leader->is_recovering)
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_PEER_DEAD, "group \"%s\" has lost a member: call kvshm_leader_wait_ranks",
                    leader->segment.name.text);
}

static void begin(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;
    uint32_t recovery_generation = atomic_load(&header->recovery_generation);

    leader->is_recovering = true;
    leader->model.ranks_agree = false;
    leader->mail.piece.offset = 0;
    leader->mail.n_questions = 0;
    kvs_steps_abort(leader);
    atomic_store(&header->n_questions, 0);
    atomic_store(&header->is_sending, 0);
    atomic_store(&header->transfer_wait.first_ns, 0);
    atomic_store(&header->recovering_ns, kvs_now_ns());
    atomic_store(&header->recovery_generation,
                 recovery_generation + 1 + kvs_recovery_is_running(recovery_generation));
    kvs_ranks_wake(leader);
}

/* The steps in flight are no concern of the new cache, though the header still has them. */
void kvs_recover_adopt(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;

    leader->has_adopted = true;
    leader->published = leader->committed = atomic_load(&header->published);
    leader->replies_erased = leader->committed;
    leader->mail.erased = leader->mail.head = atomic_load(&header->message_head);
    atomic_store(&header->successor_is_starting, 1);
    atomic_store(&header->has_unadopted_pool, atomic_load(&header->reserved));
    atomic_store(&header->recovering_ns, kvs_now_ns());
    leader->stats.leader_restarts = atomic_fetch_add(&header->leader_restarts, 1) + 1;
    atomic_store(&header->leader_pid, getpid());
    begin(leader);
}

/* The keys are gone before `committed` moves and would vouch for them. */
enum kvshm_status kvs_recover_rebuild(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;
    enum kvshm_status status = kvs_cache_rebuild(&leader->cache, atomic_load(&header->committed));

    if (status)
        return status;
    atomic_store(&header->committed, leader->committed);
    atomic_store(&header->totals.used_rows, 0);
    kvs_tickets_fence(leader);
    atomic_store(&header->has_unadopted_pool, 0);
    return KVSHM_OK;
}

/* No rank reads the ring now, and none will report an earlier leader's transfer in its own. */
static void forget_predecessor(struct kvshm_leader *leader)
{
    const struct kvs_segment *segment = &leader->segment;

    kvs_erase_all_payloads(segment);
    for (uint32_t ring_entry = 0; ring_entry < segment->params.steps_in_flight; ring_entry++) {
        segment->frames[ring_entry].head->n_edits = 0;
        for (uint32_t g = 0; g < leader->cache.config.n_groups; g++)
            memset(segment->frames[ring_entry].tables[g], 0,
                   sizeof(int32_t) * leader->cache.config.n_rows * leader->cache.tables[g].width);
    }
    for (uint32_t r = 0; r < segment->params.n_ranks; r++)
        kvs_tickets_write_off(leader, r);
    leader->has_adopted = false;
    atomic_store(&segment->header->successor_is_starting, 0);
}

/* A connector of the engine's is told only how its transfers end: what it has saved is sound. */
static void void_cache(struct kvshm_leader *leader)
{
    const struct kvshm_connector *connector = &leader->tickets.connector;

    kvs_steps_drop(leader);
    kvs_tickets_cancel_unsent(leader);
    for (uint32_t i = 0; i < leader->n_seqs; i++)
        if (leader->seqs[i].info.state == KVSHM_SEQ_RUNNING)
            kvs_seq_stop(leader, &leader->seqs[i]);
    if (leader->tickets.host_tier)
        connector->reset(connector->context);
    kvs_leader_invalidate(leader);
    atomic_store(&leader->segment.header->is_void, 0);
}

void kvs_recover_settle(struct kvshm_leader *leader)
{
    KVS_CHANGING(leader);

    if (leader->is_recovering || !leader->plan)
        return;
    if (leader->has_adopted)
        forget_predecessor(leader);
    if (atomic_load(&leader->segment.header->is_void))
        void_cache(leader);
    if (leader->tickets.n_fenced)
        kvs_tickets_collect(leader);
}

/* Returns false if a rank that had joined the era has been replaced since, or has died. */
static bool take_roll(const struct kvs_segment *segment, uint32_t recovery_generation,
                      uint32_t *restarts)
{
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);

        restarts[r] = atomic_load(&rank->restarts);
        if (atomic_load(&rank->recovery_generation) != recovery_generation ||
            !kvs_liveness_is_held(segment->sync_fd, r))
            return false;
    }
    return true;
}

static enum kvshm_status admit_ranks(struct kvshm_leader *leader, const uint32_t *restarts)
{
    struct kvs_header *header = leader->segment.header;
    enum kvshm_status status =
        leader->plan && !leader->has_adopted ? kvs_tickets_collect(leader) : KVSHM_OK;

    if (status)
        return status;
    leader->stats.rank_restarts = 0;
    for (uint32_t r = 0; r < leader->segment.params.n_ranks; r++) {
        leader->stats.rank_restarts += restarts[r];
        if (restarts[r] == atomic_load(&header->admitted[r]))
            continue;
        atomic_store(&header->is_void, 1);
        atomic_store(&header->admitted[r], restarts[r]);
        kvs_tickets_write_off(leader, r);
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_recover(struct kvshm_leader *leader, uint64_t deadline_ns)
{
    const struct kvs_segment *segment = &leader->segment;
    uint32_t n_ranks = segment->params.n_ranks;
    uint32_t restarts[KVSHM_MAX_RANKS] = {0};

    if (!leader->is_recovering) {
        uint32_t r = kvs_health_first_dead(segment, true);

        if (r == n_ranks)
            return KVSHM_OK;
        leader->stats.blamed_rank = (int32_t)r;
        kvs_health_report_dead(segment, r);
        if (!segment->params.recovery_ms)
            return KVSHM_PEER_DEAD;
        begin(leader);
    }

    uint32_t recovery_generation = atomic_load(&segment->header->recovery_generation);
    while (!take_roll(segment, recovery_generation, restarts)) {
        const struct kvs_goal joined = {KVS_GOAL_JOINED, recovery_generation, .end_rank = n_ranks};
        enum kvshm_status status = kvs_ranks_wait(leader, &joined, deadline_ns);

        if (status)
            return status;
        if (take_roll(segment, recovery_generation, restarts))
            break;
        /* A dead rank's word still stands. A new era makes us wait for its successor's. */
        begin(leader);
        recovery_generation = atomic_load(&segment->header->recovery_generation);
    }

    enum kvshm_status status = admit_ranks(leader, restarts);
    if (status)
        return status;
    if (leader->has_adopted) /* the ranks have read all, and no reply is to this leader */
        kvs_erase_all_mail_and_replies(segment);
    atomic_store(&segment->header->recovery_generation, recovery_generation + 1);
    leader->is_recovering = false;
    kvs_ranks_wake(leader);
    kvs_recover_settle(leader);
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/recover.h"

#include <unistd.h>

#include "shm/erase.h"
#include "shm/liveness.h"
#include "shm/recovery.h"
#include "src/base/clock.h"
#include "src/cache/rebuild.h"
#include "src/leader/identity.h"
#include "src/leader/seq/rows.h"
#include "src/leader/step/flight.h"
#include "src/leader/step/write_frame.h"
#include "src/leader/transfer/reports.h"

/* Start a new recovery generation, which every rank must join. */
static void begin(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;
    uint32_t recovery_generation = atomic_load(&header->recovery_generation);

    leader->recovery.is_running = true;
    kvs_identity_expire_agreement(&leader->identity);
    kvs_steps_abort(&leader->steps);
    kvs_mail_restart(&leader->mail);
    kvs_tickets_end_wait(&leader->tickets);
    atomic_store(&header->recovering_ns, kvs_now_ns());
    atomic_store(&header->recovery_generation,
                 recovery_generation + 1 + kvs_recovery_is_running(recovery_generation));
    kvs_ranks_wake(&leader->ranks);
}

void kvs_recover_adopt(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;

    leader->recovery.has_adopted = true;
    atomic_store(&header->successor_is_starting, 1);
    atomic_store(&header->has_unadopted_pool, atomic_load(&header->reserved));
    atomic_store(&header->recovering_ns, kvs_now_ns());
    leader->recovery.leader_restarts = atomic_fetch_add(&header->leader_restarts, 1) + 1;
    atomic_store(&header->leader_pid, getpid());
    begin(leader);
}

/*
 * The rebuild drops the keys of the steps that never committed. Only then may `committed` move past
 * those steps, or the next successor would take their keys for written.
 */
enum kvshm_status kvs_recover_rebuild(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;
    enum kvshm_status status = kvs_cache_rebuild(&leader->cache, atomic_load(&header->committed));

    if (status)
        return status;
    atomic_store(&header->committed, leader->steps.timeline.committed);
    atomic_store(&header->totals.used_rows, 0);
    kvs_tickets_raise_fence(&leader->tickets);
    atomic_store(&header->has_unadopted_pool, 0);
    return KVSHM_OK;
}

/*
 * All ranks have joined, so none is reading the step ring, and their reports so far are all about
 * the earlier leader's transfers. Empty the ring's tables to match the rebuilt cache, and skip
 * those reports.
 */
static void forget_predecessor(struct kvshm_leader *leader)
{
    const struct kvs_segment *segment = &leader->segment;

    kvs_erase_all_payloads(segment);
    kvs_frames_clear(&leader->steps);
    for (uint32_t r = 0; r < segment->params.n_ranks; r++)
        kvs_reports_write_off(&leader->tickets, r);
    leader->recovery.has_adopted = false;
    atomic_store(&segment->header->successor_is_starting, 0);
}

/*
 * None of the KV in the pool can be used: a rank was replaced, or the model has changed. What has
 * been saved is still good, but nothing more may be saved from the pool.
 */
static void drop_cache(struct kvshm_leader *leader)
{
    kvs_steps_drop(&leader->steps);
    kvs_tickets_cancel_unsent(&leader->tickets);
    kvs_store_link_cancel(&leader->store);
    kvs_seqs_stop_all(&leader->seqs);
    kvs_identity_invalidate(leader);
    atomic_store(&leader->segment.header->must_drop_cache, 0);
}

void kvs_recover_settle(struct kvshm_leader *leader)
{
    KVS_CHANGING(&leader->changes);

    if (leader->recovery.is_running || !kvs_leader_has_pool(leader))
        return;
    if (leader->recovery.has_adopted)
        forget_predecessor(leader);
    if (atomic_load(&leader->segment.header->must_drop_cache))
        drop_cache(leader);
    kvs_store_link_expire(&leader->store); /* a new rank has yet to register its buffers */
    kvs_store_link_refresh(&leader->store);
    if (leader->tickets.n_fenced)
        kvs_reports_collect(&leader->tickets);
}

/* Whether every rank is alive and has joined that generation. Fills in their counts of restarts. */
static bool all_have_joined(const struct kvs_segment *segment, uint32_t recovery_generation,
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

/* Accept the ranks that have joined. One that is new has none of the KV, and no transfers. */
static enum kvshm_status admit_ranks(struct kvshm_leader *leader, const uint32_t *restarts)
{
    struct kvs_header *header = leader->segment.header;
    enum kvshm_status status = kvs_leader_has_pool(leader) && !leader->recovery.has_adopted
                                   ? kvs_reports_collect(&leader->tickets)
                                   : KVSHM_OK;

    if (status)
        return status;
    leader->recovery.rank_restarts = 0;
    for (uint32_t r = 0; r < leader->segment.params.n_ranks; r++) {
        leader->recovery.rank_restarts += restarts[r];
        if (restarts[r] == atomic_load(&header->admitted[r]))
            continue;
        atomic_store(&header->must_drop_cache, 1);
        kvs_store_use_replace_rank(&header->store, &leader->identity.model, r,
                                   leader->segment.params.n_ranks);
        kvs_store_link_lose_rank(&leader->store, r, atomic_load(&header->admitted[r]), restarts[r]);
        atomic_store(&header->admitted[r], restarts[r]);
        kvs_reports_write_off(&leader->tickets, r);
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_recover(struct kvshm_leader *leader, uint64_t deadline_ns)
{
    const struct kvs_segment *segment = &leader->segment;
    uint32_t n_ranks = segment->params.n_ranks;
    uint32_t restarts[KVSHM_MAX_RANKS] = {0};

    if (!leader->recovery.is_running) {
        enum kvshm_status status = kvs_ranks_check_present(&leader->ranks);

        if (!status || !segment->params.recovery_ms)
            return status;
        begin(leader);
    }

    uint32_t recovery_generation = atomic_load(&segment->header->recovery_generation);
    while (!all_have_joined(segment, recovery_generation, restarts)) {
        const struct kvs_goal joined = {KVS_GOAL_JOINED, recovery_generation, .end_rank = n_ranks};
        enum kvshm_status status = kvs_ranks_wait(&leader->ranks, &joined, deadline_ns);

        if (status)
            return status;
        if (all_have_joined(segment, recovery_generation, restarts))
            break;
        /* A rank joined and then died. Begin again, so that we wait for its replacement to join. */
        begin(leader);
        recovery_generation = atomic_load(&segment->header->recovery_generation);
    }

    enum kvshm_status status = admit_ranks(leader, restarts);
    if (status)
        return status;
    /* All messages have been read, and all replies were to the earlier leader. */
    if (leader->recovery.has_adopted)
        kvs_erase_all_mail_and_replies(segment);
    atomic_store(&segment->header->recovery_generation, recovery_generation + 1);
    leader->recovery.is_running = false;
    kvs_ranks_note_recovery(&leader->ranks);
    kvs_ranks_wake(&leader->ranks);
    kvs_recover_settle(leader);
    return KVSHM_OK;
}

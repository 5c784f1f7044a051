/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's side of a recovery. shm/recovery.h has the protocol. */
#include "shm/recovery.h"
#include "workers/worker.h"

/* `recovery_generation` goes first: a leader that sees our number must not take the predecessor's
 * word for ours. */
void kvs_rejoin_replace(struct kvshm_worker *worker)
{
    struct kvs_rank *own = worker->own;

    if (atomic_load(&own->phase) == KVS_PHASE_ABSENT)
        return;
    worker->is_newcomer = true;
    atomic_store(&own->recovery_generation, 0);
    atomic_store(&own->capacity, 0);
    atomic_store(&own->comm_wish, 0);
    atomic_store(&own->comm_failure, 0);
    atomic_store(&own->declared_until_ns, 0);
    atomic_fetch_add(&own->restarts, 1);
    kvs_wakeup_signal(&own->leader_wakeup);
}

static bool has_new_leader(const struct kvshm_worker *worker)
{
    return atomic_load(&worker->segment.header->leader_restarts) != worker->leader_restarts;
}

static bool has_caught_up(const struct kvshm_worker *worker)
{
    const struct kvs_header *header = worker->segment.header;
    const struct kvs_transfers *transfers = &worker->transfers;

    return worker->done == atomic_load(&header->published) &&
           worker->mail.tail == atomic_load(&header->message_head) &&
           !kvs_transfers_are_moving(transfers) &&
           (!has_new_leader(worker) ||
            transfers->n_open + transfers->n_orphans <= KVSHM_MAX_TRANSFERS);
}

static bool is_admitted(const struct kvshm_worker *worker)
{
    return !kvs_recovery_is_replacement(worker->segment.header, worker->own, worker->info.rank);
}

static bool can_join(const struct kvshm_worker *worker, uint32_t recovery_generation)
{
    return kvs_recovery_is_running(recovery_generation) &&
           recovery_generation != worker->recovery_generation &&
           (worker->is_newcomer || has_caught_up(worker));
}

bool kvs_rejoin_is_due(const struct kvshm_worker *worker)
{
    return can_join(worker, atomic_load_explicit(&worker->segment.header->recovery_generation,
                                                 memory_order_acquire)) ||
           (worker->is_newcomer && is_admitted(worker));
}

static void join(struct kvshm_worker *worker, uint32_t recovery_generation)
{
    const struct kvs_header *header = worker->segment.header;
    struct kvs_rank *own = worker->own;
    uint64_t published = atomic_load(&header->published);
    uint64_t message_head = atomic_load(&header->message_head);
    uint32_t leader_restarts = atomic_load(&header->leader_restarts);

    /* The leader may have gone on, on the word of our predecessor. Those would be live counters. */
    if (atomic_load(&header->recovery_generation) != recovery_generation)
        return;
    if (leader_restarts != worker->leader_restarts)
        kvs_transfers_orphan(&worker->transfers);
    worker->recovery_generation = recovery_generation;
    worker->leader_restarts = leader_restarts;
    worker->is_fresh = true;
    worker->taken = worker->done = worker->transfers.started = published;
    worker->uploaded = 0;
    worker->mail.tail = message_head;
    worker->mail.n_replies = 0;
    worker->mail.reply_is_void = true;
    worker->mail.is_cut_short = worker->mail.received_bytes > 0;
    worker->mail.received_bytes = 0;

    atomic_store(&own->done, published);
    atomic_store(&own->message_tail, message_head);
    atomic_store(&own->answered, 0);
    atomic_store(&own->n_orphans, worker->transfers.n_orphans);
    kvs_worker_set_phase(worker, atomic_load(&own->phase));
    atomic_store(&own->recovery_generation, recovery_generation);
    kvs_wakeup_signal(&own->leader_wakeup);
}

void kvs_rejoin(struct kvshm_worker *worker)
{
    uint32_t recovery_generation =
        atomic_load_explicit(&worker->segment.header->recovery_generation, memory_order_acquire);

    /* In this order: once admitted it may owe steps, which only a newcomer can skip. */
    if (worker->is_newcomer && is_admitted(worker))
        worker->is_newcomer = false;
    if (can_join(worker, recovery_generation))
        join(worker, recovery_generation);
}

void kvs_rejoin_track_rows(struct kvshm_worker *worker, struct kvshm_step *step)
{
    if (worker->is_fresh) {
        step->is_fresh = 1;
        step->released = worker->abandoned;
        step->n_released = 0;
        for (uint32_t row = 0; row < worker->segment.shape.pool.max_seqs; row++)
            if (worker->rows[row].row == row)
                worker->abandoned[step->n_released++] = worker->rows[row];
        worker->is_fresh = false;
    }
    for (uint32_t i = 0; i < step->n_released; i++)
        worker->rows[step->released[i].row].row = KVSHM_NO_ROW;
    for (const struct kvshm_row_event *e = step->started; e < step->started + step->n_started; e++)
        worker->rows[e->row] =
            (struct kvshm_row_event){e->request_id, e->row, .parent_row = KVSHM_NO_ROW};
}

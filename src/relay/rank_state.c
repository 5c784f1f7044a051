/* SPDX-License-Identifier: Apache-2.0 */
#include "src/relay/rank_state.h"

#include <string.h>

#include "shm/model.h"

void kvs_rank_state_load_progress(struct kvs_rank_state *state, const struct kvs_rank *rank)
{
    state->done = atomic_load(&rank->done);
    state->message_tail = atomic_load(&rank->message_tail);
    state->answered = atomic_load(&rank->answered);
    state->n_reports = atomic_load(&rank->n_reports);
    state->capacity = atomic_load(&rank->capacity);
    state->recovery_generation = atomic_load(&rank->recovery_generation);
    state->n_orphans = atomic_load(&rank->n_orphans);
    state->step = atomic_load(&rank->step);
    state->phase_since_ns = atomic_load(&rank->phase_since_ns);
    state->worked_ns = atomic_load(&rank->worked_ns);
    state->mailed_ns = atomic_load(&rank->mailed_ns);
    state->declared_until_ns = atomic_load(&rank->declared_until_ns);
    state->declared_since_ns = atomic_load(&rank->declared_since_ns);
}

/* A text that the rank is writing may be torn here. The next load then finds it changed. */
void kvs_rank_state_load_outline(struct kvs_rank_state *state, const struct kvs_rank *rank)
{
    state->failed_step = atomic_load(&rank->failed_step);
    state->phase = atomic_load(&rank->phase);
    state->pid = atomic_load(&rank->pid);
    state->restarts = atomic_load(&rank->restarts);
    memcpy(state->declared, rank->declared, sizeof(state->declared));
    memcpy(state->failure, rank->failure, sizeof(state->failure));
    state->gpu_node = atomic_load(&rank->gpu_node);
    state->staging_node = atomic_load(&rank->staging_node);
    state->tier_node = atomic_load(&rank->tier_node);
    state->part_digest = atomic_load(&rank->part_digest);
    state->part_bytes = atomic_load(&rank->part_bytes);
    memcpy(state->cpus, rank->cpus, sizeof(state->cpus));
    memcpy(state->warning, rank->warning, sizeof(state->warning));
    kvs_model_read(&rank->model, &state->model);
    state->comm_request = atomic_load(&rank->comm_request);
    state->comm_failure = atomic_load(&rank->comm_failure);
    state->comm_round = atomic_load(&rank->comm_round);
    memcpy(state->comm_id, rank->comm_id, sizeof(state->comm_id));
}

#define HAS_MOVED(field) (atomic_load_explicit(&rank->field, memory_order_relaxed) != state->field)

bool kvs_rank_state_is_behind(const struct kvs_rank_state *state, const struct kvs_rank *rank)
{
    return HAS_MOVED(done) || HAS_MOVED(message_tail) || HAS_MOVED(answered) ||
           HAS_MOVED(n_reports) || HAS_MOVED(capacity) || HAS_MOVED(recovery_generation) ||
           HAS_MOVED(n_orphans);
}

static void store_text(char *to, const char *now, const char *was, size_t bytes)
{
    if (memcmp(now, was, bytes) != 0)
        memcpy(to, now, bytes);
}

/* Zero means "never", on any clock. */
static void store_time(_Atomic uint64_t *to, uint64_t now, uint64_t was, uint64_t skew_ns)
{
    if (now != was)
        atomic_store(to, now ? now + skew_ns : 0);
}

#define STORE_TEXT(field) store_text(rank->field, now->field, was->field, sizeof(rank->field))
#define STORE_TIME(field) store_time(&rank->field, now->field, was->field, skew_ns)
#define STORE(field)                                                                               \
    do {                                                                                           \
        if (now->field != was->field)                                                              \
            atomic_store(&rank->field, now->field);                                                \
    } while (0)

void kvs_rank_state_store(struct kvs_rank *rank, const struct kvs_rank_state *now,
                          const struct kvs_rank_state *was, uint64_t skew_ns)
{
    STORE_TEXT(comm_id);
    STORE(comm_round);
    STORE(comm_failure);
    STORE(comm_request);
    if (memcmp(now->model.id, was->model.id, sizeof(now->model.id)) != 0)
        kvs_model_write(&rank->model, &now->model);
    STORE_TEXT(warning);
    STORE_TEXT(cpus);
    STORE(part_bytes);
    STORE(part_digest);
    STORE(tier_node);
    STORE(staging_node);
    STORE(gpu_node);
    STORE_TEXT(failure);
    STORE_TEXT(declared);
    STORE(restarts);
    STORE(pid);
    STORE(phase);
    STORE(failed_step);

    STORE_TIME(declared_since_ns);
    STORE_TIME(declared_until_ns);
    STORE_TIME(mailed_ns);
    STORE_TIME(worked_ns);
    STORE_TIME(phase_since_ns);
    STORE(step);
    STORE(n_orphans);
    STORE(recovery_generation);
    STORE(capacity);
    STORE(n_reports);
    STORE(answered);
    STORE(message_tail);
    STORE(done);
}

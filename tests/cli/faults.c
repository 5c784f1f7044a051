/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Linked into a copy of the command, to plant the fault that $KVSHM_FAULT names in a replay,
 * once and behind the library's back. It shows that the reference worker can fail.
 */
#include <stdlib.h>

#include <kvshm/sched.h>

#include "src/leader/leader.h"

enum kvshm_status __real_kvshm_step_publish(struct kvshm_leader *, const void *, size_t);
enum kvshm_status __real_kvshm_worker_done(struct kvshm_worker *, const void *, size_t, uint32_t);

static int32_t *row_of(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    return kvs_table_row(&leader->cache.tables[0], entry->row);
}

/* The first two blocks of a hit change places: right KV, of the wrong prefix. */
static bool wrong_hit(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    int32_t *row = row_of(leader, entry);
    int32_t first = row[0];

    if (!(entry->flags & KVSHM_ENTRY_STARTS) || entry->computed_tokens < 32)
        return false;
    row[0] = row[1];
    row[1] = first;
    return true;
}

/* A block in the middle of a running sequence goes back to the pool, and is taken next. */
static bool early_reuse(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    struct kvs_pool *pool = &leader->cache.pool;

    if (!(entry->flags & KVSHM_ENTRY_PENDING))
        return false;

    const int32_t *block = &row_of(leader, entry)[entry->computed_tokens / 16 - 2];
    if (pool->blocks[*block].refs != 1)
        return false;
    kvs_pool_drop_keys(pool, *block, 0);
    kvs_pool_release(pool, block, 1);
    return true;
}

/* A row passes to a new sequence, and the ranks are told only of its last cell. */
static bool stale_row(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    struct kvs_row *row = &leader->cache.tables[0].rows[entry->row];

    if (!(entry->flags & KVSHM_ENTRY_STARTS) || !leader->seqs.rows.n_released ||
        leader->seqs.rows.released[0].row != entry->row)
        return false;
    row->dirty.start = row->dirty.end - 1;
    return true;
}

/* A hold that nobody will give up. */
static bool leak(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    kvs_pool_hold(&leader->cache.pool, row_of(leader, entry), 1);
    return true;
}

/* A window or a chunk lets go of its oldest block while that is still read. */
static bool early_trim(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    uint32_t first = leader->cache.tables[0].rows[entry->row].first;

    if (!(entry->flags & KVSHM_ENTRY_PENDING) || !first || entry->computed_tokens % 16 != 8 ||
        entry->computed_tokens / 16 == first)
        return false;
    kvs_pool_release(&leader->cache.pool, row_of(leader, entry) + first, 1);
    kvs_table_trim(&leader->cache.tables[0], entry->row, first + 1);
    return true;
}

/* A hit resumes from the state of another position of the same prompt. */
static bool wrong_state(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    const struct kvs_seq *seq = kvs_seq_record(
        &leader->seqs, leader->steps.plan->seqs[entry - leader->steps.plan->entries]);

    if (!(entry->flags & KVSHM_ENTRY_STARTS))
        return false;
    for (uint32_t cell = 0; cell + 1 < entry->computed_tokens / 16; cell++) {
        uint32_t earlier = kvs_pool_find(&leader->cache.pool, &seq->keys[cell], 0);

        if (earlier) {
            kvs_pool_hold(&leader->cache.pool, &(int32_t){(int32_t)earlier}, 1);
            row_of(leader, entry)[entry->computed_tokens / 16 - 1] = (int32_t)earlier;
            return true;
        }
    }
    return false;
}

/* The ranks are not told of a hit's copies. */
static bool no_copy(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    struct kvshm_batch *plan = &leader->steps.plan->view;

    if (!(entry->flags & KVSHM_ENTRY_STARTS) || !plan->n_copies ||
        plan->copies[plan->n_copies - 1].row != entry->row)
        return false;
    plan->n_copies--;
    return true;
}

/* Nor ever of blocks to clear. */
static bool no_clear(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    (void)entry;
    leader->steps.plan->view.n_clears = 0;
    return false;
}

/* Nor that an entry has a checkpoint, whose block is cached all the same. */
static bool no_checkpoint(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    leader->steps.plan->entries[entry - leader->steps.plan->entries].flags &=
        ~KVSHM_ENTRY_CHECKPOINT;
    return false;
}

/* A sequence's circular buffer is exchanged for an empty block in the middle of a run. */
static bool lost_buffer(struct kvshm_leader *leader, const struct kvshm_entry *entry)
{
    int32_t id;

    if (!(entry->flags & KVSHM_ENTRY_PENDING) || entry->computed_tokens % 4 != 2 ||
        kvs_pool_take(&leader->cache.pool, 1, &id))
        return false;
    kvs_table_set(&leader->cache.tables[0], entry->row, 0, id);
    return true;
}

enum kvshm_status __real_kvshm_sched_submit(struct kvshm_sched *, const struct kvshm_request_opts *,
                                            kvshm_seq *);

/* The keys of all requests name the same encoder input. */
enum kvshm_status __wrap_kvshm_sched_submit(struct kvshm_sched *sched,
                                            const struct kvshm_request_opts *opts, kvshm_seq *seq)
{
    static const struct kvshm_key_opts same = {sizeof(same), .encoder_id = "same"};
    struct kvshm_request_opts planted = *opts;
    const char *wanted = getenv("KVSHM_FAULT");

    if (wanted && strcmp(wanted, "one-encoder") == 0)
        planted.keys = &same;
    return __real_kvshm_sched_submit(sched, &planted, seq);
}

enum kvshm_status __wrap_kvshm_step_publish(struct kvshm_leader *leader, const void *payload,
                                            size_t bytes)
{
    static const struct {
        const char *name;
        bool (*plant)(struct kvshm_leader *leader, const struct kvshm_entry *entry);
    } faults[] = {{"wrong-hit", wrong_hit},
                  {"early-reuse", early_reuse},
                  {"stale-row", stale_row},
                  {"leak", leak},
                  {"early-trim", early_trim},
                  {"wrong-state", wrong_state},
                  {"no-copy", no_copy},
                  {"no-clear", no_clear},
                  {"no-checkpoint", no_checkpoint},
                  {"lost-buffer", lost_buffer}};
    static bool planted;
    const char *wanted = getenv("KVSHM_FAULT");

    for (size_t f = 0; wanted && f < KVS_COUNT(faults); f++)
        for (uint32_t i = 0; !planted && i < leader->steps.plan->view.n_entries; i++)
            planted = strcmp(wanted, faults[f].name) == 0 &&
                      faults[f].plant(leader, &leader->steps.plan->entries[i]);
    return __real_kvshm_step_publish(leader, payload, bytes);
}

/* Rank 1 samples another token than the others in the first step. */
enum kvshm_status __wrap_kvshm_worker_done(struct kvshm_worker *worker, void *reply, size_t bytes,
                                           uint32_t timeout_ms)
{
    static bool planted;
    const char *wanted = getenv("KVSHM_FAULT");

    if (!planted && wanted && strcmp(wanted, "discord") == 0 && kvshm_worker_get(worker)->rank == 1)
        ((char *)reply)[bytes - 1] ^= 1;
    planted = true;
    return __real_kvshm_worker_done(worker, reply, bytes, timeout_ms);
}

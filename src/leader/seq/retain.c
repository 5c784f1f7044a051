/* SPDX-License-Identifier: Apache-2.0 */
/* Keeping a sequence's cached blocks for longer, or giving them up at once. */
#include <stdlib.h>

#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/cache/pool/retention.h"
#include "src/leader/leader.h"

enum {
    DEFAULT_EXPIRY_MS = 300000
};

void kvs_leader_expire_retention(struct kvshm_leader *leader)
{
    uint32_t now_tick = (uint32_t)(kvs_now_ns() / KVS_TICK_NS);

    if (now_tick > leader->cache.pool.retention->now_tick) {
        KVS_CHANGING(leader);
        kvs_retention_expire(&leader->cache.pool, now_tick);
    }
}

/* Those of any group with a key of a prefix that ends behind first_token and up to end_token. */
static enum kvshm_status find_blocks(struct kvshm_leader *leader, struct kvs_seq *seq,
                                     uint32_t first_token, uint64_t end_token, int32_t **ids,
                                     uint32_t *n)
{
    const struct kvs_config *config = &leader->cache.config;
    uint32_t end = (uint32_t)kvs_min64(seq->info.n_keys, end_token / config->hash_tokens);
    uint32_t first = first_token / config->hash_tokens;
    int32_t last[KVSHM_MAX_GROUPS] = {0}; /* a block can have several of the keys */

    *n = 0;
    *ids = reallocarray(NULL, 1 + (size_t)kvs_excess(end, first) * config->n_groups, sizeof(**ids));
    if (!*ids)
        return KVS_FAIL_SEQ(KVSHM_NO_MEMORY, seq, "%s", "out of memory");
    kvs_seq_lookup(leader, seq);       /* which brings its keys to the present model */
    if (kvs_seq_is_stale(leader, seq)) /* nobody can hit its blocks */
        return KVSHM_OK;
    for (uint32_t i = first; i < end; i++) {
        for (uint32_t g = 0; g < config->n_groups; g++) {
            int32_t id = (int32_t)kvs_pool_find(&leader->cache.pool, &seq->keys[i], g);

            if (id != KVSHM_NULL_BLOCK && id != last[g])
                last[g] = (*ids)[(*n)++] = id;
        }
    }
    return KVSHM_OK;
}

/*
 * A key of the open plan or of a step in flight could yet be taken back, with its block. And a
 * block with only a tail may be one that its sequence goes on writing.
 */
static uint32_t keep_finished(const struct kvshm_leader *leader, int32_t *ids, uint32_t n)
{
    const struct kvs_pool *pool = &leader->cache.pool;
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < n; i++) {
        uint32_t id = (uint32_t)ids[i];

        if (kvs_pool_last_step(pool, id) <= leader->committed &&
            ((pool->blocks[id].state & KVS_BLOCK_KEYED) || pool->blocks[id].refs == pool->pins[id]))
            ids[n_kept++] = ids[i];
    }
    return n_kept;
}

static enum kvshm_status claim(struct kvshm_leader *leader, const int32_t *ids, uint32_t n,
                               const struct kvshm_retain_opts *opts)
{
    uint64_t until_ns = kvs_deadline_ns(kvs_or_default(opts->expiry_ms, DEFAULT_EXPIRY_MS));
    bool pins = opts->flags & KVSHM_RETAIN_PIN;

    return kvs_retention_extend(
        &leader->cache.pool, ids, n, pins ? KVS_PIN_LEVEL : kvs_or_default(opts->level, 1),
        pins && !opts->expiry_ms ? KVS_NEVER : (uint32_t)(until_ns / KVS_TICK_NS + 1),
        leader->cache.config.max_pinned_blocks);
}

static enum kvshm_status read_opts(struct kvshm_retain_opts *opts,
                                   const struct kvshm_retain_opts *given)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_retain_opts");

    if (!status)
        status =
            kvs_opts_flags(opts->flags, KVSHM_RETAIN_PIN | KVSHM_RETAIN_END, "kvshm_retain_opts");
    if (!status && opts->flags == (KVSHM_RETAIN_PIN | KVSHM_RETAIN_END))
        return KVS_FAIL(KVSHM_INVALID,
                        "KVSHM_RETAIN_END takes no KVSHM_RETAIN_PIN: it ends all claims");
    return status
               ? status
               : kvs_opts_ranges(&(struct kvs_range){"level", opts->level, 0, KVSHM_MAX_LEVEL}, 1);
}

enum kvshm_status kvshm_seq_retain(struct kvshm_leader *leader, kvshm_seq seq,
                                   const struct kvshm_retain_opts *opts, uint32_t *n_blocks)
{
    KVS_CHANGING(leader);
    struct kvshm_retain_opts own;
    struct kvs_seq *record;
    int32_t *ids;
    uint32_t n;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (!status)
        status = read_opts(&own, opts);
    if (!status)
        status = find_blocks(leader, record, own.first_token,
                             (uint64_t)own.first_token + kvs_or_default(own.n_tokens, UINT32_MAX),
                             &ids, &n);
    if (status)
        return status;

    struct kvs_pool *pool = &leader->cache.pool;
    if (pool->retention)
        kvs_leader_expire_retention(leader);
    if (own.flags & KVSHM_RETAIN_END) {
        for (uint32_t i = n; i--;)
            kvs_retention_end(pool, (uint32_t)ids[i]);
    } else {
        n = keep_finished(leader, ids, n);
        status = claim(leader, ids, n, &own);
    }
    free(ids);
    if (status)
        return KVS_FAIL_SEQ(status, record, "%s", kvshm_last_error());
    if (n_blocks)
        *n_blocks = n;
    return KVSHM_OK;
}

/* Empty each block that has the key and that nobody holds, and return their count. */
static uint32_t forget_key(struct kvs_pool *pool, const struct kvs_key *key, uint32_t group)
{
    uint32_t record = kvs_index_find(&pool->index, key, group);
    uint32_t newest = kvs_index_newest_duplicate(&pool->index, record);
    uint32_t n = 0;

    while (record && !kvs_pool_is_stale(pool, record)) {
        uint32_t next = record == newest ? 0 : pool->index.duplicates[record].next;
        uint32_t block = record < pool->n_blocks ? record : pool->blocks[record].owner;

        kvs_retention_end(pool, block);
        if (!pool->blocks[block].refs) {
            kvs_pool_drop_keys(pool, block, 0);
            kvs_pool_requeue(pool, block);
            n++;
        }
        record = next;
    }
    return n;
}

enum kvshm_status kvshm_seq_forget(struct kvshm_leader *leader, kvshm_seq seq, uint32_t first_token,
                                   uint32_t *n_blocks)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    uint32_t n = 0;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (record->info.state == KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_BUSY, record, "%s",
                            "it still holds its blocks: preempt it first");
    if (record->info.state == KVSHM_SEQ_DRAINING) {
        kvs_set_error("its blocks are still in use");
        return kvs_plan_fail_wait(leader, record, record->last_step);
    }

    const struct kvs_config *config = &leader->cache.config;
    kvs_seq_lookup(leader, record); /* which brings its keys to the present model */
    for (uint32_t i = first_token / config->hash_tokens; i < record->info.n_keys; i++)
        for (uint32_t g = 0; g < config->n_groups; g++)
            n += forget_key(&leader->cache.pool, &record->keys[i], g);
    if (n_blocks)
        *n_blocks = n;
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A block comes free only with its last hold, and one that the admission hits not at all. So this
 * drops the victims' holds for a moment, and counts. A successor derives all holds afresh, so a
 * death in between does no harm.
 */
#include "src/leader/seq/victims.h"

#include "src/leader/seq/rows.h"

/* The nth victim, from 0, if it has a row to give up. */
static struct kvs_seq *victim_at(const struct kvs_seqs *seqs, struct kvs_candidates candidates,
                                 uint32_t nth)
{
    struct kvs_seq *seq;

    if (kvs_seq_find(seqs, candidates.handles[candidates.n - 1 - nth], &seq) ||
        seq->info.state != KVSHM_SEQ_RUNNING)
        return NULL;
    return seq;
}

enum kvshm_status kvs_seqs_count_victims(struct kvs_seqs *seqs,
                                         const struct kvs_alloc_request *request,
                                         struct kvs_candidates candidates, uint32_t *n_victims)
{
    struct kvs_cache *cache = seqs->cache;
    uint32_t n_running = kvs_seqs_used_rows(seqs) - seqs->rows.n_draining;
    uint64_t n_free = kvs_pool_free_blocks(kvs_cache_pool(cache)) + seqs->rows.draining_blocks;
    uint64_t needed;
    uint32_t n = 0;
    enum kvshm_status status = kvs_cache_measure(cache, request, &needed);

    if (status)
        return status;
    kvs_cache_pretend_hit(cache, request, +1);
    while (n < candidates.n && (n_free < needed || n_running == cache->config.n_rows)) {
        struct kvs_seq *victim = victim_at(seqs, candidates, n++);

        if (!victim || victim->is_victim) /* a handle may be listed twice */
            continue;
        victim->is_victim = true;
        n_free += kvs_cache_pretend_row(cache, victim->row_state.row, -1) + victim->reserved_blocks;
        if (!--n_running) /* the watermark protects only running sequences */
            n_free += cache->config.watermark_blocks;
    }
    for (uint32_t i = 0; i < n; i++) {
        struct kvs_seq *victim = victim_at(seqs, candidates, i);

        if (victim && victim->is_victim) {
            kvs_cache_pretend_row(cache, victim->row_state.row, +1);
            victim->is_victim = false;
        }
    }
    kvs_cache_pretend_hit(cache, request, -1);

    if (n_running == cache->config.n_rows)
        return KVS_FAIL(KVSHM_NO_ROOM, "all %u rows are in use, and none by a candidate",
                        n_running);
    if (n_free < needed)
        return KVS_FAIL(KVSHM_NO_ROOM,
                        "needs %" PRIu64 " blocks, and without the %u candidates %" PRIu64
                        " would be free",
                        needed, candidates.n, n_free);
    *n_victims = n;
    return KVSHM_OK;
}

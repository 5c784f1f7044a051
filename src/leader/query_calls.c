/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that describe or check a leader as a whole. */
#include <stdlib.h>

#include "src/leader/leader.h"
#include "src/leader/seq/expiry.h"
#include "src/leader/seq/row_audit.h"
#include "src/leader/seq/rows.h"
#include "src/store/index/tier_audit.h"

const char *kvshm_leader_name(const struct kvshm_leader *leader)
{
    return leader ? leader->segment.name.text : NULL;
}

const struct kvshm_pool_info *kvshm_leader_pool(const struct kvshm_leader *leader)
{
    return kvs_leader_check(leader) ? NULL : &leader->segment.shape.pool;
}

static void count_pool(const struct kvshm_leader *leader, struct kvshm_stats *stats)
{
    const struct kvs_totals *totals = &leader->segment.header->totals;

    kvs_cache_count_blocks(&leader->cache, stats);
    stats->published = leader->steps.timeline.published;
    stats->committed = leader->steps.timeline.committed;
    stats->used_rows = kvs_seqs_used_rows(&leader->seqs);
    stats->missing_blocks = leader->steps.missing_blocks;
    stats->untold_events = (uint64_t)leader->seqs.rows.n_released + leader->seqs.rows.n_untold;
    stats->open_transfers = kvs_tickets_count(&leader->tickets);
    stats->waits_for_store = leader->store.has_deferred;
    stats->loaded_tokens = atomic_load_explicit(&totals->loaded_tokens, memory_order_relaxed);
    stats->saved_blocks = atomic_load_explicit(&totals->saved_blocks, memory_order_relaxed);
}

const struct kvshm_stats *kvshm_leader_stats(struct kvshm_leader *leader)
{
    if (!leader)
        return NULL;

    /* These two are due as time passes, and an idle leader may make no other call. */
    kvs_mail_erase(&leader->mail);
    kvs_expire_retention(&leader->cache, &leader->changes);

    struct kvshm_stats *stats = &leader->stats;
    stats->wait_step = leader->steps.wait_step;
    stats->epoch = leader->identity.model.epoch;
    stats->leader_restarts = leader->recovery.leader_restarts;
    stats->rank_restarts = leader->recovery.rank_restarts;
    stats->n_ranks = leader->ranks.n_ranks;
    stats->blamed_rank = leader->ranks.blamed;
    stats->warning = leader->segment.placer.warning;
    stats->store_trouble = leader->segment.header->store.trouble;
    stats->model_id = leader->identity.model.id;
    if (kvs_leader_has_pool(leader))
        count_pool(leader, stats);
    return stats;
}

static enum kvshm_status audit_pins(const struct kvshm_leader *leader,
                                    const struct kvs_open_ops *open)
{
    uint32_t *pins = calloc(leader->cache.config.n_blocks, sizeof(*pins));

    if (!pins)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit the pins");
    kvs_tickets_count_pins(&leader->tickets, pins);
    kvs_backlog_count_pins(&leader->store.backlog, &leader->store.channel, pins);

    enum kvshm_status status = kvs_cache_audit_pins(&leader->cache, open, pins);
    free(pins);
    return status;
}

enum kvshm_status kvshm_leader_audit(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    const struct kvs_open_ops open = kvs_steps_open_ops(&leader->steps);
    status = kvs_cache_audit(&leader->cache, NULL);
    if (!status)
        status = audit_pins(leader, &open);
    if (!status)
        status = kvs_tier_audit(&leader->store.private_tier);
    return status ? status : kvs_seqs_audit(&leader->seqs, &open);
}

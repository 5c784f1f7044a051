/* SPDX-License-Identifier: Apache-2.0 */
/* The sequences against the cache: every row has one owner, and holds what its owner believes. */
#include "src/cache/audit.h"

#include <stdlib.h>

#include "src/cache/pool/retention.h"
#include "src/leader/leader.h"

/* Whether a block that the sequence has yet to write can be seen by nobody else. */
static bool is_private(const struct kvshm_leader *leader, const struct kvs_group *group, int32_t id)
{
    const struct kvs_block *block = &leader->cache.pool_of[group->id]->blocks[id];
    uint32_t n_holds = 1;

    for (uint64_t step = leader->committed + 1; step <= leader->published + 1; step++) {
        const struct kvs_block_ops *ops =
            &leader->batches[kvs_leader_batch_index(leader, step)].ops;

        for (uint32_t i = 0; i < ops->n_copies; i++)
            n_holds += ops->copies[i].group == group->id && ops->pinned[i] == id;
    }
    return !(block->state & KVS_BLOCK_KEYED) && block->refs == n_holds;
}

/* Some kinds leave blocks without keys, and a fork may share blocks that have none yet. */
static bool has_right_key(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                          const struct kvs_group *group, uint32_t cell)
{
    const struct kvs_table *table = &leader->cache.tables[group->id];
    const struct kvs_block *block =
        &leader->cache.pool_of[group->id]->blocks[kvs_table_row(table, seq->row_state.row)[cell]];

    if (!(block->state & KVS_BLOCK_KEYED))
        return cell >= table->rows[seq->row_state.row].keyed || !group->kind->keeps_all ||
               seq->parent || kvs_seq_is_stale(leader, seq);
    if ((cell + 1) * group->keys_per_block > seq->info.n_keys)
        return seq->parent;
    return block->group == group->id &&
           kvs_key_equal(&block->key, kvs_group_key(group, seq->keys, cell));
}

static enum kvshm_status audit_row(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                   const struct kvs_group *group)
{
    const struct kvs_table *table = &leader->cache.tables[group->id];
    const struct kvs_row *row = &table->rows[seq->row_state.row];
    const int32_t *ids = kvs_table_row(table, seq->row_state.row);
    uint32_t planned = seq->info.planned_tokens;
    const struct kvs_cells needed =
        kvs_group_cells(group, &(struct kvs_reach){planned, planned, planned, seq->encoder_tokens});
    uint32_t first_unwritten =
        group->kind->content == KVSHM_CONTENT_ENCODER ? row->length : planned / group->block_tokens;

    if (needed.end > row->length)
        return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq, "%u blocks of group %u cannot hold its %u tokens",
                            row->length, group->id, planned);

    for (uint32_t cell = row->first; cell < row->length; cell++)
        if ((group->kind->keeps_all && ids[cell] == KVSHM_NULL_BLOCK) ||
            (cell < first_unwritten ? !has_right_key(leader, seq, group, cell)
                                    : !is_private(leader, group, ids[cell])))
            return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq,
                                "block %d, cell %u of group %u, has the wrong key or is shared",
                                ids[cell], cell, group->id);
    return KVSHM_OK;
}

static enum kvshm_status claim_row(bool *claimed, uint32_t row)
{
    if (claimed[row])
        return KVS_FAIL(KVSHM_CORRUPT, "row %u has two owners", row);
    claimed[row] = true;
    return KVSHM_OK;
}

static enum kvshm_status audit_seq(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                   bool *claimed)
{
    const struct kvs_config *config = &leader->cache.config;
    enum kvshm_status status = claim_row(claimed, seq->row_state.row);

    for (uint32_t g = 0; !status && g < config->n_groups; g++)
        status = audit_row(leader, seq, &config->groups[g]);
    if (!status && leader->cache.owners[seq->row_state.row].state != seq->info.state)
        return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq, "row %u shows another state", seq->row_state.row);
    if (!status && seq->info.state == KVSHM_SEQ_DRAINING && seq->last_step <= leader->committed)
        return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq, "it still waits for step %" PRIu64, seq->last_step);
    return status;
}

static enum kvshm_status audit_owners(const struct kvshm_leader *leader, bool *claimed)
{
    uint32_t n_owned = 0;
    uint32_t n_draining = 0;
    uint64_t draining_blocks = 0;

    for (uint32_t i = 0; i < leader->n_free_rows; i++) {
        uint32_t row = leader->free_rows[i];

        if (claim_row(claimed, row) || kvs_cache_held_blocks(&leader->cache, row))
            return KVS_FAIL(KVSHM_CORRUPT, "row %u is free twice, or holds blocks", row);
    }
    for (uint32_t i = 0; i < leader->n_seqs; i++) {
        const struct kvs_seq *seq = &leader->seqs[i];

        if (seq->info.state == KVSHM_SEQ_WAITING)
            continue;
        if (audit_seq(leader, seq, claimed))
            return KVSHM_CORRUPT;
        n_owned++;
        if (seq->info.state == KVSHM_SEQ_DRAINING) {
            n_draining++;
            draining_blocks += kvs_cache_held_blocks(&leader->cache, seq->row_state.row);
        }
    }
    if (n_owned + leader->n_free_rows != leader->cache.config.n_rows ||
        n_draining != leader->n_draining || draining_blocks != leader->draining_blocks)
        return KVS_FAIL(KVSHM_CORRUPT, "the counts of free rows or draining sequences are wrong");
    return KVSHM_OK;
}

static enum kvshm_status audit_pins(const struct kvshm_leader *leader)
{
    const struct kvs_pool *pool = &leader->cache.pool;
    uint32_t *pins = calloc(pool->n_blocks, sizeof(*pins));
    enum kvshm_status status = KVSHM_OK;

    if (!pins)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit the pins");
    kvs_tickets_count_holds(leader, pins);
    for (uint32_t id = 1; pool->retention && id < pool->n_blocks; id++)
        pins[id] += pool->retention->entries[id].level == KVS_PIN_LEVEL;
    for (uint64_t step = leader->committed + 1; step <= leader->published + 1; step++) {
        const struct kvs_block_ops *ops =
            &leader->batches[kvs_leader_batch_index(leader, step)].ops;

        for (uint32_t i = 0; i < ops->n_copies; i++)
            if (leader->cache.pool_of[ops->copies[i].group] == pool)
                pins[ops->pinned[i]]++;
    }
    for (uint32_t id = 1; !status && id < pool->n_blocks; id++)
        if (pins[id] != pool->pins[id])
            status =
                KVS_FAIL(KVSHM_CORRUPT, "block %u counts %u pins, but copies and transfers have %u",
                         id, pool->pins[id], pins[id]);
    free(pins);
    return status;
}

enum kvshm_status kvshm_leader_audit(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_cache_audit(&leader->cache, NULL);
    if (!status)
        status = kvs_pool_audit_lanes(&leader->cache.pool);
    if (!status)
        status = audit_pins(leader);
    if (!status && leader->tickets.host_tier)
        status = kvs_host_tier_audit(leader->tickets.host_tier);
    if (status)
        return status;

    bool *claimed = calloc(leader->cache.config.n_rows, sizeof(*claimed));
    if (!claimed)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit the rows");
    status = audit_owners(leader, claimed);
    free(claimed);
    return status;
}

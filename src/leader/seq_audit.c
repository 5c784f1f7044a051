/* SPDX-License-Identifier: Apache-2.0 */
/* The sequences against the cache: every row has one owner, and holds what its owner believes. */
#include "src/cache/audit.h"

#include <stdlib.h>

#include "src/leader/leader.h"

static enum kvshm_status audit_row(const struct kvs_cache *cache, const struct kvs_seq *seq,
                                   const struct kvs_group *group)
{
    const struct kvs_table *table = &cache->tables[group->id];
    const int32_t *ids = kvs_table_row(table, seq->hold.row);
    uint32_t length = table->rows[seq->hold.row].length;

    if (length * group->block_tokens < seq->hold.room_tokens ||
        seq->hold.room_tokens < seq->info.planned_tokens)
        return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq, "%u blocks of group %u cannot hold its %u tokens",
                            length, group->id, seq->info.planned_tokens);

    for (uint32_t i = 0; i < length; i++) {
        const struct kvs_block *block = &cache->pool.blocks[ids[i]];
        bool keyed = block->state & KVS_BLOCK_KEYED;
        bool sound;

        if (i < seq->hold.keyed_tokens / group->block_tokens)
            sound = keyed && block->group == group->id &&
                    kvs_key_equal(&block->key, kvs_group_key(group, seq->keys, i));
        else /* it will be written, so nobody else may see it */
            sound = !keyed && block->refs == 1;
        if (!sound)
            return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq,
                                "block %d, cell %u of group %u, has the wrong key or is shared",
                                ids[i], i, group->id);
    }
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
    enum kvshm_status status = claim_row(claimed, seq->hold.row);

    for (uint32_t g = 0; !status && g < config->n_groups; g++)
        status = audit_row(&leader->cache, seq, &config->groups[g]);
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
        const struct kvs_hold hold = {.row = leader->free_rows[i]};

        if (claim_row(claimed, hold.row) || kvs_cache_held_blocks(&leader->cache, &hold))
            return KVS_FAIL(KVSHM_CORRUPT, "row %u is free twice, or holds blocks", hold.row);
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
            draining_blocks += kvs_cache_held_blocks(&leader->cache, &seq->hold);
        }
    }
    if (n_owned + leader->n_free_rows != leader->cache.config.n_rows ||
        n_draining != leader->n_draining || draining_blocks != leader->draining_blocks)
        return KVS_FAIL(KVSHM_CORRUPT, "the counts of free rows or draining sequences are wrong");
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_audit(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_cache_audit(&leader->cache);
    if (status)
        return status;

    bool *claimed = calloc(leader->cache.config.n_rows, sizeof(*claimed));
    if (!claimed)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit the rows");
    status = audit_owners(leader, claimed);
    free(claimed);
    return status;
}

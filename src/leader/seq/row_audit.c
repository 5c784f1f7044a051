/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/row_audit.h"

#include <stdlib.h>

static enum kvshm_status mark_row(bool *seen, uint32_t row)
{
    if (seen[row])
        return KVS_FAIL(KVSHM_CORRUPT, "row %u has two owners", row);
    seen[row] = true;
    return KVSHM_OK;
}

static enum kvshm_status audit_seq(const struct kvs_seqs *seqs, const struct kvs_open_ops *open,
                                   const struct kvs_seq *seq)
{
    const struct kvs_expected_row expected = {
        .row = seq->row_state.row,
        .state = seq->info.state,
        .keys = seq->keys,
        .n_keys = seq->info.n_keys,
        .planned_tokens = seq->info.planned_tokens,
        .encoder_tokens = seq->encoder_tokens,
        .is_fork = seq->parent,
        .is_stale = kvs_seq_is_stale(seqs, seq),
        .is_loading = seq->info.load == KVSHM_LOAD_OPEN,
    };

    if (kvs_cache_audit_row(seqs->cache, open, &expected))
        return KVS_BLAME_SEQ(KVSHM_CORRUPT, seq);
    if (seq->info.state == KVSHM_SEQ_DRAINING && !kvs_seq_is_busy(seqs, seq))
        return KVS_FAIL_SEQ(KVSHM_CORRUPT, seq, "it still waits for step %" PRIu64, seq->last_step);
    return KVSHM_OK;
}

static enum kvshm_status audit_owners(const struct kvs_seqs *seqs, const struct kvs_open_ops *open,
                                      bool *seen)
{
    const struct kvs_rows *rows = &seqs->rows;
    uint32_t n_owned = 0;
    uint32_t n_draining = 0;
    uint64_t draining_blocks = 0;

    for (uint32_t i = 0; i < rows->n_free; i++)
        if (mark_row(seen, rows->free[i]) || kvs_cache_held_blocks(seqs->cache, rows->free[i]))
            return KVS_FAIL(KVSHM_CORRUPT, "row %u is free twice, or holds blocks", rows->free[i]);
    for (uint32_t i = 0; i < seqs->n_records; i++) {
        const struct kvs_seq *seq = &seqs->records[i];

        if (seq->info.state == KVSHM_SEQ_WAITING)
            continue;
        if (mark_row(seen, seq->row_state.row) || audit_seq(seqs, open, seq))
            return KVSHM_CORRUPT;
        n_owned++;
        if (seq->info.state == KVSHM_SEQ_DRAINING) {
            n_draining++;
            draining_blocks += kvs_cache_held_blocks(seqs->cache, seq->row_state.row);
        }
    }
    if (n_owned + rows->n_free != seqs->cache->config.n_rows || n_draining != rows->n_draining ||
        draining_blocks != rows->draining_blocks)
        return KVS_FAIL(KVSHM_CORRUPT, "the counts of free rows or draining sequences are wrong");
    return KVSHM_OK;
}

enum kvshm_status kvs_seqs_audit(const struct kvs_seqs *seqs, const struct kvs_open_ops *open)
{
    bool *seen = calloc(seqs->cache->config.n_rows, sizeof(*seen));

    if (!seen)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit the rows");

    enum kvshm_status status = audit_owners(seqs, open, seen);
    free(seen);
    return status;
}

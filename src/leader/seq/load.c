/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/load.h"

#include "src/leader/seq/keys.h"
#include "src/leader/seq/rows.h"

void kvs_seq_open_load(struct kvs_seq *seq, struct kvs_load load)
{
    seq->info.load = load.is_own ? KVSHM_LOAD_NONE : KVSHM_LOAD_OPEN;
    seq->row_state.room_tokens = 0; /* its next entry must allocate, to lower its reservation */
    seq->load.is_async = load.is_async;
    seq->has_own_load = load.is_own;
    seq->load.counts_as_hit = !seq->was_counted;
    seq->load.local_tokens = load.local_tokens;
    seq->load.n_tokens = load.n_tokens;
}

void kvs_seq_end_load(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens)
{
    seq->load.ticket = 0;
    seq->load.valid_tokens = valid_tokens;
    if (!kvs_seq_is_busy(seqs, seq))
        kvs_seq_settle_load(seqs, seq);
}

/* Cut it back to the whole blocks of valid_tokens. Returns that length, or zero if it cannot. */
static uint32_t roll_back(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens)
{
    const struct kvs_config *config = &seqs->cache->config;
    uint32_t valid = kvs_round_down(valid_tokens, config->common_tokens);
    bool can_roll_back = valid && !config->has_state && seq->info.state == KVSHM_SEQ_RUNNING;

    valid = can_roll_back ? kvs_cache_roll_back(seqs->cache, &seq->row_state, valid) : 0;
    seq->info.committed_tokens = seq->info.planned_tokens = valid;
    return valid;
}

/* Count the load, and cache what it has brought. */
static void go_on_from(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens)
{
    uint32_t n_loaded = kvs_excess(valid_tokens, seq->load.local_tokens);

    kvs_total_add(&seqs->totals->loaded_tokens, n_loaded);
    kvs_seq_count_hit(seqs, seq, seq->load.counts_as_hit ? n_loaded : 0);
    kvs_cache_set_owner_hit(seqs->cache, seq->row_state.row, valid_tokens);
    kvs_seq_key_committed(seqs, seq);
}

bool kvs_seq_settle_load(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (seq->load.ticket && seq->load.is_async)
        return true;

    /* A synchronous load that outlasts its step has failed, and may still be writing its blocks. */
    uint32_t valid = seq->load.ticket ? 0 : kvs_max(seq->load.valid_tokens, seq->load.local_tokens);
    bool is_whole = valid >= seq->load.n_tokens;
    valid = is_whole ? seq->load.n_tokens : roll_back(seqs, seq, valid);
    seq->info.load = is_whole ? KVSHM_LOAD_NONE : KVSHM_LOAD_SHORT;
    if (valid)
        go_on_from(seqs, seq, valid);
    else if (seq->info.state == KVSHM_SEQ_RUNNING)
        kvs_seq_stop(seqs, seq);
    return is_whole;
}

void kvs_seq_end_own_load(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens)
{
    bool is_whole = valid_tokens >= seq->load.n_tokens;
    uint32_t valid = seq->load.n_tokens;

    /* A step in flight would go on from KV that is wrong. */
    if (!is_whole)
        valid = kvs_seq_is_busy(seqs, seq)
                    ? 0
                    : roll_back(seqs, seq, kvs_max(valid_tokens, seq->load.local_tokens));
    if (!is_whole && !valid) {
        kvs_seq_stop(seqs, seq);
        return;
    }
    seq->has_own_load = false;
    seq->row_state.due_tokens = 0;
    seq->quiet_tokens = 0;
    go_on_from(seqs, seq, valid);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/keys.h"

#include "src/cache/keying.h"

void kvs_seqs_set_origin(struct kvs_seqs *seqs, const struct kvs_model *model)
{
    /* An id that is newer than the epoch names the weights alone, as it does in other groups. */
    if (model->has_bare_epoch)
        kvs_key_origin_init(&seqs->origin, model->id, model->epoch, model->epoch_leader);
    else
        kvs_key_origin_init(&seqs->origin, model->id, 0, 0);
    seqs->model_generation++;
}

void kvs_seq_renew_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (!kvs_seq_is_stale(seqs, seq) || seq->info.state != KVSHM_SEQ_WAITING)
        return;

    seq->model_generation = seqs->model_generation;
    if (seq->flags & KVSHM_SEQ_OWN_KEYS) {
        /* Masking with the old root gives back the caller's digests. */
        kvs_key_mask(seq->keys, seq->info.n_keys, &seq->context);
        kvs_key_context_set_origin(&seq->context, &seqs->origin);
        kvs_key_mask(seq->keys, seq->info.n_keys, &seq->context);
    } else {
        kvs_key_context_set_origin(&seq->context, &seqs->origin);
        seq->info.n_keys = 0;
        kvs_seq_update_keys(seqs, seq);
    }
}

void kvs_seq_update_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_config *config = &seqs->cache->config;
    uint32_t n_keys = kvs_keys_within(config, seq->info.n_tokens);

    if (seq->flags & KVSHM_SEQ_OWN_KEYS)
        n_keys = kvs_min(n_keys, seq->info.n_keys);
    else if (n_keys > seq->info.n_keys)
        kvs_key_chain(seq->keys, seq->info.n_keys, n_keys, seq->tokens, config->hash_tokens,
                      &seq->context);
    seq->info.n_keys = n_keys;
}

void kvs_seq_key_committed(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);

    kvs_cache_give_keys(seqs->cache, &seq->row_state, &prefix,
                        kvs_min(seq->info.committed_tokens, seq->info.n_tokens), false,
                        seqs->timeline->committed);
}

void kvs_seq_key_last(struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);

    kvs_cache_key_last(seqs->cache, seq->row_state.row, &prefix,
                       kvs_min(seq->info.committed_tokens, seq->info.n_tokens),
                       seqs->timeline->committed);
}

enum kvshm_status kvs_seq_add_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq,
                                   const uint8_t *digests, uint32_t n_keys)
{
    struct kvshm_seq_info *info = &seq->info;
    /* The engine may already know the token that a step in flight has sampled. */
    uint32_t n_tokens = kvs_seq_is_busy(seqs, seq)
                            ? kvs_max(info->n_tokens, info->planned_tokens + 1)
                            : info->n_tokens;
    uint32_t most = kvs_keys_within(&seqs->cache->config, n_tokens);

    if (n_keys > kvs_excess(most, info->n_keys))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "its %u tokens take %u keys, not %u and %u more",
                            n_tokens, most, info->n_keys, n_keys);
    memmove(seq->keys + info->n_keys, digests, n_keys * sizeof(*seq->keys));
    kvs_key_mask(seq->keys + info->n_keys, n_keys, &seq->context);
    info->n_keys += n_keys;
    return KVSHM_OK;
}

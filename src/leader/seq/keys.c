/* SPDX-License-Identifier: Apache-2.0 */
/* A sequence's tokens and keys: changing them, and finding where their KV already is. */
#include "src/leader/leader.h"

enum kvshm_status kvs_tokens_check(const uint32_t *tokens, uint32_t n_tokens)
{
    uint32_t n_absent = 0;

    if (n_tokens && !tokens)
        return KVS_FAIL(KVSHM_INVALID, "its %u tokens are at NULL", n_tokens);
    /* At -O2, gcc vectorises only a loop of a fixed length. */
    for (; n_tokens >= 256; n_tokens -= 256, tokens += 256)
        for (uint32_t i = 0; i < 256; i++)
            n_absent += tokens[i] == KVSHM_NO_TOKEN;
    for (uint32_t i = 0; i < n_tokens; i++)
        n_absent += tokens[i] == KVSHM_NO_TOKEN;
    if (n_absent)
        return KVS_FAIL(KVSHM_INVALID, "%u of its tokens are KVSHM_NO_TOKEN (-1)", n_absent);
    return KVSHM_OK;
}

void kvs_seq_update_keys(const struct kvshm_leader *leader, struct kvs_seq *seq)
{
    const struct kvs_config *config = &leader->cache.config;
    uint32_t n_keys = kvs_keys_within(config, seq->info.n_tokens);

    if (seq->flags & KVSHM_SEQ_OWN_KEYS)
        n_keys = kvs_min(n_keys, seq->info.n_keys);
    else if (n_keys > seq->info.n_keys)
        kvs_key_chain(seq->keys, seq->info.n_keys, n_keys, seq->tokens, config->hash_tokens,
                      &seq->context);
    seq->info.n_keys = n_keys;
}

void kvs_seq_key_committed(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(leader, seq);

    kvs_cache_give_keys(&leader->cache, &seq->row_state, &prefix,
                        kvs_min(seq->info.committed_tokens, seq->info.n_tokens), false,
                        leader->committed);
}

enum kvshm_status kvshm_seq_add_keys(struct kvshm_leader *leader, kvshm_seq seq,
                                     const uint8_t *digests, uint32_t n_keys)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (!(record->flags & KVSHM_SEQ_OWN_KEYS))
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "%s", "it was made without KVSHM_SEQ_OWN_KEYS");
    if (!n_keys || !leader->cache.config.caching)
        return KVSHM_OK;
    if (!digests)
        return KVS_FAIL_NULL("digests");

    struct kvshm_seq_info *info = &record->info;
    uint32_t n_tokens = record->last_step > leader->committed
                            ? kvs_max(info->n_tokens, info->planned_tokens + 1)
                            : info->n_tokens;
    uint32_t most = kvs_keys_within(&leader->cache.config, n_tokens);
    if (n_keys > kvs_excess(most, info->n_keys))
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "its %u tokens take %u keys, not %u and %u more",
                            n_tokens, most, info->n_keys, n_keys);

    memmove(record->keys + info->n_keys, digests, n_keys * sizeof(*record->keys));
    kvs_key_mask(record->keys + info->n_keys, n_keys, &record->context);
    info->n_keys += n_keys;
    if (info->state != KVSHM_SEQ_WAITING && info->load != KVSHM_LOAD_OPEN &&
        record->last_step <= leader->published) {
        kvs_seq_key_committed(leader, record);
        if (leader->cache.config.has_connector)
            kvs_seq_offer_saves(leader, seq);
    }
    return KVSHM_OK;
}

/* How many of a running sequence's committed tokens still hold if those from n_kept on change. */
static uint32_t unaffected_tokens(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                  uint32_t n_kept)
{
    return kvs_min(seq->info.committed_tokens,
                   kvs_excess(n_kept, leader->cache.config.peek_tokens));
}

/* A state is of one length only, and a step that is published moves it on. */
static bool has_state_at(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                         uint32_t n_tokens)
{
    uint64_t last_published =
        seq->last_step > leader->published ? seq->undo.last_step : seq->last_step;

    return n_tokens == seq->info.committed_tokens && !seq->drafted &&
           last_published <= leader->committed;
}

/* Returns the length that it can go on from, at most n_tokens; or zero if there is none. */
static uint32_t roll_back(struct kvshm_leader *leader, struct kvs_seq *seq, uint32_t n_tokens)
{
    if (leader->cache.config.has_state)
        return has_state_at(leader, seq, n_tokens) ? n_tokens : 0;
    if (n_tokens == seq->info.committed_tokens)
        return n_tokens;
    return kvs_cache_roll_back(&leader->cache, &seq->row_state, n_tokens);
}

static void go_back_or_preempt(struct kvshm_leader *leader, struct kvs_seq *seq, uint32_t n_tokens)
{
    uint32_t length = roll_back(leader, seq, n_tokens);

    if (length)
        seq->info.committed_tokens = seq->info.planned_tokens = length;
    else
        kvs_seq_stop(leader, seq);
}

static enum kvshm_status check_new_text(const struct kvs_seq *seq, uint32_t n_kept,
                                        const uint32_t *tokens, uint32_t n_tokens)
{
    uint64_t total = (uint64_t)n_kept + n_tokens;

    if (n_kept > seq->info.n_tokens || !total)
        return KVS_FAIL(KVSHM_INVALID, "it cannot keep %u of its %u tokens and add %u", n_kept,
                        seq->info.n_tokens, n_tokens);
    if (total > seq->max_tokens)
        return KVS_FAIL(KVSHM_TOO_LARGE, "its max_tokens is %u, not %" PRIu64, seq->max_tokens,
                        total);
    return kvs_tokens_check(tokens, n_tokens);
}

enum kvshm_status kvshm_seq_truncate(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_kept,
                                     const uint32_t *tokens, uint32_t n_tokens)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    uint32_t n_media = 0;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    status = check_new_text(record, n_kept, tokens, n_tokens);
    if (!status)
        status = kvs_key_media_before(&record->context, n_kept, &n_media);
    if (status)
        return KVS_FAIL_SEQ(status, record, "%s", kvshm_last_error());
    if (record->info.load == KVSHM_LOAD_OPEN || record->last_step > leader->committed) {
        kvs_set_error("it cannot change while it is being loaded or computed");
        return kvs_plan_fail_wait(leader, record, record->last_step);
    }

    if (n_kept + n_tokens > record->memory.capacity_tokens) {
        if (kvs_seq_memory_reserve(leader))
            return KVS_FAIL_SEQ(KVSHM_NO_MEMORY, record, "%s", kvshm_last_error());
        kvs_seq_memory_grow(leader, record);
    }

    /* Its last token is always left to compute, for the logits. */
    if (record->info.state == KVSHM_SEQ_RUNNING)
        go_back_or_preempt(
            leader, record,
            kvs_min(unaffected_tokens(leader, record, n_kept), n_kept + n_tokens - 1));
    if (n_kept < record->info.n_tokens) {
        record->n_cuts++;
        record->last_cut_tokens = n_kept;
    }
    if (n_tokens)
        memmove(record->tokens + n_kept, tokens, n_tokens * sizeof(*tokens));
    record->info.n_tokens = n_kept + n_tokens;
    record->prompt_tokens = n_tokens ? n_kept + n_tokens : kvs_min(record->prompt_tokens, n_kept);
    record->info.n_keys =
        kvs_min(record->info.n_keys, kvs_keys_within(&leader->cache.config, n_kept));
    record->context.n_media = n_media;
    record->parent_tokens = kvs_min(record->parent_tokens, n_kept);
    record->junction_tokens = 0;
    kvs_seq_update_keys(leader, record);
    return KVSHM_OK;
}

/* The parent may have been preempted, truncated or freed since the fork. */
static uint32_t tokens_in_parent(const struct kvshm_leader *leader, const struct kvs_seq *seq)
{
    const struct kvs_seq *parent = kvs_seq_record(leader, seq->parent);
    uint32_t n_cuts = parent->n_cuts - seq->parent_cuts;

    if (parent->freed || parent->generation != seq->parent >> 32 ||
        parent->info.state != KVSHM_SEQ_RUNNING || parent->info.load == KVSHM_LOAD_OPEN ||
        parent->model_generation != seq->model_generation || n_cuts > 1)
        return 0;

    uint32_t n_common =
        n_cuts ? kvs_min(seq->parent_tokens, parent->last_cut_tokens) : seq->parent_tokens;
    uint32_t n_tokens =
        kvs_min(unaffected_tokens(leader, parent, n_common), seq->info.n_tokens - 1);
    if (leader->cache.config.has_state && !has_state_at(leader, parent, n_tokens))
        return 0;
    return kvs_cache_can_resume(&leader->cache, parent->row_state.row, n_tokens) ? n_tokens : 0;
}

static void renew_keys(const struct kvshm_leader *leader, struct kvs_seq *seq)
{
    seq->model_generation = leader->model.generation;
    if (seq->flags & KVSHM_SEQ_OWN_KEYS) {
        kvs_key_mask(seq->keys, seq->info.n_keys, &seq->context);
        kvs_key_context_set_origin(&seq->context, &leader->model.origin);
        kvs_key_mask(seq->keys, seq->info.n_keys, &seq->context);
    } else {
        kvs_key_context_set_origin(&seq->context, &leader->model.origin);
        seq->info.n_keys = 0;
        kvs_seq_update_keys(leader, seq);
    }
}

struct kvs_hit kvs_seq_lookup(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    /* One that has blocks stays stale: its KV is, at least in part, of the old weights. */
    if (kvs_seq_is_stale(leader, seq) && seq->info.state == KVSHM_SEQ_WAITING)
        renew_keys(leader, seq);
    if (kvs_seq_is_stale(leader, seq) || (seq->flags & KVSHM_SEQ_NO_LOOKUP))
        return (struct kvs_hit){0};

    const struct kvs_prefix prefix = kvs_seq_prefix(leader, seq);
    const struct kvs_hit hit = kvs_cache_lookup(&leader->cache, &prefix);
    uint32_t shared = seq->parent ? tokens_in_parent(leader, seq) : 0;
    if (!shared || shared < hit.n_tokens)
        return hit;
    return kvs_cache_fork(&leader->cache, kvs_seq_record(leader, seq->parent)->row_state.row,
                          shared);
}

enum kvshm_status kvshm_seq_lookup(struct kvshm_leader *leader, kvshm_seq seq, uint32_t *hit_tokens,
                                   uint32_t *junction_tokens)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (!hit_tokens)
        return KVS_FAIL_NULL("hit_tokens");
    const struct kvs_hit hit = kvs_seq_lookup(leader, record);
    *hit_tokens = hit.n_tokens;
    if (junction_tokens)
        *junction_tokens = hit.junction_tokens;
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Sequences: their handles, tokens and keys, and how they give up their rows. */
#include <stdlib.h>

#include "src/base/opts.h"
#include "src/leader/leader.h"

enum {
    FIRST_SEQS = 64
};

/* Generations start at a random value, so that another group's handle is stale here. */
static bool add_records(struct kvshm_leader *leader)
{
    uint32_t n_seqs = kvs_max(FIRST_SEQS, 2 * leader->n_seqs);
    struct kvs_seq *seqs =
        n_seqs > leader->n_seqs ? reallocarray(leader->seqs, n_seqs, sizeof(*seqs)) : NULL;

    if (!seqs)
        return false;
    for (uint32_t i = n_seqs; i-- > leader->n_seqs;) {
        seqs[i] = (struct kvs_seq){
            .freed = true,
            .generation = (uint32_t)leader->segment.header->instance,
            .next_free = leader->free_seq,
        };
        leader->free_seq = i;
    }
    leader->seqs = seqs;
    leader->n_seqs = n_seqs;
    return true;
}

static void delete_record(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    free(seq->keys);
    seq->keys = NULL;
    seq->next_free = leader->free_seq;
    leader->free_seq = (uint32_t)(seq - leader->seqs);
}

static enum kvshm_status check_prompt(const struct kvs_config *config,
                                      const struct kvshm_seq_opts *opts)
{
    uint32_t longest = kvs_max(opts->n_tokens, opts->max_tokens);

    if (!opts->tokens || !opts->n_tokens)
        return KVS_FAIL(KVSHM_INVALID, "its prompt is empty");
    if (longest > config->model_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS, "%u tokens are more than the maximum length, %u", longest,
                        config->model_tokens);
    if (longest > config->max_seq_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS,
                        "%u tokens need %" PRIu64 " blocks, and the pool has %u, or %u tokens",
                        longest, kvs_config_footprint(config, longest), config->n_blocks - 1,
                        config->max_seq_tokens);
    if (opts->max_tokens && opts->max_tokens < opts->n_tokens)
        return KVS_FAIL(KVSHM_INVALID, "max_tokens is %u, but the prompt has %u", opts->max_tokens,
                        opts->n_tokens);

    uint32_t n_absent = 0;
    for (uint32_t i = 0; i < opts->n_tokens; i++)
        n_absent += opts->tokens[i] == KVSHM_NO_TOKEN;
    if (n_absent)
        return KVS_FAIL(KVSHM_INVALID, "%u of its tokens are KVSHM_NO_TOKEN (-1)", n_absent);
    return kvs_opts_flags(opts->flags, KVSHM_SEQ_NO_LOOKUP, "kvshm_seq_opts");
}

void kvs_seq_update_keys(const struct kvshm_leader *leader, struct kvs_seq *seq)
{
    const struct kvs_config *config = &leader->cache.config;
    uint32_t n_keys = config->caching ? seq->info.n_tokens / config->hash_tokens : 0;

    kvs_key_chain(seq->keys, seq->info.n_keys, n_keys, seq->tokens, config->hash_tokens,
                  &seq->context);
    seq->info.n_keys = n_keys;
}

static enum kvshm_status add_seq(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                 const struct kvshm_key_opts *key_opts, kvshm_seq *handle)
{
    const struct kvs_config *config = &leader->cache.config;
    uint32_t max_tokens = kvs_or_default(opts->max_tokens, config->max_seq_tokens);
    size_t n_tokens = (size_t)max_tokens + 1; /* the last token computed samples one more */
    size_t n_keys = config->caching ? n_tokens / config->hash_tokens : 0;
    struct kvs_key *keys =
        malloc(n_keys * sizeof(*keys) + key_opts->n_media * sizeof(struct kvs_media) +
               n_tokens * sizeof(uint32_t));

    if (!keys || (leader->free_seq == KVS_NO_INDEX && !add_records(leader))) {
        free(keys);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u tokens", max_tokens);
    }

    uint32_t index = leader->free_seq;
    struct kvs_seq *seq = &leader->seqs[index];
    struct kvs_media *media = (struct kvs_media *)(keys + n_keys);
    uint32_t *tokens =
        memcpy(media + key_opts->n_media, opts->tokens, opts->n_tokens * sizeof(uint32_t));

    leader->free_seq = seq->next_free;
    *seq = (struct kvs_seq){
        .info.request_id = opts->request_id,
        .info.user = opts->user,
        .info.tokens = tokens,
        .info.keys = (const uint8_t *)keys,
        .info.n_tokens = opts->n_tokens,
        .generation = kvs_or_default(seq->generation + 1, 1),
        .max_tokens = max_tokens,
        .flags = opts->flags,
        .keys = keys,
        .tokens = tokens,
    };
    kvs_key_context_init(&seq->context, key_opts, leader->cache.pool.counters->epoch, media);
    kvs_seq_update_keys(leader, seq);
    *handle = (uint64_t)seq->generation << 32 | index;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_create(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                   kvshm_seq *seq)
{
    struct kvshm_seq_opts own;
    struct kvshm_key_opts key_opts;
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_seq_opts");
    if (status)
        return status;
    if (!seq)
        return KVS_FAIL_NULL("seq");

    *seq = 0;
    status = check_prompt(&leader->cache.config, &own);
    if (!status)
        status = kvs_key_opts_read(&key_opts, own.keys, own.n_tokens);
    if (!status)
        status = add_seq(leader, &own, &key_opts, seq);
    if (status)
        kvs_set_error("request %" PRIu64 ": %s", own.request_id, kvshm_last_error());
    return status;
}

enum kvshm_status kvshm_seq_get(const struct kvshm_leader *leader, kvshm_seq seq,
                                const struct kvshm_seq_info **info)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (!info)
        return KVS_FAIL_NULL("info");
    *info = &record->info;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_blocks(const struct kvshm_leader *leader, kvshm_seq seq, uint32_t group,
                                   const int32_t **blocks, uint32_t *n_blocks)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (!blocks || !n_blocks)
        return KVS_FAIL_NULL("blocks or n_blocks");
    if (group >= leader->cache.config.n_groups)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "there is no cache group %u", group);

    const struct kvs_table *table = &leader->cache.tables[group];
    *blocks = kvs_table_row(table, record->hold.row);
    *n_blocks = record->info.state == KVSHM_SEQ_WAITING ? 0 : table->rows[record->hold.row].length;
    return KVSHM_OK;
}

uint32_t kvs_seq_lookup(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    uint64_t epoch = leader->cache.pool.counters->epoch;

    /* One that has blocks keeps its epoch: its KV is, at least in part, of the old weights. */
    if (seq->context.epoch != epoch && seq->info.state == KVSHM_SEQ_WAITING) {
        seq->context.epoch = epoch;
        seq->info.n_keys = 0;
        kvs_seq_update_keys(leader, seq);
    }
    if (seq->context.epoch != epoch || (seq->flags & KVSHM_SEQ_NO_LOOKUP))
        return 0;
    return kvs_cache_lookup(&leader->cache, seq->keys, seq->info.n_tokens);
}

enum kvshm_status kvshm_seq_lookup(struct kvshm_leader *leader, kvshm_seq seq, uint32_t *hit_tokens)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (!hit_tokens)
        return KVS_FAIL_NULL("hit_tokens");
    *hit_tokens = kvs_seq_lookup(leader, record);
    return KVSHM_OK;
}

void kvs_seq_vacate(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    kvs_cache_release(&leader->cache, &seq->hold);
    leader->free_rows[leader->n_free_rows++] = seq->hold.row;
    seq->info.state = KVSHM_SEQ_WAITING;
    seq->info.planned_tokens = 0;
    seq->info.committed_tokens = 0;
}

/* A row is started by a frame before it can come here again, so `released` cannot overflow. */
void kvs_seq_drained(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    leader->n_draining--;
    leader->draining_blocks -= kvs_cache_held_blocks(&leader->cache, &seq->hold);
    leader->released[leader->n_released++] = (struct kvshm_row_event){
        .request_id = seq->info.request_id,
        .row = seq->hold.row,
        .computed_tokens = seq->info.committed_tokens,
    };
    kvs_seq_vacate(leader, seq);
    if (seq->freed)
        delete_record(leader, seq);
}

void kvs_seq_stop(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    seq->info.state = KVSHM_SEQ_DRAINING;
    leader->n_draining++;
    leader->draining_blocks += kvs_cache_held_blocks(&leader->cache, &seq->hold);
    if (seq->last_step <= leader->committed)
        kvs_seq_drained(leader, seq);
    else if (seq->last_step > leader->drain_step)
        leader->drain_step = seq->last_step;
}

static enum kvshm_status find_and_withdraw(struct kvshm_leader *leader, kvshm_seq handle,
                                           struct kvs_seq **seq)
{
    enum kvshm_status status = kvs_seq_find(leader, handle, seq);

    if (status || (*seq)->last_step <= leader->published)
        return status;
    return kvshm_seq_withdraw(leader, handle);
}

enum kvshm_status kvshm_seq_preempt(struct kvshm_leader *leader, kvshm_seq seq)
{
    struct kvs_seq *record;
    enum kvshm_status status = find_and_withdraw(leader, seq, &record);

    if (!status && record->info.state == KVSHM_SEQ_RUNNING)
        kvs_seq_stop(leader, record);
    return status;
}

enum kvshm_status kvshm_seq_free(struct kvshm_leader *leader, kvshm_seq seq)
{
    struct kvs_seq *record;
    enum kvshm_status status = find_and_withdraw(leader, seq, &record);

    if (status)
        return status;
    record->freed = true;
    if (record->info.state == KVSHM_SEQ_RUNNING)
        kvs_seq_stop(leader, record);
    else if (record->info.state == KVSHM_SEQ_WAITING)
        delete_record(leader, record);
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Making sequences, and finding them by their handles. */
#include <stdlib.h>

#include "src/base/opts.h"
#include "src/leader/leader.h"

enum {
    FIRST_SEQS = 64
};

/* Generations start at a random value, so that another group's handle is stale here. */
static bool add_records(struct kvshm_leader *leader)
{
    uint32_t generation = (uint32_t)kvs_random();
    uint32_t n_seqs = kvs_max(FIRST_SEQS, 2 * leader->n_seqs);
    struct kvs_seq *seqs = n_seqs > leader->n_seqs
                               ? aligned_alloc(_Alignof(struct kvs_seq), n_seqs * sizeof(*seqs))
                               : NULL;

    if (!seqs)
        return false;
    if (leader->seqs)
        memcpy(seqs, leader->seqs, leader->n_seqs * sizeof(*seqs));
    free(leader->seqs);
    for (uint32_t i = n_seqs; i-- > leader->n_seqs;) {
        seqs[i] = (struct kvs_seq){
            .freed = true,
            .generation = generation,
            .next_free = leader->free_seq,
        };
        leader->free_seq = i;
    }
    leader->seqs = seqs;
    leader->n_seqs = n_seqs;
    return true;
}

void kvs_seq_delete(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    kvs_seq_memory_free(leader, seq);
    seq->next_free = leader->free_seq;
    leader->free_seq = (uint32_t)(seq - leader->seqs);
}

/* A sequence's options, checked. */
struct seq_spec {
    struct kvshm_seq_opts opts;
    struct kvshm_key_opts key_opts;
    uint32_t n_tokens; /* with its parent's */
    uint32_t n_media;
};

static enum kvshm_status check_length(const struct kvs_config *config, uint64_t n_tokens,
                                      uint32_t max_tokens)
{
    uint64_t longest = kvs_max64(n_tokens, max_tokens);

    if (!n_tokens)
        return KVS_FAIL(KVSHM_INVALID, "its prompt is empty");
    if (longest > config->model_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS, "%" PRIu64 " tokens are more than the maximum length, %u",
                        longest, config->model_tokens);
    if (longest > config->max_seq_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS,
                        "%" PRIu64 " tokens need %" PRIu64
                        " blocks, and the pool has %u, or %u tokens",
                        longest, kvs_config_footprint(config, (uint32_t)longest),
                        config->n_blocks - 1, config->max_seq_tokens);
    if (max_tokens && max_tokens < n_tokens)
        return KVS_FAIL(KVSHM_INVALID, "max_tokens is %u, but the prompt has %" PRIu64, max_tokens,
                        n_tokens);
    return KVSHM_OK;
}

static enum kvshm_status read_parent(const struct kvshm_leader *leader, struct seq_spec *spec)
{
    const struct kvshm_seq_opts *opts = &spec->opts;
    struct kvs_seq *parent;
    enum kvshm_status status = kvs_seq_find(leader, opts->parent, &parent);

    if (status)
        return KVS_FAIL(status, "its parent: %s", kvshm_last_error());
    if (opts->keys || opts->encoder_tokens || ((opts->flags ^ parent->flags) & KVSHM_SEQ_OWN_KEYS))
        return KVS_FAIL(KVSHM_INVALID, "a fork takes no keys or encoder_tokens, and has "
                                       "KVSHM_SEQ_OWN_KEYS only as its parent has");
    if (opts->parent_tokens > parent->info.n_tokens)
        return KVS_FAIL(KVSHM_INVALID, "parent_tokens is %u, but its parent has %u",
                        opts->parent_tokens, parent->info.n_tokens);
    return kvs_key_media_before(&parent->context, opts->parent_tokens, &spec->n_media);
}

static enum kvshm_status read_inputs(const struct kvs_config *config, struct seq_spec *spec)
{
    const struct kvshm_seq_opts *opts = &spec->opts;
    enum kvshm_status status = kvs_key_opts_read(&spec->key_opts, opts->keys, opts->n_tokens);

    if (status)
        return status;
    spec->n_media = spec->key_opts.n_media;
    if (opts->parent_tokens)
        return KVS_FAIL(KVSHM_INVALID, "it has parent_tokens, but no parent");
    if (spec->n_media && (opts->flags & KVSHM_SEQ_OWN_KEYS))
        return KVS_FAIL(KVSHM_INVALID, "with KVSHM_SEQ_OWN_KEYS, media belong in the digests");
    if (opts->encoder_tokens > config->encoder_tokens)
        return KVS_FAIL(config->encoder_tokens ? KVSHM_NEVER_FITS : KVSHM_INVALID,
                        "it has %u encoder_tokens, but cross-attention groups hold %u",
                        opts->encoder_tokens, config->encoder_tokens);
    return KVSHM_OK;
}

static enum kvshm_status read_spec(const struct kvshm_leader *leader, struct seq_spec *spec)
{
    const struct kvs_config *config = &leader->cache.config;
    const struct kvshm_seq_opts *opts = &spec->opts;
    uint64_t n_tokens = (uint64_t)opts->parent_tokens + opts->n_tokens;
    enum kvshm_status status = check_length(config, n_tokens, opts->max_tokens);

    spec->n_tokens = (uint32_t)n_tokens;
    if (!status)
        status = kvs_tokens_check(opts->tokens, opts->n_tokens);
    if (!status)
        status =
            kvs_opts_flags(opts->flags, KVSHM_SEQ_NO_LOOKUP | KVSHM_SEQ_OWN_KEYS, "kvshm_seq_opts");
    if (status)
        return status;
    return opts->parent ? read_parent(leader, spec) : read_inputs(config, spec);
}

static void inherit(const struct kvshm_leader *leader, struct kvs_seq *seq, struct kvs_media *media,
                    uint32_t n_media)
{
    const struct kvs_seq *parent = kvs_seq_record(leader, seq->parent);

    seq->parent_cuts = parent->n_cuts;
    seq->encoder_tokens = parent->encoder_tokens;
    memcpy(seq->adapter, parent->adapter, KVS_ADAPTER_BYTES);
    seq->model_generation = parent->model_generation;
    seq->context = parent->context;
    seq->context.media = memcpy(media, parent->context.media, n_media * sizeof(*media));
    seq->context.n_media = n_media;
    seq->info.n_keys =
        kvs_min(parent->info.n_keys, kvs_keys_within(&leader->cache.config, seq->parent_tokens));
    memcpy(seq->keys, parent->keys, seq->info.n_keys * sizeof(*seq->keys));
    memcpy(seq->tokens, parent->tokens, seq->parent_tokens * sizeof(*seq->tokens));
}

static enum kvshm_status add_seq(struct kvshm_leader *leader, const struct seq_spec *spec,
                                 kvshm_seq *handle)
{
    const struct kvs_config *config = &leader->cache.config;
    const struct kvshm_seq_opts *opts = &spec->opts;

    if (leader->free_seq == KVS_NO_INDEX && !add_records(leader))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for more than %u sequences",
                        leader->n_seqs);

    uint32_t index = leader->free_seq;
    struct kvs_seq *seq = &leader->seqs[index];
    struct kvs_media *media;

    *seq = (struct kvs_seq){
        .info.request_id = opts->request_id,
        .info.user = opts->user,
        .info.n_tokens = spec->n_tokens,
        .generation = kvs_or_default(seq->generation + 1, 1),
        .max_tokens = kvs_or_default(opts->max_tokens, config->max_seq_tokens),
        .flags = opts->flags,
        .freed = true, /* until it has its memory */
        .next_free = seq->next_free,
        .prompt_tokens = spec->n_tokens,
        .encoder_tokens = opts->encoder_tokens,
        .parent_tokens = opts->parent_tokens,
        .parent = opts->parent,
        .model_generation = leader->model.generation,
    };
    if (kvs_seq_memory_init(leader, seq, spec->n_media, &media))
        return KVSHM_NO_MEMORY;
    seq->freed = false;
    leader->free_seq = seq->next_free;

    if (spec->key_opts.adapter)
        memcpy(seq->adapter, spec->key_opts.adapter,
               strnlen(spec->key_opts.adapter, KVS_ADAPTER_BYTES - 1));
    if (opts->parent)
        inherit(leader, seq, media, spec->n_media);
    else
        kvs_key_context_init(&seq->context, &spec->key_opts, &leader->model.origin, media);
    seq->context.peek_tokens = kvs_config_hashed_peek(config);
    if (opts->n_tokens)
        memcpy(seq->tokens + opts->parent_tokens, opts->tokens, opts->n_tokens * sizeof(uint32_t));
    kvs_seq_update_keys(leader, seq);
    *handle = (uint64_t)seq->generation << 32 | index;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_create(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                   kvshm_seq *seq)
{
    struct seq_spec spec = {0};
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_opts_copy(&spec.opts, sizeof(spec.opts), opts, "kvshm_seq_opts");
    if (status)
        return status;
    if (!seq)
        return KVS_FAIL_NULL("seq");

    *seq = 0;
    status = read_spec(leader, &spec);
    if (!status)
        status = add_seq(leader, &spec, seq);
    if (status)
        kvs_set_error("request %" PRIu64 ": %s", spec.opts.request_id, kvshm_last_error());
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
    *blocks = kvs_table_row(table, record->row_state.row);
    *n_blocks =
        record->info.state == KVSHM_SEQ_WAITING ? 0 : table->rows[record->row_state.row].length;
    return KVSHM_OK;
}

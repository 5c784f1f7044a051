/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/prompt.h"

#include "src/base/opts.h"
#include "src/cache/config/options.h"
#include "src/leader/seq/keys.h"
#include "src/leader/seq/memory.h"
#include "src/leader/seq/records.h"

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

static enum kvshm_status check_data(const struct kvs_seqs *seqs, const struct kvshm_seq_opts *opts)
{
    if (opts->data_bytes && !opts->data)
        return KVS_FAIL(KVSHM_INVALID, "its %zu bytes of data are at NULL", opts->data_bytes);
    if (opts->data_bytes > seqs->max_data_bytes)
        return KVS_FAIL(KVSHM_TOO_LARGE, "its data has %zu bytes, and payload_bytes is %u",
                        opts->data_bytes, seqs->max_data_bytes);
    return KVSHM_OK;
}

static enum kvshm_status read_parent(const struct kvs_seqs *seqs, struct seq_spec *spec)
{
    const struct kvshm_seq_opts *opts = &spec->opts;
    struct kvs_seq *parent;
    enum kvshm_status status = kvs_seq_find(seqs, opts->parent, &parent);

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
    if (opts->encoder_tokens && config->caching && !spec->key_opts.encoder_id &&
        !(opts->flags & KVSHM_SEQ_OWN_KEYS))
        return KVS_FAIL(KVSHM_INVALID, "its KV depends on the encoder's input, so its keys need an "
                                       "encoder_id (or the pool KVSHM_POOL_NO_CACHING)");
    return KVSHM_OK;
}

static enum kvshm_status read_spec(const struct kvs_seqs *seqs, struct seq_spec *spec)
{
    const struct kvs_config *config = &seqs->cache->config;
    const struct kvshm_seq_opts *opts = &spec->opts;
    uint64_t n_tokens = (uint64_t)opts->parent_tokens + opts->n_tokens;
    enum kvshm_status status = check_length(config, n_tokens, opts->max_tokens);

    spec->n_tokens = (uint32_t)n_tokens;
    if (!status)
        status = kvs_tokens_check(opts->tokens, opts->n_tokens);
    if (!status)
        status = check_data(seqs, opts);
    if (!status)
        status =
            kvs_opts_flags(opts->flags, KVSHM_SEQ_NO_LOOKUP | KVSHM_SEQ_OWN_KEYS, "kvshm_seq_opts");
    if (status)
        return status;
    return opts->parent ? read_parent(seqs, spec) : read_inputs(config, spec);
}

static void inherit(const struct kvs_seqs *seqs, struct kvs_seq *seq, struct kvs_media *media,
                    uint32_t n_media)
{
    const struct kvs_seq *parent = kvs_seq_record(seqs, seq->parent);

    seq->parent_cuts = parent->n_cuts;
    seq->encoder_tokens = parent->encoder_tokens;
    memcpy(seq->adapter, parent->adapter, KVS_ADAPTER_BYTES);
    seq->model_generation = parent->model_generation;
    seq->context = kvs_key_context_fork(&parent->context, media, n_media);
    seq->info.n_keys =
        kvs_min(parent->info.n_keys, kvs_keys_within(&seqs->cache->config, seq->parent_tokens));
    memcpy(seq->keys, parent->keys, seq->info.n_keys * sizeof(*seq->keys));
    memcpy(seq->tokens, parent->tokens, seq->parent_tokens * sizeof(*seq->tokens));
}

static enum kvshm_status add_seq(struct kvs_seqs *seqs, const struct seq_spec *spec,
                                 kvshm_seq *handle)
{
    const struct kvs_config *config = &seqs->cache->config;
    const struct kvshm_seq_opts *opts = &spec->opts;
    struct kvs_seq *seq = kvs_seqs_next_record(seqs);
    struct kvs_media *media;

    if (!seq)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for more than %u sequences",
                        seqs->n_records);
    seq->info.request_id = opts->request_id;
    seq->info.user = opts->user;
    seq->info.n_tokens = seq->prompt_tokens = spec->n_tokens;
    seq->max_tokens = kvs_or_default(opts->max_tokens, config->max_seq_tokens);
    seq->flags = (uint16_t)opts->flags;
    seq->encoder_tokens = opts->encoder_tokens;
    seq->parent_tokens = opts->parent_tokens;
    seq->parent = opts->parent;
    seq->data = opts->data;
    seq->data_bytes = (uint32_t)opts->data_bytes;
    seq->model_generation = seqs->model_generation;
    if (kvs_seq_memory_init(seqs, seq, opts->request_name ? opts->request_name : "", spec->n_media,
                            &media))
        return KVSHM_NO_MEMORY;

    if (spec->key_opts.adapter)
        memcpy(seq->adapter, spec->key_opts.adapter,
               strnlen(spec->key_opts.adapter, KVS_ADAPTER_BYTES - 1));
    if (opts->parent)
        inherit(seqs, seq, media, spec->n_media);
    else
        kvs_key_context_init(&seq->context, &spec->key_opts, &seqs->origin, media);
    seq->context.peek_tokens = kvs_config_hashed_peek(config);
    if (opts->n_tokens)
        memcpy(seq->tokens + opts->parent_tokens, opts->tokens, opts->n_tokens * sizeof(uint32_t));
    seq->last_token = seq->tokens[spec->n_tokens - 1];
    kvs_seq_update_keys(seqs, seq);
    *handle = kvs_seqs_take_record(seqs);
    return KVSHM_OK;
}

enum kvshm_status kvs_seq_create(struct kvs_seqs *seqs, const struct kvshm_seq_opts *opts,
                                 kvshm_seq *handle)
{
    struct seq_spec spec = {.opts = *opts};
    enum kvshm_status status = read_spec(seqs, &spec);

    if (!status)
        status = add_seq(seqs, &spec, handle);
    if (status)
        kvs_set_error("request %" PRIu64 ": %s", opts->request_id, kvshm_last_error());
    return status;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/key.h"

#include <endian.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/base/sha256.h"

/* Each field is a tag, a length and its bytes, so no two lists of fields give the same message. */
enum tag {
    TAG_PARENT = 'P',
    TAG_TOKENS = 'T',
    TAG_PEEK = 'N',
    TAG_MEDIA = 'M',
    TAG_EPOCH = 'E',
    TAG_LEADER = 'L',
    TAG_MODEL = 'W',
    TAG_SCOPE = 'C',
    TAG_SALT = 'S',
    TAG_ADAPTER = 'A',
    TAG_VERSION = 'V',
    TAG_ENCODER = 'X',
    TAG_ID = 'I',
};

enum {
    FIELD_HEAD_BYTES = 5,
    BUFFER_TOKENS = 256
};

static const struct kvs_key no_key;

static uint8_t *put_u32(uint8_t *at, uint32_t value)
{
    value = htole32(value);
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

static uint8_t *put_field_head(uint8_t *at, enum tag tag, uint32_t bytes)
{
    *at = (uint8_t)tag;
    return put_u32(at + 1, bytes);
}

static void add_field(struct sha256_ctx *sha, enum tag tag, const void *data, size_t bytes)
{
    uint8_t head[FIELD_HEAD_BYTES];

    put_field_head(head, tag, (uint32_t)bytes);
    sha256_update(sha, sizeof(head), head);
    sha256_update(sha, bytes, data);
}

static void add_number(struct sha256_ctx *sha, enum tag tag, uint64_t value)
{
    value = htole64(value);
    add_field(sha, tag, &value, sizeof(value));
}

static void finish(struct sha256_ctx *sha, struct kvs_key *key)
{
    kvs_sha256_finish(sha, key->bytes);
}

static bool is_too_long(const char *text)
{
    return text && strnlen(text, KVSHM_MAX_TEXT + 1) > KVSHM_MAX_TEXT;
}

static enum kvshm_status check_media(const struct kvshm_key_opts *opts, uint32_t n_tokens)
{
    uint64_t end = 0;

    if (opts->n_media > n_tokens || (opts->n_media && !opts->media))
        return KVS_FAIL(KVSHM_INVALID, "%u tokens cannot have %u media items at %p", n_tokens,
                        opts->n_media, (const void *)opts->media);
    for (uint32_t i = 0; i < opts->n_media; i++) {
        const struct kvshm_media *item = &opts->media[i];

        if (!item->id || !*item->id || is_too_long(item->id))
            return KVS_FAIL(KVSHM_INVALID, "media item %u needs an id of 1 to %u bytes", i,
                            KVSHM_MAX_TEXT);
        if (!item->n_tokens || item->first_token < end ||
            (uint64_t)item->first_token + item->n_tokens > n_tokens)
            return KVS_FAIL(KVSHM_INVALID,
                            "media item %u has %u tokens from %u on, but must have some between "
                            "%" PRIu64 " and the prompt's end, %u",
                            i, item->n_tokens, item->first_token, end, n_tokens);
        end = item->first_token + item->n_tokens;
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_key_opts_read(struct kvshm_key_opts *opts, const struct kvshm_key_opts *given,
                                    uint32_t n_tokens)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_key_opts");

    if (status)
        return status;
    if (is_too_long(opts->salt) || is_too_long(opts->adapter))
        return KVS_FAIL(KVSHM_INVALID, "its salt or adapter has over %u bytes", KVSHM_MAX_TEXT);
    if (opts->encoder_id && (!*opts->encoder_id || is_too_long(opts->encoder_id)))
        return KVS_FAIL(KVSHM_INVALID, "an encoder_id has 1 to %u bytes", KVSHM_MAX_TEXT);
    if (opts->adapter_version && !opts->adapter)
        return KVS_FAIL(KVSHM_INVALID, "it has an adapter_version, but no adapter");
    return check_media(opts, n_tokens);
}

static void digest_id(const char *id, struct kvs_key *digest)
{
    struct sha256_ctx sha;

    sha256_init(&sha);
    add_field(&sha, TAG_ID, id, strlen(id));
    finish(&sha, digest);
}

void kvs_key_origin_init(struct kvs_key_origin *origin, const char *model_id, uint64_t epoch,
                         uint32_t epoch_leader)
{
    *origin = (struct kvs_key_origin){.epoch = epoch, .epoch_leader = epoch_leader};
    if (*model_id)
        digest_id(model_id, &origin->model);
}

/* The root is hashed only into the first key. Each later key depends on it through its parent. */
void kvs_key_context_set_origin(struct kvs_key_context *context,
                                const struct kvs_key_origin *origin)
{
    bool has_model = !kvs_key_equal(&origin->model, &no_key);
    struct sha256_ctx sha;

    context->root = no_key;
    if (!origin->epoch && !origin->epoch_leader && !has_model &&
        kvs_key_equal(&context->scope, &no_key))
        return;
    sha256_init(&sha);
    add_number(&sha, TAG_EPOCH, origin->epoch);
    add_field(&sha, TAG_SCOPE, &context->scope, sizeof(context->scope));
    if (origin->epoch_leader)
        add_number(&sha, TAG_LEADER, origin->epoch_leader);
    if (has_model)
        add_field(&sha, TAG_MODEL, &origin->model, sizeof(origin->model));
    finish(&sha, &context->root);
}

void kvs_key_context_init(struct kvs_key_context *context, const struct kvshm_key_opts *opts,
                          const struct kvs_key_origin *origin, struct kvs_media *media)
{
    struct sha256_ctx sha;

    *context = (struct kvs_key_context){.media = media, .n_media = opts->n_media};
    sha256_init(&sha);
    if (opts->salt)
        add_field(&sha, TAG_SALT, opts->salt, strlen(opts->salt));
    if (opts->adapter) {
        add_field(&sha, TAG_ADAPTER, opts->adapter, strlen(opts->adapter));
        add_number(&sha, TAG_VERSION, opts->adapter_version);
    }
    if (opts->encoder_id)
        add_field(&sha, TAG_ENCODER, opts->encoder_id, strlen(opts->encoder_id));
    if (opts->salt || opts->adapter || opts->encoder_id)
        finish(&sha, &context->scope);
    kvs_key_context_set_origin(context, origin);

    for (uint32_t i = 0; i < opts->n_media; i++) {
        const struct kvshm_media *item = &opts->media[i];

        media[i] = (struct kvs_media){.first_token = item->first_token, .n_tokens = item->n_tokens};
        digest_id(item->id, &media[i].id);
    }
}

void kvs_key_mask(struct kvs_key *keys, uint32_t n_keys, const struct kvs_key_context *context)
{
    const struct kvs_key root = context->root;

    for (uint32_t i = 0; i < n_keys; i++)
        for (size_t at = 0; at < KVSHM_KEY_BYTES; at++)
            keys[i].bytes[at] ^= root.bytes[at];
}

/* Two fields, put together first, since this runs for every block and each update has its cost. */
static void add_parent_and_tokens(struct sha256_ctx *sha, const struct kvs_key *parent,
                                  const uint32_t *tokens, uint32_t n_tokens)
{
    uint8_t buffer[2 * FIELD_HEAD_BYTES + KVSHM_KEY_BYTES + BUFFER_TOKENS * 4];
    uint8_t *at = put_field_head(buffer, TAG_PARENT, sizeof(*parent));

    memcpy(at, parent, sizeof(*parent));
    at = put_field_head(at + sizeof(*parent), TAG_TOKENS, n_tokens * 4);
    for (uint32_t i = 0; i < n_tokens; at = buffer) {
        for (uint32_t end = kvs_min(i + BUFFER_TOKENS, n_tokens); i < end; i++)
            at = put_u32(at, tokens[i]);
        sha256_update(sha, (size_t)(at - buffer), buffer);
    }
}

static void add_peek(struct sha256_ctx *sha, const uint32_t *tokens, uint32_t n_tokens)
{
    uint8_t field[KVSHM_MAX_DRAFTS * 4];
    uint8_t *at = field;

    for (uint32_t i = 0; i < n_tokens; i++)
        at = put_u32(at, tokens[i]);
    add_field(sha, TAG_PEEK, field, (size_t)(at - field));
}

static void add_media(struct sha256_ctx *sha, const struct kvs_media *item)
{
    uint8_t field[KVSHM_KEY_BYTES + 8];

    memcpy(field, &item->id, KVSHM_KEY_BYTES);
    put_u32(put_u32(field + KVSHM_KEY_BYTES, item->first_token), item->n_tokens);
    add_field(sha, TAG_MEDIA, field, sizeof(field));
}

/* The first item that starts at `position` or later. */
static uint32_t find_media(const struct kvs_key_context *context, uint32_t position)
{
    uint32_t low = 0;

    for (uint32_t high = context->n_media; low < high;) {
        uint32_t middle = low + (high - low) / 2;

        if (context->media[middle].first_token < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

enum kvshm_status kvs_key_media_before(const struct kvs_key_context *context, uint32_t position,
                                       uint32_t *n_media)
{
    uint32_t n = find_media(context, position);

    if (n && context->media[n - 1].first_token + context->media[n - 1].n_tokens > position)
        return KVS_FAIL(KVSHM_INVALID, "a cut after %u tokens would split media item %u", position,
                        n - 1);
    *n_media = n;
    return KVSHM_OK;
}

/*
 * The same digest as from add_parent_and_tokens() and finish(), for a unit with nothing else. This
 * runs for nearly every block, and padding the message here saves a quarter of nettle's time.
 */
static void chain_plain(struct kvs_key *keys, uint32_t n_keys, const struct kvs_key *parent,
                        const uint32_t *tokens, uint32_t unit_tokens)
{
    uint8_t message[(2 * FIELD_HEAD_BYTES + KVSHM_KEY_BYTES + BUFFER_TOKENS * 4) +
                    2 * SHA256_BLOCK_SIZE];
    uint8_t *parent_at = put_field_head(message, TAG_PARENT, sizeof(*parent));
    uint8_t *tokens_at = put_field_head(parent_at + sizeof(*parent), TAG_TOKENS, unit_tokens * 4);
    size_t bytes = kvs_sha256_pad(message, (size_t)(tokens_at - message) + (size_t)unit_tokens * 4);

    memcpy(parent_at, parent, sizeof(*parent));
    for (struct kvs_key *key = keys; key < keys + n_keys; key++, tokens += unit_tokens) {
        if (htole32(1) == 1)
            memcpy(tokens_at, tokens, (size_t)unit_tokens * 4);
        else
            for (size_t i = 0; i < unit_tokens; i++)
                put_u32(tokens_at + 4 * i, tokens[i]);
        kvs_sha256_of_padded(message, bytes, parent_at);
        memcpy(key, parent_at, sizeof(*key));
    }
}

/* A media item enters with the first key that covers a token of it. The chain carries that too. */
void kvs_key_chain(struct kvs_key *keys, uint32_t first, uint32_t end, const uint32_t *tokens,
                   uint32_t unit_tokens, const struct kvs_key_context *context)
{
    uint32_t peek = context->peek_tokens;
    uint32_t m = first ? find_media(context, first * unit_tokens + peek) : 0;

    if (!peek && m == context->n_media && unit_tokens <= BUFFER_TOKENS) {
        chain_plain(keys + first, end - first, first ? &keys[first - 1] : &context->root,
                    tokens + (size_t)first * unit_tokens, unit_tokens);
        return;
    }
    for (uint32_t i = first; i < end; i++) {
        uint32_t unit_end = (i + 1) * unit_tokens;
        struct sha256_ctx sha;

        sha256_init(&sha);
        add_parent_and_tokens(&sha, i ? &keys[i - 1] : &context->root,
                              tokens + (size_t)i * unit_tokens, unit_tokens);
        if (peek)
            add_peek(&sha, tokens + unit_end, peek);
        for (; m < context->n_media && context->media[m].first_token < unit_end + peek; m++)
            add_media(&sha, &context->media[m]);
        finish(&sha, &keys[i]);
    }
}

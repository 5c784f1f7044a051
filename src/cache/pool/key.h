/* SPDX-License-Identifier: Apache-2.0 */
/* Keys: a SHA-256 chain that names a whole prefix. docs/architecture.md gives the encoding. */
#ifndef KVS_CACHE_POOL_KEY_H
#define KVS_CACHE_POOL_KEY_H

#include <stdbool.h>
#include <string.h>

#include <kvshm/leader.h>

struct kvs_key {
    uint8_t bytes[KVSHM_KEY_BYTES];
};

/* Its first 8 bytes. A caller's own digests may have no more. */
static inline uint64_t kvs_key_word(const struct kvs_key *key)
{
    uint64_t word;

    memcpy(&word, key->bytes, sizeof(word));
    return word;
}

static inline bool kvs_key_equal(const struct kvs_key *a, const struct kvs_key *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

struct kvs_media {
    struct kvs_key id;
    uint32_t first_token;
    uint32_t n_tokens;
};

/* What the KV of all sequences depends on. */
struct kvs_key_origin {
    struct kvs_key model; /* the digest of its id; zero without one */
    uint64_t epoch;
    uint32_t epoch_leader; /* which of the group's leaders set that */
};

void kvs_key_origin_init(struct kvs_key_origin *origin, const char *model_id, uint64_t epoch,
                         uint32_t epoch_leader);

/* All that a sequence's KV depends on besides its tokens. Texts are kept as their digests. */
struct kvs_key_context {
    struct kvs_key root;           /* the origin and the scope; the parent of the first key */
    struct kvs_key scope;          /* salt, adapter and encoder input; zero without any */
    const struct kvs_media *media; /* in order, and disjoint */
    uint32_t n_media;
    uint32_t peek_tokens; /* a unit's key also covers this many tokens after the unit */
};

/* Copy and check a caller's options, which may be NULL, for a prompt of n_tokens. */
enum kvshm_status kvs_key_opts_read(struct kvshm_key_opts *opts, const struct kvshm_key_opts *given,
                                    uint32_t n_tokens);

/* `media` has room for the items of the checked options, and must last as long as the context. */
void kvs_key_context_init(struct kvs_key_context *context, const struct kvshm_key_opts *opts,
                          const struct kvs_key_origin *origin, struct kvs_media *media);

/* A context with the first n_media items of `parent`, which are copied into `media`. */
static inline struct kvs_key_context kvs_key_context_fork(const struct kvs_key_context *parent,
                                                          struct kvs_media *media, uint32_t n_media)
{
    struct kvs_key_context context = *parent;

    context.media = memcpy(media, parent->media, n_media * sizeof(*media));
    context.n_media = n_media;
    return context;
}

void kvs_key_context_set_origin(struct kvs_key_context *context,
                                const struct kvs_key_origin *origin);

/* The count of items that lie before `position`. KVSHM_INVALID if one straddles it. */
enum kvshm_status kvs_key_media_before(const struct kvs_key_context *context, uint32_t position,
                                       uint32_t *n_media);

/*
 * Turn a caller's digests into keys under this root, or such keys back into the digests.
 * With no model id, epoch or scope they are the same.
 */
void kvs_key_mask(struct kvs_key *keys, uint32_t n_keys, const struct kvs_key_context *context);

/* Compute keys[first .. end), one for each unit of tokens. Those before first are there already. */
void kvs_key_chain(struct kvs_key *keys, uint32_t first, uint32_t end, const uint32_t *tokens,
                   uint32_t unit_tokens, const struct kvs_key_context *context);

#endif

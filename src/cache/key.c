/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/key.h"

#include <endian.h>
#include <nettle/sha2.h>
#include <nettle/version.h>

#include "src/base/arith.h"

/* Each field is a tag, a length and its bytes, so no two lists of fields give the same message. */
enum {
    TAG_PARENT = 'P',
    TAG_TOKENS = 'T',
    FIELD_HEAD_BYTES = 5,
    BUFFER_TOKENS = 256
};

static uint8_t *put_u32(uint8_t *at, uint32_t value)
{
    value = htole32(value);
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

static uint8_t *put_field_head(uint8_t *at, uint8_t tag, uint32_t bytes)
{
    *at = tag;
    return put_u32(at + 1, bytes);
}

static void hash_unit(struct kvs_key *key, const struct kvs_key *parent, const uint32_t *tokens,
                      uint32_t n_tokens)
{
    uint8_t buffer[2 * FIELD_HEAD_BYTES + KVSHM_KEY_BYTES + BUFFER_TOKENS * 4];
    uint8_t *at = put_field_head(buffer, TAG_PARENT, sizeof(*parent));
    struct sha256_ctx sha;

    memcpy(at, parent, sizeof(*parent));
    at = put_field_head(at + sizeof(*parent), TAG_TOKENS, n_tokens * 4);

    sha256_init(&sha);
    for (uint32_t i = 0; i < n_tokens; at = buffer) {
        for (uint32_t end = kvs_min(i + BUFFER_TOKENS, n_tokens); i < end; i++)
            at = put_u32(at, tokens[i]);
        sha256_update(&sha, (size_t)(at - buffer), buffer);
    }
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(&sha, key->bytes);
#else
    sha256_digest(&sha, sizeof(key->bytes), key->bytes);
#endif
}

void kvs_key_chain(struct kvs_key *keys, uint32_t first, uint32_t end, const uint32_t *tokens,
                   uint32_t unit_tokens)
{
    static const struct kvs_key root;

    for (uint32_t i = first; i < end; i++)
        hash_unit(&keys[i], i ? &keys[i - 1] : &root, tokens + (size_t)i * unit_tokens,
                  unit_tokens);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An object's key must name all that its bytes depend on. A prefix key covers the tokens and the
 * salt. A "space" is the digest of the rest: the model, the element type and the layout. An
 * object's key is its prefix key XOR a mask, which is the digest of the space and the cache group.
 *
 * Objects on disk and on a remote outlive releases, so this encoding must never change.
 */
#ifndef KVS_STORE_SPACE_H
#define KVS_STORE_SPACE_H

#include <nettle/sha2.h>

#include "src/cache/pool/key.h"

struct kvs_space_builder {
    struct sha256_ctx sha;
};

/* `user` tells apart those who describe their objects in different ways. */
void kvs_space_begin(struct kvs_space_builder *builder, const char *user);

/* A number is 64 bits, little-endian. A text is its length as a number, and then its bytes. */
void kvs_space_add_number(struct kvs_space_builder *builder, uint64_t number);
void kvs_space_add_text(struct kvs_space_builder *builder, const char *text);

struct kvs_key kvs_space_end(struct kvs_space_builder *builder);

struct kvs_key kvs_space_mask(const struct kvs_key *space, uint32_t group);

/* Turns a prefix key into an object's key, and back. */
static inline struct kvs_key kvs_space_apply(const struct kvs_key *mask, const struct kvs_key *key)
{
    struct kvs_key result;

    for (size_t i = 0; i < sizeof(result.bytes); i++)
        result.bytes[i] = key->bytes[i] ^ mask->bytes[i];
    return result;
}

/* An object's label lets a reader of events pick out a space's objects, and their cache groups. */
static inline uint32_t kvs_space_label(const struct kvs_key *space, uint32_t group)
{
    uint32_t tag = (uint32_t)space->bytes[0] << 24 | (uint32_t)space->bytes[1] << 16 |
                   (uint32_t)space->bytes[2] << 8 | space->bytes[3];

    return tag - tag % KVSHM_MAX_GROUPS + group;
}

/* KVSHM_INVALID unless the option `what` is a text that a shared store can go by. */
enum kvshm_status kvs_space_check_text(const char *what, const char *text, const char *example);

#endif

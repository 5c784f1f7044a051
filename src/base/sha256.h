/* SPDX-License-Identifier: Apache-2.0 */
/* SHA-256 helpers on top of nettle, whose API differs between releases 3 and 4. */
#ifndef KVS_BASE_SHA256_H
#define KVS_BASE_SHA256_H

#include <endian.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <string.h>

static inline void kvs_sha256_finish(struct sha256_ctx *sha, uint8_t digest[SHA256_DIGEST_SIZE])
{
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(sha, digest);
#else
    sha256_digest(sha, SHA256_DIGEST_SIZE, digest);
#endif
}

/* Finish, and return the digest's first 64 bits. */
static inline uint64_t kvs_sha256_finish_short(struct sha256_ctx *sha)
{
    uint8_t digest[SHA256_DIGEST_SIZE];
    uint64_t word;

    kvs_sha256_finish(sha, digest);
    memcpy(&word, digest, sizeof(word));
    return word;
}

/* The first 64 bits of a text's digest. */
static inline uint64_t kvs_sha256_short(const char *text)
{
    struct sha256_ctx sha;

    sha256_init(&sha);
    sha256_update(&sha, strlen(text), (const uint8_t *)text);
    return kvs_sha256_finish_short(&sha);
}

/*
 * Append the padding of FIPS 180-4 in place, and return the new length. The buffer needs room for
 * 72 more bytes.
 */
static inline size_t kvs_sha256_pad(uint8_t *message, size_t bytes)
{
    uint64_t bits = htobe64(bytes * 8);
    size_t padded =
        (bytes + sizeof(bits)) / SHA256_BLOCK_SIZE * SHA256_BLOCK_SIZE + SHA256_BLOCK_SIZE;

    message[bytes] = 0x80;
    memset(message + bytes + 1, 0, padded - sizeof(bits) - bytes - 1);
    memcpy(message + padded - sizeof(bits), &bits, sizeof(bits));
    return padded;
}

/* The digest of a message that kvs_sha256_pad() has padded. This skips nettle's final step. */
static inline void kvs_sha256_of_padded(const uint8_t *message, size_t bytes,
                                        uint8_t digest[SHA256_DIGEST_SIZE])
{
    struct sha256_ctx sha;

    sha256_init(&sha);
    sha256_update(&sha, bytes, message);
    for (size_t i = 0; i < SHA256_DIGEST_SIZE / 4; i++)
        memcpy(digest + 4 * i, &(uint32_t){htobe32(sha.state[i])}, 4);
}

#endif

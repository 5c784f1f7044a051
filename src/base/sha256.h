/* SPDX-License-Identifier: Apache-2.0 */
/* SHA-256, from any release of nettle. */
#ifndef KVS_BASE_SHA256_H
#define KVS_BASE_SHA256_H

#include <nettle/sha2.h>
#include <nettle/version.h>

static inline void kvs_sha256_finish(struct sha256_ctx *sha, uint8_t digest[SHA256_DIGEST_SIZE])
{
#if NETTLE_VERSION_MAJOR >= 4
    sha256_digest(sha, digest);
#else
    sha256_digest(sha, SHA256_DIGEST_SIZE, digest);
#endif
}

#endif

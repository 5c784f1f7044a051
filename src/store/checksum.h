/* SPDX-License-Identifier: Apache-2.0 */
/* The checksum of an object on disk or on a remote. It is part of both formats. */
#ifndef KVS_STORE_CHECKSUM_H
#define KVS_STORE_CHECKSUM_H

#include <stdint.h>
#include <xxhash.h>

#include <kvshm/types.h>

/* The key is the seed, so whole bytes that lie under another key fail too. */
static inline uint64_t kvs_object_checksum(const uint8_t *key, const void *data, uint32_t bytes)
{
    return XXH3_64bits_withSeed(data, bytes, XXH3_64bits(key, KVSHM_KEY_BYTES));
}

#endif

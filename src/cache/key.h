/* SPDX-License-Identifier: Apache-2.0 */
/* Keys: a SHA-256 chain that names a whole prefix. docs/architecture.md gives the encoding. */
#ifndef KVS_CACHE_KEY_H
#define KVS_CACHE_KEY_H

#include <stdbool.h>
#include <string.h>

#include <kvshm/leader.h>

struct kvs_key {
    uint8_t bytes[KVSHM_KEY_BYTES];
};

static inline bool kvs_key_equal(const struct kvs_key *a, const struct kvs_key *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

/* Compute keys[first .. end), one for each unit of tokens. Those before first are there already. */
void kvs_key_chain(struct kvs_key *keys, uint32_t first, uint32_t end, const uint32_t *tokens,
                   uint32_t unit_tokens);

#endif

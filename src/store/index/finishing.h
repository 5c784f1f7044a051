/* SPDX-License-Identifier: Apache-2.0 */
/* Gathering the keys of a finished sequence, so that a tier's eviction policy can judge them. */
#ifndef KVS_STORE_INDEX_FINISHING_H
#define KVS_STORE_INDEX_FINISHING_H

#include "src/store/index/tier.h"

/*
 * Take the next key, with its KVS_RELEASE_* flags. When the last has come, the sequence's objects
 * count as used, and the policy judges them.
 */
void kvs_tier_release(struct kvs_tier *tier, uint64_t word, uint32_t flags);

/* Whether some keys of a sequence have come, but not its last. */
static inline bool kvs_tier_is_releasing(const struct kvs_tier *tier)
{
    return tier->finishing->n_keys;
}

#endif

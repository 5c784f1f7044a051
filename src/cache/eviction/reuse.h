/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Learning how soon keys come back, for each class of block, whether or not they were still cached.
 *
 * The history remembers a sample of the released keys, several times as far back as the pool holds
 * them. When a key comes back, that is counted as an event at the key's age. Meanwhile a clock hand
 * sweeps the history, and counts the keys of each age that have not come back: the exposure. Events
 * divided by exposure give the rate of return at each age, as in a survival analysis, so keys that
 * were forgotten or may yet come back do not bias it. From those rates follows a block's worth at
 * any age: the most hits per unit of time that keeping it for some time longer can be expected to
 * bring.
 *
 * Time is counted in sampled releases, so the same calls always give the same decisions.
 */
#ifndef KVS_CACHE_EVICTION_REUSE_H
#define KVS_CACHE_EVICTION_REUSE_H

#include "src/cache/pool/free_queue.h"

enum {
    KVS_REUSE_CLASSES = KVS_POLICY_LANES,
    KVS_REUSE_AGES = 32,
    KVS_REUSE_WAYS = 8,
    KVS_REUSE_BATCH = 256
};

struct kvs_history_entry {
    unsigned released_at : 24; /* which wraps long after the oldest age */
    unsigned uses : 4;         /* by different sequences */
    unsigned turn : 4;         /* of the last of them, in its conversation */
    unsigned tag : 26;         /* zero if it is unused */
    unsigned away_as : 6;      /* 1 + its class; or zero once it has returned */
};

struct kvs_reuse {
    struct kvs_history_entry *history;
    uint32_t n_entries; /* a power of two */
    uint32_t sample_mask;
    uint32_t age_shift;
    uint32_t now;
    uint32_t refresh_ticks; /* between the refreshes of two classes, which must stay comparable */
    uint32_t next_class;    /* to refresh */
    float decay;            /* of a class's counts, at each refresh */
    float run_ticks; /* how many keys a sequence releases, on average; they return together */
    float events[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
    float visits[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
    float releases[KVS_REUSE_CLASSES];
    float company[KVS_REUSE_CLASSES]; /* for each of those, the keys released with it */
    float doubt[KVS_REUSE_CLASSES];   /* its worth may be off by this factor, from 2 down to 1 */
    float common_rates[KVS_REUSE_AGES];
    float worth[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
};

uint32_t kvs_reuse_history_entries(uint32_t n_blocks);

/* Both must be zeroed, and `history` must have kvs_reuse_history_entries() entries. */
void kvs_reuse_init(struct kvs_reuse *reuse, struct kvs_history_entry *history, uint32_t n_blocks);

/* Callers' digests may be short, so only the first 8 bytes are used. */
static inline uint64_t kvs_reuse_hash(const struct kvs_key *key)
{
    uint64_t word;

    memcpy(&word, key->bytes, sizeof(word));
    word *= UINT64_C(0x9e3779b97f4a7c15);
    return word ^ word >> 32;
}

static inline bool kvs_reuse_samples(const struct kvs_reuse *reuse, uint64_t hash)
{
    return !(hash >> 20 & reuse->sample_mask);
}

/* List the sampled ones among up to KVS_REUSE_BATCH keys, and prefetch their entries. */
uint32_t kvs_reuse_sample(const struct kvs_reuse *reuse, const struct kvs_key *keys,
                          uint32_t n_keys, uint8_t *sampled);

/* The history entry of a sampled key, or NULL. */
struct kvs_history_entry *kvs_reuse_find(const struct kvs_reuse *reuse, uint64_t hash);

/* The same, but a key that has none gets one, with one use, in place of an old entry. */
struct kvs_history_entry *kvs_reuse_remember(struct kvs_reuse *reuse, uint64_t hash);

void kvs_reuse_note_sequence(struct kvs_reuse *reuse, uint32_t n_sampled);
/* `nth` counts the consecutive sampled keys of this class in this release, from 1. */
void kvs_reuse_note_release(struct kvs_reuse *reuse, struct kvs_history_entry *entry,
                            unsigned class, uint32_t nth);
void kvs_reuse_note_return(struct kvs_reuse *reuse, struct kvs_history_entry *entry);

float kvs_reuse_worth(const struct kvs_reuse *reuse, unsigned class, uint32_t released_at);

#endif

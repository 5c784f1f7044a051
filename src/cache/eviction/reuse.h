/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Learning how soon keys come back, for each class of block, whether or not they were still cached.
 *
 * A history remembers a sample of the keys, several times as far back as the pool reaches. A key's
 * return counts as an event at its age. A hand goes round the history and counts the keys that are
 * still away at each age. Events over that exposure are the rate of return, which keys that were
 * forgotten or are yet to come do not bias. From the rates follows what a block of any age is
 * worth: the most hits per unit of time that keeping it for some while longer can be expected to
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
    unsigned turn : 4;         /* of the last one, in its conversation */
    unsigned tag : 26;         /* zero if it is unused */
    unsigned away_as : 6;      /* 1 + its class; or zero once it has returned */
};

struct kvs_reuse {
    struct kvs_history_entry *history;
    uint32_t n_entries; /* a power of two */
    uint32_t sample_mask;
    uint32_t age_shift;
    uint32_t now;
    uint32_t refresh_ticks; /* between one class and the next; much more, and they disagree */
    uint32_t next_class;    /* to refresh */
    float decay;            /* of a class's counts, at each refresh */
    float run_ticks; /* how many keys a sequence releases, on average; they return together */
    float events[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
    float visits[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
    float releases[KVS_REUSE_CLASSES];
    float company[KVS_REUSE_CLASSES]; /* summed over those: the class's keys in the same release */
    float doubt[KVS_REUSE_CLASSES];   /* its worth may be off by this factor, from 2 down to 1 */
    float common_rates[KVS_REUSE_AGES];
    float worth[KVS_REUSE_CLASSES][KVS_REUSE_AGES];
};

uint32_t kvs_reuse_history_entries(uint32_t n_blocks);

/* Both are zeroed, and the history has that many memories. */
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

/* List the sampled ones among up to KVS_REUSE_BATCH keys, and start to fetch their memories. */
uint32_t kvs_reuse_sample(const struct kvs_reuse *reuse, const struct kvs_key *keys,
                          uint32_t n_keys, uint8_t *sampled);

/* The memory of a sampled key, or NULL. */
struct kvs_history_entry *kvs_reuse_find(const struct kvs_reuse *reuse, uint64_t hash);

/* The same, but it makes one of a single use, in place of an old one. */
struct kvs_history_entry *kvs_reuse_remember(struct kvs_reuse *reuse, uint64_t hash);

void kvs_reuse_note_sequence(struct kvs_reuse *reuse, uint32_t n_sampled);
/* It is the nth key in a row of its class in this release. */
void kvs_reuse_note_release(struct kvs_reuse *reuse, struct kvs_history_entry *entry,
                            unsigned class, uint32_t nth);
void kvs_reuse_note_return(struct kvs_reuse *reuse, struct kvs_history_entry *entry);

float kvs_reuse_worth(const struct kvs_reuse *reuse, unsigned class, uint32_t released_at);

#endif

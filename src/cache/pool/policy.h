/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The hooks through which the pool asks an eviction policy. A policy orders the free blocks that
 * have a key, and are neither spare nor retained. The policies are in src/cache/eviction/.
 */
#ifndef KVS_CACHE_POOL_POLICY_H
#define KVS_CACHE_POOL_POLICY_H

#include "src/cache/pool/free_queue.h"

struct kvs_pool;

/* A sequence, as a policy sees it. Only the first 8 bytes of each key are read. */
struct kvs_visit {
    const struct kvs_key *keys;
    uint32_t n_keys;
    uint32_t n_prompt_keys; /* the rest are of its output */
    uint64_t pool_keys;     /* how many such keys the pool has room for */
};

/* Blocks that a sequence is about to release in one cache group. Some may be the null block. */
struct kvs_release {
    const int32_t *ids;
    uint32_t n_ids;
    uint32_t first_key; /* where ids[0] starts among the sequence's keys */
    uint32_t keys_per_block;
    /*
     * NULL if end() has just been called for the sequence. Otherwise the sequence goes on, and this
     * is a number that the policy keeps with it until then. It starts as zero.
     */
    uint32_t *early;
};

/* Without hooks, the blocks go in the order of their release, which is LRU. */
/* Why a free block leaves its lane. */
enum kvs_exit {
    KVS_EXIT_WANTED,
    KVS_EXIT_EVICTED,
    KVS_EXIT_OVERRULED /* the engine retains or forgets it, as it would under any policy */
};

struct kvs_eviction {
    const char *name;
    /* Windows and states are cached in more places than vLLM's, and some of those are spare. */
    bool keeps_more;

    /*
     * What the policy learns lies in shared memory, at pool->learned, so that a successor has it
     * too. That starts out zeroed, and may hold anything at all after a crash.
     */
    uint64_t (*learned_bytes)(uint32_t n_blocks);
    /* Make pool->policy: private memory, which is freed with free(). NULL if memory runs out. */
    void *(*open)(const struct kvs_pool *pool);

    /* Put a block into KVS_LANE_POLICY. If its `lane` says that already, it has a label. */
    void (*add)(struct kvs_pool *pool, uint32_t block);
    /* The block to give up next, which stays in the lane. The lane is not empty. */
    uint32_t (*choose)(struct kvs_pool *pool);
    /* A block is about to leave the lane. */
    void (*remove)(struct kvs_pool *pool, uint32_t block, enum kvs_exit why);
    /* The lane has been emptied at once, without remove(). */
    void (*clear)(struct kvs_pool *pool);

    /* A sequence has been admitted. */
    void (*begin)(struct kvs_pool *pool, const struct kvs_visit *visit);
    /*
     * A sequence is about to release its last blocks. If it has not finished, and so will be back
     * for them, the visit has no keys. `early` is that of its releases so far.
     */
    void (*end)(struct kvs_pool *pool, const struct kvs_visit *visit, uint32_t early);
    /* Label the blocks that have a key and are not spare. add() follows once their holds are gone.
     */
    void (*label)(struct kvs_pool *pool, const struct kvs_release *release);
};

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The hooks through which the pool asks an eviction policy. A policy orders the free blocks that
 * have a key and are not retained. The policies themselves are in src/cache/eviction/.
 */
#ifndef KVS_CACHE_POOL_POLICY_H
#define KVS_CACHE_POOL_POLICY_H

#include "src/cache/pool/free_queue.h"

struct kvs_pool;

/* The blocks that a sequence is about to release in one cache group. Some may be the null block. */
struct kvs_release {
    const int32_t *ids;
    uint32_t n_ids;
    uint32_t n_hit_ids;    /* this many at the start were hits */
    uint32_t n_prompt_ids; /* this many hold its prompt, and the rest its output */
    uint32_t eviction_class;
};

/* A bit of an eviction class: the sequence is being preempted, and so will be back. */
#define KVS_CLASS_PREEMPTED 0x80000000U

struct kvs_eviction {
    const char *name;
    /* Put a block into one of the policy's lanes. */
    void (*add)(struct kvs_pool *pool, uint32_t block);
    /* The block to give up next, which stays in its lane; or the null block if there is none. */
    uint32_t (*choose)(struct kvs_pool *pool);

    /* The rest may be NULL. The state is private memory, and is freed with free(). */
    void *(*make_state)(uint32_t n_blocks);
    /* A block is about to leave one of its lanes. */
    void (*remove)(struct kvs_pool *pool, uint32_t block);
    /* All of its lanes have been emptied at once, without remove(). */
    void (*clear)(struct kvs_pool *pool);
    /*
     * A sequence has been admitted. Returns its eviction class: a number of the policy's choice,
     * which comes back in label() and at the sequence's next admission. At its first, zero comes
     * in.
     */
    uint32_t (*meet)(struct kvs_pool *pool, const struct kvs_key *keys, uint32_t n_keys,
                     uint32_t hash_tokens, uint32_t eviction_class);
    /* A sequence is releasing blocks. add() follows for each, once its last hold is gone. */
    void (*label)(struct kvs_pool *pool, const struct kvs_release *release);
};

#endif

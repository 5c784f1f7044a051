/* SPDX-License-Identifier: Apache-2.0 */
/* An eviction policy orders the free blocks that have a key and are not retained. */
#ifndef KVS_CACHE_POOL_POLICY_H
#define KVS_CACHE_POOL_POLICY_H

#include "src/cache/pool/free_queue.h"

struct kvs_pool;

/* A sequence's blocks in one group, as it lets go of them. Null entries are passed over. */
struct kvs_release {
    const int32_t *ids;
    uint32_t n_ids;
    uint32_t n_hit_ids;    /* the first so many were hits */
    uint32_t n_prompt_ids; /* the rest hold its output */
    uint32_t eviction_class;
};

/* In a trait: it is being preempted, and so will be back. */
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
    /* A sequence has been admitted. Returns its trait, which is zero the first time. */
    uint32_t (*meet)(struct kvs_pool *pool, const struct kvs_key *keys, uint32_t n_keys,
                     uint32_t hash_tokens, uint32_t eviction_class);
    /* Comes before add(), which others' holds may put off. */
    void (*label)(struct kvs_pool *pool, const struct kvs_release *release);
};

extern const struct kvs_eviction kvs_eviction_adaptive;
extern const struct kvs_eviction kvs_eviction_lru;

#endif

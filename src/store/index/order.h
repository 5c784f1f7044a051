/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The order in which a tier gives up its objects. It is a pool's free queue under a pool's eviction
 * policy, in which block i stands for record i.
 *
 * An object that is new or has just been used is loose, and stays as long as it would under LRU.
 * When its sequence has finished, kvs_order_release() lets the policy judge it.
 */
#ifndef KVS_STORE_INDEX_ORDER_H
#define KVS_STORE_INDEX_ORDER_H

#include "src/cache/pool/pool.h"

#define KVS_LANE_CONDEMNED KVS_LANE_RETAINED /* a tier retains nothing */

struct kvs_order {
    struct kvs_pool pool;
    uint32_t n_condemned;
};

/* `learned` is the policy's shared memory. Returns false if memory runs out; close it then too. */
bool kvs_order_open(struct kvs_order *order, const struct kvs_eviction *eviction, void *learned,
                    uint32_t n_records);

/* Accepts one that is all zeros. */
void kvs_order_close(struct kvs_order *order);

/* Add a new object; or one that an earlier writer has left, with what the policy knew of it. */
void kvs_order_add(struct kvs_order *order, uint32_t id, bool is_inherited);

void kvs_order_remove(struct kvs_order *order, uint32_t id);
void kvs_order_use(struct kvs_order *order, uint32_t id);

/* A sequence has finished. ids[i] is the object of its key i. */
void kvs_order_release(struct kvs_order *order, const struct kvs_visit *visit, const int32_t *ids);

/* The policy's choice of an object to give up. There must be one that is not condemned. */
static inline uint32_t kvs_order_choose(struct kvs_order *order)
{
    return kvs_pool_choose(&order->pool);
}

/*
 * For a choice that is still being written. Unless it is LRU's choice too, have it wait among the
 * condemned until it is removed or used, and return true.
 */
bool kvs_order_condemn(struct kvs_order *order, uint32_t id);

/* The one that has waited there longest, or zero. */
static inline uint32_t kvs_order_first_condemned(const struct kvs_order *order)
{
    return order->pool.lanes[KVS_LANE_CONDEMNED].first;
}

/* How many objects it has, counted one by one. */
uint32_t kvs_order_count(const struct kvs_order *order);

#endif

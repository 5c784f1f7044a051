/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/order.h"

#include <stdlib.h>

bool kvs_order_open(struct kvs_order *order, const struct kvs_eviction *eviction, void *learned,
                    uint32_t n_records)
{
    order->pool = (struct kvs_pool){
        .counters = calloc(1, sizeof(struct kvs_pool_counters)),
        .blocks = calloc(n_records, sizeof(struct kvs_block)),
        .learned = learned,
        .eviction = eviction,
        .n_blocks = n_records,
    };
    return order->pool.counters && order->pool.blocks && !kvs_pool_open(&order->pool);
}

void kvs_order_close(struct kvs_order *order)
{
    kvs_pool_close(&order->pool);
    free(order->pool.counters);
    free(order->pool.blocks);
}

void kvs_order_add(struct kvs_order *order, uint32_t id, bool is_inherited)
{
    order->pool.blocks[id].state = KVS_BLOCK_KEYED;
    order->pool.blocks[id].lane = is_inherited ? KVS_LANE_POLICY : KVS_LANE_EMPTY;
    kvs_pool_enqueue(&order->pool, id, &(uint32_t){0});
}

static void dequeue(struct kvs_order *order, uint32_t id, enum kvs_exit why)
{
    order->n_condemned -= order->pool.blocks[id].lane == KVS_LANE_CONDEMNED;
    kvs_pool_dequeue(&order->pool, id, why);
}

void kvs_order_remove(struct kvs_order *order, uint32_t id)
{
    dequeue(order, id, KVS_EXIT_EVICTED);
}

void kvs_order_use(struct kvs_order *order, uint32_t id)
{
    dequeue(order, id, KVS_EXIT_WANTED);
    kvs_order_add(order, id, false);
}

void kvs_order_release(struct kvs_order *order, const struct kvs_visit *visit, const int32_t *ids)
{
    struct kvs_pool *pool = &order->pool;

    kvs_pool_begin_visit(pool, visit);
    kvs_pool_end_visit(pool, visit, 0);
    for (uint32_t i = visit->n_keys; i--;) {
        dequeue(order, (uint32_t)ids[i], KVS_EXIT_WANTED);
        kvs_pool_label(pool, &(struct kvs_release){&ids[i], 1, i, .keys_per_block = 1});
        kvs_order_add(order, (uint32_t)ids[i], true);
    }
}

bool kvs_order_condemn(struct kvs_order *order, uint32_t id)
{
    if (id == order->pool.lanes[KVS_LANE_POLICY].first)
        return false;
    kvs_order_remove(order, id);
    kvs_queue_append(order->pool.blocks, order->pool.lanes, KVS_LANE_CONDEMNED, id);
    order->n_condemned++;
    return true;
}

uint32_t kvs_order_count(const struct kvs_order *order)
{
    uint32_t n = 0;

    for (uint32_t id = order->pool.blocks[0].next; id; id = order->pool.blocks[id].next)
        n++;
    return n;
}

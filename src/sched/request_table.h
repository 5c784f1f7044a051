/* SPDX-License-Identifier: Apache-2.0 */
/* Finding a request by its sequence handle: a hash table, chained through the requests. */
#ifndef KVS_SCHED_REQUEST_TABLE_H
#define KVS_SCHED_REQUEST_TABLE_H

#include "src/sched/request.h"

struct kvs_request_table {
    struct kvs_request **buckets;
    uint32_t n_buckets;
};

/* The link that points at the handle's request, or else the NULL that ends its chain. */
static inline struct kvs_request **kvs_request_table_link(const struct kvs_request_table *table,
                                                          kvshm_seq seq)
{
    uint64_t hash = seq * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    struct kvs_request **link = &table->buckets[hash * table->n_buckets >> 32];

    while (*link && (*link)->seq != seq)
        link = &(*link)->next_in_bucket;
    return link;
}

/* NULL if the sequence belongs to no request. */
static inline struct kvs_request *kvs_request_table_find(const struct kvs_request_table *table,
                                                         kvshm_seq seq)
{
    return *kvs_request_table_link(table, seq);
}

/* Rehash into n_buckets. A zeroed table needs this before use. Returns false if memory runs out. */
bool kvs_request_table_resize(struct kvs_request_table *table, uint32_t n_buckets);

void kvs_request_table_add(struct kvs_request_table *table, struct kvs_request *request);
void kvs_request_table_remove(struct kvs_request_table *table, const struct kvs_request *request);

/* Frees the buckets, and not the requests. */
void kvs_request_table_destroy(struct kvs_request_table *table);

#endif

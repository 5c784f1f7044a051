/* SPDX-License-Identifier: Apache-2.0 */
/* The operations of the request table that are not needed in every step. */
#include "src/sched/request_table.h"

#include <stdlib.h>

bool kvs_request_table_resize(struct kvs_request_table *table, uint32_t n_buckets)
{
    struct kvs_request_table resized = {calloc(n_buckets, sizeof(struct kvs_request *)), n_buckets};

    if (!resized.buckets)
        return false;
    for (uint32_t i = 0; i < table->n_buckets; i++) {
        for (struct kvs_request *request = table->buckets[i], *next; request; request = next) {
            next = request->next_in_bucket;
            kvs_request_table_add(&resized, request);
        }
    }
    free(table->buckets);
    *table = resized;
    return true;
}

void kvs_request_table_add(struct kvs_request_table *table, struct kvs_request *request)
{
    request->next_in_bucket = NULL;
    *kvs_request_table_link(table, request->seq) = request;
}

void kvs_request_table_remove(struct kvs_request_table *table, const struct kvs_request *request)
{
    *kvs_request_table_link(table, request->seq) = request->next_in_bucket;
}

void kvs_request_table_destroy(struct kvs_request_table *table)
{
    free(table->buckets);
}

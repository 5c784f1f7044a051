/* SPDX-License-Identifier: Apache-2.0 */
/* Sorting ids by a number. It is a radix sort, since qsort() takes five times as long. */
#ifndef KVS_BASE_SORT_H
#define KVS_BASE_SORT_H

#include <stdint.h>

struct kvs_sort_item {
    uint64_t by;
    uint64_t id;
};

/* `spare` has room for n items too. Returns the one of the two arrays that ends up sorted. */
struct kvs_sort_item *kvs_sort(struct kvs_sort_item *items, struct kvs_sort_item *spare,
                               uint32_t n);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/base/sort.h"

enum {
    RADIX_BITS = 11,
    RADIX = 1 << RADIX_BITS
};

struct kvs_sort_item *kvs_sort(struct kvs_sort_item *items, struct kvs_sort_item *spare, uint32_t n)
{
    uint64_t bits = 0;

    for (uint32_t i = 0; i < n; i++)
        bits |= items[i].by;
    for (unsigned shift = 0; shift < 64 && bits >> shift; shift += RADIX_BITS) {
        uint32_t starts[RADIX + 1] = {0};
        struct kvs_sort_item *sorted = spare;

        for (uint32_t i = 0; i < n; i++)
            starts[(items[i].by >> shift) % RADIX + 1]++;
        for (uint32_t digit = 0; digit < RADIX; digit++)
            starts[digit + 1] += starts[digit];
        for (uint32_t i = 0; i < n; i++)
            sorted[starts[(items[i].by >> shift) % RADIX]++] = items[i];
        spare = items;
        items = sorted;
    }
    return items;
}

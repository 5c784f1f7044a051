/* SPDX-License-Identifier: Apache-2.0 */
/* Arrays that grow by one item at a time. */
#ifndef KVS_TRACE_ARRAY_H
#define KVS_TRACE_ARRAY_H

#include <inttypes.h>
#include <stdlib.h>

#include "src/trace/error.h"

/*
 * Make room for one more item. An array of n items has a capacity of the next power of two, so it
 * is full when n is a power of two. Returns NULL, and leaves the array alone, if memory runs out.
 */
static inline void *make_room(void *items, uint64_t n, size_t item_bytes, struct trace_error *error)
{
    if (n & (n - 1))
        return items;

    void *larger = reallocarray(items, n ? 2 * n : 1, item_bytes);
    if (!larger)
        trace_error_set(error, "out of memory for %" PRIu64 " items of %zu bytes", 2 * n,
                        item_bytes);
    return larger;
}

#endif

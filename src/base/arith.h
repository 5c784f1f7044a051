/* SPDX-License-Identifier: Apache-2.0 */
/* Integer helpers, and the carving of one allocation into arrays. */
#ifndef KVS_BASE_ARITH_H
#define KVS_BASE_ARITH_H

#include <stddef.h>
#include <stdint.h>

#define KVS_CACHE_LINE 64U

#define KVS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline uint32_t kvs_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

static inline uint32_t kvs_max(uint32_t a, uint32_t b)
{
    return a > b ? a : b;
}

static inline uint64_t kvs_min64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t kvs_max64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* a - b, but never below zero. Every "how many more" goes through here, so that none can wrap. */
static inline uint32_t kvs_excess(uint32_t a, uint32_t b)
{
    return a > b ? a - b : 0;
}

static inline uint32_t kvs_ceil_div(uint32_t a, uint32_t b)
{
    return a / b + (a % b != 0);
}

static inline uint32_t kvs_round_down(uint32_t a, uint32_t unit)
{
    return a - a % unit;
}

static inline uint64_t kvs_round_up(uint64_t a, uint64_t unit)
{
    return (a + unit - 1) / unit * unit;
}

static inline uint32_t kvs_gcd(uint32_t a, uint32_t b)
{
    while (b) {
        uint32_t rest = a % b;

        a = b;
        b = rest;
    }
    return a;
}

/*
 * With a NULL base an arena only measures, so the code that sizes a region is the code that lays
 * it out. The limits in <kvshm/types.h> keep every sum here far below 2^64.
 */
struct kvs_arena {
    char *base;
    uint64_t used;
};

static inline void *kvs_arena_take(struct kvs_arena *arena, uint64_t count, size_t item_bytes)
{
    void *start = arena->base ? arena->base + arena->used : NULL;

    arena->used += kvs_round_up(count * item_bytes, KVS_CACHE_LINE);
    return start;
}

#endif

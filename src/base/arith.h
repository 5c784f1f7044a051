/* SPDX-License-Identifier: Apache-2.0 */
/* Integer helpers, prefetching, and an arena that lays out several arrays in one allocation. */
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

/* a - b, or zero if b is larger. Use it for every "how many more", so that none can wrap. */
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

/* The least common multiple of two positive numbers. It is never zero. */
static inline uint64_t kvs_lcm(uint32_t a, uint32_t b)
{
    return kvs_max64((uint64_t)(a / kvs_gcd(a, b)) * b, 1);
}

/* How many bits it takes to write the number: 0, 1, 2, 2, 3 and so on. */
static inline uint32_t kvs_octave(uint64_t n)
{
    return n ? 64 - (uint32_t)__builtin_clzll(n) : 0;
}

/* The least power of two that is n or more. */
static inline uint64_t kvs_power_of_two(uint64_t n)
{
    return UINT64_C(1) << kvs_octave(n ? n - 1 : 0);
}

/* gcc takes a function or a loop that only prefetches for one without effect, and deletes it. */
static inline void kvs_prefetch(const void *address)
{
    __builtin_prefetch(address);
    __asm__ volatile("");
}

static inline void kvs_prefetch_to_write(const void *address)
{
    __builtin_prefetch(address, 1);
    __asm__ volatile("");
}

/*
 * Hands out arrays one after another, each starting on a cache line. With a NULL base it only adds
 * up `used`, so the same code can first size a region and then lay it out. The limits in
 * <kvshm/types.h> keep every sum here far below 2^64.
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

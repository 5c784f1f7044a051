/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which units of a tier are taken. This is the server's private memory.
 *
 * The objects form a ring in the order of their places, through extent 0, which has no units and
 * lies at the start. Free space is just the gap after an extent, so neighbouring gaps merge by
 * themselves. Extents that have a gap are also listed by its size.
 */
#ifndef KVS_STORE_INDEX_EXTENTS_H
#define KVS_STORE_INDEX_EXTENTS_H

#include <stdbool.h>
#include <stdint.h>

#define KVS_NO_GAP UINT32_MAX

struct kvs_extent {
    uint32_t start;
    uint32_t end;
    uint32_t prev;
    uint32_t next;
    uint32_t prev_alike; /* in its list of gaps, or KVS_NO_GAP */
    uint32_t next_alike;
};

struct kvs_extents {
    struct kvs_extent *all; /* one for each record */
    uint32_t n_units;
    uint32_t gaps[32]; /* list b has the gaps of 2^b units up to twice that */
};

/* False if memory has run out. */
bool kvs_extents_open(struct kvs_extents *extents, uint32_t n_units, uint32_t n_records);
void kvs_extents_close(struct kvs_extents *extents);

/* The free units after an extent. */
static inline uint32_t kvs_extents_gap(const struct kvs_extents *extents, uint32_t id)
{
    const struct kvs_extent *extent = &extents->all[id];

    return (extent->next ? extents->all[extent->next].start : extents->n_units) - extent->end;
}

/* An extent with a gap of at least n_units, or KVS_NO_GAP. It can overlook one that barely fits. */
uint32_t kvs_extents_find_gap(const struct kvs_extents *extents, uint32_t n_units);

/* Put extent `id` into the gap after `prev`. */
void kvs_extents_insert(struct kvs_extents *extents, uint32_t prev, uint32_t id, uint32_t start,
                        uint32_t n_units);

/* Returns the extent before it, whose gap has grown. */
uint32_t kvs_extents_remove(struct kvs_extents *extents, uint32_t id);

#endif

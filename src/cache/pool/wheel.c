/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/wheel.h"

#include <stdlib.h>

struct kvs_wheel *kvs_wheel_create(uint32_t n_blocks)
{
    uint32_t n = n_blocks + KVS_WHEEL_RINGS;
    struct kvs_wheel *wheel = calloc(1, sizeof(*wheel) + n * sizeof(*wheel->entries));

    if (!wheel)
        return NULL;
    wheel->n_blocks = n_blocks;
    for (uint32_t head = n_blocks; head < n; head++)
        wheel->entries[head] = (struct kvs_retention_entry){.prev = head, .next = head};
    return wheel;
}

static void leave_ring(struct kvs_retention_entry *entries, uint32_t block)
{
    entries[entries[block].prev].next = entries[block].next;
    entries[entries[block].next].prev = entries[block].prev;
}

static void join_ring(struct kvs_wheel *wheel, uint32_t block)
{
    struct kvs_retention_entry *entries = wheel->entries;
    uint32_t level = entries[block].level;
    uint32_t until_tick = entries[block].until_tick[level - 1];
    uint32_t ring =
        (level == KVS_PIN_LEVEL ? KVS_FIRST_PIN_RING : 0) + until_tick % KVS_WHEEL_TICKS;
    uint32_t head = wheel->n_blocks + (until_tick == KVS_NEVER ? KVS_ENDLESS_RING : ring);

    entries[block].prev = entries[head].prev;
    entries[block].next = head;
    entries[entries[head].prev].next = block;
    entries[head].prev = block;
}

void kvs_wheel_update(struct kvs_wheel *wheel, uint32_t block)
{
    struct kvs_retention_entry *entry = &wheel->entries[block];

    if (entry->level)
        leave_ring(wheel->entries, block);
    entry->level = KVS_PIN_LEVEL;
    while (entry->level && entry->until_tick[entry->level - 1] <= wheel->now_tick)
        entry->level--;
    if (entry->level)
        join_ring(wheel, block);
}

void kvs_wheel_erase(struct kvs_wheel *wheel, uint32_t block)
{
    if (!wheel->entries[block].level)
        return;
    leave_ring(wheel->entries, block);
    wheel->entries[block] = (struct kvs_retention_entry){0};
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Turns the pool's changes of keys into KV events. Only keys that can be hit are announced. */
#ifndef KVS_LEADER_EVENT_WRITER_H
#define KVS_LEADER_EVENT_WRITER_H

#include "shm/event_log.h"
#include "src/cache/coordinator.h"

struct kvs_event_writer {
    struct kvs_key_watcher watcher;  /* first, so that its address is the writer's */
    const struct kvs_event_log *log; /* NULL with events off */
    const struct kvs_pool *pool;
    uint32_t hash_tokens;
    uint32_t *entry_of; /* for each record with a key: its entry in the catalogue */
    uint32_t *free_entries;
    uint32_t n_free_entries;
};

void kvs_event_writer_carve(struct kvs_event_writer *writer, struct kvs_arena *arena,
                            const struct kvs_event_shape *shape);

/* Begin to watch the cache. Of an earlier leader's catalogue, keep what the pool still has. */
void kvs_event_writer_start(struct kvs_event_writer *writer, const struct kvs_event_log *log,
                            struct kvs_cache *cache, bool has_adopted);

/* Tell the readers to forget all keys. The caller invalidates them, and none gets its own event. */
void kvs_event_writer_clear(const struct kvs_event_writer *writer);

#endif

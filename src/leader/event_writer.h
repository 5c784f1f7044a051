/* SPDX-License-Identifier: Apache-2.0 */
/* Turns the pool's changes of keys into KV events. It announces only keys that can be hit. */
#ifndef KVS_LEADER_EVENT_WRITER_H
#define KVS_LEADER_EVENT_WRITER_H

#include "shm/event_log.h"
#include "src/cache/pool/pool.h"

struct kvs_event_writer {
    struct kvs_key_watcher watcher; /* first, so that its address is the announcer's */
    const struct kvshm_leader *leader;
    uint32_t *entry_of; /* for each record with a key: its place in the catalogue */
    uint32_t *free_entries;
    uint32_t n_free_entries;
};

/*
 * Both do nothing with events off. The leader has its pool, and has set the two arrays. Of a
 * predecessor's catalogue it keeps what the pool still has.
 */
void kvs_event_writer_start(struct kvshm_leader *leader);

/* Tell readers to forget all keys. The caller invalidates those, and they leave in silence. */
void kvs_event_writer_clear(struct kvshm_leader *leader);

#endif

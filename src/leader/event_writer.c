/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/event_writer.h"

#include "src/leader/seq/seq.h"

#define UNANNOUNCED UINT32_MAX

static struct kvs_event event_of(const struct kvs_event_writer *writer, enum kvshm_event_type type,
                                 uint32_t record)
{
    const struct kvs_block *block = &writer->pool->blocks[record];
    struct kvs_event event = {.type = (uint16_t)type, .group = block->group};

    memcpy(event.key, &block->key, sizeof(event.key));
    return event;
}

static void announce_arrival(struct kvs_key_watcher *watcher, uint32_t record,
                             const struct kvs_grant *grant)
{
    struct kvs_event_writer *writer = (struct kvs_event_writer *)watcher;
    const struct kvs_seq *seq = grant->owner;
    uint32_t first_token = grant->first_token;

    struct kvs_event event = event_of(writer, KVSHM_EVENT_STORED, record);
    event.first_token = first_token;
    event.n_tokens = grant->n_tokens;
    event.n_peeked = seq->context.peek_tokens;
    memcpy(event.adapter, seq->adapter, sizeof(event.adapter));
    if (first_token)
        memcpy(event.parent, &seq->keys[first_token / writer->hash_tokens - 1],
               sizeof(event.parent));

    writer->entry_of[record] = writer->free_entries[--writer->n_free_entries];
    kvs_event_log_append(writer->log, &event, seq->tokens + first_token,
                         kvs_event_log_entry(writer->log, writer->entry_of[record]));
}

static void note_duplicate(struct kvs_key_watcher *watcher, uint32_t record, uint32_t duplicate)
{
    struct kvs_event_writer *writer = (struct kvs_event_writer *)watcher;

    writer->entry_of[record] = writer->entry_of[duplicate];
}

static void free_entry(struct kvs_event_writer *writer, uint32_t entry)
{
    kvs_event_log_mark_unused(kvs_event_log_entry(writer->log, entry));
    writer->free_entries[writer->n_free_entries++] = entry;
}

static void announce_departure(struct kvs_key_watcher *watcher, uint32_t record)
{
    struct kvs_event_writer *writer = (struct kvs_event_writer *)watcher;

    if (writer->entry_of[record] == UNANNOUNCED)
        return;

    const struct kvs_event event = event_of(writer, KVSHM_EVENT_REMOVED, record);
    free_entry(writer, writer->entry_of[record]);
    if (!kvs_pool_is_stale(writer->pool, record))
        kvs_event_log_append(writer->log, &event, NULL, NULL);
}

/* If the entry is whole and its key is in the pool, point all records with that key at it. */
static bool inherit_entry(struct kvs_event_writer *writer, uint32_t entry)
{
    const struct kvs_index *index = &writer->pool->index;
    const struct kvs_event_record *stored = kvs_event_log_entry(writer->log, entry);
    struct kvs_key key;

    memcpy(&key, stored->event.key, sizeof(key));

    bool counts = atomic_load(&stored->number) > atomic_load(writer->log->cleared);
    uint32_t oldest = counts ? kvs_index_find(index, &key, stored->event.group) : 0;
    if (!oldest || writer->entry_of[oldest] != UNANNOUNCED)
        return false;
    for (uint32_t record = oldest; record && writer->entry_of[record] != entry;
         record = kvs_index_next_duplicate(index, record))
        writer->entry_of[record] = entry;
    return true;
}

void kvs_event_writer_carve(struct kvs_event_writer *writer, struct kvs_arena *arena,
                            const struct kvs_event_shape *shape)
{
    writer->entry_of = kvs_arena_take(arena, shape->n_entries, sizeof(uint32_t));
    writer->free_entries = kvs_arena_take(arena, shape->n_entries, sizeof(uint32_t));
}

void kvs_event_writer_start(struct kvs_event_writer *writer, const struct kvs_event_log *log,
                            struct kvs_cache *cache, bool has_adopted)
{
    if (!cache->config.event_slots)
        return;
    writer->watcher =
        (struct kvs_key_watcher){announce_arrival, note_duplicate, announce_departure};
    writer->log = log;
    writer->pool = kvs_cache_pool(cache);
    writer->hash_tokens = cache->config.hash_tokens;

    for (uint32_t i = 0; i < log->shape.n_entries; i++)
        writer->entry_of[i] = UNANNOUNCED;
    for (uint32_t i = log->shape.n_entries; i--;)
        if (!inherit_entry(writer, i))
            free_entry(writer, i);
    /*
     * The earlier leader's last events may be missing. Moving `head` on by more than the ring holds
     * makes each reader find that it has lost events, and start again from the catalogue.
     */
    if (has_adopted)
        atomic_fetch_add(log->head, (uint64_t)log->shape.n_ring_entries + 1);
    kvs_pool_watch(kvs_cache_pool(cache), &writer->watcher);
}

void kvs_event_writer_clear(const struct kvs_event_writer *writer)
{
    const struct kvs_event event = {.type = KVSHM_EVENT_CLEARED};

    if (writer->log)
        kvs_event_log_append(writer->log, &event, NULL, NULL);
}

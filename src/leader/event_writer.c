/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/leader.h"

#define UNANNOUNCED UINT32_MAX

static struct kvs_event event_of(const struct kvshm_leader *leader, enum kvshm_event_type type,
                                 uint32_t record)
{
    const struct kvs_block *block = &leader->cache.pool.blocks[record];
    struct kvs_event event = {.type = (uint16_t)type, .group = block->group};

    memcpy(event.key, &block->key, sizeof(event.key));
    return event;
}

static void announce_arrival(struct kvs_key_watcher *watcher, uint32_t record,
                             const struct kvs_grant *grant)
{
    struct kvs_event_writer *event_writer = (struct kvs_event_writer *)watcher;
    const struct kvshm_leader *leader = event_writer->leader;
    const struct kvs_event_log *log = &leader->segment.events;
    const struct kvs_seq *seq = grant->owner;
    uint32_t first_token = grant->first_token;

    struct kvs_event event = event_of(leader, KVSHM_EVENT_STORED, record);
    event.first_token = first_token;
    event.n_tokens = grant->n_tokens;
    event.n_peeked = seq->context.peek_tokens;
    memcpy(event.adapter, seq->adapter, sizeof(event.adapter));
    if (first_token)
        memcpy(event.parent, &seq->keys[first_token / leader->cache.config.hash_tokens - 1],
               sizeof(event.parent));

    event_writer->entry_of[record] = event_writer->free_entries[--event_writer->n_free_entries];
    kvs_event_log_append(log, &event, seq->tokens + first_token,
                         kvs_event_log_entry(log, event_writer->entry_of[record]));
}

static void note_copy(struct kvs_key_watcher *watcher, uint32_t record, uint32_t duplicate)
{
    struct kvs_event_writer *event_writer = (struct kvs_event_writer *)watcher;

    event_writer->entry_of[record] = event_writer->entry_of[duplicate];
}

static void announce_departure(struct kvs_key_watcher *watcher, uint32_t record)
{
    struct kvs_event_writer *event_writer = (struct kvs_event_writer *)watcher;
    const struct kvs_event_log *log = &event_writer->leader->segment.events;
    uint32_t entry = event_writer->entry_of[record];

    if (entry == UNANNOUNCED)
        return;

    const struct kvs_event event = event_of(event_writer->leader, KVSHM_EVENT_REMOVED, record);
    event_writer->free_entries[event_writer->n_free_entries++] = entry;
    kvs_event_log_strike(kvs_event_log_entry(log, entry));
    if (!kvs_pool_is_stale(&event_writer->leader->cache.pool, record))
        kvs_event_log_append(log, &event, NULL, NULL);
}

/* Whether the entry is whole and of a present key, all of whose copies then point to it. */
static bool inherit_entry(struct kvs_event_writer *event_writer, uint32_t entry)
{
    const struct kvs_index *index = &event_writer->leader->cache.pool.index;
    const struct kvs_event_record *stored =
        kvs_event_log_entry(&event_writer->leader->segment.events, entry);
    struct kvs_key key;

    memcpy(&key, stored->event.key, sizeof(key));

    bool counts =
        atomic_load(&stored->number) > atomic_load(event_writer->leader->segment.events.cleared);
    uint32_t oldest = counts ? kvs_index_find(index, &key, stored->event.group) : 0;
    if (!oldest || event_writer->entry_of[oldest] != UNANNOUNCED)
        return false;
    for (uint32_t record = oldest; record && event_writer->entry_of[record] != entry;
         record = index->duplicates[record].next)
        event_writer->entry_of[record] = entry;
    return true;
}

/* The last events may be missing, so `head` leaps a whole ring, which sends readers to a snapshot.
 */
static void inherit_catalogue(struct kvs_event_writer *event_writer,
                              const struct kvs_event_log *log)
{
    for (uint32_t i = 0; i < log->shape.n_entries; i++)
        event_writer->entry_of[i] = UNANNOUNCED;
    for (uint32_t i = log->shape.n_entries; i--;) {
        if (inherit_entry(event_writer, i))
            continue;
        kvs_event_log_strike(kvs_event_log_entry(log, i));
        event_writer->free_entries[event_writer->n_free_entries++] = i;
    }
    if (event_writer->leader->has_adopted)
        atomic_fetch_add(log->head, (uint64_t)log->shape.n_ring_entries + 1);
}

void kvs_event_writer_start(struct kvshm_leader *leader)
{
    struct kvs_event_writer *event_writer = &leader->event_writer;

    if (!leader->cache.config.event_slots)
        return;
    event_writer->watcher =
        (struct kvs_key_watcher){announce_arrival, note_copy, announce_departure};
    event_writer->leader = leader;
    inherit_catalogue(event_writer, &leader->segment.events);
    leader->cache.pool.watcher = &event_writer->watcher;
}

void kvs_event_writer_clear(struct kvshm_leader *leader)
{
    const struct kvs_event event = {.type = KVSHM_EVENT_CLEARED};

    if (leader->cache.config.event_slots)
        kvs_event_log_append(&leader->segment.events, &event, NULL, NULL);
}

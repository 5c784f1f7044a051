/* SPDX-License-Identifier: Apache-2.0 */
#include "src/inspect/store_events.h"

#include <sys/mman.h>

#include "src/base/clock.h"
#include "src/store/space.h"

#define CHECK_PERIOD_NS (100 * KVS_MS)

/* ---- Choosing the records to compare ---- */

/* It also covers the records of an earlier, larger store, for the sake of their removal. */
static void start_sweep(struct kvs_tier_cursor *cursor, const struct kvs_store_index *index)
{
    cursor->n_changes = index->head ? atomic_load(&index->head->n_changes) : 0;
    cursor->sweep_at = 1;
    cursor->sweep_end = kvs_max(kvs_store_index_end(index), cursor->announced.n_entries);
}

static bool has_work(const struct kvs_tier_cursor *cursor, const struct kvs_store_index *index)
{
    return cursor->record || cursor->sweep_at < cursor->sweep_end ||
           (index->head && atomic_load(&index->head->n_changes) != cursor->n_changes);
}

/* The cursor has work. Returns zero if the ring has overtaken it, and a sweep begins instead. */
static uint32_t take_record(struct kvs_tier_cursor *cursor, const struct kvs_store_index *index)
{
    if (cursor->sweep_at < cursor->sweep_end)
        return cursor->sweep_at++;

    /* The server overwrites the entry while n_changes is one round ahead, so look at that last. */
    uint32_t record = atomic_load(&index->head->changes[cursor->n_changes % KVS_STORE_CHANGES]);
    if (atomic_load(&index->head->n_changes) - cursor->n_changes++ < KVS_STORE_CHANGES)
        return record;
    start_sweep(cursor, index);
    return 0;
}

/* ---- Following the group's space and its store ---- */

/* False while the leader changes it. */
static bool read_space(const struct kvs_store_use *use, struct kvs_key *space)
{
    uint64_t changes = atomic_load(&use->space_changes);

    memcpy(space->bytes, use->space, sizeof(space->bytes));
    atomic_thread_fence(memory_order_acquire); /* pairs with the fence in show_space() */
    return changes % 2 == 0 && atomic_load(&use->space_changes) == changes;
}

static bool is_current(const struct kvs_store *store, const struct kvs_store_use *use)
{
    if (kvs_store_is_private(store))
        return store->segment.id.instance == kvs_anonymous_read_id(&use->index).instance;
    return store->header && !kvs_store_is_removed(store);
}

/* A store that cannot be opened counts as empty. */
static void open_store(struct kvs_store *store, const struct kvs_segment *segment)
{
    struct kvs_name name;

    if (!*segment->shape.store) {
        if (kvs_store_attach_private(store, kvs_anonymous_read_id(&segment->header->store.index)))
            mprotect(store->segment.start, store->segment.bytes, PROT_READ);
    } else if (kvs_store_read_name(segment->shape.store, &name) == KVSHM_OK) {
        kvs_store_open(store, &name, KVS_STORE_READER);
    }
}

static void reopen(struct kvs_store_events *events, const struct kvs_segment *segment)
{
    bool was_open = events->store.header;

    kvs_store_close(&events->store);
    if (!kvs_key_equal(&events->space, &(struct kvs_key){0}))
        open_store(&events->store, segment);
    if (!was_open && !events->store.header)
        return;
    for (uint32_t g = 0; g < segment->shape.pool.n_groups; g++)
        events->masks[g] = kvs_space_mask(&events->space, g);
    start_sweep(&events->memory, &events->store.memory);
    start_sweep(&events->disk, &events->store.disk);
}

static void follow_group(struct kvs_store_events *events, const struct kvs_segment *segment)
{
    const struct kvs_store_use *use = &segment->header->store;
    uint64_t now_ns = kvs_now_ns();
    struct kvs_key space;
    bool is_new_space = read_space(use, &space) && !kvs_key_equal(&space, &events->space);

    if (!is_new_space && now_ns < events->next_check_ns)
        return;
    events->next_check_ns = now_ns + CHECK_PERIOD_NS;
    if (is_new_space)
        events->space = space;
    if (is_new_space || !is_current(&events->store, use))
        reopen(events, segment);
}

/* ---- Comparing ---- */

/* False unless the record has a ready object of the group's space. */
static bool read_key(const struct kvs_store_events *events, const struct kvs_store_index *index,
                     uint32_t record, uint32_t n_groups, struct kvs_group_key *key)
{
    struct kvs_object_name name;

    if (!kvs_found_is_ready(kvs_store_index_read(index, record, &name)))
        return false;
    key->group = name.label - kvs_space_label(&events->space, 0);
    if (key->group >= n_groups)
        return false;
    key->key = kvs_space_apply(&events->masks[key->group], &name.key);
    return true;
}

/*
 * The reader lags, so it can find a key in its new record before it has seen the old one change.
 * The key has then only moved, which is no event: KVSHM_BUSY.
 */
static enum kvshm_status announce(struct kvs_tier_cursor *cursor, const struct kvs_group_key *key)
{
    uint32_t old_record = kvs_announced_find(&cursor->announced, key);
    enum kvshm_status status = kvs_announced_reserve(&cursor->announced, cursor->record);

    if (status)
        return status;
    if (old_record)
        kvs_announced_remove(&cursor->announced, old_record);
    kvs_announced_add(&cursor->announced, cursor->record, key);
    cursor->record = 0;
    return old_record ? KVSHM_BUSY : KVSHM_OK;
}

/*
 * Compare the cursor's next record. KVSHM_OK: there is an event of *type about events->last. After
 * a removal the cursor stays, since the record may have another key by now.
 */
static enum kvshm_status compare(struct kvs_store_events *events, struct kvs_tier_cursor *cursor,
                                 const struct kvs_store_index *index, uint32_t n_groups,
                                 uint32_t *type)
{
    if (!cursor->record)
        cursor->record = take_record(cursor, index);

    const struct kvs_group_key *old = kvs_announced_at(&cursor->announced, cursor->record);
    bool has_key = read_key(events, index, cursor->record, n_groups, &events->last);

    if (old && !(has_key && kvs_group_key_equal(old, &events->last))) {
        *type = KVSHM_EVENT_REMOVED;
        events->last = *old;
        kvs_announced_remove(&cursor->announced, cursor->record);
        return KVSHM_OK;
    }
    if (!old && has_key) {
        *type = KVSHM_EVENT_STORED;
        return announce(cursor, &events->last);
    }
    cursor->record = 0;
    return KVSHM_BUSY;
}

static struct kvshm_event make_event(const struct kvs_group_key *key, const struct kvs_shape *shape,
                                     uint32_t type, enum kvshm_tier tier)
{
    static const uint32_t no_tokens[1];
    struct kvshm_event event = {
        .type = type, .group = key->group, .key = key->key.bytes, .tier = tier};

    if (type == KVSHM_EVENT_STORED) {
        event.tokens = no_tokens;
        event.kind = shape->groups[key->group].kind;
        event.span_tokens = shape->groups[key->group].span_tokens;
    }
    return event;
}

enum kvshm_status kvs_store_events_next(struct kvs_store_events *events,
                                        const struct kvs_segment *segment, uint32_t most,
                                        struct kvshm_event *event)
{
    const struct kvs_shape *shape = &segment->shape;
    const struct kvs_store *store = &events->store;
    enum kvshm_status status = KVSHM_BUSY;
    uint32_t type;

    if (!*shape->store && !shape->host_blocks)
        return KVSHM_WAIT;
    follow_group(events, segment);
    for (uint32_t n = 0; n < most && status == KVSHM_BUSY; n++) {
        bool memory_has_work = has_work(&events->memory, &store->memory);
        bool is_disk =
            (events->is_disks_turn || !memory_has_work) && has_work(&events->disk, &store->disk);

        if (!is_disk && !memory_has_work)
            return KVSHM_WAIT;
        events->is_disks_turn = !is_disk;
        status = compare(events, is_disk ? &events->disk : &events->memory,
                         is_disk ? &store->disk : &store->memory, shape->pool.n_groups, &type);
        if (!status)
            *event = make_event(&events->last, shape, type,
                                is_disk ? KVSHM_TIER_DISK : KVSHM_TIER_MEMORY);
    }
    return status;
}

void kvs_store_events_reset(struct kvs_store_events *events)
{
    kvs_announced_clear(&events->memory.announced);
    kvs_announced_clear(&events->disk.announced);
    kvs_store_close(&events->store);
    *events = (struct kvs_store_events){0};
}

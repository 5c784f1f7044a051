/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/tier.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/sort.h"

enum {
    AHEAD = 16
};

/* There is one writer, so a counter needs no atomic addition. */
#define ADD(counter, n)                                                                            \
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + (n),      \
                          memory_order_relaxed)

static uint32_t version_of(const struct kvs_record *record)
{
    return atomic_load_explicit(&record->version, memory_order_relaxed);
}

static uint32_t next_in_chain(const struct kvs_store_index *index, const _Atomic uint32_t *link)
{
    uint32_t id = atomic_load_explicit(link, memory_order_relaxed);

    return id < index->shape.n_records ? id : 0;
}

/* A reader that sees any byte of the record's or the units' next use must see this version. */
static void free_record(struct kvs_record *record)
{
    atomic_store_explicit(&record->version, (version_of(record) | (KVS_OBJECT_STATES - 1)) + 1,
                          memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static void note_change(const struct kvs_tier *tier, uint32_t id)
{
    struct kvs_index_head *head = tier->index.head;
    uint64_t n = atomic_load_explicit(&head->n_changes, memory_order_relaxed);

    atomic_store_explicit(&head->changes[n % KVS_STORE_CHANGES], id, memory_order_release);
    atomic_store_explicit(&head->n_changes, n + 1, memory_order_release);
    if (tier->watch)
        tier->watch(tier->context, id);
}

static void chain(const struct kvs_store_index *index, uint32_t id)
{
    struct kvs_record *record = &index->records[id];
    _Atomic uint32_t *first = kvs_store_index_chain(index, kvs_key_word(&record->name.key));

    atomic_store_explicit(&record->next, next_in_chain(index, first), memory_order_relaxed);
    atomic_store_explicit(first, id, memory_order_release);
}

/* The record keeps its link, so a reader that stands on it still finds the rest of the chain. */
static void unchain(const struct kvs_store_index *index, uint32_t id)
{
    const struct kvs_record *record = &index->records[id];
    _Atomic uint32_t *link = kvs_store_index_chain(index, kvs_key_word(&record->name.key));

    for (uint32_t at; (at = next_in_chain(index, link)); link = &index->records[at].next) {
        if (at == id) {
            atomic_store_explicit(link, next_in_chain(index, &record->next), memory_order_release);
            return;
        }
    }
}

/* Add an object to the counters, or with a `sign` of -1 take it out. */
static void count(struct kvs_tier *tier, uint32_t id, int sign)
{
    struct kvs_index_head *head = tier->index.head;
    uint32_t units = (uint32_t)sign * (tier->extents.all[id].end - tier->extents.all[id].start);
    bool is_ready = kvs_tier_state(tier, id) == KVS_OBJECT_READY;

    ADD(is_ready ? &head->n_ready : &head->n_reserved, (uint32_t)sign);
    ADD(&head->used_units, units);
    tier->reserved_units += is_ready ? 0 : units;
}

/* Returns the extent whose gap has grown. */
static uint32_t drop(struct kvs_tier *tier, uint32_t id)
{
    count(tier, id, -1);
    free_record(&tier->index.records[id]);
    unchain(&tier->index, id);
    kvs_order_remove(&tier->order, id);
    tier->unused[tier->n_unused++] = id;
    note_change(tier, id);
    return kvs_extents_remove(&tier->extents, id);
}

void kvs_tier_drop(struct kvs_tier *tier, uint32_t id)
{
    drop(tier, id);
}

void kvs_tier_drop_reserved(struct kvs_tier *tier, uint16_t owner)
{
    for (uint32_t id = 1, end = kvs_store_index_end(&tier->index); id < end && tier->reserved_units;
         id++)
        if (kvs_tier_state(tier, id) == KVS_OBJECT_RESERVED &&
            tier->index.records[id].owner == owner)
            drop(tier, id);
}

void kvs_tier_stamp(struct kvs_tier *tier, uint32_t id)
{
    tier->index.records[id].used_at = ++tier->clock;
    if (tier->watch)
        tier->watch(tier->context, id);
}

void kvs_tier_touch(struct kvs_tier *tier, uint32_t id)
{
    kvs_order_use(&tier->order, id);
    kvs_tier_stamp(tier, id);
}

uint32_t kvs_tier_find_word(const struct kvs_tier *tier, uint64_t word)
{
    const struct kvs_store_index *index = &tier->index;
    uint32_t id = next_in_chain(index, kvs_store_index_chain(index, word));

    while (id && kvs_key_word(&index->records[id].name.key) != word)
        id = next_in_chain(index, &index->records[id].next);
    return id;
}

void kvs_tier_commit(struct kvs_tier *tier, uint32_t id)
{
    struct kvs_record *record = &tier->index.records[id];

    count(tier, id, -1);
    /* A reader that finds it ready must see the bytes, which the owner's command has announced. */
    atomic_store_explicit(&record->version, version_of(record) + 1, memory_order_release);
    count(tier, id, 1);
    note_change(tier, id);
}

/* ---- Making room ---- */

static bool can_evict(const struct kvs_tier *tier, uint32_t id)
{
    return id && kvs_tier_state(tier, id) == KVS_OBJECT_READY;
}

static uint32_t evict(struct kvs_tier *tier, uint32_t id)
{
    ADD(&tier->index.head->evictions, 1);
    return drop(tier, id);
}

/* Evict the objects on both sides of a gap until it has n_units, or reserved ones hem it in. */
static uint32_t widen(struct kvs_tier *tier, uint32_t before, uint32_t n_units)
{
    while (kvs_extents_gap(&tier->extents, before) < n_units) {
        uint32_t after = tier->extents.all[before].next;

        if (!can_evict(tier, after) && !can_evict(tier, before))
            break;
        before = evict(tier, can_evict(tier, after) ? after : before);
    }
    return before;
}

static uint32_t used_units(const struct kvs_tier *tier)
{
    return atomic_load_explicit(&tier->index.head->used_units, memory_order_relaxed);
}

static bool has_free_record(const struct kvs_tier *tier)
{
    return tier->n_unused || kvs_store_index_end(&tier->index) < tier->index.shape.n_records;
}

static bool is_being_written(const struct kvs_tier *tier, uint32_t id)
{
    return !can_evict(tier, id) ||
           (atomic_load_explicit(&tier->index.records[id].copies, memory_order_relaxed) &
            (KVS_COPY_TO_DISK | KVS_COPY_TO_REMOTE));
}

/*
 * The policy may choose an object as soon as it arrives, and such objects are what the lower tiers
 * are for. So each gets the time to reach them, for as long as those that wait fill at most half.
 */
static uint32_t choose_victim(struct kvs_tier *tier)
{
    uint32_t n_ready = atomic_load_explicit(&tier->index.head->n_ready, memory_order_relaxed);

    for (;;) {
        uint32_t id = kvs_order_first_condemned(&tier->order);

        if (id && (!is_being_written(tier, id) || tier->order.n_condemned > n_ready / 2))
            return id;
        id = kvs_order_choose(&tier->order);
        if (!is_being_written(tier, id) || !kvs_order_condemn(&tier->order, id))
            return id;
    }
}

/*
 * Returns an extent with a gap of n_units, or KVS_NO_GAP. Among objects of one size, the policy's
 * victim leaves just that gap. Smaller victims can leave scattered gaps, so once they have freed
 * twice the room, the last one's neighbours go too. If reservations hem in every gap, it gives up
 * at eight times the room, so that one large object cannot empty the tier in vain.
 */
static uint32_t make_room(struct kvs_tier *tier, uint32_t n_units)
{
    const struct kvs_index_head *head = tier->index.head;
    uint32_t before = kvs_extents_find_gap(&tier->extents, n_units);
    const uint32_t used_before = used_units(tier);

    if ((uint64_t)tier->reserved_units + n_units > tier->index.shape.n_units)
        return KVS_NO_GAP;
    while (before == KVS_NO_GAP || !has_free_record(tier)) {
        if (!atomic_load_explicit(&head->n_ready, memory_order_relaxed) ||
            used_before - used_units(tier) >= 8 * (uint64_t)n_units)
            return KVS_NO_GAP;

        uint32_t victim = choose_victim(tier);
        if (!can_evict(tier, victim)) {
            kvs_tier_touch(tier, victim);
            continue;
        }
        before = evict(tier, victim);
        if (used_before - used_units(tier) >= 2 * (uint64_t)n_units)
            before = widen(tier, before, n_units);
        if (kvs_extents_gap(&tier->extents, before) < n_units)
            before = kvs_extents_find_gap(&tier->extents, n_units);
    }
    return before;
}

static uint32_t take_record(struct kvs_tier *tier)
{
    if (tier->n_unused)
        return tier->unused[--tier->n_unused];

    uint32_t id = kvs_store_index_end(&tier->index);
    atomic_store(&tier->index.head->n_touched, id + 1);
    return id;
}

static void fill_record(struct kvs_record *record, const struct kvs_object_name *name,
                        uint32_t first_unit, uint64_t used_at)
{
    record->name = *name;
    record->first_unit = first_unit;
    record->used_at = used_at;
    atomic_store_explicit(&record->copies, 0, memory_order_relaxed);
}

struct kvs_found kvs_tier_reserve(struct kvs_tier *tier, const struct kvs_object_name *name,
                                  uint16_t owner, _Atomic uint64_t *receipt)
{
    uint32_t n_units = kvs_store_index_units(&tier->index, name->bytes);
    uint32_t before = n_units ? make_room(tier, n_units) : KVS_NO_GAP;

    if (before == KVS_NO_GAP)
        return (struct kvs_found){0};

    uint32_t id = take_record(tier);
    struct kvs_record *record = &tier->index.records[id];
    const struct kvs_found found = {id, version_of(record) + KVS_OBJECT_RESERVED,
                                    tier->extents.all[before].end, name->bytes};
    fill_record(record, name, found.first_unit, ++tier->clock);
    record->owner = owner;
    if (receipt)
        atomic_store_explicit(receipt, kvs_found_receipt(found), memory_order_relaxed);
    atomic_store_explicit(&record->version, found.version, memory_order_release);

    chain(&tier->index, id);
    kvs_extents_insert(&tier->extents, before, id, found.first_unit, n_units);
    kvs_order_add(&tier->order, id, false);
    count(tier, id, 1);
    return found;
}

/* ---- Taking an index over ---- */

void kvs_tier_clear(const struct kvs_store_index *index)
{
    for (uint32_t id = 1, end = kvs_store_index_end(index); id < end; id++)
        free_record(&index->records[id]);
}

void kvs_tier_restore(const struct kvs_store_index *index, uint32_t id,
                      const struct kvs_object_name *name, uint32_t first_unit, uint64_t used_at)
{
    struct kvs_record *record = &index->records[id];

    if (id >= kvs_store_index_end(index))
        atomic_store_explicit(&index->head->n_touched, id + 1, memory_order_release);
    fill_record(record, name, first_unit, used_at);
    atomic_store_explicit(&record->version, version_of(record) + KVS_OBJECT_READY,
                          memory_order_release);
}

static bool is_worth_keeping(const struct kvs_store_index *index, uint32_t id, bool keeps_reserved)
{
    struct kvs_object_name name;
    const struct kvs_found found = kvs_store_index_read(index, id, &name);

    if (kvs_version_state(found.version) == KVS_OBJECT_RESERVED)
        return keeps_reserved && index->records[id].owner < KVS_STORE_CLIENTS;
    return kvs_found_is_ready(found);
}

/* `items` are sorted by their places. */
static void rebuild_extents(struct kvs_tier *tier, const struct kvs_sort_item *items, uint32_t n)
{
    struct kvs_record *records = tier->index.records;
    uint32_t last = 0;

    for (uint32_t i = 0; i < n; i++) {
        uint32_t id = (uint32_t)items[i].id;

        if (i + AHEAD < n)
            kvs_prefetch(&records[items[i + AHEAD].id]);
        if (tier->extents.all[last].end > records[id].first_unit) {
            bool is_newer = records[id].used_at > records[last].used_at;

            free_record(&records[is_newer ? last : id]);
            if (!is_newer)
                continue;
            last = kvs_extents_remove(&tier->extents, last);
        }
        kvs_extents_insert(&tier->extents, last, id, records[id].first_unit,
                           kvs_store_index_units(&tier->index, records[id].name.bytes));
        last = id;
    }
}

/* Of two objects with one key, free the one that was used first. */
static void drop_duplicate(struct kvs_tier *tier, uint32_t id)
{
    const struct kvs_store_index *index = &tier->index;
    uint32_t loser = kvs_store_index_find(index, &index->records[id].name.key).record;

    if (!loser)
        return;
    if (index->records[loser].used_at < index->records[id].used_at)
        unchain(index, loser);
    else
        loser = id;
    free_record(&index->records[loser]);
    kvs_extents_remove(&tier->extents, loser);
}

/* Chain the objects that are left, and list them by their last use. Returns their number. */
static uint32_t rebuild_chains(struct kvs_tier *tier, struct kvs_sort_item *items)
{
    const struct kvs_store_index *index = &tier->index;
    const uint32_t end = kvs_store_index_end(index);
    uint32_t n = 0;

    for (uint32_t c = 0; end > 1 && c <= index->mask; c++)
        atomic_store_explicit(&index->chains[c], 0, memory_order_relaxed);
    for (uint32_t id = 1; id < end; id++) {
        struct kvs_record *record = &index->records[id];

        if (id + 2 * AHEAD < end) {
            kvs_store_index_prefetch(index, kvs_key_word(&index->records[id + 2 * AHEAD].name.key));
            kvs_store_index_prefetch_record(index, kvs_key_word(&record[AHEAD].name.key));
        }
        if (kvs_tier_state(tier, id) != KVS_OBJECT_FREE)
            drop_duplicate(tier, id);
        if (kvs_tier_state(tier, id) != KVS_OBJECT_FREE)
            chain(index, id);
    }
    for (uint32_t id = 1; id < end; id++) {
        if (kvs_tier_state(tier, id) == KVS_OBJECT_FREE) {
            tier->unused[tier->n_unused++] = id;
            continue;
        }
        count(tier, id, 1);
        items[n++] = (struct kvs_sort_item){index->records[id].used_at, id};
    }
    return n;
}

/* `room` is for twice the records that have been used. */
static void rebuild(struct kvs_tier *tier, bool keeps_reserved, struct kvs_sort_item *room)
{
    const struct kvs_store_index *index = &tier->index;
    struct kvs_index_head *head = index->head;
    uint32_t n = 0;

    /* Free records get a new version too: a dead writer may have stored a receipt for the next. */
    for (uint32_t id = 1, end = kvs_store_index_end(index); id < end; id++) {
        if (is_worth_keeping(index, id, keeps_reserved))
            room[n++] = (struct kvs_sort_item){index->records[id].first_unit, id};
        else
            free_record(&index->records[id]);
    }
    rebuild_extents(tier, kvs_sort(room, room + n, n), n);

    head->n_ready = head->n_reserved = head->used_units = 0;
    n = rebuild_chains(tier, room);

    const struct kvs_sort_item *by_use = kvs_sort(room, room + n, n);
    for (uint32_t i = 0; i < n; i++)
        kvs_order_add(&tier->order, (uint32_t)by_use[i].id, true);
    tier->clock = n ? by_use[n - 1].by : 0;
    ADD(&head->n_changes, KVS_STORE_CHANGES + 1); /* so that readers look at every record */
}

enum kvshm_status kvs_tier_open(struct kvs_tier *tier, const struct kvs_store_index *index,
                                const struct kvs_eviction *eviction, bool keeps_reserved)
{
    uint32_t n_records = index->shape.n_records;
    uint32_t end = kvs_max(kvs_store_index_end(index), 1);
    struct kvs_sort_item *room = reallocarray(NULL, end, 2 * sizeof(*room));

    *tier = (struct kvs_tier){
        .index = *index,
        .finishing = calloc(1, sizeof(struct kvs_finishing)),
        .unused = reallocarray(NULL, n_records, sizeof(uint32_t)),
    };
    bool has_memory = room && tier->finishing && tier->unused &&
                      kvs_extents_open(&tier->extents, index->shape.n_units, n_records) &&
                      kvs_order_open(&tier->order, eviction, index->learned, n_records);
    if (has_memory) {
        atomic_store(&index->head->n_touched, end);
        rebuild(tier, keeps_reserved, room);
    } else {
        kvs_tier_close(tier);
    }
    free(room);
    return has_memory ? KVSHM_OK
                      : KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for an index of %u objects",
                                 n_records - 1);
}

void kvs_tier_close(struct kvs_tier *tier)
{
    kvs_order_close(&tier->order);
    kvs_extents_close(&tier->extents);
    free(tier->finishing);
    free(tier->unused);
    *tier = (struct kvs_tier){0};
}

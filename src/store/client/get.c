/* SPDX-License-Identifier: Apache-2.0 */
/* A client's calls that find objects and read them. */
#include "src/store/client/client.h"

enum {
    STRIP_KEYS = 32
};

/*
 * Look in one tier for the keys that have none yet, and return how many it has. They are looked up
 * together, so that their cache misses overlap.
 */
static uint32_t look_in_tier(const struct kvshm_store *store, enum kvshm_tier tier,
                             const struct kvs_key *keys, uint32_t n, uint8_t *tiers)
{
    const struct kvs_store *shared = &store->channel.store;
    const struct kvs_store_index index = tier == KVSHM_TIER_DISK ? shared->disk : shared->memory;
    uint32_t n_found = 0;

    if (!index.shape.n_records)
        return 0;
    for (uint32_t i = 0; i < n; i++)
        kvs_store_index_prefetch(&index, kvs_key_word(&keys[i]));
    for (uint32_t i = 0; i < n; i++)
        kvs_store_index_prefetch_record(&index, kvs_key_word(&keys[i]));
    for (uint32_t i = 0; i < n; i++) {
        if (!tiers[i] && kvs_store_index_hit(&index, &keys[i], store->object_bytes).record) {
            tiers[i] = (uint8_t)tier;
            n_found++;
        }
    }
    return n_found;
}

static void look_up_strip(const struct kvshm_store *store, const uint8_t *keys, uint32_t n,
                          uint8_t *tiers)
{
    struct kvs_key object_keys[STRIP_KEYS];

    kvs_client_keys(store, keys, n, object_keys);
    if (look_in_tier(store, KVSHM_TIER_MEMORY, object_keys, n, tiers) < n)
        look_in_tier(store, KVSHM_TIER_DISK, object_keys, n, tiers);
}

enum kvshm_status kvshm_store_lookup(struct kvshm_store *store, const uint8_t *keys,
                                     uint32_t n_keys, uint8_t *tiers)
{
    enum kvshm_status status = kvs_client_begin(store, keys, n_keys, tiers, false, NULL);

    if (status || !kvs_channel_is_open(&store->channel))
        return status;
    for (size_t i = 0; i < n_keys; i += STRIP_KEYS)
        look_up_strip(store, keys + i * KVSHM_KEY_BYTES, kvs_min(n_keys - (uint32_t)i, STRIP_KEYS),
                      tiers + i);
    return KVSHM_OK;
}

/* One call's progress through its keys. Key i is fetched under tag first_tag + i. */
struct reading {
    struct kvshm_store *store;
    const uint8_t *keys;
    uint32_t n_keys;
    uint32_t first_tag;
    uint32_t n_asked;
    uint32_t awaited; /* the key that is waited for */
    uint64_t deadline_ns;
    uint64_t asked_end[KVS_STORE_FETCH_TAGS]; /* for each tag: the commands up to its last fetch */
    bool has_given_up;
};

static uint32_t tag_of(const struct reading *reading, uint32_t i)
{
    return (reading->first_tag + i) % KVS_STORE_FETCH_TAGS;
}

static struct kvs_found find(const struct reading *reading, uint32_t i)
{
    const struct kvs_object_name name = kvs_client_name(reading->store, reading->keys, i);

    return kvs_store_index_hit(&reading->store->channel.store.memory, &name.key, name.bytes);
}

/* Ask for key i if it is not in memory, and a lower tier may have it. */
static void ask_for(struct reading *reading, uint32_t i)
{
    struct kvs_channel *channel = &reading->store->channel;
    const struct kvs_object_name name = kvs_client_name(reading->store, reading->keys, i);

    if (reading->has_given_up ||
        kvs_store_has(&channel->store, KVSHM_TIER_MEMORY, &name.key, name.bytes) ||
        (!kvs_store_remote_is_up(&channel->store) &&
         !kvs_store_has(&channel->store, KVSHM_TIER_DISK, &name.key, name.bytes)))
        return;
    reading->has_given_up = !kvs_client_wait_for_room(reading->store, reading->deadline_ns);
    if (!reading->has_given_up)
        reading->asked_end[tag_of(reading, i)] =
            kvs_channel_fetch(channel, &name, tag_of(reading, i)) + 1;
}

static void ask(struct reading *reading, uint32_t end)
{
    struct kvs_channel *channel = &reading->store->channel;

    while (reading->n_asked < end)
        ask_for(reading, reading->n_asked++);
    if (channel->n_sent < channel->n_written)
        kvs_channel_send(channel, true);
}

static bool has_arrived(void *context)
{
    const struct reading *reading = context;
    const struct kvs_channel *channel = &reading->store->channel;
    uint32_t tag = tag_of(reading, reading->awaited);

    return !reading->asked_end[tag] ||
           (channel->n_read >= reading->asked_end[tag] && kvs_channel_has_fetched(channel, tag));
}

/* Key i, once its fetch is over. After the deadline, only what is in memory is found. */
static struct kvs_found await(struct reading *reading, uint32_t i)
{
    reading->awaited = i;
    while (!reading->has_given_up && !has_arrived(reading)) {
        reading->has_given_up =
            !kvs_channel_wait(&reading->store->channel, has_arrived, reading, reading->deadline_ns);
        kvs_client_skip_answers(reading->store);
    }
    return find(reading, i);
}

static struct reading start_reading(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                    uint32_t timeout_ms)
{
    const struct reading reading = {
        store,
        keys,
        n_keys,
        store->next_tag,
        .deadline_ns = kvs_deadline_ns(timeout_ms),
        .has_given_up = !kvs_channel_is_served(&store->channel, kvs_now_ns()),
    };

    store->next_tag += n_keys;
    kvs_client_skip_answers(store);
    return reading;
}

/* How many objects a client may have fetched at once. */
static uint32_t quota_objects(const struct kvshm_store *store)
{
    const struct kvs_store *shared = &store->channel.store;

    return (uint32_t)(kvs_store_quota_bytes(shared) / kvs_store_span(shared, store->object_bytes));
}

enum kvshm_status kvshm_store_fetch(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                    uint32_t timeout_ms, uint8_t *found)
{
    enum kvshm_status status = kvs_client_begin(store, keys, n_keys, found, false, NULL);

    if (status || !kvs_channel_is_open(&store->channel))
        return status;

    struct reading reading = start_reading(store, keys, n_keys, timeout_ms);
    ask(&reading, kvs_min(n_keys, 2 * quota_objects(store)));
    for (uint32_t i = 0; i < n_keys; i++)
        found[i] = await(&reading, i).record != 0;
    return KVSHM_OK;
}

/* The object can be evicted during the copy, and its bytes be another's by the end. */
static bool copy_out(const struct kvshm_store *store, struct kvs_found object, void *to)
{
    const struct kvs_store *shared = &store->channel.store;

    if (!object.record)
        return false;
    memcpy(to, shared->kv.start + kvs_store_index_offset(&shared->memory, object), object.bytes);
    if (kvs_store_index_holds(&shared->memory, kvs_found_receipt(object)))
        return true;
    memset(to, 0, object.bytes);
    return false;
}

/* The fetches run a window ahead of the copies, so a batch may be larger than the memory. */
enum kvshm_status kvshm_store_get(struct kvshm_store *store, const uint8_t *keys,
                                  void *const *objects, uint32_t n_keys, uint32_t timeout_ms,
                                  uint8_t *found)
{
    enum kvshm_status status =
        kvs_client_begin(store, keys, n_keys, found, true, (const void *const *)objects);

    if (status || !kvs_channel_is_open(&store->channel))
        return status;

    struct reading reading = start_reading(store, keys, n_keys, timeout_ms);
    uint32_t window = kvs_min(kvs_max(quota_objects(store), 1), KVS_STORE_FETCH_TAGS);
    for (uint32_t i = 0; i < n_keys; i++) {
        if (reading.n_asked <= i + window / 2)
            ask(&reading, i + kvs_min(n_keys - i, window));
        found[i] = copy_out(store, await(&reading, i), objects[i]);
        if (!found[i] && !reading.asked_end[tag_of(&reading, i)]) {
            ask_for(&reading, i); /* it may have been evicted since its turn to be asked for */
            found[i] = copy_out(store, await(&reading, i), objects[i]);
        }
        reading.asked_end[tag_of(&reading, i)] = 0;
    }
    kvs_client_touch(store, keys, n_keys, reading.has_given_up ? 0 : reading.deadline_ns);
    return KVSHM_OK;
}

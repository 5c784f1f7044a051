/* SPDX-License-Identifier: Apache-2.0 */
/* A client's calls that put objects, and wait for them to reach the lower tiers. */
#include "src/base/error.h"
#include "src/store/client/client.h"

enum {
    MAX_BATCH = 1024
};

/* One batch of a put. Its reservations are consecutive commands. */
struct batch {
    uint32_t keys[MAX_BATCH]; /* which of the call's keys each is for */
    uint32_t n;
    uint64_t first_command;
};

/* Reserve room for the keys from *next on that are not in memory, up to the client's quota. */
static void reserve_batch(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                          uint32_t *next, struct batch *batch)
{
    struct kvs_channel *channel = &store->channel;
    const struct kvs_store *shared = &channel->store;
    uint64_t most = kvs_min64(
        kvs_store_quota_bytes(shared) / kvs_store_span(shared, store->object_bytes), MAX_BATCH);

    batch->n = 0;
    batch->first_command = channel->n_written;
    for (; *next < n_keys && batch->n < kvs_max64(most, 1) && kvs_channel_has_room(channel);
         ++*next) {
        const struct kvs_object_name name = kvs_client_name(store, keys, *next);

        if (kvs_store_has(shared, KVSHM_TIER_MEMORY, &name.key, name.bytes))
            continue;
        kvs_channel_reserve(channel, &name);
        batch->keys[batch->n++] = *next;
    }
}

static void copy_in(struct kvshm_store *store, uint64_t receipt, const void *from)
{
    struct kvs_channel *channel = &store->channel;
    uint64_t offset;
    bool is_placed = from && kvs_channel_place(channel, receipt, store->object_bytes, &offset);

    if (is_placed) {
        kvs_object_prefault(channel->store.kv.start + offset, store->object_bytes);
        memcpy(channel->store.kv.start + offset, from, store->object_bytes);
    }
    kvs_channel_settle(channel, receipt, is_placed);
}

static bool fill_batch(struct kvshm_store *store, const struct batch *batch,
                       const void *const *objects, uint64_t deadline_ns)
{
    struct kvs_channel *channel = &store->channel;
    struct kvs_answer answer;

    while (batch->n && channel->n_read < batch->first_command + batch->n) {
        if (!kvs_channel_read(channel, &answer)) {
            if (!kvs_channel_wait(channel, NULL, NULL, deadline_ns))
                return false;
        } else if (answer.op == KVS_COMMAND_RESERVE && answer.value) {
            uint64_t at = answer.number - batch->first_command;

            copy_in(store, answer.value, at < batch->n ? objects[batch->keys[at]] : NULL);
        }
    }
    return true;
}

/* Wait until the server has executed all that was sent. */
static bool catch_up(struct kvshm_store *store, uint64_t deadline_ns)
{
    struct kvs_channel *channel = &store->channel;

    for (kvs_client_skip_answers(store); channel->n_read < channel->n_written;
         kvs_client_skip_answers(store))
        if (!kvs_channel_wait(channel, NULL, NULL, deadline_ns))
            return false;
    return true;
}

static void report(const struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                   enum kvshm_tier tier, uint8_t *stored)
{
    for (uint32_t i = 0; i < n_keys; i++) {
        const struct kvs_object_name name = kvs_client_name(store, keys, i);

        stored[i] = kvs_store_has(&store->channel.store, tier, &name.key, name.bytes);
    }
}

enum kvshm_status kvshm_store_put(struct kvshm_store *store, const uint8_t *keys,
                                  const void *const *objects, uint32_t n_keys, uint32_t timeout_ms,
                                  uint8_t *stored)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status = kvs_client_begin(store, keys, n_keys, stored, true, objects);

    if (status || !kvs_channel_is_open(&store->channel))
        return status;

    bool goes_on = kvs_channel_is_served(&store->channel, kvs_now_ns());
    kvs_client_skip_answers(store);
    for (uint32_t next = 0; goes_on && next < n_keys;) {
        struct batch batch;

        goes_on = kvs_client_wait_for_room(store, deadline_ns);
        reserve_batch(store, keys, n_keys, &next, &batch);
        goes_on = goes_on && fill_batch(store, &batch, objects, deadline_ns);
    }
    if (goes_on)
        kvs_client_touch(store, keys, n_keys, deadline_ns);
    catch_up(store, deadline_ns);
    report(store, keys, n_keys, KVSHM_TIER_MEMORY, stored);
    return KVSHM_OK;
}

struct awaited {
    const struct kvs_store *store;
    enum kvshm_tier tier;
    struct kvs_key key;
};

static bool has_settled(void *context)
{
    const struct awaited *awaited = context;

    return !kvs_store_will_have(awaited->store, awaited->tier, &awaited->key);
}

enum kvshm_status kvshm_store_wait(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                   enum kvshm_tier tier, uint32_t timeout_ms, uint8_t *stored)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);

    if (tier < KVSHM_TIER_MEMORY || tier > KVSHM_TIER_REMOTE)
        return KVS_FAIL(KVSHM_INVALID, "a store has no tier %u", tier);

    enum kvshm_status status = kvs_client_begin(store, keys, n_keys, stored, false, NULL);
    if (status || !kvs_channel_is_open(&store->channel))
        return status;

    bool goes_on = catch_up(store, deadline_ns);
    for (uint32_t i = 0; goes_on && i < n_keys; i++) {
        struct awaited awaited = {&store->channel.store, tier, kvs_client_name(store, keys, i).key};

        goes_on = kvs_channel_wait(&store->channel, has_settled, &awaited, deadline_ns);
    }
    report(store, keys, n_keys, tier, stored);
    return KVSHM_OK;
}

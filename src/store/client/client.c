/* SPDX-License-Identifier: Apache-2.0 */
/* Opening and closing a client, and what its calls have in common. */
#include "src/store/client/client.h"

#include <stdlib.h>

#define XXH_INLINE_ALL /* for a key, a call would cost more than the hash */
#include <xxhash.h>

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/store/space.h"

#define RETRY_NS (5 * KVS_MS)

static enum kvshm_status read_opts(struct kvshm_store *store, struct kvshm_store_opts *opts,
                                   const struct kvshm_store_opts *given)
{
    struct kvs_space_builder builder;

    if (kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_store_opts") ||
        kvs_opts_flags(opts->flags, KVSHM_STORE_OPTIONAL | KVSHM_STORE_WHOLE_PREFIXES,
                       "kvshm_store_opts") ||
        kvs_store_read_name(opts->name, &store->name) ||
        kvs_space_check_text("model_id", opts->model_id, "the weights") ||
        kvs_space_check_text("kv_format", opts->kv_format, "the element type and the layout") ||
        kvs_opts_ranges(&(struct kvs_range){"object_bytes", opts->object_bytes, 1, KVSHM_MAX_BYTES},
                        1))
        return KVS_FAIL(KVSHM_INVALID, "cannot open a store: %s", kvshm_last_error());

    kvs_space_begin(&builder, "client");
    kvs_space_add_text(&builder, opts->model_id);
    kvs_space_add_text(&builder, opts->kv_format);
    kvs_space_add_number(&builder, opts->object_bytes);

    const struct kvs_key space = kvs_space_end(&builder);
    store->mask = kvs_space_mask(&space, 0);
    store->label = kvs_space_label(&space, 0);
    store->object_bytes = (uint32_t)opts->object_bytes;
    store->has_whole_prefixes = opts->flags & KVSHM_STORE_WHOLE_PREFIXES;
    return KVSHM_OK;
}

static enum kvshm_status connect_to_store(struct kvshm_store *store)
{
    enum kvshm_status status = kvs_channel_open(&store->channel, &store->name, KVS_STORE_COPIER);

    if (status)
        return status;

    uint64_t most_bytes = kvs_store_max_object_bytes(&store->channel.store);
    if (store->object_bytes <= most_bytes)
        return KVSHM_OK;
    kvs_channel_close(&store->channel);
    return KVS_FAIL(KVSHM_TOO_LARGE,
                    "store \"%s\" takes objects of up to %" PRIu64
                    " bytes, an eighth of its memory, not %u",
                    store->name.text, most_bytes, store->object_bytes);
}

/* A server makes the shared memory before it reads the disk's index, and answers only after. */
static void wait_while_server_starts(const struct kvs_store *store, uint64_t deadline_ns)
{
    while (store->header && !atomic_load(&store->header->heartbeat_ns) &&
           kvs_now_ns() < deadline_ns && kvs_store_has_server(store))
        kvs_sleep_ns(RETRY_NS);
}

enum kvshm_status kvshm_store_open(const struct kvshm_store_opts *opts, uint32_t timeout_ms,
                                   struct kvshm_store **store)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    struct kvshm_store_opts own;

    if (!store)
        return KVS_FAIL_NULL("store");
    *store = NULL;

    struct kvshm_store *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot open a store: out of memory");

    enum kvshm_status status = read_opts(made, &own, opts);
    while (!status && ((status = connect_to_store(made)) == KVSHM_STALE || status == KVSHM_BUSY)) {
        if (kvs_now_ns() >= deadline_ns) {
            status = own.flags & KVSHM_STORE_OPTIONAL ? KVSHM_OK : KVSHM_TIMED_OUT;
            break;
        }
        status = KVSHM_OK;
        kvs_sleep_ns(RETRY_NS);
    }
    if (status) {
        free(made);
        return status;
    }
    wait_while_server_starts(&made->channel.store, deadline_ns);
    *store = made;
    return KVSHM_OK;
}

void kvshm_store_close(struct kvshm_store *store)
{
    if (!store)
        return;
    kvs_channel_close(&store->channel);
    free(store);
}

enum kvshm_status kvs_client_begin(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                   uint8_t *results, bool has_objects, const void *const *objects)
{
    if (!store || (n_keys && (!keys || !results || (has_objects && !objects))))
        return KVS_FAIL(KVSHM_INVALID, "the store, the keys, the objects or the results are NULL");
    for (uint32_t i = 0; has_objects && i < n_keys; i++)
        if (!objects[i])
            return KVS_FAIL(KVSHM_INVALID, "object %u is NULL", i);
    if (n_keys)
        memset(results, 0, n_keys);
    if (kvs_channel_is_due_to_reopen(&store->channel, kvs_now_ns())) {
        kvs_channel_close(&store->channel);
        connect_to_store(store);
    }
    return KVSHM_OK;
}

/*
 * The index hashes only a key's first word, and a caller's keys may differ only in later ones. So
 * their hash is folded into it.
 */
void kvs_client_keys(const struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                     struct kvs_key *object_keys)
{
    const struct kvs_key mask = store->mask;

    for (size_t i = 0; i < n_keys; i++) {
        struct kvs_key key;
        const uint8_t *given = keys + i * sizeof(key);
        uint64_t word = htole64(XXH3_64bits(given + sizeof(word), sizeof(key) - sizeof(word)));

        memcpy(&key, given, sizeof(key));
        word ^= kvs_key_word(&key) ^ kvs_key_word(&mask);
        object_keys[i] = kvs_space_apply(&mask, &key);
        memcpy(object_keys[i].bytes, &word, sizeof(word));
    }
}

struct kvs_object_name kvs_client_name(const struct kvshm_store *store, const uint8_t *keys,
                                       uint32_t i)
{
    struct kvs_object_name name = {.bytes = store->object_bytes, .label = store->label};

    kvs_client_keys(store, keys + (size_t)i * KVSHM_KEY_BYTES, 1, &name.key);
    return name;
}

void kvs_client_skip_answers(struct kvshm_store *store)
{
    for (struct kvs_answer answer; kvs_channel_read(&store->channel, &answer);)
        if (answer.op == KVS_COMMAND_RESERVE && answer.value)
            kvs_channel_settle(&store->channel, answer.value, false);
}

bool kvs_client_wait_for_room(struct kvshm_store *store, uint64_t deadline_ns)
{
    while (!kvs_channel_has_room(&store->channel)) {
        if (!kvs_channel_wait(&store->channel, NULL, NULL, deadline_ns))
            return false;
        kvs_client_skip_answers(store);
    }
    return true;
}

void kvs_client_touch(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                      uint64_t deadline_ns)
{
    for (uint32_t i = n_keys; i-- && kvs_client_wait_for_room(store, deadline_ns);) {
        const struct kvs_object_name name = kvs_client_name(store, keys, i);

        if (store->has_whole_prefixes)
            kvs_channel_release(&store->channel, kvs_key_word(&name.key), i ? 0 : KVS_RELEASE_ENDS);
        else
            kvs_channel_touch(&store->channel, kvs_key_word(&name.key));
    }
    kvs_channel_send(&store->channel, false);
}

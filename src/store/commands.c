/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/commands.h"

#include "shm/histogram.h"
#include "src/store/index/finishing.h"

/* How many commands ahead to prefetch: first the command, and later its bucket of the index. */
enum {
    COMMAND_AHEAD = 16,
    BUCKET_AHEAD = 8
};

struct executor {
    const struct kvs_store *store;
    struct kvs_tier *memory;
    const struct kvs_command_hooks *hooks;
    uint16_t client;
};

static void use(const struct executor *executor, uint32_t id)
{
    kvs_tier_touch(executor->memory, id);
    if (executor->hooks && kvs_tier_state(executor->memory, id) == KVS_OBJECT_READY)
        executor->hooks->used(executor->hooks->context, id);
}

static bool is_own_reservation(const struct executor *executor, uint64_t receipt)
{
    const struct kvs_store_index *index = &executor->memory->index;

    return kvs_version_state((uint32_t)(receipt >> 32)) == KVS_OBJECT_RESERVED &&
           kvs_store_index_holds(index, receipt) &&
           index->records[(uint32_t)receipt].owner == executor->client;
}

static bool fits(const struct kvs_store *store, const struct kvs_object_name *name)
{
    return name->bytes &&
           (kvs_store_is_private(store) || name->bytes <= kvs_store_max_object_bytes(store));
}

/* An answer that is there already is from a server that died before it could announce it. */
static void reserve(const struct executor *executor, const struct kvs_object_name *name,
                    _Atomic uint64_t *answer)
{
    const struct kvs_found found = kvs_store_index_find(&executor->memory->index, &name->key);
    uint64_t earlier = atomic_load_explicit(answer, memory_order_relaxed);

    if (earlier == kvs_found_receipt(found) && is_own_reservation(executor, earlier))
        return;
    atomic_store_explicit(answer, 0, memory_order_relaxed);
    if (found.record)
        use(executor, found.record);
    else if (!fits(executor->store, name) ||
             !kvs_tier_reserve(executor->memory, name, executor->client, answer).record)
        kvs_total_add(&executor->store->header->memory.dropped_writes, 1);
}

static void settle(const struct executor *executor, uint64_t receipt, bool is_whole)
{
    struct kvs_tier_totals *totals = &executor->store->header->memory;
    uint32_t id = (uint32_t)receipt;

    if (!is_own_reservation(executor, receipt))
        return;
    kvs_total_add(is_whole ? &totals->writes : &totals->dropped_writes, 1);
    if (!is_whole) {
        kvs_tier_drop(executor->memory, id);
        return;
    }
    if (executor->hooks) /* first, so that nobody finds it ready and not yet queued */
        executor->hooks->used(executor->hooks->context, id);
    kvs_tier_commit(executor->memory, id);
}

static void touch(const struct executor *executor, uint64_t key_word)
{
    uint32_t id = kvs_tier_find_word(executor->memory, key_word);

    if (id)
        use(executor, id);
    else if (executor->hooks)
        executor->hooks->missed(executor->hooks->context, key_word);
}

static void release(const struct executor *executor, uint64_t key_word, uint32_t flags)
{
    const struct kvs_command_hooks *hooks = executor->hooks;
    uint32_t id =
        hooks && !(flags & KVS_RELEASE_NO_KEY) ? kvs_tier_find_word(executor->memory, key_word) : 0;

    if (id && kvs_tier_state(executor->memory, id) == KVS_OBJECT_READY)
        hooks->used(hooks->context, id);
    if (hooks)
        hooks->released(hooks->context, key_word, flags);
    kvs_tier_release(executor->memory, key_word, flags);
}

static void fetch(const struct executor *executor, const struct kvs_object_name *name, uint32_t tag)
{
    const struct kvs_found found = kvs_store_index_find(&executor->memory->index, &name->key);

    if (kvs_found_is_ready(found))
        use(executor, found.record);
    else if (executor->hooks && fits(executor->store, name) && tag < KVS_STORE_FETCH_TAGS)
        executor->hooks->fetch(executor->hooks->context, name, executor->client, tag);
}

static void execute(const struct executor *executor, struct kvs_command *shared)
{
    struct kvs_command command;

    memcpy(&command, shared, offsetof(struct kvs_command, answer));
    if (command.op == KVS_COMMAND_RESERVE)
        reserve(executor, &command.name, &shared->answer);
    else if (command.op == KVS_COMMAND_FETCH)
        fetch(executor, &command.name, command.tag);
    else if (command.op == KVS_COMMAND_AUDIT && executor->hooks)
        atomic_store(&shared->answer, executor->hooks->audit(executor->hooks->context));

    for (uint32_t i = 0; i < kvs_min(command.n_words, KVS_COMMAND_WORDS); i++) {
        if (command.op == KVS_COMMAND_TOUCH)
            touch(executor, command.words[i]);
        else if (command.op == KVS_COMMAND_RELEASE)
            release(executor, command.words[i], command.tag);
        else if (command.op == KVS_COMMAND_COMMIT || command.op == KVS_COMMAND_ABORT)
            settle(executor, command.words[i], command.op == KVS_COMMAND_COMMIT);
    }
}

void kvs_commands_execute(const struct kvs_store *store, struct kvs_tier *memory, uint32_t c,
                          const struct kvs_command_hooks *hooks)
{
    const struct executor executor = {store, memory, hooks, (uint16_t)c};
    struct kvs_store_client *client = &store->clients[c];
    uint64_t head = atomic_load_explicit(&client->head, memory_order_acquire);
    uint64_t tail = atomic_load_explicit(&client->tail, memory_order_relaxed);

    for (tail = head - tail <= KVS_STORE_COMMANDS ? tail : head; tail != head; tail++) {
        if (head - tail > COMMAND_AHEAD) {
            kvs_prefetch_to_write(&client->commands[(tail + COMMAND_AHEAD) % KVS_STORE_COMMANDS]);
            kvs_store_index_prefetch(
                &memory->index,
                client->commands[(tail + BUCKET_AHEAD) % KVS_STORE_COMMANDS].words[0]);
        }
        execute(&executor, &client->commands[tail % KVS_STORE_COMMANDS]);
    }
    if (kvs_tier_is_releasing(memory)) /* the rest of that sequence has not fitted into the ring */
        release(&executor, 0, KVS_RELEASE_ENDS | KVS_RELEASE_NO_KEY);
    /* The client must see the answers, and that its fetches are counted. */
    atomic_store_explicit(&client->tail, head, memory_order_release);
}

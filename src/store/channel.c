/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/channel.h"

#define CHECK_PERIOD_NS (100 * KVS_MS)

static void start(struct kvs_channel *channel, uint32_t c)
{
    channel->client = &channel->store.clients[c];
    channel->n_written = channel->n_sent = channel->n_answered = channel->n_read =
        atomic_load(&channel->client->head);
    channel->n_unsettled = 0;
}

enum kvshm_status kvs_channel_open(struct kvs_channel *channel, const struct kvs_name *name,
                                   enum kvs_store_role role)
{
    enum kvshm_status status = kvs_store_open(&channel->store, name, role);

    if (!status && (status = kvs_lease_take(&channel->lease, &channel->store)))
        kvs_store_close(&channel->store);
    if (!status)
        start(channel, kvs_lease_client(channel->lease.number));
    return status;
}

void kvs_channel_take_private(struct kvs_channel *channel)
{
    start(channel, 0);
    atomic_store(&channel->client->tail, channel->n_sent);
}

void kvs_channel_close(struct kvs_channel *channel)
{
    if (kvs_channel_is_open(channel))
        kvs_channel_send(channel, true);
    kvs_lease_leave(&channel->lease);
    kvs_store_close(&channel->store);
    *channel = (struct kvs_channel){.next_check_ns = channel->next_check_ns};
}

bool kvs_channel_is_due_to_reopen(struct kvs_channel *channel, uint64_t now_ns)
{
    if (now_ns < channel->next_check_ns || kvs_channel_is_served(channel, now_ns))
        return false;
    channel->next_check_ns = now_ns + CHECK_PERIOD_NS;
    return !kvs_channel_is_open(channel) || kvs_store_is_removed(&channel->store);
}

static struct kvs_command *command_at(const struct kvs_channel *channel, uint64_t number)
{
    return &channel->client->commands[number % KVS_STORE_COMMANDS];
}

static struct kvs_command *append(struct kvs_channel *channel, enum kvs_command_op op)
{
    struct kvs_command *command = command_at(channel, channel->n_written++);

    /* The server was the last to have these lines, and each would stall its first store. */
    kvs_prefetch_to_write(command_at(channel, channel->n_written + 8));
    command->op = (uint16_t)op;
    command->n_words = 0;
    atomic_store_explicit(&command->answer, 0, memory_order_relaxed);
    return command;
}

uint64_t kvs_channel_reserve(struct kvs_channel *channel, const struct kvs_object_name *name)
{
    append(channel, KVS_COMMAND_RESERVE)->name = *name;
    channel->n_unsettled++;
    return channel->n_written - 1;
}

uint64_t kvs_channel_fetch(struct kvs_channel *channel, const struct kvs_object_name *name,
                           uint32_t tag)
{
    struct kvs_command *command = append(channel, KVS_COMMAND_FETCH);

    command->name = *name;
    command->tag = tag;
    return channel->n_written - 1;
}

uint64_t kvs_channel_audit(struct kvs_channel *channel)
{
    append(channel, KVS_COMMAND_AUDIT);
    return channel->n_written - 1;
}

static void add_word(struct kvs_channel *channel, enum kvs_command_op op, uint32_t tag,
                     uint64_t word)
{
    struct kvs_command *command = command_at(channel, channel->n_written - 1);

    if (channel->n_written == channel->n_sent || command->op != op || command->tag != tag ||
        command->n_words >= KVS_COMMAND_WORDS)
        command = append(channel, op);
    command->tag = tag;
    command->words[command->n_words++] = word;
}

void kvs_channel_touch(struct kvs_channel *channel, uint64_t key_word)
{
    add_word(channel, KVS_COMMAND_TOUCH, 0, key_word);
}

void kvs_channel_release(struct kvs_channel *channel, uint64_t key_word, uint32_t flags)
{
    add_word(channel, KVS_COMMAND_RELEASE, flags, key_word);
}

void kvs_channel_settle(struct kvs_channel *channel, uint64_t receipt, bool is_whole)
{
    add_word(channel, is_whole ? KVS_COMMAND_COMMIT : KVS_COMMAND_ABORT, 0, receipt);
    channel->n_unsettled--;
}

void kvs_channel_send(struct kvs_channel *channel, bool is_urgent)
{
    struct kvs_store_header *header = channel->store.header;
    bool has_news = channel->n_sent < channel->n_written;

    /* The server must see the commands, and the bytes of the objects that they commit. */
    if (has_news)
        atomic_store_explicit(&channel->client->head, channel->n_written, memory_order_release);
    channel->n_sent = channel->n_written;
    if (is_urgent ? channel->n_read < channel->n_sent
                  : has_news && !atomic_load_explicit(&header->is_polling, memory_order_relaxed))
        kvs_wakeup_signal(&header->wakeup);
}

bool kvs_channel_read(struct kvs_channel *channel, struct kvs_answer *answer)
{
    if (channel->n_read == channel->n_answered) {
        if (!kvs_channel_has_answer(channel))
            return false;
        channel->n_answered = kvs_min64(atomic_load(&channel->client->tail), channel->n_sent);
    }

    const struct kvs_command *command = command_at(channel, channel->n_read);
    if (channel->n_read + 8 < channel->n_answered)
        kvs_prefetch(command_at(channel, channel->n_read + 8));
    *answer = (struct kvs_answer){channel->n_read++, command->op,
                                  atomic_load_explicit(&command->answer, memory_order_relaxed)};
    channel->n_unsettled -= answer->op == KVS_COMMAND_RESERVE && !answer->value;
    return true;
}

bool kvs_channel_place(const struct kvs_channel *channel, uint64_t receipt, uint32_t bytes,
                       uint64_t *offset)
{
    const struct kvs_store_index *index = &channel->store.memory;
    struct kvs_object_name name;
    const struct kvs_found found = kvs_store_index_read(index, (uint32_t)receipt, &name);

    *offset = kvs_store_index_offset(index, found);
    return kvs_found_receipt(found) == receipt && found.bytes == bytes &&
           kvs_version_state(found.version) == KVS_OBJECT_RESERVED;
}

struct waiting {
    const struct kvs_channel *channel;
    bool (*has_news)(void *context);
    void *context;
};

static bool is_over(void *context)
{
    const struct waiting *waiting = context;

    return kvs_channel_has_answer(waiting->channel) ||
           (waiting->has_news && waiting->has_news(waiting->context));
}

static enum kvshm_status check_server(void *context, bool was_suspended)
{
    const struct waiting *waiting = context;

    (void)was_suspended;
    return kvs_channel_is_served(waiting->channel, kvs_now_ns()) ? KVSHM_OK : KVSHM_PEER_DEAD;
}

bool kvs_channel_wait(struct kvs_channel *channel, bool (*has_news)(void *context), void *context,
                      uint64_t deadline_ns)
{
    struct waiting waiting = {channel, has_news, context};
    const struct kvs_wait wait = {is_over, check_server, &waiting, 0, deadline_ns};

    kvs_channel_send(channel, true);
    if (check_server(&waiting, false))
        return is_over(&waiting);
    return kvs_wakeup_wait(&channel->client->wakeup, &wait) == KVSHM_OK;
}

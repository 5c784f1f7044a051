/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/backlog.h"

void kvs_backlog_carve(struct kvs_backlog *backlog, struct kvs_arena *arena,
                       const struct kvs_config *config)
{
    /* A save and a touch for each block, and a fetch and a touch for each key of one sequence. */
    uint64_t n_keys = (uint64_t)config->n_groups * (config->model_tokens / config->hash_tokens + 1);

    backlog->capacity = (uint32_t)kvs_min64(2 * (config->n_blocks + n_keys), UINT32_C(1) << 24);
    backlog->entries = kvs_arena_take(arena, backlog->capacity, sizeof(*backlog->entries));
    backlog->asked = kvs_arena_take(arena, KVS_STORE_COMMANDS, sizeof(*backlog->asked));
}

static struct kvs_backlog_entry *entry_at(const struct kvs_backlog *backlog, uint32_t i)
{
    return &backlog->entries[(backlog->first + i) % backlog->capacity];
}

static inline bool write_command(struct kvs_backlog *backlog, struct kvs_channel *channel,
                                 const struct kvs_backlog_entry *entry)
{
    if (!kvs_channel_has_room(channel))
        return false;
    if (entry->op == KVS_COMMAND_TOUCH) {
        kvs_channel_touch(channel, kvs_key_word(&entry->name.key));
    } else if (entry->op == KVS_COMMAND_RELEASE) {
        kvs_channel_release(channel, kvs_key_word(&entry->name.key), entry->tag);
    } else if (entry->op == KVS_COMMAND_FETCH) {
        backlog->fetches[entry->tag].command_end =
            kvs_channel_fetch(channel, &entry->name, entry->tag) + 1;
        backlog->fetches[entry->tag].n_waiting--;
    } else if (channel->n_unsettled < backlog->max_unsettled) {
        backlog->asked[kvs_channel_reserve(channel, &entry->name) % KVS_STORE_COMMANDS] =
            (struct kvs_asked_save){entry->block, entry->tag};
    } else {
        return false;
    }
    return true;
}

bool kvs_backlog_add(struct kvs_backlog *backlog, struct kvs_channel *channel,
                     const struct kvs_backlog_entry *entry)
{
    if (backlog->n_waiting == backlog->capacity)
        return false;
    backlog->n_added++;
    if (entry->op == KVS_COMMAND_FETCH)
        backlog->fetches[entry->tag].n_waiting++;
    if (entry->op == KVS_COMMAND_RESERVE) {
        kvs_pool_pin(backlog->pool, entry->block);
        backlog->n_pinned++;
    }
    if (backlog->n_waiting || !write_command(backlog, channel, entry))
        *entry_at(backlog, backlog->n_waiting++) = *entry;
    return true;
}

void kvs_backlog_drain(struct kvs_backlog *backlog, struct kvs_channel *channel)
{
    while (backlog->n_waiting && write_command(backlog, channel, entry_at(backlog, 0)))
        /* Starting over when it is empty leaves most of its pages untouched. */
        backlog->first = --backlog->n_waiting ? (backlog->first + 1) % backlog->capacity : 0;
}

struct kvs_asked_save kvs_backlog_take_save(struct kvs_backlog *backlog, uint64_t command)
{
    struct kvs_asked_save *asked = &backlog->asked[command % KVS_STORE_COMMANDS];
    const struct kvs_asked_save save = *asked;

    backlog->n_pinned -= save.block != KVSHM_NULL_BLOCK;
    asked->block = KVSHM_NULL_BLOCK;
    return save;
}

/* The commands that can have a pin are those in the ring, and then the waiting ones. */
static uint32_t count_commands(const struct kvs_backlog *backlog, const struct kvs_channel *channel)
{
    return backlog->n_pinned ? (uint32_t)(channel->n_written - channel->n_read) + backlog->n_waiting
                             : 0;
}

static int32_t *block_of(const struct kvs_backlog *backlog, const struct kvs_channel *channel,
                         uint32_t i)
{
    uint32_t n_in_ring = (uint32_t)(channel->n_written - channel->n_read);

    return i < n_in_ring ? &backlog->asked[(channel->n_read + i) % KVS_STORE_COMMANDS].block
                         : &entry_at(backlog, i - n_in_ring)->block;
}

uint32_t kvs_backlog_cancel(struct kvs_backlog *backlog, const struct kvs_channel *channel)
{
    uint32_t n_dropped = backlog->n_pinned;

    for (uint32_t i = count_commands(backlog, channel); i--;) { /* a prefix is released last */
        int32_t *block = block_of(backlog, channel, i);

        if (*block != KVSHM_NULL_BLOCK)
            kvs_pool_unpin(backlog->pool, *block);
        *block = KVSHM_NULL_BLOCK;
    }
    backlog->n_pinned = backlog->n_waiting = backlog->first = 0;
    memset(backlog->fetches, 0, sizeof(backlog->fetches));
    return n_dropped;
}

uint64_t kvs_backlog_will_free(const struct kvs_backlog *backlog, const struct kvs_channel *channel,
                               uint64_t enough)
{
    uint64_t n = 0;

    for (uint32_t i = 0, end = count_commands(backlog, channel); i < end && n < enough; i++) {
        int32_t block = *block_of(backlog, channel, i);

        n += block != KVSHM_NULL_BLOCK && !kvs_pool_is_in_a_row(backlog->pool, block);
    }
    return n;
}

void kvs_backlog_count_pins(const struct kvs_backlog *backlog, const struct kvs_channel *channel,
                            uint32_t *pins)
{
    for (uint32_t i = 0, end = count_commands(backlog, channel); i < end; i++) {
        int32_t block = *block_of(backlog, channel, i);

        pins[block] += block != KVSHM_NULL_BLOCK;
    }
}

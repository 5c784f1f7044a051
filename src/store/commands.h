/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Executing a client's commands on the memory tier. The server does this for a shared store, and
 * the leader for a private one.
 */
#ifndef KVS_STORE_COMMANDS_H
#define KVS_STORE_COMMANDS_H

#include "src/store/index/tier.h"
#include "src/store/store.h"

/* What the commands ask of the rest of a server. */
struct kvs_command_hooks {
    /* An object has been committed or used, so the lower tiers should have it too. */
    void (*used)(void *context, uint32_t record);
    /* A key that starts with this word was used, but is not in memory. */
    void (*missed)(void *context, uint64_t key_word);
    /* The next key of a finished sequence, as for kvs_tier_release(). */
    void (*released)(void *context, uint64_t key_word, uint32_t flags);
    /* An object is wanted in memory, and is not ready there. */
    void (*fetch)(void *context, const struct kvs_object_name *name, uint32_t client, uint32_t tag);
    enum kvshm_status (*audit)(void *context);
    void *context;
};

static inline bool kvs_commands_are_waiting(const struct kvs_store_client *client)
{
    return atomic_load_explicit(&client->head, memory_order_relaxed) !=
           atomic_load_explicit(&client->tail, memory_order_relaxed);
}

/* Execute all that client c has sent so far. A private store has no hooks. */
void kvs_commands_execute(const struct kvs_store *store, struct kvs_tier *memory, uint32_t c,
                          const struct kvs_command_hooks *hooks);

#endif

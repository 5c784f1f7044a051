/* SPDX-License-Identifier: Apache-2.0 */
/* A chained hash table, whose entries lie at their records' numbers. It doubles as those rise. */
#include "src/inspect/announced.h"

#include <stdlib.h>
#include <xxhash.h>

#include "src/base/error.h"

enum {
    FIRST_ENTRIES = 256
};

struct kvs_announced_entry {
    struct kvs_group_key key;
    uint32_t next; /* in its chain */
    bool has_key;
};

static uint32_t *chain_of(const struct kvs_announced *announced, const struct kvs_group_key *key)
{
    return &announced->chains[XXH3_64bits(key, sizeof(*key)) & (announced->n_entries - 1)];
}

const struct kvs_group_key *kvs_announced_at(const struct kvs_announced *announced, uint32_t record)
{
    if (record >= announced->n_entries || !announced->entries[record].has_key)
        return NULL;
    return &announced->entries[record].key;
}

uint32_t kvs_announced_find(const struct kvs_announced *announced, const struct kvs_group_key *key)
{
    uint32_t record = announced->n_entries ? *chain_of(announced, key) : 0;

    while (record && !kvs_group_key_equal(&announced->entries[record].key, key))
        record = announced->entries[record].next;
    return record;
}

void kvs_announced_add(struct kvs_announced *announced, uint32_t record,
                       const struct kvs_group_key *key)
{
    uint32_t *first = chain_of(announced, key);

    announced->entries[record] = (struct kvs_announced_entry){*key, *first, true};
    *first = record;
}

void kvs_announced_remove(struct kvs_announced *announced, uint32_t record)
{
    struct kvs_announced_entry *entry = &announced->entries[record];
    uint32_t *link = chain_of(announced, &entry->key);

    while (*link != record)
        link = &announced->entries[*link].next;
    *link = entry->next;
    entry->has_key = false;
}

enum kvshm_status kvs_announced_reserve(struct kvs_announced *announced, uint32_t record)
{
    struct kvs_announced larger = {.n_entries = FIRST_ENTRIES};

    if (record < announced->n_entries)
        return KVSHM_OK;
    while (larger.n_entries <= record)
        larger.n_entries *= 2;
    larger.entries = calloc(larger.n_entries, sizeof(*larger.entries));
    larger.chains = calloc(larger.n_entries, sizeof(*larger.chains));
    if (!larger.entries || !larger.chains) {
        kvs_announced_clear(&larger);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for the keys of %u stored objects", record);
    }
    for (uint32_t r = 1; r < announced->n_entries; r++)
        if (announced->entries[r].has_key)
            kvs_announced_add(&larger, r, &announced->entries[r].key);
    kvs_announced_clear(announced);
    *announced = larger;
    return KVSHM_OK;
}

void kvs_announced_clear(struct kvs_announced *announced)
{
    free(announced->entries);
    free(announced->chains);
    *announced = (struct kvs_announced){0};
}

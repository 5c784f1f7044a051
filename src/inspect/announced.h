/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The keys that a reader of events has announced for one tier of a store. Each is kept under the
 * number of the record that it was last seen in, and can also be found by its value. A zeroed
 * struct is empty.
 */
#ifndef KVS_INSPECT_ANNOUNCED_H
#define KVS_INSPECT_ANNOUNCED_H

#include <stdbool.h>

#include "src/cache/pool/key.h"

struct kvs_group_key {
    struct kvs_key key; /* of the prefix */
    uint32_t group;
};

struct kvs_announced {
    struct kvs_announced_entry *entries; /* by record */
    uint32_t *chains;
    uint32_t n_entries; /* and as many chains; a power of two */
};

static inline bool kvs_group_key_equal(const struct kvs_group_key *a, const struct kvs_group_key *b)
{
    return a->group == b->group && kvs_key_equal(&a->key, &b->key);
}

/* The key that is kept under a record, or NULL. */
const struct kvs_group_key *kvs_announced_at(const struct kvs_announced *announced,
                                             uint32_t record);

/* The record that a key is kept under, or zero. */
uint32_t kvs_announced_find(const struct kvs_announced *announced, const struct kvs_group_key *key);

/* Make room for a key under that record. */
enum kvshm_status kvs_announced_reserve(struct kvs_announced *announced, uint32_t record);

/* The record is not zero, has room, and has no key yet. */
void kvs_announced_add(struct kvs_announced *announced, uint32_t record,
                       const struct kvs_group_key *key);

/* The record has a key. */
void kvs_announced_remove(struct kvs_announced *announced, uint32_t record);

/* Forget all keys, and free the memory. */
void kvs_announced_clear(struct kvs_announced *announced);

#endif

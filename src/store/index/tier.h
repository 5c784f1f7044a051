/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The one writer of a tier's index: it places objects, and evicts them to make room. The memory and
 * the disk each have one.
 */
#ifndef KVS_STORE_INDEX_TIER_H
#define KVS_STORE_INDEX_TIER_H

#include "src/store/index/extents.h"
#include "src/store/index/order.h"
#include "src/store/index/store_index.h"

/* The keys of a finished sequence, as they come in. A longer one counts as several. */
#define KVS_FINISHING_KEYS ((uint32_t)(KVS_STORE_COMMANDS * KVS_COMMAND_WORDS))

struct kvs_finishing {
    uint32_t n_keys;
    uint32_t n_output_keys;
    uint64_t words[KVS_FINISHING_KEYS];      /* the last key first */
    struct kvs_key keys[KVS_FINISHING_KEYS]; /* scratch, as is the next */
    int32_t ids[KVS_FINISHING_KEYS];
};

/* All but `index` is private memory, which kvs_tier_open() derives from the records. */
struct kvs_tier {
    struct kvs_store_index index;
    struct kvs_extents extents;
    struct kvs_order order;
    struct kvs_finishing *finishing;
    uint32_t *unused; /* a stack of free records */
    uint32_t n_unused;
    uint32_t reserved_units;
    uint64_t clock; /* the latest used_at */

    /* Is told of a record that has become ready, been used or been freed. May be NULL. */
    void (*watch)(void *context, uint32_t record);
    void *context;
};

/*
 * Become the writer of an index, whatever state an earlier one has left it in. Of two objects that
 * overlap or share a key, the one that was used last stays. Clients' reservations stay if
 * keeps_reserved is set. It is safe to repeat after a crash.
 */
enum kvshm_status kvs_tier_open(struct kvs_tier *tier, const struct kvs_store_index *index,
                                const struct kvs_eviction *eviction, bool keeps_reserved);

/* Accepts a tier that is all zeros. */
void kvs_tier_close(struct kvs_tier *tier);

/* Before kvs_tier_open(), for an index that is read from elsewhere: empty it, and add an object. */
void kvs_tier_clear(const struct kvs_store_index *index);
void kvs_tier_restore(const struct kvs_store_index *index, uint32_t id,
                      const struct kvs_object_name *name, uint32_t first_unit, uint64_t used_at);

/*
 * Reserve room for a key that the tier does not have; none if reservations are in the way.
 * *receipt, unless that is NULL, is stored before the reservation counts, so no crash leaves one
 * without a receipt.
 */
struct kvs_found kvs_tier_reserve(struct kvs_tier *tier, const struct kvs_object_name *name,
                                  uint16_t owner, _Atomic uint64_t *receipt);

/* Make a reserved object ready. */
void kvs_tier_commit(struct kvs_tier *tier, uint32_t id);

/* Free a reserved or a ready object. */
void kvs_tier_drop(struct kvs_tier *tier, uint32_t id);

/* Free all that an owner has reserved. */
void kvs_tier_drop_reserved(struct kvs_tier *tier, uint16_t owner);

/* Count a use of an object, reserved or ready. */
void kvs_tier_touch(struct kvs_tier *tier, uint32_t id);

/* The part of that which a successor sees. The caller moves the object in `order` itself. */
void kvs_tier_stamp(struct kvs_tier *tier, uint32_t id);

/* The record of a key that starts with this word, or zero. Good enough for counting a use. */
uint32_t kvs_tier_find_word(const struct kvs_tier *tier, uint64_t word);

static inline enum kvs_object_state kvs_tier_state(const struct kvs_tier *tier, uint32_t id)
{
    return kvs_version_state(
        atomic_load_explicit(&tier->index.records[id].version, memory_order_relaxed));
}

#endif

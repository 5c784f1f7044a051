/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The tape is the ring through which a leader tells a recorder of its requests and steps. The
 * recorder creates it (shm/anonymous.h), and names it in struct kvs_requests. So a worker group
 * that nobody records has no tape, and none can outlive the two processes.
 *
 * The leader writes a whole item, and then stores `head` with release order. The recorder loads
 * that with acquire order, reads the item, and stores `tail` with release order. If an item does
 * not fit, the leader counts it as lost and goes on. A leader that dies within an item has not
 * announced it, and its successor writes over it. Every index is masked, so neither side can make
 * the other leave the ring.
 */
#ifndef KVS_SHM_TAPE_H
#define KVS_SHM_TAPE_H

#include <string.h>

#include "shm/format.h"
#include "src/base/arith.h"

#define KVS_TAPE_BYTES (16U << 20)

struct kvs_tape {
    /* The leader writes these. `head` and `tail` count all bytes ever written and read. */
    _Atomic uint64_t head;
    _Atomic uint64_t lost_requests;
    _Atomic uint64_t lost_steps;

    alignas(64) _Atomic uint64_t tail;
    alignas(64) char ring[KVS_TAPE_BYTES];
};

enum kvs_tape_type {
    KVS_TAPE_STEP = 1,     /* it has committed; its entries follow */
    KVS_TAPE_STEP_RAN = 2, /* and has run, which with KVSHM_LEADER_COMMITS_EARLY is later */
    KVS_TAPE_REQUEST = 3,  /* it has finished; the first 8 bytes of each of its keys follow */
};

struct kvs_tape_item {
    uint32_t type;
    uint32_t n_following;
    uint64_t step; /* for a request, the one that gave its first output, or zero */
    uint64_t ns;   /* of the publication, the step's end, or the request's creation */
    uint32_t prompt_tokens;
    uint32_t output_tokens;
    uint32_t hit_tokens;
    uint32_t unused;
};

_Static_assert(sizeof(struct kvs_tape_item) == 40, "format");

/* With what follows it. */
static inline uint64_t kvs_tape_item_bytes(const struct kvs_tape_item *item)
{
    return sizeof(*item) +
           item->n_following *
               (item->type == KVS_TAPE_STEP ? sizeof(struct kvshm_entry) : sizeof(uint64_t));
}

/* Both of these copy at most a whole ring, and return the position after the bytes. */
static inline uint64_t kvs_tape_write(struct kvs_tape *tape, uint64_t at, const void *data,
                                      size_t bytes)
{
    size_t first = kvs_min64(bytes, KVS_TAPE_BYTES - at % KVS_TAPE_BYTES);

    memcpy(tape->ring + at % KVS_TAPE_BYTES, data, first);
    memcpy(tape->ring, (const char *)data + first, bytes - first);
    return at + bytes;
}

static inline uint64_t kvs_tape_read(const struct kvs_tape *tape, uint64_t at, void *data,
                                     size_t bytes)
{
    size_t first = kvs_min64(bytes, KVS_TAPE_BYTES - at % KVS_TAPE_BYTES);

    memcpy(data, tape->ring + at % KVS_TAPE_BYTES, first);
    memcpy((char *)data + first, tape->ring, bytes - first);
    return at + bytes;
}

#endif

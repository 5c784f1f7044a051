/* SPDX-License-Identifier: Apache-2.0 */
/* A client's handle. client.c makes it, get.c and put.c have its other calls. */
#ifndef KVS_STORE_CLIENT_CLIENT_H
#define KVS_STORE_CLIENT_CLIENT_H

#include <kvshm/store.h>

#include "src/store/channel.h"

struct kvshm_store {
    struct kvs_channel channel;
    struct kvs_name name;
    struct kvs_key mask;
    uint32_t label;
    uint32_t object_bytes;
    uint32_t next_tag;
    bool has_whole_prefixes;
};

/*
 * Every call with keys starts here. It checks the arguments, sets all results to zero, and picks up
 * a store that has appeared. `objects` is only checked if has_objects is set.
 */
enum kvshm_status kvs_client_begin(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                   uint8_t *results, bool has_objects, const void *const *objects);

/* Turn a caller's keys into those of its objects. Disks and remotes keep these, so they never
 * change. */
void kvs_client_keys(const struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                     struct kvs_key *object_keys);

/* The object that keys[i] stands for. */
struct kvs_object_name kvs_client_name(const struct kvshm_store *store, const uint8_t *keys,
                                       uint32_t i);

/* Read the answers so far. A reservation among them is one that a put gave up on, and is aborted.
 */
void kvs_client_skip_answers(struct kvshm_store *store);

/* Wait until a command may be written. False if the deadline passes or the server stops first. */
bool kvs_client_wait_for_room(struct kvshm_store *store, uint64_t deadline_ns);

/* Count a use of each object, the last one first, as far as there is room by the deadline. */
void kvs_client_touch(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                      uint64_t deadline_ns);

#endif

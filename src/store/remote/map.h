/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which node has which key. A cluster divides the keys into 16384 slots and tells who owns each.
 * A single server is treated as the owner of them all.
 */
#ifndef KVS_STORE_REMOTE_MAP_H
#define KVS_STORE_REMOTE_MAP_H

#include "src/store/remote/exchange.h"

#define KVS_N_SLOTS 16384

struct kvs_map {
    const struct kvs_remote *remote;
    struct kvs_node *nodes[KVS_MAX_NODES]; /* those of the URL come first, and always stay */
    uint32_t n_nodes, n_listed;
    struct kvs_node *owners[KVS_N_SLOTS]; /* NULL where unknown */

    bool stale;                   /* a refresh is wanted */
    uint64_t refresh_after_ns;    /* and it waits until then */
    uint32_t next_to_ask;         /* the nodes take turns, in case one has an old view */
    struct kvs_node *unreachable; /* a node that failed the last refresh, if all did */
};

/* The map must be zeroed. False if memory has run out. Clear it in either case. */
bool kvs_map_init(struct kvs_map *map, const struct kvs_remote *remote);
void kvs_map_clear(struct kvs_map *map);

uint32_t kvs_map_slot(const uint8_t *key);

/* If a refresh is due, ask one node after another until one tells the owners. */
void kvs_map_refresh(struct kvs_map *map, uint64_t deadline_ns);

/* The node that a MOVED or ASK error from `sender` points to. NULL if it names none. */
struct kvs_node *kvs_map_redirect(struct kvs_map *map, const struct kvs_node *sender,
                                  const redisReply *error);

/* A server has turned out to be a replica. Connect anew, to the URL's next host if it has one. */
void kvs_map_demote(struct kvs_map *map, struct kvs_node *node);

/* Start the rest of the nodes that have failed, and free those that have left the cluster. */
void kvs_map_end_call(struct kvs_map *map);

#endif

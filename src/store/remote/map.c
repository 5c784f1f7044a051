/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/map.h"

#include <string.h>

#include "src/store/remote/format.h"

/* While a node is down or slots move, every call wants a refresh. This spaces them. */
#define REFRESH_GAP_NS (100 * KVS_MS)

/* NULL if there is no room for another. */
static struct kvs_node *find_or_add(struct kvs_map *map, const struct kvs_address *address)
{
    struct kvs_node *node;

    for (uint32_t i = 0; i < map->n_nodes; i++) {
        node = map->nodes[i];
        if (node->address.port == address->port && !strcmp(node->address.host, address->host)) {
            node->wanted = true;
            return node;
        }
    }
    if (map->n_nodes == KVS_MAX_NODES || !(node = malloc(sizeof(*node))))
        return NULL;
    *node = (struct kvs_node){.remote = map->remote, .address = *address, .wanted = true};
    return map->nodes[map->n_nodes++] = node;
}

static void free_node(struct kvs_node *node)
{
    kvs_node_hang_up(node);
    free(node);
}

bool kvs_map_init(struct kvs_map *map, const struct kvs_remote *remote)
{
    map->remote = remote;
    for (uint32_t i = 0; i < remote->url.n_hosts; i++)
        if (!find_or_add(map, &remote->url.hosts[i]))
            return false;
    map->n_listed = map->n_nodes;
    return true;
}

void kvs_map_clear(struct kvs_map *map)
{
    while (map->n_nodes > 0)
        free_node(map->nodes[--map->n_nodes]);
}

/* The cluster's rule: CRC-16/XMODEM of the name. Ours never has a {hash tag}. */
uint32_t kvs_map_slot(const uint8_t *key)
{
    struct kvs_format_name name = kvs_format_name(key);
    uint32_t crc = 0;

    for (const char *at = name.text; *at; at++) {
        crc ^= (uint32_t)*at << 8;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc << 1 ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
    }
    return crc % KVS_N_SLOTS;
}

/* A server leaves the host out to say that it is the one under which we reached it. */
static struct kvs_node *node_at(struct kvs_map *map, const struct kvs_node *sender,
                                const char *host, size_t length, long long port)
{
    struct kvs_address address = sender->address;

    if (port < 1 || port > UINT16_MAX || (length && !kvs_address_set_host(&address, host, length)))
        return NULL;
    address.port = (uint16_t)port;
    return find_or_add(map, &address);
}

/* "MOVED 3999 10.0.0.7:6379", and an IPv6 address has no brackets. */
struct kvs_node *kvs_map_redirect(struct kvs_map *map, const struct kvs_node *sender,
                                  const redisReply *error)
{
    const char *space = strrchr(error->str, ' '), *colon = strrchr(error->str, ':');
    uint32_t port;

    if (!space || !colon || colon < space ||
        !kvs_parse_decimal(colon + 1, error->str + error->len, UINT16_MAX, &port))
        return NULL;
    return node_at(map, sender, space + 1, (size_t)(colon - space - 1), port);
}

/* [host, port, ...] */
static struct kvs_node *read_node(struct kvs_map *map, const struct kvs_node *sender,
                                  const redisReply *entry)
{
    const redisReply *host, *port;

    if (entry->type != REDIS_REPLY_ARRAY || entry->elements < 2)
        return NULL;
    host = entry->element[0];
    port = entry->element[1];
    if ((host->type != REDIS_REPLY_STRING && host->type != REDIS_REPLY_NIL) ||
        port->type != REDIS_REPLY_INTEGER)
        return NULL;
    return node_at(map, sender, host->str, host->len, port->integer);
}

static bool is_slot(const redisReply *reply)
{
    return reply->type == REDIS_REPLY_INTEGER && reply->integer >= 0 &&
           reply->integer < KVS_N_SLOTS;
}

/* [[first slot, last slot, primary, replica...], ...], with no more slots than there are. */
static bool are_ranges(const redisReply *ranges)
{
    long long n_slots = 0;

    if (ranges->type != REDIS_REPLY_ARRAY)
        return false;
    for (size_t i = 0; i < ranges->elements; i++) {
        const redisReply *range = ranges->element[i];

        if (range->type != REDIS_REPLY_ARRAY || range->elements < 3 ||
            !is_slot(range->element[0]) || !is_slot(range->element[1]) ||
            range->element[0]->integer > range->element[1]->integer)
            return false;
        n_slots += range->element[1]->integer - range->element[0]->integer + 1;
    }
    return n_slots <= KVS_N_SLOTS;
}

static void adopt_ranges(struct kvs_map *map, const struct kvs_node *sender,
                         const redisReply *ranges)
{
    memset(map->owners, 0, sizeof(map->owners));
    for (uint32_t i = map->n_listed; i < map->n_nodes; i++)
        map->nodes[i]->wanted = false;
    for (size_t i = 0; i < ranges->elements; i++) {
        const redisReply *range = ranges->element[i];
        struct kvs_node *primary = read_node(map, sender, range->element[2]);

        for (long long slot = range->element[0]->integer; slot <= range->element[1]->integer;
             slot++)
            map->owners[slot] = primary;
        /* We never read from a replica, but it can tell of a failover. */
        for (size_t replica = 3; replica < range->elements; replica++)
            read_node(map, sender, range->element[replica]);
    }
}

/*
 * It is a single server, or a cluster that does not let this user ask. The latter answers MOVED
 * for the slots that it does not own, and what we learned from that is kept.
 */
static void adopt_single(struct kvs_map *map, struct kvs_node *node)
{
    uint64_t now_ns = kvs_now_ns();

    node->wanted = true;
    for (uint32_t slot = 0; slot < KVS_N_SLOTS; slot++)
        if (!kvs_node_usable(map->owners[slot], now_ns))
            map->owners[slot] = node;
}

static bool hear_slots(void *context, struct kvs_node *node, struct kvs_query *query,
                       const redisReply *reply)
{
    struct kvs_map *map = context;

    (void)query;
    if (!reply || (reply->type != REDIS_REPLY_ERROR && !are_ranges(reply)))
        return false;
    if (reply->type == REDIS_REPLY_ERROR)
        adopt_single(map, node);
    else if (reply->elements > 0)
        adopt_ranges(map, node, reply);
    else
        return true; /* it has not joined a cluster yet, so ask another */
    map->stale = false;
    return true;
}

/* Ask the nodes that have a connection, or those that have none. Returns whether there were any. */
static bool ask_around(struct kvs_map *map, bool connected, uint64_t deadline_ns)
{
    const struct kvs_listener listener = {hear_slots, map};
    uint32_t start = map->next_to_ask, n_nodes = map->n_nodes;
    bool asked = false;

    for (uint32_t i = 0; i < n_nodes && map->stale && kvs_now_ns() < deadline_ns; i++) {
        struct kvs_node *node = map->nodes[(start + i) % n_nodes];
        struct kvs_query query = {.verb = KVS_VERB_SLOTS};

        if (!kvs_node_usable(node, kvs_now_ns()) || connected != (node->connection != NULL))
            continue;
        kvs_node_queue(node, &query);
        map->unreachable = kvs_exchange(&node, 1, &listener, deadline_ns) ? NULL : node;
        map->next_to_ask = (start + i + 1) % n_nodes;
        asked = true;
    }
    return asked;
}

void kvs_map_refresh(struct kvs_map *map, uint64_t deadline_ns)
{
    bool asked;

    if (!map->stale || kvs_now_ns() < map->refresh_after_ns)
        return;
    asked = ask_around(map, true, deadline_ns);
    asked |= ask_around(map, false, deadline_ns);
    if (asked)
        map->refresh_after_ns = kvs_now_ns() + (map->stale ? KVS_NODE_REST_NS : REFRESH_GAP_NS);
}

void kvs_map_demote(struct kvs_map *map, struct kvs_node *node)
{
    kvs_node_hang_up(node);
    node->read_only_until_ns = kvs_now_ns() + KVS_NODE_REST_NS;
    memset(map->owners, 0, sizeof(map->owners));
    map->refresh_after_ns = 0;
}

void kvs_map_end_call(struct kvs_map *map)
{
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < map->n_nodes; i++) {
        struct kvs_node *node = map->nodes[i];

        if (node->failed)
            node->rests_until_ns = kvs_now_ns() + KVS_NODE_REST_NS;
        node->failed = false;
        if (node->wanted) {
            map->nodes[n_kept++] = node;
            continue;
        }
        if (map->unreachable == node)
            map->unreachable = NULL;
        free_node(node);
    }
    map->n_nodes = n_kept;
}

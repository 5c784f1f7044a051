/* SPDX-License-Identifier: Apache-2.0 */
/* One server and our connection to it: logging in, and a pipeline of queries that never blocks. */
#ifndef KVS_STORE_REMOTE_NODE_H
#define KVS_STORE_REMOTE_NODE_H

#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/store/remote/reader.h"
#include "src/store/remote/settings.h"

/* How long a node that has failed is left alone. */
#define KVS_NODE_REST_NS KVS_S

struct kvs_node {
    const struct kvs_remote *remote;
    struct kvs_address address;

    redisContext *connection; /* NULL if there is none */
    struct kvs_reply_reader reader;
    struct ssl_st *handshake; /* the TLS session, until it is established */
    bool awaits_auth, awaits_select;
    bool has_output; /* hiredis holds bytes that the socket has not taken yet */
    bool proven;     /* the connection has served a whole queue */

    /* The queue. The queries before `unsent` await their replies. */
    struct kvs_query *first, *unsent, *last;
    short events;      /* what poll() should wait for */
    bool has_input;    /* its turn ended before its input did, so it must not wait */
    uint64_t heard_ns; /* when the socket was last ready */

    bool failed; /* in this call. Its rest starts when the call ends. */
    uint64_t rests_until_ns;
    uint64_t read_only_until_ns; /* until then, READONLY is no reason to reconnect */
    bool wanted;                 /* the URL or the cluster names it */
    char problem[704];           /* why it last failed or refused, for a message */
};

/*
 * Takes each reply, which is NULL for one that was too long to read. Returns false if it makes no
 * sense as an answer to that query, which fails the node.
 */
struct kvs_listener {
    bool (*hear)(void *context, struct kvs_node *node, struct kvs_query *query,
                 const redisReply *reply);
    void *context;
};

void kvs_node_queue(struct kvs_node *node, struct kvs_query *query);

/* Connect if need be, then send and receive what the socket allows. Done once `first` is NULL. */
void kvs_node_advance(struct kvs_node *node, const struct kvs_listener *listener);

/* Close the connection and empty the queue. */
void kvs_node_hang_up(struct kvs_node *node);

/* Hang up, set `problem`, and keep the node out of use for a while. */
void kvs_node_fail(struct kvs_node *node, const char *format, ...) KVS_PRINTF(2, 3);

/* Set `problem` to an error that the server gave. */
void kvs_node_note_error(struct kvs_node *node, const redisReply *error);

static inline bool kvs_node_usable(const struct kvs_node *node, uint64_t now_ns)
{
    return node && !node->failed && now_ns >= node->rests_until_ns;
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The queries that we send for a caller, and how large a reply to each may be. */
#ifndef KVS_STORE_REMOTE_QUERY_H
#define KVS_STORE_REMOTE_QUERY_H

#include <hiredis.h>

#include "src/store/remote/remote.h"

enum kvs_verb {
    KVS_VERB_EXISTS,
    KVS_VERB_GET,
    KVS_VERB_SET,
    KVS_VERB_DEL,
    KVS_VERB_SLOTS, /* CLUSTER SLOTS, which has no item */
};

struct kvs_query {
    enum kvs_verb verb;
    struct kvs_remote_item *item;
    bool asking;            /* ASKING goes first, to follow an ASK redirect */
    struct kvs_query *next; /* in its node's queue */
};

struct kvs_reply_limits {
    size_t bytes;
    size_t n_elements; /* in all of its arrays together */
};

/* Add it to the connection's output. Returns about how many bytes that took, or 0 without memory.
 */
size_t kvs_query_append(redisContext *connection, const struct kvs_query *query);

/* NULL stands for any query whose reply is one line. */
struct kvs_reply_limits kvs_query_limits(const struct kvs_query *query);

/* Whether it is an error that starts with these words. */
bool kvs_reply_is_error(const redisReply *reply, const char *start);

#endif

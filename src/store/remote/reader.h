/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reading replies within limits. Left alone, hiredis buffers a string of any length, allocates an
 * array of whatever size is claimed, and frees nested arrays by recursion.
 */
#ifndef KVS_STORE_REMOTE_READER_H
#define KVS_STORE_REMOTE_READER_H

#include "src/store/remote/query.h"

struct kvs_reply_reader {
    redisContext *connection;
    const redisReplyObjectFunctions *unchecked; /* those of hiredis */
    redisReplyObjectFunctions checked;
    struct kvs_reply_limits limits, used; /* of the reply that is arriving */
};

enum kvs_read {
    KVS_READ_REPLY,     /* free it with freeReplyObject() */
    KVS_READ_MORE,      /* a part has come: call again */
    KVS_READ_WAIT,      /* the socket is empty */
    KVS_READ_TOO_LONG,  /* after this and the next two, close the connection */
    KVS_READ_MALFORMED, /* it breaks the protocol, or has too many or too deep arrays */
    KVS_READ_BROKEN,    /* the connection's errstr says why */
};

/* The reader must stay at its address while the connection is open. */
void kvs_reply_reader_attach(struct kvs_reply_reader *reader, redisContext *connection);

/* Never blocks, and reads the socket at most once. */
enum kvs_read kvs_reply_reader_next(struct kvs_reply_reader *reader, struct kvs_reply_limits limits,
                                    redisReply **reply);

#endif

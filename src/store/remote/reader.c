/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/reader.h"

/* CLUSTER SLOTS has ranges, which have nodes, which have a list of names. */
#define MAX_DEPTH 6

#if HIREDIS_MAJOR >= 1
typedef size_t array_length;
#else
typedef int array_length;
#endif

/* The maps, sets and pushes of RESP3 come here too. We never ask for that protocol. */
static void *create_array(const redisReadTask *task, array_length length)
{
    struct kvs_reply_reader *reader = task->privdata;
    int depth = 1;

    for (const redisReadTask *outer = task->parent; outer; outer = outer->parent)
        depth++;
    if (task->type != REDIS_REPLY_ARRAY || depth > MAX_DEPTH ||
        (size_t)length > reader->limits.n_elements - reader->used.n_elements)
        return NULL;
    reader->used.n_elements += (size_t)length;
    return reader->unchecked->createArray(task, length);
}

void kvs_reply_reader_attach(struct kvs_reply_reader *reader, redisContext *connection)
{
    *reader = (struct kvs_reply_reader){
        .connection = connection,
        .unchecked = connection->reader->fn,
        .checked = *connection->reader->fn,
    };
    reader->checked.createArray = create_array;
    connection->reader->fn = &reader->checked;
    connection->reader->privdata = reader;
    /* Keep the buffer between replies, rather than grow it again for each object. */
    connection->reader->maxbuf = 0;
}

enum kvs_read kvs_reply_reader_next(struct kvs_reply_reader *reader, struct kvs_reply_limits limits,
                                    redisReply **reply)
{
    redisReader *parser = reader->connection->reader;
    void *parsed = NULL;
    size_t buffered;

    reader->limits = limits;
    if (redisReaderGetReply(parser, &parsed) != REDIS_OK)
        return KVS_READ_MALFORMED;
    if (parsed) {
        reader->used = (struct kvs_reply_limits){0};
        *reply = parsed;
        return KVS_READ_REPLY;
    }
    if (reader->used.bytes > limits.bytes)
        return KVS_READ_TOO_LONG;

    buffered = parser->len;
    if (redisBufferRead(reader->connection) != REDIS_OK)
        return KVS_READ_BROKEN;
    reader->used.bytes += parser->len - buffered;
    return parser->len == buffered ? KVS_READ_WAIT : KVS_READ_MORE;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/query.h"

#include <stdio.h>
#include <string.h>

#include "src/store/remote/format.h"

#define QUERY_BYTES 128 /* without a value */
#define LINE_BYTES  ((size_t)64 << 10)

/* In pieces, since redisAppendCommand() would copy the object three times. */
static bool append_set(redisContext *connection, const struct kvs_remote_item *item)
{
    struct kvs_format_name name = kvs_format_name(item->key);
    struct kvs_format_header header = kvs_format_header(item->key, item->data, item->bytes);
    char start[QUERY_BYTES];

    snprintf(start, sizeof(start), "*3\r\n$3\r\nSET\r\n$%zu\r\n%s\r\n$%zu\r\n", strlen(name.text),
             name.text, sizeof(header) + item->bytes);
    return redisAppendFormattedCommand(connection, start, strlen(start)) == REDIS_OK &&
           redisAppendFormattedCommand(connection, (char *)&header, sizeof(header)) == REDIS_OK &&
           redisAppendFormattedCommand(connection, item->data, item->bytes) == REDIS_OK &&
           redisAppendFormattedCommand(connection, "\r\n", 2) == REDIS_OK;
}

size_t kvs_query_append(redisContext *connection, const struct kvs_query *query)
{
    static const char *const words[] = {
        [KVS_VERB_EXISTS] = "EXISTS",
        [KVS_VERB_GET] = "GET",
        [KVS_VERB_DEL] = "DEL",
    };
    const struct kvs_remote_item *item = query->item;
    struct kvs_format_name name;

    if (query->asking && redisAppendCommand(connection, "ASKING") != REDIS_OK)
        return 0;
    if (query->verb == KVS_VERB_SLOTS)
        return redisAppendCommand(connection, "CLUSTER SLOTS") == REDIS_OK ? QUERY_BYTES : 0;
    if (query->verb == KVS_VERB_SET)
        return append_set(connection, item) ? QUERY_BYTES + (size_t)item->bytes : 0;
    name = kvs_format_name(item->key);
    if (redisAppendCommand(connection, "%s %s", words[query->verb], name.text) != REDIS_OK)
        return 0;
    return QUERY_BYTES;
}

struct kvs_reply_limits kvs_query_limits(const struct kvs_query *query)
{
    /* Enough for a cluster in which each slot is a range of its own, with three nodes. */
    if (query && query->verb == KVS_VERB_SLOTS)
        return (struct kvs_reply_limits){.bytes = 8 << 20, .n_elements = 1 << 19};
    if (query && query->verb == KVS_VERB_GET)
        return (struct kvs_reply_limits){.bytes = LINE_BYTES + query->item->bytes};
    return (struct kvs_reply_limits){.bytes = LINE_BYTES};
}

bool kvs_reply_is_error(const redisReply *reply, const char *start)
{
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, start, strlen(start)) == 0;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/command.h"

#include <stdio.h>
#include <string.h>

#include "src/store/remote/format.h"

#define COMMAND_BYTES 128 /* without a value */
#define LINE_BYTES    ((size_t)64 << 10)

/* In pieces, since redisAppendCommand() would copy the object three times. */
static bool append_set(redisContext *connection, const struct kvs_remote_item *item)
{
    struct kvs_format_name name = kvs_format_name(item->key);
    struct kvs_format_header header = kvs_format_header(item->key, item->data, item->bytes);
    char start[COMMAND_BYTES];

    snprintf(start, sizeof(start), "*3\r\n$3\r\nSET\r\n$%zu\r\n%s\r\n$%zu\r\n", strlen(name.text),
             name.text, sizeof(header) + item->bytes);
    return redisAppendFormattedCommand(connection, start, strlen(start)) == REDIS_OK &&
           redisAppendFormattedCommand(connection, (char *)&header, sizeof(header)) == REDIS_OK &&
           redisAppendFormattedCommand(connection, item->data, item->bytes) == REDIS_OK &&
           redisAppendFormattedCommand(connection, "\r\n", 2) == REDIS_OK;
}

size_t kvs_command_append(redisContext *connection, const struct kvs_command *command)
{
    static const char *const words[] = {
        [KVS_VERB_EXISTS] = "EXISTS",
        [KVS_VERB_GET] = "GET",
        [KVS_VERB_DEL] = "DEL",
    };
    const struct kvs_remote_item *item = command->item;
    struct kvs_format_name name;

    if (command->asking && redisAppendCommand(connection, "ASKING") != REDIS_OK)
        return 0;
    if (command->verb == KVS_VERB_SLOTS)
        return redisAppendCommand(connection, "CLUSTER SLOTS") == REDIS_OK ? COMMAND_BYTES : 0;
    if (command->verb == KVS_VERB_SET)
        return append_set(connection, item) ? COMMAND_BYTES + (size_t)item->bytes : 0;
    name = kvs_format_name(item->key);
    if (redisAppendCommand(connection, "%s %s", words[command->verb], name.text) != REDIS_OK)
        return 0;
    return COMMAND_BYTES;
}

struct kvs_reply_limits kvs_command_limits(const struct kvs_command *command)
{
    /* Enough for a cluster in which each slot is a range of its own, with three nodes. */
    if (command && command->verb == KVS_VERB_SLOTS)
        return (struct kvs_reply_limits){.bytes = 8 << 20, .n_elements = 1 << 19};
    if (command && command->verb == KVS_VERB_GET)
        return (struct kvs_reply_limits){.bytes = LINE_BYTES + command->item->bytes};
    return (struct kvs_reply_limits){.bytes = LINE_BYTES};
}

bool kvs_reply_is_error(const redisReply *reply, const char *start)
{
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, start, strlen(start)) == 0;
}

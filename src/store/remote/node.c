/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/node.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>

#include "src/store/remote/tls.h"

/* hiredis moves its whole output after each partial write, so it is given little at a time. */
#define OUTPUT_BYTES ((size_t)64 << 10)

/* After this many reads, the other nodes get their turn and the deadline is checked. */
#define READS_PER_TURN 256

static void set_problem(struct kvs_node *node, const char *what, const char *detail)
{
    bool ipv6 = strchr(node->address.host, ':');

    snprintf(node->problem, sizeof(node->problem), "remote %s%s%s:%u: %.200s%.200s",
             ipv6 ? "[" : "", node->address.host, ipv6 ? "]" : "", node->address.port, what,
             detail);
}

/* A server can echo the password, and does so in part if it does not know AUTH. */
static const char *quote(const struct kvs_node *node, const redisReply *error)
{
    const char *password = node->remote->password;

    if (kvs_reply_is_error(error, "ERR unknown command"))
        return "ERR unknown command";
    return *password && strstr(error->str, password) ? "(its words are withheld)" : error->str;
}

void kvs_node_note_error(struct kvs_node *node, const redisReply *error)
{
    set_problem(node, "it answered: ", quote(node, error));
}

void kvs_node_hang_up(struct kvs_node *node)
{
    if (node->connection)
        redisFree(node->connection);
    node->connection = NULL;
    node->handshake = NULL;
    node->awaits_auth = node->awaits_select = node->proven = false;
    node->has_input = node->has_output = false;
    node->first = node->unsent = node->last = NULL;
}

void kvs_node_fail(struct kvs_node *node, const char *format, ...)
{
    char what[sizeof(node->problem)];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof(what), format, args);
    va_end(args);
    set_problem(node, what, "");
    kvs_node_hang_up(node);
    node->failed = true;
}

/* A server may close an idle connection, or restart. So one that has worked is made again at once.
 */
static void lose_connection(struct kvs_node *node)
{
    const char *tls_problem = node->remote->tls ? kvs_tls_problem() : NULL;
    bool proven = node->proven;

    kvs_node_fail(node, "%s", tls_problem ? tls_problem : node->connection->errstr);
    node->failed = !proven;
}

void kvs_node_queue(struct kvs_node *node, struct kvs_query *query)
{
    query->next = NULL;
    if (node->first)
        node->last->next = query;
    else
        node->first = node->unsent = query;
    node->last = query;
}

static bool append_login(struct kvs_node *node)
{
    const struct kvs_remote *remote = node->remote;
    int result = REDIS_OK;

    node->awaits_auth = *remote->url.user || *remote->password;
    node->awaits_select = remote->url.database != 0;
    node->has_output = node->awaits_auth || node->awaits_select;
    if (*remote->url.user)
        result =
            redisAppendCommand(node->connection, "AUTH %s %s", remote->url.user, remote->password);
    else if (*remote->password)
        result = redisAppendCommand(node->connection, "AUTH %s", remote->password);
    if (result == REDIS_OK && node->awaits_select)
        result = redisAppendCommand(node->connection, "SELECT %u", remote->url.database);
    return result == REDIS_OK;
}

static void start_connecting(struct kvs_node *node)
{
    const char *host = node->address.host, *why;
    redisContext *connection = redisConnectNonBlock(host, node->address.port);

    node->connection = connection;
    node->heard_ns = kvs_now_ns(); /* looking the name up may have taken a while */
    if (!connection || connection->err || !append_login(node)) {
        kvs_node_fail(node, "cannot connect: %s",
                      connection ? connection->errstr : "out of memory");
        return;
    }
    fcntl(connection->fd, F_SETFD, FD_CLOEXEC);
    kvs_reply_reader_attach(&node->reader, connection);
    if (node->remote->tls &&
        !(node->handshake = kvs_tls_start(node->remote->tls, connection, host, &why)))
        kvs_node_fail(node, "cannot connect with TLS: %s", why);
}

static void shake_hands(struct kvs_node *node)
{
    const char *why;
    int event = kvs_tls_shake_hands(node->handshake, &why);

    if (event < 0)
        kvs_node_fail(node, "cannot connect with TLS: %s", why);
    else if (event == 0)
        node->handshake = NULL;
    else
        node->events = (short)event;
}

/* Queries wait for the login. After a refused one they would run as another user. */
static bool logs_in(const struct kvs_node *node)
{
    return node->awaits_auth || node->awaits_select;
}

static void send_some(struct kvs_node *node)
{
    bool refill = !node->has_output && !logs_in(node);
    int done;

    for (size_t bytes = 0; refill && node->unsent && bytes < OUTPUT_BYTES;) {
        size_t added = kvs_query_append(node->connection, node->unsent);

        if (!added) {
            kvs_node_fail(node, "out of memory for a query");
            return;
        }
        bytes += added;
        node->unsent = node->unsent->next;
    }
    if (redisBufferWrite(node->connection, &done) != REDIS_OK)
        lose_connection(node);
    else
        node->has_output = !done;
}

static void take_login_reply(struct kvs_node *node, const redisReply *reply)
{
    const char *what = node->awaits_auth ? "the login" : "the database";

    if (reply->type == REDIS_REPLY_ERROR)
        kvs_node_fail(node, "it refused %s: %s", what, quote(node, reply));
    else if (reply->type != REDIS_REPLY_STATUS)
        kvs_node_fail(node, "its reply to %s makes no sense", what);
    else if (node->awaits_auth)
        node->awaits_auth = false;
    else
        node->awaits_select = false;
}

static void take_reply(struct kvs_node *node, const struct kvs_listener *listener,
                       const redisReply *reply)
{
    struct kvs_query *query = node->first;

    if (logs_in(node))
        take_login_reply(node, reply);
    else if (kvs_reply_is_error(reply, "NOAUTH"))
        kvs_node_fail(node, "it needs a login: set KVSHM_REMOTE_PASSWORD or "
                            "KVSHM_REMOTE_PASSWORD_FILE");
    else if (kvs_reply_is_error(reply, "DENIED") || kvs_reply_is_error(reply, "ERR max number"))
        kvs_node_fail(node, "it refused the connection: %s", quote(node, reply));
    else if (query->asking)
        query->asking = false;
    else if (!listener->hear(listener->context, node, query, reply))
        kvs_node_fail(node, "its reply makes no sense");
    else if (!(node->first = query->next))
        node->proven = true;
}

/* Returns whether there may be more to take without waiting. */
static bool receive(struct kvs_node *node, const struct kvs_listener *listener, int *n_reads)
{
    struct kvs_query *query = logs_in(node) || node->first->asking ? NULL : node->first;
    redisReply *reply;

    switch (kvs_reply_reader_next(&node->reader, kvs_query_limits(query), &reply)) {
    case KVS_READ_REPLY:
        take_reply(node, listener, reply);
        freeReplyObject(reply);
        return true;
    case KVS_READ_MORE:
        ++*n_reads;
        return true;
    case KVS_READ_WAIT:
        break;
    case KVS_READ_TOO_LONG:
        kvs_node_fail(node, "its reply is too long");
        node->failed = !query || !listener->hear(listener->context, node, query, NULL);
        break;
    case KVS_READ_MALFORMED:
        kvs_node_fail(node, "its reply is malformed: is it a Valkey or Redis server?");
        break;
    case KVS_READ_BROKEN:
        lose_connection(node);
        break;
    }
    return false;
}

static bool awaits_reply(const struct kvs_node *node)
{
    return logs_in(node) || node->first != node->unsent;
}

void kvs_node_advance(struct kvs_node *node, const struct kvs_listener *listener)
{
    int n_reads = 0;

    if (!node->connection)
        start_connecting(node);
    if (node->handshake)
        shake_hands(node);
    if (!node->connection || node->handshake)
        return;

    send_some(node);
    while (awaits_reply(node) && n_reads < READS_PER_TURN && receive(node, listener, &n_reads))
        continue;

    node->events = awaits_reply(node) ? POLLIN : 0;
    if (node->has_output || (node->unsent && !logs_in(node)))
        node->events |= POLLOUT;
    node->has_input = n_reads == READS_PER_TURN;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* A subscriber's sockets, and the publisher at their other end, which runs from the build folder.
 */
#ifndef TESTS_ROUTERS_SOCKETS_H
#define TESTS_ROUTERS_SOCKETS_H

#include <endian.h>
#include <zmq.h>

#include "tests/support/support.h"

#define TOPIC "kv@pod@model"

/* The role is "live" or "replay". */
static inline const char *endpoint(const char *role)
{
    static char texts[2][128];
    char *text = texts[role[0] == 'r'];

    snprintf(text, sizeof(*texts), "ipc://@%s-%s", test_name(), role);
    return text;
}

/* A child's body. */
static inline void publish(const void *name)
{
    execl("./kvshm", "kvshm", "events", name, "--endpoint", endpoint("live"), "--replay-endpoint",
          endpoint("replay"), "--topic", TOPIC, "--dp-rank", "3", NULL);
    _exit(127);
}

/* A ZMQ_SUB or a ZMQ_DEALER. `join_with` is zmq_connect or zmq_bind. */
static inline void *open_socket(void *context, int type, int (*join_with)(void *, const char *))
{
    void *socket = zmq_socket(context, type);

    zmq_setsockopt(socket, ZMQ_RCVTIMEO, &(int){PATIENCE_MS}, sizeof(int));
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    if (type == ZMQ_SUB)
        zmq_setsockopt(socket, ZMQ_SUBSCRIBE, "kv@", 3);
    assert_int_equal(join_with(socket, endpoint(type == ZMQ_SUB ? "live" : "replay")), 0);
    return socket;
}

static inline void request(void *socket, uint64_t first)
{
    zmq_send(socket, "", 0, ZMQ_SNDMORE);
    zmq_send(socket, &(uint64_t){htobe64(first)}, sizeof(first), 0);
}

struct batch {
    uint64_t number; /* UINT64_MAX at the end of a replay */
    size_t bytes;
    char payload[1 << 17];
};

static inline void receive(void *socket, struct batch *batch)
{
    int type;

    zmq_getsockopt(socket, ZMQ_TYPE, &type, &(size_t){sizeof(type)});
    if (type == ZMQ_DEALER)
        assert_int_equal(zmq_recv(socket, NULL, 0, 0), 0);

    int topic_bytes = zmq_recv(socket, NULL, 0, 0);
    assert_int_equal(zmq_recv(socket, &batch->number, sizeof(uint64_t), 0), sizeof(uint64_t));
    batch->number = be64toh(batch->number);
    batch->bytes = (size_t)zmq_recv(socket, batch->payload, sizeof(batch->payload), 0);

    bool is_end = batch->number == UINT64_MAX;
    assert_int_equal(topic_bytes, is_end ? 0 : strlen(TOPIC));
    assert_in_range(batch->bytes, !is_end, is_end ? 0 : sizeof(batch->payload));
}

#endif

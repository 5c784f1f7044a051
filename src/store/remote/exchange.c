/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/exchange.h"

#include <poll.h>

#define SILENCE_NS KVS_S

/* The nodes that have queries left, each beside its socket. */
struct busy {
    uint32_t n;
    struct kvs_node *nodes[KVS_MAX_NODES];
    struct pollfd sockets[KVS_MAX_NODES];
};

static void wait_for_any(struct busy *busy, uint64_t deadline_ns)
{
    uint64_t now_ns = kvs_now_ns(), until_ns = deadline_ns;

    for (uint32_t i = 0; i < busy->n; i++) {
        const struct kvs_node *node = busy->nodes[i];
        uint64_t due_ns = node->has_input ? now_ns : node->heard_ns + SILENCE_NS;

        busy->sockets[i] = (struct pollfd){.fd = node->connection->fd, .events = node->events};
        if (due_ns < until_ns)
            until_ns = due_ns;
    }
    poll(busy->sockets, busy->n, until_ns > now_ns ? (int)((until_ns - now_ns) / KVS_MS) + 1 : 0);
}

/* `now_ns` is when poll() returned, so time spent on other nodes is not this one's silence. */
static void attend(struct kvs_node *node, bool ready, const struct kvs_listener *listener,
                   uint64_t now_ns, uint64_t deadline_ns)
{
    if (ready || node->has_input) {
        node->heard_ns = now_ns;
        kvs_node_advance(node, listener);
    }
    if (node->first && now_ns >= node->heard_ns + SILENCE_NS)
        kvs_node_fail(node, "no answer for 1 s");
    else if (node->first && now_ns >= deadline_ns)
        kvs_node_fail(node, "it answers too slowly");
}

bool kvs_exchange(struct kvs_node *const *nodes, uint32_t n_nodes,
                  const struct kvs_listener *listener, uint64_t deadline_ns)
{
    bool failed = false;
    struct busy busy;

    busy.n = 0;
    for (uint32_t i = 0; i < n_nodes; i++) {
        if (!nodes[i]->first)
            continue;
        nodes[i]->heard_ns = kvs_now_ns();
        kvs_node_advance(nodes[i], listener);
        failed |= nodes[i]->failed;
        if (nodes[i]->first)
            busy.nodes[busy.n++] = nodes[i];
    }
    while (busy.n > 0) {
        uint32_t n_left = 0;
        uint64_t now_ns;

        wait_for_any(&busy, deadline_ns);
        now_ns = kvs_now_ns();
        for (uint32_t i = 0; i < busy.n; i++) {
            struct kvs_node *node = busy.nodes[i];

            attend(node, busy.sockets[i].revents != 0, listener, now_ns, deadline_ns);
            failed |= node->failed;
            if (node->first)
                busy.nodes[n_left++] = node;
        }
        busy.n = n_left;
    }
    return !failed;
}

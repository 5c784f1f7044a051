/* SPDX-License-Identifier: Apache-2.0 */
/* Running the queues of several nodes at once, so that a slow one delays only its own queries. */
#ifndef KVS_STORE_REMOTE_EXCHANGE_H
#define KVS_STORE_REMOTE_EXCHANGE_H

#include "src/store/remote/node.h"

#define KVS_MAX_NODES 1024

/*
 * Returns once every queue is empty. A node fails if it is silent for a second or still busy at the
 * deadline, and the listener hears nothing of its remaining queries. False if any node has failed.
 */
bool kvs_exchange(struct kvs_node *const *nodes, uint32_t n_nodes,
                  const struct kvs_listener *listener, uint64_t deadline_ns);

#endif

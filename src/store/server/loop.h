/* SPDX-License-Identifier: Apache-2.0 */
/* The server's main thread. */
#ifndef KVS_STORE_SERVER_LOOP_H
#define KVS_STORE_SERVER_LOOP_H

#include "src/store/server/server.h"

/* Do all that is due, without waiting. */
void kvs_server_work(struct kvshm_store_server *server, uint64_t now_ns);

/* Sleep until there may be more, and not past the deadline. */
void kvs_server_sleep(struct kvshm_store_server *server, uint64_t deadline_ns);

#endif

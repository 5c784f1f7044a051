/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Bringing objects into memory: from the disk if it has them, and else from the remote. Room is
 * reserved only for an object that is known to be there. Fetches of one object share one read.
 */
#ifndef KVS_STORE_SERVER_FETCHES_H
#define KVS_STORE_SERVER_FETCHES_H

#include "src/store/server/server.h"

enum kvshm_status kvs_fetches_open(struct kvshm_store_server *server);
void kvs_fetches_close(struct kvshm_store_server *server);

/* The client's count for that tag stays raised until the fetch is over, however it ends. */
void kvs_fetches_start(struct kvshm_store_server *server, const struct kvs_object_name *name,
                       uint32_t client, uint32_t tag);

/* Take back a read, a probe or a get. */
void kvs_fetches_continue(struct kvshm_store_server *server, struct kvs_job *job);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Writing objects from memory to the disk and the remote. Nothing is held for it: an object that is
 * evicted before its turn is simply not written, so a slow tier never takes room from the clients.
 */
#ifndef KVS_STORE_SERVER_WRITES_H
#define KVS_STORE_SERVER_WRITES_H

#include "src/store/server/server.h"

enum kvshm_status kvs_writes_open(struct kvshm_store_server *server);
void kvs_writes_close(struct kvshm_store_server *server);

/* An object in memory has been used, or is about to be committed. Queue what a lower tier lacks. */
void kvs_writes_note_use(struct kvshm_store_server *server, uint32_t record);

/* A key that starts with this word has been used, and is not in memory. */
void kvs_writes_note_miss(struct kvshm_store_server *server, uint64_t key_word);

/* The remote may have lost its objects, so each one in memory is put again at its next use. */
void kvs_writes_forget_remote(struct kvshm_store_server *server);

/* Submit the disk's next writes, and a flush of its index if one is due. */
void kvs_writes_submit(struct kvshm_store_server *server, uint64_t now_ns);

/* Take back a write, a flush or a put. */
void kvs_writes_finish(struct kvshm_store_server *server, struct kvs_job *job);

/* How many uses the disk tier has yet to follow. */
static inline uint64_t kvs_writes_backlog(const struct kvshm_store_server *server)
{
    return server->writes.n_added - server->writes.n_taken;
}

#endif

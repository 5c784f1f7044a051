/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Telling the disk's eviction policy of finished sequences. It can judge only objects that the disk
 * has, and a sequence may finish before its last ones are even in memory. So its keys wait here.
 */
#ifndef KVS_STORE_SERVER_RELEASES_H
#define KVS_STORE_SERVER_RELEASES_H

#include "src/store/server/server.h"

enum kvshm_status kvs_releases_open(struct kvshm_store_server *server);
void kvs_releases_close(struct kvshm_store_server *server);

/* The next key of a finished sequence, as for kvs_tier_release(). */
void kvs_releases_add(struct kvshm_store_server *server, uint64_t key_word, uint32_t flags);

/* Pass on those that have waited long enough. Call it when the disk has followed more uses. */
void kvs_releases_pass_on(struct kvshm_store_server *server);

#endif

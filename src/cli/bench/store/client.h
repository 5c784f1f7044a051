/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The benchmark's client. Objects have numbers. A number gives an object's key and its place in the
 * client's buffer, and is its first word, by which every get is verified.
 */
#ifndef KVS_CLI_BENCH_STORE_CLIENT_H
#define KVS_CLI_BENCH_STORE_CLIENT_H

#include <stdint.h>

#include <kvshm/store.h>

#include "src/cli/bench/spread.h"

enum {
    BATCH_KEYS = 256
};

struct bench_client {
    struct kvshm_store *store;
    char *buffer;
    uint64_t buffer_bytes;
    uint32_t object_bytes;
    uint32_t batch_objects; /* in one call; at most BATCH_KEYS */
};

enum client_action {
    CLIENT_PUT,
    CLIENT_PUT_ON_DISK, /* each batch is also waited for */
    CLIENT_GET,
};

/* Memory that is aligned to a page, and full of bytes that no disk can compress. */
char *make_buffer(uint64_t bytes);
void free_buffer(char *buffer, uint64_t bytes);

/* How many objects the buffer holds. */
static inline uint32_t client_capacity(const struct bench_client *client)
{
    return (uint32_t)(client->buffer_bytes / client->object_bytes);
}

/* Close the handle, if there is one, and open a new one. Each int here is an exit status. */
int client_connect(struct bench_client *client, const char *name);
void client_disconnect(struct bench_client *client);

/*
 * Put or get n objects from number `first` on, in batches. *seconds, if it is not NULL, gets the
 * time inside the library. A miss is a failure, and so is a pending stop signal, with no message.
 */
int client_move(struct bench_client *client, enum client_action action, uint64_t first, uint64_t n,
                double *seconds);

/* Time lookups of BATCH_KEYS keys each, drawn from those n objects, which must be in `tier`. */
int client_look_up(struct bench_client *client, uint64_t first, uint64_t n, enum kvshm_tier tier,
                   struct spread *us);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The remote tier's client: objects on a Valkey or Redis server, or on a cluster of them. Every
 * call blocks, so only the store server's I/O threads use it. It knows nothing of the shared
 * memory.
 */
#ifndef KVS_STORE_REMOTE_REMOTE_H
#define KVS_STORE_REMOTE_REMOTE_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/types.h>

/* Where the remote is and how to log in. Threads share it, and it never changes. */
struct kvs_remote;

/* One thread's connections. They are made when first needed, and again after a failure. */
struct kvs_remote_link;

enum kvs_remote_outcome {
    KVS_REMOTE_DONE,    /* it is there, it was read whole, or it was written */
    KVS_REMOTE_ABSENT,  /* it is not there */
    KVS_REMOTE_CORRUPT, /* its value failed a check, and has been deleted if that was possible */
    KVS_REMOTE_REFUSED, /* the remote works, but answered this one with an error, as when full */
    KVS_REMOTE_FAILED,  /* the remote is unreachable or too slow, or has refused the login */
};

struct kvs_remote_item {
    const uint8_t *key; /* KVSHM_KEY_BYTES */
    void *data;         /* a get writes it only for KVS_REMOTE_DONE */
    uint32_t bytes;
    enum kvs_remote_outcome outcome;
};

/* Check the URL and read the password, without connecting. */
enum kvshm_status kvs_remote_open(const char *url, struct kvs_remote **remote);

/* Accepts NULL. Close its links first. */
void kvs_remote_close(struct kvs_remote *remote);

/* NULL if memory has run out. */
struct kvs_remote_link *kvs_remote_link_open(const struct kvs_remote *remote);

/* Accepts NULL. */
void kvs_remote_link_close(struct kvs_remote_link *link);

/*
 * Each of these sets every item's outcome, in a few round trips whatever their number. If any was
 * refused or has failed, kvshm_last_error() says why.
 */
void kvs_remote_probe(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n);
void kvs_remote_get(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n);
void kvs_remote_put(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n);

#endif

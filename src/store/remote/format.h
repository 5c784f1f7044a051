/* SPDX-License-Identifier: Apache-2.0 */
/* Format 1: an object's key and value on the remote. Every later release must read it. */
#ifndef KVS_STORE_REMOTE_FORMAT_H
#define KVS_STORE_REMOTE_FORMAT_H

#include <stddef.h>

#include "src/store/remote/remote.h"

#define KVS_FORMAT_PREFIX "kvshm:1:"

/* The prefix, and the key in lower-case hex. */
struct kvs_format_name {
    char text[sizeof(KVS_FORMAT_PREFIX) + (size_t)2 * KVSHM_KEY_BYTES];
};

/* A value is this header, in little-endian, and then the object. */
struct kvs_format_header {
    char magic[8];     /* "kvshmobj" */
    uint32_t version;  /* 1 */
    uint32_t bytes;    /* of the object */
    uint64_t checksum; /* kvs_object_checksum() */
};

_Static_assert(sizeof(struct kvs_format_header) == 24, "the header is part of format 1");

struct kvs_format_name kvs_format_name(const uint8_t *key);

struct kvs_format_header kvs_format_header(const uint8_t *key, const void *data, uint32_t bytes);

/* Copy the object into item->data, if the value is whole and has the item's key and size. */
bool kvs_format_unpack(const char *value, size_t value_bytes, const struct kvs_remote_item *item);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One process's view of a store's shared memory. format.h has the rules. The other files are:
 *
 *   index/       finding objects, and the one writer that places and evicts them
 *   commands.h   executing a client's commands on the memory tier
 *   space.h      the keys under which a model's objects are stored
 *   lease.h      who owns a client's ring
 *   channel.h    a client's end of that ring
 *   client/      the public calls of clients and operators
 *   server/      the server, with the disk and the remote tiers
 */
#ifndef KVS_STORE_STORE_H
#define KVS_STORE_STORE_H

#include <sys/types.h>

#include "shm/anonymous.h"
#include "shm/name.h"
#include "shm/object.h"
#include "src/store/index/store_index.h"

struct kvs_store {
    struct kvs_store_header *header; /* NULL unless it is open */
    struct kvs_store_client *clients;
    struct kvs_store_shape shape;
    uint64_t instance;
    struct kvs_store_index memory;
    struct kvs_store_index disk;

    struct kvs_name name;
    ino_t inode; /* of the first file */
    struct kvs_mapping control;
    struct kvs_mapping indexes;
    struct kvs_mapping kv;
    struct kvs_anonymous segment; /* for a private store, in place of the mappings */
};

enum kvs_store_role {
    KVS_STORE_READER, /* it writes nothing, and maps no KV */
    KVS_STORE_LEADER, /* it also writes a ring */
    KVS_STORE_COPIER, /* it also reads and writes KV */
    KVS_STORE_SERVER, /* it also writes the indexes */
};

struct kvs_store_path {
    char text[KVS_STORE_PATH_BYTES + 32 + KVSHM_MAX_NAME];
};

#define KVS_STORE_PREFIX "kvshm-store." /* of the first file's name */

/* The first file, and the second. */
struct kvs_store_path kvs_store_control_path(const char *name);
struct kvs_store_path kvs_store_kv_path(const char *dir, const char *name);

/* Their sizes. */
uint64_t kvs_store_control_bytes(const struct kvs_store_shape *shape);
uint64_t kvs_store_kv_file_bytes(const struct kvs_store_shape *shape);

/* Check and copy a store's name. */
enum kvshm_status kvs_store_read_name(const char *given, struct kvs_name *name);

/* Map a store, whether or not it is served. KVSHM_STALE: there is none, or it is not made yet. */
enum kvshm_status kvs_store_open(struct kvs_store *store, const struct kvs_name *name,
                                 enum kvs_store_role role);

/* Open the first file once more, to take a lock. KVSHM_STALE: the store has been removed. */
enum kvshm_status kvs_store_reopen(const struct kvs_store *store, int *fd);

/* Whether a server holds the store's lock: from before its first heartbeat until its death. */
bool kvs_store_has_server(const struct kvs_store *store);

/* Whether the name no longer leads to this store. It makes a system call. */
bool kvs_store_is_removed(const struct kvs_store *store);

/* Make a private store of n_blocks, or attach to one. Attaching fails if that is gone. */
enum kvshm_status kvs_store_create_private(struct kvs_store *store, uint32_t n_blocks);
bool kvs_store_attach_private(struct kvs_store *store, struct kvs_anonymous_id id);

/* Accepts one that is not open. */
void kvs_store_close(struct kvs_store *store);

/* For a new store: fill in the header and announce it. */
void kvs_store_format(struct kvs_store_header *header, const struct kvs_store_shape *shape,
                      uint64_t instance);

static inline bool kvs_store_is_private(const struct kvs_store *store)
{
    return store->segment.start;
}

/* Whether a server has shown lately that it runs. */
static inline bool kvs_store_is_served(const struct kvs_store *store, uint64_t now_ns)
{
    uint64_t beat_ns = atomic_load_explicit(&store->header->heartbeat_ns, memory_order_relaxed);

    return kvs_store_is_private(store) || (beat_ns && now_ns < beat_ns + KVS_STORE_PATIENCE_NS);
}

static inline bool kvs_store_remote_is_up(const struct kvs_store *store)
{
    return atomic_load_explicit(&store->header->remote_is_up, memory_order_relaxed);
}

static inline uint64_t kvs_store_memory_bytes(const struct kvs_store *store)
{
    return (uint64_t)store->shape.memory.n_units * store->shape.unit_bytes;
}

/* The largest object that a shared store takes. */
static inline uint64_t kvs_store_max_object_bytes(const struct kvs_store *store)
{
    return kvs_min64(kvs_store_memory_bytes(store) / 8, KVSHM_MAX_BYTES);
}

/* The room that an object takes. */
static inline uint64_t kvs_store_span(const struct kvs_store *store, uint32_t bytes)
{
    return kvs_round_up(bytes, store->shape.unit_bytes);
}

/*
 * The most that a client of a shared store reserves or fetches at once. So one that stops leaves
 * room for the others, and what is fetched is not evicted before it is used.
 */
static inline uint64_t kvs_store_quota_bytes(const struct kvs_store *store)
{
    return kvs_store_memory_bytes(store) / 4;
}

/* Whether a ready object with that key is in `tier`, as far as can be known without asking. */
bool kvs_store_has(const struct kvs_store *store, enum kvshm_tier tier, const struct kvs_key *key,
                   uint32_t bytes);

/* Whether it is on its way there. */
bool kvs_store_will_have(const struct kvs_store *store, enum kvshm_tier tier,
                         const struct kvs_key *key);

#endif

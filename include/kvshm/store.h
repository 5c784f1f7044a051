/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The store keeps KV for all processes of a user on one host, in shared memory, on disk and on a
 * remote. A worker group needs only the pool option `store`. These calls are for other engines, and
 * for running a store.
 */
#ifndef KVSHM_STORE_H
#define KVSHM_STORE_H

#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- A client: kvshm_store_open(3) ---- */

/* Use a handle from one thread at a time, and never in a forked child. */
struct kvshm_store;

/* Succeed even if there is no such store yet. The handle misses until there is. */
#define KVSHM_STORE_OPTIONAL 0x1U
/*
 * No prefix is split over several gets or several puts, so the store's eviction policy can judge
 * each call's keys as one sequence. Without this, the objects stay as long as they would under LRU.
 */
#define KVSHM_STORE_WHOLE_PREFIXES 0x2U

/* Clients share objects only if their model_id, kv_format and object_bytes are all equal. */
struct kvshm_store_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_STORE_* */
    const char *name;
    const char *model_id;  /* names the weights; required */
    const char *kv_format; /* names the element type, the layout and the shard; required */
    uint64_t object_bytes; /* of every object; at most an eighth of the store's memory */
};

/*
 * KVSHM_TIMED_OUT: there is no such store, or it has all the clients that it can take.
 * KVSHM_TOO_LARGE: its memory is too small for object_bytes.
 */
enum kvshm_status kvshm_store_open(const struct kvshm_store_opts *opts, uint32_t timeout_ms,
                                   struct kvshm_store **store);

/* Accepts NULL. */
void kvshm_store_close(struct kvshm_store *store);

/*
 * The next five calls take n_keys keys of KVSHM_KEY_BYTES, one after another, and write a byte of
 * result for each. They fail only for a bad argument: a store that is full, slow or gone misses.
 */

/*
 * tiers[i] is KVSHM_TIER_MEMORY, KVSHM_TIER_DISK or KVSHM_TIER_NONE. It does not ask the remote,
 * and makes no system call while the store is served.
 */
enum kvshm_status kvshm_store_lookup(struct kvshm_store *store, const uint8_t *keys,
                                     uint32_t n_keys, uint8_t *tiers);

/*
 * Bring objects from the disk or the remote into memory. found[i] is 1 if it is there by the
 * timeout. The reads go on after that, so a timeout of 0 reads ahead.
 */
enum kvshm_status kvshm_store_fetch(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                    uint32_t timeout_ms, uint8_t *found);

/*
 * Copy objects from any tier to objects[i]. Where found[i] is 0, that memory is either untouched or
 * zeroed.
 */
enum kvshm_status kvshm_store_get(struct kvshm_store *store, const uint8_t *keys,
                                  void *const *objects, uint32_t n_keys, uint32_t timeout_ms,
                                  uint8_t *found);

/*
 * Copy objects into the store's memory. stored[i] is 1 if any client can now hit it. An object that
 * is there already is not replaced. Pass a prefix in its order, and it is evicted from its end.
 */
enum kvshm_status kvshm_store_put(struct kvshm_store *store, const uint8_t *keys,
                                  const void *const *objects, uint32_t n_keys, uint32_t timeout_ms,
                                  uint8_t *stored);

/*
 * Wait until objects that were put have also been written to `tier`, or have been dropped.
 * stored[i] is 1 if it is there.
 */
enum kvshm_status kvshm_store_wait(struct kvshm_store *store, const uint8_t *keys, uint32_t n_keys,
                                   enum kvshm_tier tier, uint32_t timeout_ms, uint8_t *stored);

/* ---- Running a store: kvshm_store_server_create(3) ---- */

struct kvshm_store_server;

struct kvshm_store_server_opts {
    uint32_t size;
    uint32_t flags; /* none yet */
    const char *name;
    uint64_t memory_bytes;  /* of KV; required */
    const char *memory_dir; /* on a tmpfs or a hugetlbfs; default /dev/shm */
    const char *disk_dir;   /* default: no disk tier */
    uint64_t disk_bytes;    /* the most that its files take */
    const char *remote_url; /* default: no remote tier */
    /* Called with one line when a tier fails or recovers. May be NULL. */
    void (*warn)(void *context, const char *text);
    void *context;
    const char *eviction; /* "adaptive", the default, or "lru" */
};

/*
 * Reserve the store's memory, or adopt what an earlier server with the same sizes has left, and
 * read the disk's index.
 * KVSHM_BUSY: another server has the name or the disk.
 * KVSHM_NO_MEMORY: the memory or the disk has too little room.
 */
enum kvshm_status kvshm_store_server_create(const struct kvshm_store_server_opts *opts,
                                            struct kvshm_store_server **server);

/*
 * Serve for timeout_ms, and then return KVSHM_OK. Call it again at once: after half a second
 * without it, clients take the store for stopped.
 * KVSHM_STALE: its shared memory has been removed.
 */
enum kvshm_status kvshm_store_server_run(struct kvshm_store_server *server, uint32_t timeout_ms);

/* Finish the queued writes, for up to 10 s. The shared memory stays. Accepts NULL. */
void kvshm_store_server_close(struct kvshm_store_server *server);

/* The counters go on from one server to the next, for as long as the shared memory lasts. */
struct kvshm_tier_report {
    uint64_t capacity_bytes; /* these four are zero for the remote, which does not tell */
    uint64_t used_bytes;
    uint64_t objects;
    uint64_t evictions;
    uint64_t writes;          /* of objects, like the rest */
    uint64_t reads;           /* into memory; zero for the memory itself */
    uint64_t dropped_writes;  /* for lack of room or time */
    uint64_t corrupt_objects; /* that failed their checksum, and were removed */
    uint64_t errors;          /* reads and writes that the disk or the remote has failed */
};

struct kvshm_store_report {
    const char *name;
    const char *memory_dir;
    const char *disk_dir; /* "" without a disk tier */
    const char *warning;  /* the last trouble with a tier, or "" */
    uint32_t is_serving;  /* a server is ready, and is not stopped */
    int32_t server_pid;   /* of the last server */
    uint32_t server_starts;
    uint32_t n_clients; /* worker groups and handles */
    uint32_t has_remote;
    uint32_t remote_is_up;
    uint64_t reserved_objects; /* being written into memory */
    uint64_t queued_objects;   /* being read from or written to the disk or the remote */
    struct kvshm_tier_report memory;
    struct kvshm_tier_report disk;
    struct kvshm_tier_report remote;
};

/* Visit the name of each shared store on this host, served or not, in no order. */
enum kvshm_status kvshm_store_list(void (*visit)(void *context, const char *name), void *context);

/* KVSHM_STALE: there is no such store, or its first server is still starting. */
enum kvshm_status kvshm_store_inspect(const char *name, const struct kvshm_store_report **report);

/* Accepts NULL. */
void kvshm_store_report_free(const struct kvshm_store_report *report);

/*
 * Check the store's index, and read every object on its disk against its checksum. It changes
 * nothing. *n_objects, if it is not NULL, gets the number that were read.
 * KVSHM_CORRUPT: the message says what is wrong.
 */
enum kvshm_status kvshm_store_check(const char *name, uint64_t *n_objects);

/*
 * Remove a store's shared memory, and leave its disk.
 * KVSHM_BUSY: its server is running. KVSHM_STALE: there is no such store.
 */
enum kvshm_status kvshm_store_remove(const char *name);

#ifdef __cplusplus
}
#endif
#endif

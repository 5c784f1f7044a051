/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The store's server. Its main thread is the one writer of the indexes, and runs these in turns:
 *
 *   src/store/commands.h   the clients' commands
 *   fetches.h              reading objects from the disk and the remote into memory
 *   writes.h               writing them to those tiers, behind the clients' backs
 *   leases.h               taking back what dead clients had reserved
 *   failures.h             noticing that a tier has failed or recovered
 *
 * jobs.h has the threads that do the I/O, and disk_io.h and remote_io.h what they run.
 */
#ifndef KVS_STORE_SERVER_SERVER_H
#define KVS_STORE_SERVER_SERVER_H

#include <kvshm/store.h>

#include "src/store/disk/disk.h"
#include "src/store/remote/remote.h"
#include "src/store/server/jobs.h"
#include "src/store/store.h"

/* The uses of objects in memory that the disk tier has yet to follow. Only writes.c changes it. */
struct kvs_writes {
    uint64_t *uses; /* a ring of receipts */
    uint64_t n_added;
    uint64_t n_taken;
    uint64_t writing_bytes;
    struct kvs_job_list unflushed; /* writes that wait for the next flush, to start or to end */
    struct kvs_job_list flushing;
    bool is_flushing;
    uint64_t next_flush_ns;
};

/* Only failures.c changes it. */
struct kvs_failures {
    void (*warn)(void *context, const char *text);
    void *context;
    uint64_t quiet_until_ns;
    uint64_t next_probe_ns; /* UINT64_MAX while one is under way */
    bool has_lost_remote;
};

/* The keys of finished sequences that the disk tier has yet to hear of. See releases.h. */
struct kvs_releases {
    struct kvs_released_key *keys; /* a ring */
    uint32_t first;
    uint32_t n_keys;
    uint32_t n_sequences;
};

struct kvshm_store_server {
    struct kvs_store store;
    struct kvs_anchor *lock;
    const struct kvs_eviction *eviction;
    struct kvs_tier memory;
    struct kvs_disk disk;
    bool has_disk;
    struct kvs_remote *remote; /* or NULL */

    struct kvs_jobs jobs;
    struct kvs_job **fetch_of; /* for each record in memory that the server is filling */
    uint64_t has_news;         /* a bit for each client to wake */
    struct kvs_writes writes;
    struct kvs_releases releases;
    struct kvs_failures failures;
    uint64_t lease_ended_ns[KVS_STORE_CLIENTS]; /* zero unless a lease is being ended */
    uint64_t next_sweep_ns;
    uint64_t worked_ns; /* when a client last sent a command */
};

/* The bytes of an object in memory. */
static inline char *kvs_server_bytes(const struct kvshm_store_server *server,
                                     struct kvs_found in_memory)
{
    return server->store.kv.start + kvs_store_index_offset(&server->store.memory, in_memory);
}

#endif

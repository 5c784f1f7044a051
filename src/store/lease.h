/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A lease is the right to a client's ring, and to write the objects that were reserved through it.
 * It is a random number, and a shared lock on the ring's byte. A leader and each of its ranks hold
 * the lock, so a rank that outlives its leader can finish its copies.
 *
 * The server ends a lease only while it has that byte locked exclusively, so nobody else holds it.
 * A rank checks the number after it has its lock, so it never joins a lease that has ended.
 *
 * A dead rank's GPU may still be writing (shm/anchor.h). So a rank also shares the ring's
 * KVS_STORE_LOCK_DEVICES until its address space is gone, and until then the server keeps the
 * reservations of the ended lease. A lease without reservations is free at once.
 */
#ifndef KVS_STORE_LEASE_H
#define KVS_STORE_LEASE_H

#include "src/store/store.h"

struct kvs_lease {
    uint64_t number; /* zero for none */
    struct kvs_anchor *anchor;
    struct kvs_mapping device_anchor; /* only in a rank */
};

/* The client whose ring a lease is for. */
static inline uint32_t kvs_lease_client(uint64_t number)
{
    return number % KVS_STORE_CLIENTS;
}

/* Take a ring that is unused. KVSHM_BUSY: there is none. */
enum kvshm_status kvs_lease_take(struct kvs_lease *lease, const struct kvs_store *store);

/* Hold the leader's lease too, as a rank. KVSHM_STALE: it has ended, or is not of this store. */
enum kvshm_status kvs_lease_join(struct kvs_lease *lease, const struct kvs_store *store,
                                 uint64_t number);

/* Accepts none. */
void kvs_lease_leave(struct kvs_lease *lease);

#endif

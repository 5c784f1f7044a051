/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/leases.h"

#include <unistd.h>

#include "shm/liveness.h"
#include "src/store/commands.h"

/*
 * NVIDIA's driver stops a dead rank's GPU before its address space goes, unless its module was
 * loaded with uvm_enable_va_space_mm=0. For that case, reservations are kept this much longer.
 */
#define GRACE_NS KVS_S

static bool has_reserved(const struct kvshm_store_server *server, uint32_t c)
{
    const struct kvs_store_index *index = &server->store.memory;

    for (uint32_t id = 1, end = kvs_store_index_end(index);
         id < end && server->memory.reserved_units; id++)
        if (kvs_tier_state(&server->memory, id) == KVS_OBJECT_RESERVED &&
            index->records[id].owner == c)
            return true;
    return false;
}

/* The client's byte is locked, so it sends nothing more. What it has committed still counts. */
static void end_lease(struct kvshm_store_server *server, int fd, uint32_t c, uint64_t now_ns)
{
    struct kvs_store_client *client = &server->store.clients[c];
    uint64_t *ended_ns = &server->lease_ended_ns[c];

    atomic_store(&client->lease, KVS_LEASE_ENDED);
    if (kvs_commands_are_waiting(client))
        return;
    if (*ended_ns ? kvs_liveness_is_held(fd, KVS_STORE_LOCK_DEVICES(c)) : has_reserved(server, c))
        *ended_ns = now_ns;
    if (*ended_ns && now_ns < *ended_ns + GRACE_NS)
        return;
    if (*ended_ns)
        kvs_tier_drop_reserved(&server->memory, (uint16_t)c);
    *ended_ns = 0;
    atomic_store(&client->lease, 0);
}

void kvs_leases_sweep(struct kvshm_store_server *server, uint64_t now_ns)
{
    int fd;

    if (kvs_store_reopen(&server->store, &fd))
        return;
    for (uint32_t c = 0; c < KVS_STORE_CLIENTS; c++) {
        if (atomic_load(&server->store.clients[c].lease) && kvs_liveness_lock(fd, c) == 0) {
            end_lease(server, fd, c, now_ns);
            kvs_liveness_unlock(fd, c);
        }
    }
    close(fd);
}

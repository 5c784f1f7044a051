/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/lease.h"

#include <unistd.h>

#include "shm/liveness.h"
#include "src/base/error.h"

/* Closes fd whatever the outcome. */
static enum kvshm_status keep(struct kvs_lease *lease, int fd, uint64_t number)
{
    enum kvshm_status status = kvs_anchor_to_process(fd, &lease->anchor);

    lease->number = status ? 0 : number;
    return status;
}

enum kvshm_status kvs_lease_take(struct kvs_lease *lease, const struct kvs_store *store)
{
    int fd;
    enum kvshm_status status = kvs_store_reopen(store, &fd);

    if (status)
        return status;
    for (uint32_t c = 0; c < store->shape.n_clients; c++) {
        _Atomic uint64_t *taken = &store->clients[c].lease;

        if (atomic_load(taken) || kvs_liveness_lock(fd, c))
            continue;
        if (!atomic_load(taken)) {
            uint64_t number = ((kvs_random() >> 8) + 1) * KVS_STORE_CLIENTS + c;

            atomic_store(taken, number);
            if (kvs_liveness_share(fd, c) == 0) /* with no moment in which it is unlocked */
                return keep(lease, fd, number);
        }
        kvs_liveness_unlock(fd, c);
    }
    close(fd);
    return KVS_FAIL(KVSHM_BUSY, "store \"%s\" has %u clients, and can take no more",
                    store->name.text, store->shape.n_clients);
}

static enum kvshm_status lock_devices(struct kvs_lease *lease, const struct kvs_store *store)
{
    int fd;
    enum kvshm_status status = kvs_store_reopen(store, &fd);

    if (status)
        return status;

    int error = kvs_liveness_share(fd, KVS_STORE_LOCK_DEVICES(kvs_lease_client(lease->number)));
    if (!error)
        return kvs_anchor_to_memory(fd, &lease->device_anchor);
    close(fd);
    return KVS_FAIL_OS(error, "cannot lock store \"%s\"", store->name.text);
}

enum kvshm_status kvs_lease_join(struct kvs_lease *lease, const struct kvs_store *store,
                                 uint64_t number)
{
    uint32_t c = kvs_lease_client(number);
    int fd;
    enum kvshm_status status = kvs_store_reopen(store, &fd);

    if (status)
        return status;
    if (c >= store->shape.n_clients || kvs_liveness_share(fd, c) != 0 ||
        atomic_load(&store->clients[c].lease) != number) {
        close(fd);
        return KVS_FAIL(KVSHM_STALE, "the leader's lease on store \"%s\" has ended",
                        store->name.text);
    }
    if ((status = keep(lease, fd, number)))
        return status;
    kvs_anchor_hold_forks();
    status = lock_devices(lease, store);
    kvs_anchor_allow_forks();
    if (status)
        kvs_lease_leave(lease);
    return status;
}

void kvs_lease_leave(struct kvs_lease *lease)
{
    kvs_object_unmap(&lease->device_anchor);
    kvs_anchor_release(lease->anchor);
    *lease = (struct kvs_lease){0};
}

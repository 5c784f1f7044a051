/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Shared memory that has no name, takes no room in /dev/shm, and lasts exactly as long as some
 * process has it attached. It is a System V segment that is marked for removal at once: Linux still
 * lets processes attach to it by its id, which a memfd would not allow.
 */
#ifndef KVS_SHM_ANONYMOUS_H
#define KVS_SHM_ANONYMOUS_H

#include <stdbool.h>

#include "shm/format.h"

/* How another process finds a segment. The kernel reuses ids, so `instance` must match too. */
struct kvs_anonymous_id {
    uint64_t instance; /* zero for none */
    uint64_t id;
};

static inline struct kvs_anonymous_id kvs_anonymous_read_id(const struct kvs_shared_id *shared)
{
    uint64_t instance = atomic_load(&shared->instance);

    return (struct kvs_anonymous_id){instance, atomic_load(&shared->id)};
}

static inline void kvs_anonymous_show_id(struct kvs_shared_id *shared, struct kvs_anonymous_id id)
{
    atomic_store(&shared->id, id.id);
    atomic_store(&shared->instance, id.instance);
}

struct kvs_anonymous {
    struct kvs_anonymous_id id;
    char *start; /* NULL unless attached; aligned to a page */
    uint64_t bytes;
};

/* It is zeroed, and its pages come when they are first used. Forked children do not inherit it. */
enum kvshm_status kvs_anonymous_create(struct kvs_anonymous *memory, uint64_t bytes);

/* False if that segment is gone, or is in another IPC namespace. */
bool kvs_anonymous_attach(struct kvs_anonymous *memory, struct kvs_anonymous_id id);

/* Stay attached to that segment in place of the last one, only so that it lasts. */
void kvs_anonymous_hold(struct kvs_anonymous *memory, struct kvs_anonymous_id id);

/* Accepts one that is not attached. */
void kvs_anonymous_detach(struct kvs_anonymous *memory);

#endif

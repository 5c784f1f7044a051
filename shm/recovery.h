/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Recovery: how the leader, a new one or not, brings all ranks to one point and learns whose KV is
 * gone. tests/shm/recovery.pml is a model of this.
 *
 *   1. The leader dooms the steps in flight and makes `recovery_generation` odd. Until it is even
 * again, it publishes and sends nothing.
 *   2. A rank joins that era once it has finished every step and read every message. One that
 *      replaces a dead process has nothing to finish, and sets its counters to the leader's.
 *   3. When all have joined, the leader compares their `restarts` with `admitted`. If any differ,
 *      it marks the cache void, and only then updates `admitted`.
 *   4. The leader makes `recovery_generation` even.
 *
 * A replacement takes no step or message until `admitted` counts it. So one that comes unnoticed,
 * or between 3 and 4, holds up the next step instead of running it without KV, and the leader's
 * wait then finds the difference. A leader that dies at any point leaves the next to start at 1.
 */
#ifndef KVS_SHM_RECOVERY_H
#define KVS_SHM_RECOVERY_H

#include "shm/format.h"

static inline bool kvs_recovery_is_running(uint32_t recovery_generation)
{
    return recovery_generation % 2;
}

/* Whether the process that is rank r, or last was, is one that the leader has yet to admit. */
static inline bool kvs_recovery_is_replacement(const struct kvs_header *header,
                                               const struct kvs_rank *rank, uint32_t r)
{
    return atomic_load(&rank->restarts) != atomic_load(&header->admitted[r]);
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Recovery: after a process has died, the leader, a new one or not, brings all ranks to the same
 * step and learns whether any has lost its KV. tests/shm/recovery.pml is a model of this.
 *
 *   1. The leader aborts the steps in flight and sets the header's `recovery_generation` to a new
 *      odd number. Until that is even again, it publishes no step and sends no message.
 *   2. A rank finishes every step and reads every message. It then joins, by copying that number
 *      to its own `recovery_generation`. A replacement for a dead process has nothing to finish,
 *      so it sets its counters to the leader's and joins at once.
 *   3. When all ranks have joined and are alive, the leader compares each rank's `restarts` with
 *      its entry in `admitted`. If they differ, that rank's KV is gone. The leader sets
 *      `must_drop_cache`, which says that the prefix cache must be dropped, and only then updates
 *      `admitted`.
 *   4. The leader makes `recovery_generation` even, drops the prefix cache if `must_drop_cache` is
 *      set, and then clears `must_drop_cache`.
 *
 * The leader writes the header's fields, and each rank its own `restarts` and
 * `recovery_generation`. Every store is sequentially consistent, and every load is at least an
 * acquire. So a rank that sees the odd number sees the final `published` and `message_head`, and a
 * leader that sees a rank join sees the counters that the rank has set.
 *
 * A rank may act on a stale generation, since the leader can end or restart a recovery at any time.
 * So it loads the generation again after reading the counters, and does not join if that has
 * changed. If it changes later still, the rank has joined a number that the leader no longer waits
 * for.
 *
 * A rank may die after it has joined. Its replacement zeroes `recovery_generation` before it
 * increments `restarts`, and the leader reads them in the other order, so the leader never admits a
 * process on the strength of an earlier one's joining. A replacement takes no step or message until
 * it is admitted. So one that the leader has not noticed holds up the next step instead of running
 * it without KV, and the leader's wait for that step then finds that `restarts` differs.
 *
 * If the leader dies at any point, the next one starts again at 1. Because of the order in 3, it
 * finds either `must_drop_cache` set or `admitted` still different, and drops the prefix cache in
 * both cases.
 */
#ifndef KVS_SHM_RECOVERY_H
#define KVS_SHM_RECOVERY_H

#include "shm/format.h"

static inline bool kvs_recovery_is_running(uint32_t recovery_generation)
{
    return recovery_generation % 2;
}

/* Whether rank r's present or last process replaces another, and has not been admitted yet. */
static inline bool kvs_recovery_is_replacement(const struct kvs_header *header,
                                               const struct kvs_rank *rank, uint32_t r)
{
    return atomic_load(&rank->restarts) != atomic_load(&header->admitted[r]);
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Waiting for another process. A wait is always for a counter in shared memory: the waiter spins on
 * the counter, and then sleeps on a wakeup. The other process signals the wakeup only to end that
 * sleep early.
 */
#ifndef KVS_SHM_WAKEUP_H
#define KVS_SHM_WAKEUP_H

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/base/clock.h"

/*
 * One process sleeps on a wakeup, and one signals it. The leader initialises the semaphore when it
 * creates the sync object.
 *
 * The sleeper sets its flag in `waiters` and then checks the counter. The signaller stores the
 * counter and then checks the flag. Each has a sequentially consistent fence between its store and
 * its load, so at least one sees the other's store: either the sleeper does not sleep, or the
 * signaller posts the semaphore. Both clear the flag atomically, and the signaller posts only if it
 * was the one to clear it, so there is at most one post for each sleep.
 *
 * A wakeup announces no data, and the sleeper checks its counter whenever it wakes. So a post that
 * comes late, or that was meant for a sleeper that has died, costs one needless check. If the
 * signaller dies between storing the counter and posting, the sleeper wakes by itself within
 * KVS_SLICE_MS. Neither side holds a lock that its death could leave taken. tests/shm/ring.pml is a
 * model of this.
 *
 * A process with an event loop cannot sleep on a semaphore. It arms the wakeup instead, by the same
 * protocol but with another flag. The signaller then touches one of the shared objects,
 * as touch(1) does, and inotify makes the other's descriptor readable (shm/alarm.h). Ranks touch
 * the sync object and the leader the main one, so ranks do not wake each other. If the signaller
 * dies before that, its death makes the descriptor readable.
 */
struct kvs_wakeup {
    _Atomic uint64_t waiters; /* a bit for each way to wait; the signaller clears both */
    union {
        sem_t sem;
        uint64_t room[7];
    };
};

_Static_assert(sizeof(struct kvs_wakeup) == 64, "format");

/* A sleep lasts at most this long. The sleeper then checks that its peers are alive. */
#define KVS_SLICE_MS 50U

/* A process that wakes this much too late takes it that it was suspended. */
#define KVS_SUSPENDED_NS KVS_S

struct kvs_wait {
    /* Whether the wait is over. Called while spinning, so it only loads counters. */
    bool (*is_over)(void *context);
    /* Called after each sleep that did not end the wait. Any status but KVSHM_OK ends it. */
    enum kvshm_status (*check_peers)(void *context, bool was_suspended);
    void *context;
    uint64_t spin_ns;
    uint64_t deadline_ns;
};

void kvs_wakeup_init(struct kvs_wakeup *wakeup);

/*
 * Call after storing the counter. Enters the kernel only if the other side sleeps. Returns true if
 * the wakeup was armed, and then the caller must touch its object.
 */
bool kvs_wakeup_signal(struct kvs_wakeup *wakeup);

/* Have the next signal make our descriptor readable. Check the counters after this call. */
void kvs_wakeup_arm(struct kvs_wakeup *wakeup);

/*
 * Spin, and then sleep, until wait->is_over. KVSHM_TIMED_OUT comes without a message, since the
 * caller knows better what it was waiting for.
 */
enum kvshm_status kvs_wakeup_wait(struct kvs_wakeup *wakeup, const struct kvs_wait *wait);

/* How long to spin, given the option spin_us and the number of ranks on this host. */
uint64_t kvs_spin_ns(uint32_t spin_us, uint32_t n_ranks);

#endif

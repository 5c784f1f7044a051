/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Waiting across processes. The truth is always a counter; a bell only ends a sleep early. So a
 * ring that is lost with its process costs one slice of time, and a stray one costs one look.
 */
#ifndef KVS_SHM_WAKEUP_H
#define KVS_SHM_WAKEUP_H

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

/* One process sleeps on a bell, and one rings it. */
struct kvs_wakeup {
    _Atomic uint64_t sleeping; /* set by the sleeper; cleared by whichever side comes first */
    union {
        sem_t sem;
        uint64_t room[7];
    };
};

_Static_assert(sizeof(struct kvs_wakeup) == 64, "format");

/* A sleeper looks at its peers this often. */
#define KVS_SLICE_MS 50U

struct kvs_wait {
    /* Whether the wait is over. Called while spinning, so it only loads counters. */
    bool (*is_over)(void *context);
    /* Called after each slice without news. Any status but KVSHM_OK ends the wait. */
    enum kvshm_status (*check_peers)(void *context, bool was_suspended);
    void *context;
    uint64_t spin_ns;
    uint64_t deadline_ns;
};

void kvs_wakeup_init(struct kvs_wakeup *wakeup);

/* Call after storing the counter. Enters the kernel only if the other side sleeps. */
void kvs_wakeup_signal(struct kvs_wakeup *wakeup);

/* KVSHM_TIMED_OUT comes without a message: the caller knows better what it was waiting for. */
enum kvshm_status kvs_wakeup_wait(struct kvs_wakeup *wakeup, const struct kvs_wait *wait);

/* What the option spin_us means in a group of n_ranks. */
uint64_t kvs_spin_ns(uint32_t spin_us, uint32_t n_ranks);

#endif

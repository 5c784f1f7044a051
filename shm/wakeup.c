/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/wakeup.h"

#include <sched.h>

#include <kvshm/types.h>

#include "src/base/arith.h"
#include "src/base/clock.h"

enum {
    DEFAULT_SPIN_US = 50,
    POLLS_PER_CLOCK_READ = 32
};

/* The bits of `waiters`. */
#define SLEEPING UINT64_C(1)
#define ARMED    UINT64_C(2)

static void relax_cpu(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void kvs_wakeup_init(struct kvs_wakeup *wakeup)
{
    sem_init(&wakeup->sem, 1, 0);
}

bool kvs_wakeup_signal(struct kvs_wakeup *wakeup)
{
    /* Pairs with the fence in set_flag(): we see the flag, or the sleeper sees our counter. */
    atomic_thread_fence(memory_order_seq_cst);
    if (!atomic_load_explicit(&wakeup->waiters, memory_order_relaxed))
        return false;

    uint64_t waiters = atomic_exchange_explicit(&wakeup->waiters, 0, memory_order_relaxed);
    if (waiters & SLEEPING)
        sem_post(&wakeup->sem);
    return waiters & ARMED;
}

static void set_flag(struct kvs_wakeup *wakeup, uint64_t flag)
{
    atomic_fetch_or_explicit(&wakeup->waiters, flag, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

void kvs_wakeup_arm(struct kvs_wakeup *wakeup)
{
    set_flag(wakeup, ARMED);
}

static bool spin(const struct kvs_wait *wait, uint64_t until_ns)
{
    while (kvs_now_ns() < until_ns) {
        for (int i = 0; i < POLLS_PER_CLOCK_READ; i++) {
            if (wait->is_over(wait->context))
                return true;
            relax_cpu();
        }
    }
    return false;
}

static void sleep_once(struct kvs_wakeup *wakeup, const struct kvs_wait *wait, uint64_t until_ns)
{
    struct timespec until = kvs_timespec(until_ns);

    set_flag(wakeup, SLEEPING);

    bool took_post =
        !wait->is_over(wait->context) && sem_clockwait(&wakeup->sem, CLOCK_MONOTONIC, &until) == 0;
    /*
     * If the signaller cleared the flag and we have not taken its post, take it, or posts pile up.
     */
    if (!(atomic_fetch_and_explicit(&wakeup->waiters, ~SLEEPING, memory_order_relaxed) &
          SLEEPING) &&
        !took_post)
        sem_trywait(&wakeup->sem);
}

enum kvshm_status kvs_wakeup_wait(struct kvs_wakeup *wakeup, const struct kvs_wait *wait)
{
    if (wait->is_over(wait->context) ||
        spin(wait, kvs_min64(kvs_now_ns() + wait->spin_ns, wait->deadline_ns)))
        return KVSHM_OK;

    for (uint64_t deadline_ns = wait->deadline_ns;;) {
        uint64_t now_ns = kvs_now_ns();

        if (now_ns < deadline_ns)
            sleep_once(wakeup, wait, kvs_min64(now_ns + KVS_SLICE_MS * KVS_MS, deadline_ns));
        /* If we were suspended, as by Ctrl-Z, our peers probably were too: extend the deadline. */
        bool was_suspended = kvs_now_ns() - now_ns > KVS_SUSPENDED_NS;
        if (was_suspended)
            deadline_ns += kvs_now_ns() - now_ns;
        if (wait->is_over(wait->context))
            return KVSHM_OK;

        /* A peer may have stored its counter after the check above, and died only then. */
        enum kvshm_status status = wait->check_peers(wait->context, was_suspended);
        if (status)
            return wait->is_over(wait->context) ? KVSHM_OK : status;
        if (kvs_now_ns() >= deadline_ns)
            return KVSHM_TIMED_OUT;
    }
}

/* If the leader and the ranks outnumber the CPUs, spinning only delays the awaited process. */
uint64_t kvs_spin_ns(uint32_t spin_us, uint32_t n_ranks)
{
    cpu_set_t allowed;

    if (spin_us)
        return spin_us == KVSHM_NO_SPIN ? 0 : spin_us * KVS_US;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0 &&
        (uint32_t)CPU_COUNT(&allowed) <= n_ranks)
        return 0;
    return DEFAULT_SPIN_US * KVS_US;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Wraps the calls by which the library reads CLOCK_MONOTONIC or gives the kernel a deadline. */
#include "tests/support/clock.h"

#include <semaphore.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/timerfd.h>

/*
 * This lies in a mapping that forked children share. Only the test's main thread writes it. A
 * reader uses offset_ns only after it has seen stopped_ns at zero, and run_clock() stores them in
 * the opposite order, so the time never goes back. The mapping is made and removed while the test
 * has no other thread or child.
 */
struct test_clock {
    _Atomic uint64_t stopped_ns; /* the time that it shows, or zero while it runs */
    _Atomic uint64_t offset_ns;  /* added to the real time while it runs, modulo 2^64 */
    uint64_t give_up_ns;         /* a real time: a test whose clock is still stopped then hangs */
    bool holds_timers;
};

static struct test_clock *shared; /* NULL outside a CLOCK_CASE(), where the time is real */

int __real_clock_gettime(clockid_t id, struct timespec *now);
int __real_sem_clockwait(sem_t *sem, clockid_t id, const struct timespec *until);
int __real_timerfd_settime(int fd, int flags, const struct itimerspec *when,
                           struct itimerspec *old);

static uint64_t ns_of(const struct timespec *time)
{
    return (uint64_t)time->tv_sec * KVS_S + (uint64_t)time->tv_nsec;
}

static uint64_t real_now_ns(void)
{
    struct timespec now;

    __real_clock_gettime(CLOCK_MONOTONIC, &now);
    return ns_of(&now);
}

static uint64_t test_now_ns(void)
{
    uint64_t stopped_ns = atomic_load(&shared->stopped_ns);

    if (!stopped_ns)
        return real_now_ns() + atomic_load(&shared->offset_ns);
    if (real_now_ns() > shared->give_up_ns) {
        fputs("the test hangs with its clock stopped; does a wait need run_clock()?\n", stderr);
        abort();
    }
    return stopped_ns;
}

/* The real time that is as far ahead as `deadline` is on the test's clock. */
static struct timespec real_deadline(const struct timespec *deadline)
{
    uint64_t deadline_ns = ns_of(deadline);
    uint64_t now_ns = test_now_ns();

    return kvs_timespec(real_now_ns() + (deadline_ns > now_ns ? deadline_ns - now_ns : 0));
}

int __wrap_clock_gettime(clockid_t id, struct timespec *now)
{
    if (!shared || id != CLOCK_MONOTONIC)
        return __real_clock_gettime(id, now);
    *now = kvs_timespec(test_now_ns());
    return 0;
}

int __wrap_sem_clockwait(sem_t *sem, clockid_t id, const struct timespec *until)
{
    const struct timespec real = shared && id == CLOCK_MONOTONIC ? real_deadline(until) : *until;

    return __real_sem_clockwait(sem, id, &real);
}

/* The library's timers are all on CLOCK_MONOTONIC. A time of zero disarms one. */
int __wrap_timerfd_settime(int fd, int flags, const struct itimerspec *when, struct itimerspec *old)
{
    struct itimerspec real = *when;

    if (shared && flags & TFD_TIMER_ABSTIME && ns_of(&when->it_value))
        real.it_value = real_deadline(&when->it_value);
    if (shared && shared->holds_timers && ns_of(&when->it_value) > test_now_ns())
        real.it_value = (struct timespec){0};
    return __real_timerfd_settime(fd, flags, &real, old);
}

int set_up_clock(void **state)
{
    struct test_clock *made =
        mmap(NULL, sizeof(*made), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    (void)state;
    if (made == MAP_FAILED)
        return -1;
    made->give_up_ns = real_now_ns() + PATIENCE_MS * KVS_MS;
    atomic_store(&made->stopped_ns, (real_now_ns() / KVS_S + 1) * KVS_S);
    shared = made;
    return 0;
}

int tear_down_clock(void **state)
{
    struct test_clock *made = shared;

    run_clock();
    close_all(state);
    shared = NULL;
    return munmap(made, sizeof(*made));
}

void advance_clock(uint64_t ns)
{
    assert_non_null(shared);
    atomic_fetch_add(atomic_load(&shared->stopped_ns) ? &shared->stopped_ns : &shared->offset_ns,
                     ns);
}

void hold_timers(void)
{
    shared->holds_timers = true;
}

void run_clock(void)
{
    assert_non_null(shared);

    uint64_t stopped_ns = atomic_load(&shared->stopped_ns);
    if (stopped_ns) {
        atomic_store(&shared->offset_ns, stopped_ns - real_now_ns());
        atomic_store(&shared->stopped_ns, 0);
    }
}

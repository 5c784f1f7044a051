/* SPDX-License-Identifier: Apache-2.0 */
/* Times a plain hash chain, and a plain exchange between processes, without the library. */
#include "src/cli/bench/floor.h"

#include <errno.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/bench/spread.h"
#include "src/cli/bench/workload.h"
#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"

enum {
    MOST_BYTES = BENCH_MAX_SEQS * 32,
    SPINS_PER_YIELD = 4096, /* in case there are fewer cores than processes */
    TIMEOUT_S = 60
};

double time_bare_chain(const uint32_t *tokens, uint32_t n_blocks)
{
    uint8_t message[SHA256_DIGEST_SIZE + BENCH_BLOCK_TOKENS * sizeof(*tokens)] = {0};
    struct sha256_ctx sha;
    double start_s = now_s();

    sha256_init(&sha);
    for (size_t i = 0; i < n_blocks; i++) {
        memcpy(message + SHA256_DIGEST_SIZE, tokens + i * BENCH_BLOCK_TOKENS,
               sizeof(message) - SHA256_DIGEST_SIZE);
        sha256_update(&sha, sizeof(message), message);
#if NETTLE_VERSION_MAJOR >= 4
        sha256_digest(&sha, message);
#else
        sha256_digest(&sha, SHA256_DIGEST_SIZE, message);
#endif
    }
    return (now_s() - start_s) * 1e6;
}

/* Tells the other process that a step's bytes are there. The semaphore is used only with --pace. */
struct signal {
    _Alignas(64) _Atomic uint32_t step;
    _Alignas(64) sem_t semaphore;
};

/*
 * The shared memory: one outgoing buffer for all ranks, and a reply buffer for each. The parent
 * writes `out` and the requests, and rank r writes its `back` and its reply. A buffer is filled
 * before the release in post(), and read after the acquire in await(). The parent starts a step
 * only when it has every reply to the last one, so no buffer is written while it is being read.
 */
struct exchange {
    _Alignas(64) char out[MOST_BYTES];
    struct {
        struct signal request;
        struct signal reply;
        _Alignas(64) char back[MOST_BYTES];
    } ranks[];
};

static _Noreturn void give_up(const char *action)
{
    exit(FAIL(EXIT_FAILED, "the bare exchange cannot %s: %s", action, strerror(errno)));
}

static void post(const struct bench *bench, struct signal *signal, uint32_t step)
{
    atomic_store_explicit(&signal->step, step, memory_order_release);
    if (bench->pace_ms > 0)
        sem_post(&signal->semaphore);
}

static void await(const struct bench *bench, struct signal *signal, uint32_t step)
{
    time_t deadline_s = time(NULL) + TIMEOUT_S;

    if (bench->pace_ms > 0)
        sem_timedwait(&signal->semaphore, &(struct timespec){deadline_s, 0});
    for (uint32_t spins = 1; atomic_load_explicit(&signal->step, memory_order_acquire) != step;
         spins++) {
        if (spins % SPINS_PER_YIELD)
            continue;
        sched_yield();
        errno = ETIMEDOUT;
        if (time(NULL) >= deadline_s)
            give_up("go on");
    }
}

struct spread time_bare_exchange(const struct bench *bench, size_t out_bytes, size_t back_bytes)
{
    size_t bytes =
        sizeof(struct exchange) + bench->n_ranks * sizeof(((struct exchange *)0)->ranks[0]);
    struct exchange *shared =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *own = must_alloc(MOST_BYTES, 1);
    pid_t pids[KVSHM_MAX_RANKS];
    double times[BENCH_STEPS];

    if (shared == MAP_FAILED)
        give_up("map its memory");
    for (uint32_t r = 0; r < bench->n_ranks; r++) {
        sem_init(&shared->ranks[r].request.semaphore, 1, 0);
        sem_init(&shared->ranks[r].reply.semaphore, 1, 0);
        if ((pids[r] = fork()) < 0)
            give_up("fork");
        if (pids[r])
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (uint32_t step = 1; step <= BENCH_STEPS; step++) {
            await(bench, &shared->ranks[r].request, step);
            memcpy(own, shared->out, out_bytes);
            memcpy(shared->ranks[r].back, own, back_bytes);
            post(bench, &shared->ranks[r].reply, step);
        }
        _exit(EXIT_OK);
    }
    for (uint32_t step = 1; step <= BENCH_STEPS; step++) {
        double start_s = begin_step(bench);

        memcpy(shared->out, own, out_bytes);
        for (uint32_t r = 0; r < bench->n_ranks; r++)
            post(bench, &shared->ranks[r].request, step);
        for (uint32_t r = 0; r < bench->n_ranks; r++)
            await(bench, &shared->ranks[r].reply, step);
        memcpy(own, shared->ranks[0].back, back_bytes);
        times[step - 1] = (now_s() - start_s) * 1e6;
    }
    for (uint32_t r = 0; r < bench->n_ranks; r++)
        waitpid(pids[r], NULL, 0);
    munmap(shared, bytes);
    free(own);
    return spread_of(times, BENCH_STEPS);
}

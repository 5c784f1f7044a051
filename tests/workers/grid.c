/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/workers/grid.h"

#include <pthread.h>
#include <stdlib.h>

#include "src/base/arith.h"

/* What nvcc gives a kernel. */
static _Thread_local struct {
    uint32_t x;
} threadIdx, blockIdx, blockDim, gridDim;
static _Thread_local pthread_barrier_t *block_barrier;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,bugprone-suspicious-include) */
#define __global__      static
#define __syncthreads() pthread_barrier_wait(block_barrier)
#include "workers/device/apply.cu"
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,bugprone-suspicious-include) */

enum {
    STACK_BYTES = 256 * 1024
};

struct launch {
    struct grid grid;
    uint32_t n_at_once;
    const struct kvs_packet *packet; /* NULL for the copy kernel */
    struct kvs_arrays arrays;
    struct kvs_copy copy;
};

/* It has the same index in blocks first_block, first_block + n_at_once, and so on. */
struct thread {
    pthread_t id;
    const struct launch *launch;
    pthread_barrier_t *barrier;
    uint32_t first_block;
    uint32_t index;
};

static void *run_thread(void *argument)
{
    const struct thread *thread = argument;
    const struct launch *launch = thread->launch;

    block_barrier = thread->barrier;
    gridDim.x = launch->grid.n_blocks;
    blockDim.x = launch->grid.n_threads;
    threadIdx.x = thread->index;
    for (uint32_t i = thread->first_block; i < gridDim.x; i += launch->n_at_once) {
        blockIdx.x = gridDim.x - 1 - i; /* last first, unlike the host back end */
        if (launch->packet)
            kvs_apply(launch->packet, launch->arrays);
        else
            kvs_copy_moves(launch->copy);
    }
    return NULL;
}

static void apply_limits(struct launch *launch)
{
    const char *limits = getenv("FAKE_CUDA_GRID");
    char *rest;
    uint64_t n_at_once = strtoul(limits ? limits : "2x3", &rest, 10);
    uint64_t n_threads = *rest == 'x' ? strtoul(rest + 1, NULL, 10) : 0;

    launch->n_at_once = (uint32_t)kvs_min64(launch->grid.n_blocks, n_at_once);
    launch->grid.n_threads = (uint32_t)kvs_min64(launch->grid.n_threads, n_threads);
}

static void run(struct launch launch)
{
    apply_limits(&launch);

    uint32_t n_threads = launch.n_at_once * launch.grid.n_threads;
    if (!n_threads)
        abort();

    struct thread *threads = calloc(n_threads, sizeof(*threads));
    pthread_barrier_t *barriers = calloc(launch.n_at_once, sizeof(*barriers));
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (uint32_t i = 0; i < launch.n_at_once; i++)
        pthread_barrier_init(&barriers[i], NULL, launch.grid.n_threads);
    for (uint32_t i = 0; i < n_threads; i++) {
        uint32_t block = i / launch.grid.n_threads;

        threads[i] = (struct thread){.launch = &launch,
                                     .barrier = &barriers[block],
                                     .first_block = block,
                                     .index = i % launch.grid.n_threads};
        if (pthread_create(&threads[i].id, &attributes, run_thread, &threads[i]))
            abort();
    }
    for (uint32_t i = 0; i < n_threads; i++)
        pthread_join(threads[i].id, NULL);
    for (uint32_t i = 0; i < launch.n_at_once; i++)
        pthread_barrier_destroy(&barriers[i]);
    pthread_attr_destroy(&attributes);
    free(barriers);
    free(threads);
}

void grid_apply(struct grid grid, const struct kvs_packet *packet, struct kvs_arrays arrays)
{
    run((struct launch){grid, .packet = packet, .arrays = arrays});
}

void grid_copy_moves(struct grid grid, struct kvs_copy copy)
{
    run((struct launch){grid, .copy = copy});
}

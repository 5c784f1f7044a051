/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The kernels' own source, run on the CPU as a grid of real threads, so that ThreadSanitizer and
 * AddressSanitizer can watch it. As on a GPU, some thread blocks run at once, __syncthreads() is
 * the only ordering within a block, and there is none between blocks that run at once.
 *
 * $FAKE_CUDA_GRID, such as "64x3", limits the blocks that run at once and the threads of each. The
 * default is "2x3", since threads are slow to start. The kernels work with any such numbers.
 */
#ifndef TESTS_WORKERS_GRID_H
#define TESTS_WORKERS_GRID_H

#include "workers/device/copy.h"

struct grid {
    uint32_t n_blocks;
    uint32_t n_threads; /* in each block */
};

/* These return when the kernel has ended. All addresses are the host's. */
void grid_apply(struct grid grid, const struct kvs_packet *packet, struct kvs_arrays arrays);
void grid_copy_moves(struct grid grid, struct kvs_copy copy);

#endif

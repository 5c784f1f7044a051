/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The jobs of gpu-check. Each prints its result as its last line, or exits with 1. `is_quick` makes
 * the work small enough for a stand-in driver or a sanitizer.
 */
#ifndef TESTS_GPU_CHECKS_H
#define TESTS_GPU_CHECKS_H

#include "tests/gpu/gpu.h"

/*
 * On random workloads, every array on the GPU must equal the host's, and so must what a graph reads
 * that was captured before the first step.
 */
void compare_workloads(const struct gpu *gpu, bool is_quick);

/* Time a decode step of 256 sequences, from the upload until it is on the GPU. */
void time_decode(const struct gpu *gpu, bool is_quick);

/* Blocks must come back from a store as they went in. NULL names the group's private store. */
void check_store(const struct gpu *gpu, const char *store);

/* The same with a model's buffers, and timed beside one plain copy of as many bytes. */
void time_copies(const struct gpu *gpu, uint32_t n_buffers, uint32_t page_bytes, bool is_quick);

#endif

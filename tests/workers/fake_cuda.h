/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A stand-in for libcuda.so.1, as strict as the real driver is allowed to be. Queued work runs only
 * when it is queried, a copy reads its source then and not before, device addresses cannot be
 * dereferenced, and nothing works without a current context. A kernel that touches host memory
 * which is not pinned halts the device. The kernels run from their own source: see grid.h.
 */
#ifndef TESTS_WORKERS_FAKE_CUDA_H
#define TESTS_WORKERS_FAKE_CUDA_H

#include <stdbool.h>

#include "workers/device/cuda_driver.h"

/* Exported as `fake_cuda`. */
struct fake_cuda {
    bool stalled;                 /* queued work does not run */
    int calls_to_fault;           /* counts down; the call that reaches zero fails */
    bool halted;                  /* every call in a context fails, as after an illegal address */
    kvs_cu_stream foreign_stream; /* it belongs to another context */
    bool scatters_pins; /* adjacent registered ranges get device addresses that are far apart */
    kvs_cu_result init_result; /* what cuInit() returns */
    int n_resources; /* allocations, registrations, events, modules and context references */
    int n_calls;     /* all that can fail, those on contexts included */
    int context_depth;
    kvs_cu_context used_context;
    char log[4096]; /* the names of the calls, but for those on contexts */
    /* Queue a function, in place of a model's kernel. */
    void (*enqueue)(kvs_cu_stream stream, void (*function)(void *), void *argument);
    /* Likewise for one that holds up its stream, and is called again, until it returns true. */
    void (*enqueue_gate)(kvs_cu_stream stream, bool (*gate)(void *), void *argument);
    void *(*host_address)(const void *device_address);
};

#endif

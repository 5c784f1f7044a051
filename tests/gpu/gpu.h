/* SPDX-License-Identifier: Apache-2.0 */
/* The GPU as an engine holds it: the primary context is current, and the streams are its own. */
#ifndef TESTS_GPU_GPU_H
#define TESTS_GPU_GPU_H

#include <stdint.h>

#include "tests/workers/cuda_graphs.h"

struct gpu {
    struct kvs_cuda_driver driver;
    struct {
#define GPU_FIELD(name, suffix, ...) kvs_cu_result (*(name))(__VA_ARGS__);
        GRAPH_CALLS(GPU_FIELD)
#undef GPU_FIELD
    } graphs;
    kvs_cu_stream streams[2];
};

/* Like KVS_CU(), for one of GRAPH_CALLS. */
#define GPU_GRAPH_CALL(gpu, name, ...)                                                             \
    kvs_cuda_check(&(gpu)->driver, "cu" #name, (gpu)->graphs.name(__VA_ARGS__))

/* It stays open until the process exits. */
enum kvshm_status gpu_open(struct gpu *gpu);

/* Copy between pinned memory and the device, and spin until that is over. */
enum kvshm_status gpu_copy(const struct gpu *gpu, kvs_cu_address to, kvs_cu_address from,
                           size_t bytes);

#endif

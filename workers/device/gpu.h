/* SPDX-License-Identifier: Apache-2.0 */
/* One GPU's CUDA context. The caller's own current context is restored after each use. */
#ifndef KVS_WORKERS_DEVICE_GPU_H
#define KVS_WORKERS_DEVICE_GPU_H

#include <stdint.h>

#include "workers/device/cuda_driver.h"

struct kvs_gpu {
    struct kvs_cuda_driver driver;
    kvs_cu_context context;
    int ordinal;
    bool retained; /* the context is the primary one, and we hold a reference */
};

#define KVS_PCI_BYTES 32

#define CU(gpu, name, ...) KVS_CU(&(gpu)->driver, name, __VA_ARGS__)

/* Use `context`, or else the current one, or else the primary one of GPU local_rank % n_gpus. */
enum kvshm_status kvs_gpu_open(struct kvs_gpu *gpu, void *context, uint32_t local_rank);

/* Accepts one that is all zeros. */
void kvs_gpu_close(struct kvs_gpu *gpu);

/* Make the context current, until kvs_gpu_leave(). */
enum kvshm_status kvs_gpu_enter(const struct kvs_gpu *gpu);

/* Restore the caller's context, and return `status`. */
enum kvshm_status kvs_gpu_leave(const struct kvs_gpu *gpu, enum kvshm_status status);

/* Translate the result of a query: KVSHM_WAIT, without a message, while the work is running. */
enum kvshm_status kvs_gpu_check_query(const struct kvs_gpu *gpu, const char *call,
                                      kvs_cu_result result);

/* The same for all that is queued on a stream. */
enum kvshm_status kvs_gpu_poll_stream(const struct kvs_gpu *gpu, void *stream);

enum kvshm_status kvs_gpu_identify(const struct kvs_gpu *gpu, int *ordinal,
                                   char address[KVS_PCI_BYTES]);

/* The address at which a kernel can use that memory, or NULL if it cannot. */
enum kvshm_status kvs_gpu_find_address(const struct kvs_gpu *gpu, void *memory, char **address);

/* Page-lock host memory, and give the address at which a kernel can use it. */
enum kvshm_status kvs_gpu_pin(const struct kvs_gpu *gpu, void *start, size_t bytes, char **address);

/* Undo one kvs_gpu_pin(). It does not change the error message. */
void kvs_gpu_unpin(const struct kvs_gpu *gpu, void *start);

static inline void *kvs_gpu_pointer(kvs_cu_address address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's form */
}

#endif

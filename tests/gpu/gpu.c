/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/gpu/gpu.h"

#include <dlfcn.h>

#include "src/base/error.h"

static enum kvshm_status find_graph_calls(struct gpu *gpu)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    bool has_all = true;

#define FIND(name, suffix, ...)                                                                    \
    gpu->graphs.name = dlsym(library, "cu" #name #suffix);                                         \
    has_all &= gpu->graphs.name != NULL;
    GRAPH_CALLS(FIND)
    return has_all ? KVSHM_OK : KVS_FAIL(KVSHM_DEVICE, "the driver is too old for CUDA graphs");
}

enum kvshm_status gpu_open(struct gpu *gpu)
{
    const struct kvs_cuda_driver *driver = &gpu->driver;
    kvs_cu_context context = NULL;
    int device = 0;
    enum kvshm_status status = kvs_cuda_load(&gpu->driver);

    if (!status)
        status = find_graph_calls(gpu);
    if (!status)
        status = KVS_CU(driver, DeviceGet, &device, 0);
    if (!status)
        status = KVS_CU(driver, DevicePrimaryCtxRetain, &context, device);
    if (!status)
        status = KVS_CU(driver, CtxPushCurrent, context);
    for (int i = 0; !status && i < 2; i++)
        status = KVS_CU(driver, StreamCreate, &gpu->streams[i], KVS_CU_STREAM_NON_BLOCKING);
    return status;
}

enum kvshm_status gpu_copy(const struct gpu *gpu, kvs_cu_address to, kvs_cu_address from,
                           size_t bytes)
{
    enum kvshm_status status = KVS_CU(&gpu->driver, MemcpyAsync, to, from, bytes, gpu->streams[0]);
    kvs_cu_result result;

    if (status)
        return status;
    do
        result = gpu->driver.StreamQuery(gpu->streams[0]);
    while (result == KVS_CU_NOT_READY);
    return kvs_cuda_check(&gpu->driver, "cuStreamQuery", result);
}

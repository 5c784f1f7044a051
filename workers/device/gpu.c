/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/gpu.h"

#include "src/base/error.h"

enum kvshm_status kvs_gpu_open(struct kvs_gpu *gpu, void *context, uint32_t local_rank)
{
    int n_gpus = 0;

    *gpu = (struct kvs_gpu){0};

    enum kvshm_status status = kvs_cuda_load(&gpu->driver);
    if (!status && !(gpu->context = context))
        status = CU(gpu, CtxGetCurrent, &gpu->context);
    if (status || gpu->context)
        return status;

    status = CU(gpu, DeviceGetCount, &n_gpus);
    if (!status && n_gpus < 1)
        status = KVS_FAIL(KVSHM_DEVICE, "the CUDA driver sees no GPU");
    if (!status)
        status = CU(gpu, DeviceGet, &gpu->ordinal, (int)(local_rank % (uint32_t)n_gpus));
    if (!status)
        status = CU(gpu, DevicePrimaryCtxRetain, &gpu->context, gpu->ordinal);
    gpu->retained = !status;
    return status;
}

void kvs_gpu_close(struct kvs_gpu *gpu)
{
    if (gpu->retained)
        gpu->driver.DevicePrimaryCtxRelease(gpu->ordinal);
    *gpu = (struct kvs_gpu){0};
}

enum kvshm_status kvs_gpu_enter(const struct kvs_gpu *gpu)
{
    return CU(gpu, CtxPushCurrent, gpu->context);
}

enum kvshm_status kvs_gpu_leave(const struct kvs_gpu *gpu, enum kvshm_status status)
{
    kvs_cu_context popped;

    gpu->driver.CtxPopCurrent(&popped);
    return status;
}

enum kvshm_status kvs_gpu_check_query(const struct kvs_gpu *gpu, const char *call,
                                      kvs_cu_result result)
{
    return result == KVS_CU_NOT_READY ? KVSHM_WAIT : kvs_cuda_check(&gpu->driver, call, result);
}

enum kvshm_status kvs_gpu_poll_stream(const struct kvs_gpu *gpu, void *stream)
{
    enum kvshm_status status = kvs_gpu_enter(gpu);

    if (status)
        return status;
    return kvs_gpu_leave(
        gpu, kvs_gpu_check_query(gpu, "cuStreamQuery", gpu->driver.StreamQuery(stream)));
}

enum kvshm_status kvs_gpu_identify(const struct kvs_gpu *gpu, int *ordinal,
                                   char address[KVS_PCI_BYTES])
{
    enum kvshm_status status = kvs_gpu_enter(gpu);

    if (status)
        return status;
    status = CU(gpu, CtxGetDevice, ordinal);
    if (!status)
        status = CU(gpu, DeviceGetPCIBusId, address, KVS_PCI_BYTES, *ordinal);
    return kvs_gpu_leave(gpu, status);
}

enum kvshm_status kvs_gpu_find_address(const struct kvs_gpu *gpu, void *memory, char **address)
{
    kvs_cu_address found = 0;
    enum kvshm_status status = kvs_gpu_enter(gpu);

    if (status)
        return status;

    kvs_cu_result result = gpu->driver.PointerGetAttribute(
        &found, KVS_CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (uintptr_t)memory);
    *address = result == 0 ? kvs_gpu_pointer(found) : NULL;
    if (result != KVS_CU_INVALID_VALUE) /* its answer for memory that it does not know */
        status = kvs_cuda_check(&gpu->driver, "cuPointerGetAttribute", result);
    return kvs_gpu_leave(gpu, status);
}

enum kvshm_status kvs_gpu_pin(const struct kvs_gpu *gpu, void *start, size_t bytes, char **address)
{
    kvs_cu_address found = 0;
    enum kvshm_status status = kvs_gpu_enter(gpu);

    if (status)
        return status;
    status = CU(gpu, MemHostRegister, start, bytes,
                KVS_CU_MEMHOSTREGISTER_PORTABLE | KVS_CU_MEMHOSTREGISTER_DEVICEMAP);
    if (!status && (status = CU(gpu, MemHostGetDevicePointer, &found, start, 0)))
        gpu->driver.MemHostUnregister(start);
    *address = kvs_gpu_pointer(found);
    return kvs_gpu_leave(gpu, status);
}

void kvs_gpu_unpin(const struct kvs_gpu *gpu, void *start)
{
    if (gpu->driver.CtxPushCurrent(gpu->context) == 0) {
        gpu->driver.MemHostUnregister(start);
        kvs_gpu_leave(gpu, KVSHM_OK);
    }
}

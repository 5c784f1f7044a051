/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The part of the CUDA driver API that we use, declared here so that building needs no toolkit.
 * Where there is one, tests/workers/cuda_abi.c checks these declarations against its cuda.h.
 */
#ifndef KVS_WORKERS_DEVICE_CUDA_DRIVER_H
#define KVS_WORKERS_DEVICE_CUDA_DRIVER_H

#include <stdbool.h>
#include <stddef.h>

#include <kvshm/status.h>

typedef unsigned kvs_cu_result;
typedef unsigned long long kvs_cu_address;
typedef struct CUctx_st *kvs_cu_context;
typedef struct CUstream_st *kvs_cu_stream;
typedef struct CUevent_st *kvs_cu_event;
typedef struct CUmod_st *kvs_cu_module;
typedef struct CUfunc_st *kvs_cu_function;

enum {
    KVS_CU_INVALID_VALUE = 1,
    KVS_CU_OUT_OF_MEMORY = 2,
    KVS_CU_STUB_LIBRARY = 34,
    KVS_CU_NO_DEVICE = 100,
    KVS_CU_NOT_READY = 600,
    KVS_CU_STREAM_CAPTURE_IMPLICIT = 906,
    KVS_CU_STREAM_NON_BLOCKING = 1,
    KVS_CU_EVENT_DISABLE_TIMING = 2,
    KVS_CU_MEMHOSTREGISTER_PORTABLE = 1,
    KVS_CU_MEMHOSTREGISTER_DEVICEMAP = 2,
    KVS_CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
};

#define KVS_CU_STREAM_LEGACY     ((kvs_cu_stream)0x1)
#define KVS_CU_STREAM_PER_THREAD ((kvs_cu_stream)0x2)

/* A call's name, the suffix of its exported symbol, and its parameters. */
/* clang-format off */
#define KVS_CUDA_CALLS(X)                                                                          \
    X(Init,                    ,    unsigned)                                                      \
    X(GetErrorName,            ,    kvs_cu_result, const char **)                                  \
    X(DeviceGetCount,          ,    int *)                                                         \
    X(DeviceGet,               ,    int *, int)                                                    \
    X(DeviceGetPCIBusId,       ,    char *, int, int)                                              \
    X(DevicePrimaryCtxRetain,  ,    kvs_cu_context *, int)                                         \
    X(DevicePrimaryCtxRelease, _v2, int)                                                           \
    X(DevicePrimaryCtxGetState,,    int, unsigned *, int *)                                        \
    X(CtxGetCurrent,           ,    kvs_cu_context *)                                              \
    X(CtxGetDevice,            ,    int *)                                                         \
    X(CtxPushCurrent,          _v2, kvs_cu_context)                                                \
    X(CtxPopCurrent,           _v2, kvs_cu_context *)                                              \
    X(ModuleLoadData,          ,    kvs_cu_module *, const void *)                                 \
    X(ModuleGetFunction,       ,    kvs_cu_function *, kvs_cu_module, const char *)                \
    X(ModuleUnload,            ,    kvs_cu_module)                                                 \
    X(MemAlloc,                _v2, kvs_cu_address *, size_t)                                      \
    X(MemFree,                 _v2, kvs_cu_address)                                                \
    X(MemHostAlloc,            ,    void **, size_t, unsigned)                                     \
    X(MemFreeHost,             ,    void *)                                                        \
    X(MemHostRegister,         _v2, void *, size_t, unsigned)                                      \
    X(MemHostUnregister,       ,    void *)                                                        \
    X(MemHostGetDevicePointer, _v2, kvs_cu_address *, void *, unsigned)                            \
    X(PointerGetAttribute,     ,    void *, unsigned, kvs_cu_address)                              \
    X(MemcpyHtoDAsync,         _v2, kvs_cu_address, const void *, size_t, kvs_cu_stream)           \
    X(MemcpyDtoH,              _v2, void *, kvs_cu_address, size_t)                                \
    X(MemcpyAsync,             ,    kvs_cu_address, kvs_cu_address, size_t, kvs_cu_stream)         \
    X(EventCreate,             ,    kvs_cu_event *, unsigned)                                      \
    X(EventDestroy,            _v2, kvs_cu_event)                                                  \
    X(EventRecord,             ,    kvs_cu_event, kvs_cu_stream)                                   \
    X(EventQuery,              ,    kvs_cu_event)                                                  \
    X(StreamCreate,            ,    kvs_cu_stream *, unsigned)                                     \
    X(StreamDestroy,           _v2, kvs_cu_stream)                                                 \
    X(StreamQuery,             ,    kvs_cu_stream)                                                 \
    X(StreamIsCapturing,       ,    kvs_cu_stream, unsigned *)                                     \
    X(StreamWaitEvent,         ,    kvs_cu_stream, kvs_cu_event, unsigned)                         \
    X(LaunchKernel,            ,    kvs_cu_function, unsigned, unsigned, unsigned, unsigned,       \
                                    unsigned, unsigned, unsigned, kvs_cu_stream, void **, void **)
/* clang-format on */

struct kvs_cuda_driver {
#define KVS_CUDA_FIELD(name, suffix, ...) kvs_cu_result (*(name))(__VA_ARGS__);
    KVS_CUDA_CALLS(KVS_CUDA_FIELD)
#undef KVS_CUDA_FIELD
};

/* Load libcuda.so.1, which then stays loaded, and initialise it. */
enum kvshm_status kvs_cuda_load(struct kvs_cuda_driver *driver);

/* False only if there is no driver, or it works and sees no GPU. */
bool kvs_cuda_may_have_gpu(void);

/* KVSHM_OK for zero; any other result gives a message that names the call. */
enum kvshm_status kvs_cuda_check(const struct kvs_cuda_driver *driver, const char *call,
                                 kvs_cu_result result);

/* Whether the result is one that ends all work in the process for good. */
bool kvs_cuda_is_fatal(kvs_cu_result result);

#define KVS_CU(driver, name, ...) kvs_cuda_check(driver, "cu" #name, (driver)->name(__VA_ARGS__))

/* The kernels' fatbin, or NULL in a build that had no nvcc. */
const void *kvs_cuda_image(void);

#endif

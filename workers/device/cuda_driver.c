/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/cuda_driver.h"

#include <dlfcn.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/error.h"

static const struct {
    const char *symbol;
    size_t offset;
} calls[] = {
#define CALL_ENTRY(name, suffix, ...) {"cu" #name #suffix, offsetof(struct kvs_cuda_driver, name)},
    KVS_CUDA_CALLS(CALL_ENTRY)};

#define LIBRARY "libcuda.so.1"

static enum kvshm_status find_calls(struct kvs_cuda_driver *driver, bool *is_missing)
{
    /* The driver starts threads, so it must never be unloaded. */
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const char *reason = library ? "" : dlerror();

    /* The reason starts with a path if the file is damaged, or with a library that it needs. */
    *is_missing = strncmp(reason, LIBRARY ":", strlen(LIBRARY ":")) == 0;
    if (!library)
        return KVS_FAIL(KVSHM_DEVICE, "%s: %s",
                        *is_missing ? "there is no CUDA driver" : "the CUDA driver is broken",
                        reason);

    size_t i = 0;
    for (; i < KVS_COUNT(calls); i++) {
        void *address = dlsym(library, calls[i].symbol);

        if (!address)
            break;
        memcpy((char *)driver + calls[i].offset, &address, sizeof(address));
    }
    dlclose(library);
    if (i < KVS_COUNT(calls))
        return KVS_FAIL(KVSHM_DEVICE, "the CUDA driver is too old: it lacks %s", calls[i].symbol);
    return KVSHM_OK;
}

enum kvshm_status kvs_cuda_load(struct kvs_cuda_driver *driver)
{
    bool is_missing;
    enum kvshm_status status = find_calls(driver, &is_missing);

    return status ? status : KVS_CU(driver, Init, 0);
}

bool kvs_cuda_may_have_gpu(void)
{
    struct kvs_cuda_driver driver;
    bool is_missing;
    int n_gpus = 0;

    if (find_calls(&driver, &is_missing))
        return !is_missing;

    kvs_cu_result result = driver.Init(0);
    if (result == 0)
        result = driver.DeviceGetCount(&n_gpus);
    return result == 0 ? n_gpus > 0 : result != KVS_CU_NO_DEVICE && result != KVS_CU_STUB_LIBRARY;
}

enum kvshm_status kvs_cuda_check(const struct kvs_cuda_driver *driver, const char *call,
                                 kvs_cu_result result)
{
    const char *name = NULL;

    if (result == 0)
        return KVSHM_OK;
    if (driver->GetErrorName(result, &name) != 0 || !name)
        name = "an unknown error";
    kvs_set_error("%s failed with %s (%u)", call, name, result);
    return result == KVS_CU_OUT_OF_MEMORY ? KVSHM_NO_MEMORY : KVSHM_DEVICE;
}

/* cuda.h says of these errors that the context, or the whole process, cannot be used any more. */
bool kvs_cuda_is_fatal(kvs_cu_result result)
{
    static const kvs_cu_result fatal[] = {226, 700, 702, 710, 714, 715, 716,
                                          717, 718, 719, 721, 810, 911};

    for (size_t i = 0; i < KVS_COUNT(fatal); i++)
        if (result == fatal[i])
            return true;
    return false;
}

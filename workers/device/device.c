/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/device.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

/* Counts the users of a back end: the rank, and each hold. The last one closes it. */
struct kvshm_arrays {
    _Atomic uint64_t n_holds;
    const struct kvs_backend *backend;
    void *state;
};

/* In the order that "auto" tries them. */
static const struct kvs_backend *const backends[] = {&kvs_backend_cuda, &kvs_backend_host};

/*
 * If a GPU is present but its driver or this build cannot use it, "auto" fails too. Falling back to
 * the host would give host pointers to the engine's kernels.
 */
static enum kvshm_status open_backend(struct kvs_device *device,
                                      const struct kvshm_worker_opts *opts)
{
    const char *wanted = opts->device ? opts->device : kvs_backend_host.name;

    if (opts->cuda_context && strcmp(wanted, "auto") == 0)
        wanted = kvs_backend_cuda.name;
    for (size_t i = 0; i < KVS_COUNT(backends); i++) {
        if (strcmp(wanted, "auto") == 0 ? backends[i]->is_present()
                                        : strcmp(wanted, backends[i]->name) == 0) {
            device->backend = backends[i];
            return backends[i]->open(opts, device->local_rank, &device->state);
        }
    }
    kvs_set_error("there is no device \"%.40s\"; choose from: auto", wanted);
    for (size_t i = 0; i < KVS_COUNT(backends); i++)
        kvs_set_error("%s %s", kvshm_last_error(), backends[i]->name);
    return KVSHM_INVALID;
}

static enum kvshm_status bind_to_node(struct kvs_device *device, const char *numa)
{
    const struct kvs_gpu *gpu = device->backend->gpu(device->state);
    char address[KVS_PCI_BYTES] = "";
    enum kvshm_status status = kvs_placer_open(&device->placer, numa);

    if (!status && gpu)
        status = kvs_gpu_identify(gpu, &device->ordinal, address);
    device->node = *address ? kvs_node_of_device(address) : KVSHM_NO_NODE;
    return status ? status : kvs_placer_bind_thread(&device->placer, address);
}

enum kvshm_status kvs_device_open(struct kvs_device *device, const struct kvshm_worker_opts *opts,
                                  uint32_t local_rank)
{
    *device = (struct kvs_device){
        .ordinal = -1, .cuda_context = opts->cuda_context, .local_rank = local_rank};

    enum kvshm_status status = open_backend(device, opts);
    if (!status && (status = bind_to_node(device, opts->numa)))
        kvs_device_close(device);
    return status;
}

void kvs_device_close(struct kvs_device *device)
{
    kvs_gpu_close(&device->extra_gpu);
    if (device->held)
        kvshm_arrays_release(device->held);
    else
        device->backend->close(device->state);
}

enum kvshm_status kvs_device_hold(struct kvs_device *device, struct kvshm_arrays **arrays)
{
    if (!device->held) {
        if (!(device->held = malloc(sizeof(*device->held))))
            return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
        *device->held = (struct kvshm_arrays){1, device->backend, device->state};
    }
    atomic_fetch_add(&device->held->n_holds, 1);
    *arrays = device->held;
    return KVSHM_OK;
}

enum kvshm_status kvshm_arrays_wait(struct kvshm_arrays *arrays, void *stream)
{
    if (!arrays)
        return KVS_FAIL_NULL("arrays");
    return arrays->backend->join(arrays->state, stream);
}

void kvshm_arrays_release(struct kvshm_arrays *arrays)
{
    if (arrays && atomic_fetch_sub(&arrays->n_holds, 1) == 1) {
        arrays->backend->close(arrays->state);
        free(arrays);
    }
}

enum kvshm_status kvs_device_gpu(struct kvs_device *device, const struct kvs_gpu **gpu)
{
    if (!device->gpu)
        device->gpu = device->backend->gpu(device->state);
    if (!device->gpu) {
        enum kvshm_status status =
            kvs_gpu_open(&device->extra_gpu, device->cuda_context, device->local_rank);

        if (status)
            return status;
        device->gpu = &device->extra_gpu;
    }
    *gpu = device->gpu;
    return KVSHM_OK;
}

uint32_t kvs_device_place_memory(const struct kvs_device *device, void *start, size_t bytes)
{
    kvs_placer_place_memory(&device->placer, start, bytes);
    return kvs_node_of_own(start, bytes);
}

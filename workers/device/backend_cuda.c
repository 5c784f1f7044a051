/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The CUDA back end: one copy from pinned memory and one launch for each step, on the caller's
 * stream. The host tier's moves take one more launch, on a stream of their own.
 *
 * A step is not done before its fence completes (fences.h), and its ring entry is not reused before
 * it is done. So a staging buffer is never refilled while it is being copied.
 */
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "workers/device/backend.h"
#include "workers/device/fences.h"

enum {
    TEAM_THREADS = 256,
    STAGING_ALIGN_BYTES = 256
};

/* Each is an allocation of its own, so that a memory checker sees an overrun of any. */
enum {
    CELLS,
    POSITIONS,
    SLOTS,
    TABLES,
    PACKET,
    N_ARRAYS
};

struct cuda {
    struct kvs_gpu gpu;
    kvs_cu_module module;
    kvs_cu_function kernel;

    kvs_cu_address memory[N_ARRAYS];
    struct kvs_arrays arrays;
    void *staging; /* pinned: a packet for each step in flight, then the host tables */
    size_t staging_stride;
    struct kvs_fences fences;

    kvs_cu_function copy_kernel;
    void *copy_staging; /* pinned: the table of buffers, then the ring of moves */
    kvs_cu_address copy_table;
    kvs_cu_stream copy_stream;
    kvs_cu_event copy_event;
};

static void free_buffers(struct cuda *cuda)
{
    for (size_t i = 0; i < N_ARRAYS; i++)
        if (cuda->memory[i])
            cuda->gpu.driver.MemFree(cuda->memory[i]);
    if (cuda->staging)
        cuda->gpu.driver.MemFreeHost(cuda->staging);
    memset(cuda->memory, 0, sizeof(cuda->memory));
    cuda->staging = NULL;
}

static void free_copier(struct cuda *cuda)
{
    if (cuda->copy_table)
        cuda->gpu.driver.MemFree(cuda->copy_table);
    if (cuda->copy_staging)
        cuda->gpu.driver.MemFreeHost(cuda->copy_staging);
    if (cuda->copy_stream)
        cuda->gpu.driver.StreamDestroy(cuda->copy_stream);
    if (cuda->copy_event)
        cuda->gpu.driver.EventDestroy(cuda->copy_event);
    cuda->copy_table = 0;
    cuda->copy_staging = cuda->copy_stream = NULL;
    cuda->copy_event = NULL;
}

static bool may_be_busy(const struct cuda *cuda)
{
    return kvs_fences_may_be_busy(&cuda->fences) ||
           (cuda->copy_stream &&
            cuda->gpu.driver.StreamQuery(cuda->copy_stream) == KVS_CU_NOT_READY);
}

/*
 * Freeing waits for the device, and an unfinished step may be a collective that never ends. So
 * memory that may be in use is left to the process's exit. This does not change the error message,
 * since it also unwinds a failed cuda_open().
 */
static void cuda_close(void *device)
{
    struct cuda *cuda = device;

    if (cuda->gpu.context && cuda->gpu.driver.CtxPushCurrent(cuda->gpu.context) == 0) {
        if (may_be_busy(cuda)) {
            kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
            free(cuda);
            return;
        }
        free_buffers(cuda);
        free_copier(cuda);
        kvs_fences_destroy(&cuda->fences);
        if (cuda->module)
            cuda->gpu.driver.ModuleUnload(cuda->module);
        kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
    }
    kvs_gpu_close(&cuda->gpu);
    free(cuda);
}

static enum kvshm_status load_kernels(struct cuda *cuda)
{
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = CU(&cuda->gpu, ModuleLoadData, &cuda->module, kvs_cuda_image());
    if (!status)
        status = CU(&cuda->gpu, ModuleGetFunction, &cuda->kernel, cuda->module, "kvs_apply");
    if (!status)
        status =
            CU(&cuda->gpu, ModuleGetFunction, &cuda->copy_kernel, cuda->module, "kvs_copy_moves");
    if (!status)
        status = kvs_fences_create(&cuda->fences, &cuda->gpu);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static enum kvshm_status cuda_open(const struct kvshm_worker_opts *opts, uint32_t local_rank,
                                   void **device)
{
    if (!kvs_cuda_image())
        return KVS_FAIL(KVSHM_DEVICE, "this kvshm has no CUDA kernel: it was built without nvcc, "
                                      "so only the device \"host\" works");

    struct cuda *cuda = calloc(1, sizeof(*cuda));
    if (!cuda)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");

    enum kvshm_status status = kvs_gpu_open(&cuda->gpu, opts->cuda_context, local_rank);
    if (!status)
        status = load_kernels(cuda);
    if (status)
        cuda_close(cuda);
    else
        *device = cuda;
    return status;
}

static const struct kvs_gpu *cuda_gpu(void *device)
{
    return &((struct cuda *)device)->gpu;
}

static enum kvshm_status cuda_allocate(void *device, const struct kvs_device_sizes *sizes,
                                       struct kvs_arrays *arrays, char **host_tables)
{
    struct cuda *cuda = device;
    const size_t bytes[N_ARRAYS] = {[CELLS] = sizes->cells_bytes,
                                    [POSITIONS] = sizes->positions_bytes,
                                    [SLOTS] = sizes->slots_bytes,
                                    [TABLES] = sizes->tables_bytes,
                                    [PACKET] = sizes->packet_bytes};
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    cuda->staging_stride = kvs_round_up(sizes->packet_bytes, STAGING_ALIGN_BYTES);

    size_t host_tables_at = sizes->steps_in_flight * cuda->staging_stride;
    for (size_t i = 0; !status && i < N_ARRAYS; i++)
        if (bytes[i])
            status = CU(&cuda->gpu, MemAlloc, &cuda->memory[i], bytes[i]);
    if (!status)
        status = CU(&cuda->gpu, MemHostAlloc, &cuda->staging,
                    host_tables_at + sizes->host_tables_bytes, 0);
    if (status) {
        free_buffers(cuda);
        return kvs_gpu_leave(&cuda->gpu, status);
    }

    cuda->arrays.cells = kvs_gpu_pointer(cuda->memory[CELLS]);
    cuda->arrays.positions = kvs_gpu_pointer(cuda->memory[POSITIONS]);
    cuda->arrays.slots = kvs_gpu_pointer(cuda->memory[SLOTS]);
    cuda->arrays.tables = kvs_gpu_pointer(cuda->memory[TABLES]);
    *arrays = cuda->arrays;
    *host_tables = (char *)cuda->staging + host_tables_at;
    return kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
}

static struct kvs_packet *cuda_staging(void *device, uint32_t ring_entry)
{
    const struct cuda *cuda = device;

    return (struct kvs_packet *)((char *)cuda->staging + ring_entry * cuda->staging_stride);
}

static enum kvshm_status cuda_submit(void *device, uint32_t ring_entry,
                                     const struct kvs_packed *packed, void *stream)
{
    struct cuda *cuda = device;
    void *arguments[] = {&cuda->memory[PACKET], &cuda->arrays};
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = kvs_fences_begin(&cuda->fences, ring_entry, stream);
    if (packed->n_items && !status)
        status = CU(&cuda->gpu, MemcpyHtoDAsync, cuda->memory[PACKET],
                    cuda_staging(cuda, ring_entry), packed->bytes, stream);
    if (packed->n_items && !status)
        status = CU(&cuda->gpu, LaunchKernel, cuda->kernel, packed->n_items, 1, 1, TEAM_THREADS, 1,
                    1, 0, stream, arguments, NULL);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static enum kvshm_status cuda_poll(void *device, uint32_t ring_entry)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    return status ? status : kvs_gpu_leave(&cuda->gpu, kvs_fences_poll(&cuda->fences, ring_entry));
}

static enum kvshm_status cuda_join(void *device, void *stream)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    return status ? status : kvs_gpu_leave(&cuda->gpu, kvs_fences_join(&cuda->fences, stream));
}

/* After a fatal fault every driver call returns it, so any call can test for one. */
static bool cuda_has_halted(void *device)
{
    struct cuda *cuda = device;
    kvs_cu_result result = cuda->gpu.driver.CtxPushCurrent(cuda->gpu.context);

    if (result == 0) {
        result = cuda->gpu.driver.EventQuery(cuda->fences.events[0]);
        kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
    }
    return kvs_cuda_is_fatal(result);
}

static enum kvshm_status cuda_download(void *device, void *to, const void *from, size_t bytes)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = kvs_fences_poll_last(&cuda->fences);
    if (!status)
        status = CU(&cuda->gpu, MemcpyDtoH, to, (uintptr_t)from, bytes);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static bool cuda_may_be_busy(void *device)
{
    struct cuda *cuda = device;

    if (cuda->gpu.driver.CtxPushCurrent(cuda->gpu.context) != 0)
        return true;

    bool is_busy = may_be_busy(cuda);
    kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
    return is_busy;
}

static enum kvshm_status cuda_find_address(void *device, void *memory, char **address)
{
    return kvs_gpu_find_address(cuda_gpu(device), memory, address);
}

static enum kvshm_status cuda_pin(void *device, void *start, size_t bytes, char **address)
{
    return kvs_gpu_pin(cuda_gpu(device), start, bytes, address);
}

static void cuda_unpin(void *device, void *start)
{
    kvs_gpu_unpin(cuda_gpu(device), start);
}

/* The stream is non-blocking, or the legacy default stream would wait for every copy. */
static enum kvshm_status allocate_copier(struct cuda *cuda, size_t table_bytes, size_t ring_bytes)
{
    enum kvshm_status status =
        CU(&cuda->gpu, MemHostAlloc, &cuda->copy_staging, table_bytes + ring_bytes, 0);

    if (!status)
        status = CU(&cuda->gpu, MemAlloc, &cuda->copy_table, table_bytes);
    if (!status)
        status = CU(&cuda->gpu, StreamCreate, &cuda->copy_stream, KVS_CU_STREAM_NON_BLOCKING);
    if (!status)
        status = CU(&cuda->gpu, EventCreate, &cuda->copy_event, KVS_CU_EVENT_DISABLE_TIMING);
    return status;
}

/*
 * The table goes to the device, ahead of the first launch on its stream. The kernel reads the ring
 * where it is: with unified addressing, memory from cuMemHostAlloc has one address on both sides.
 */
static enum kvshm_status cuda_open_copier(void *device, const struct kvs_copy_buffer *buffers,
                                          struct kvs_copy *copy, struct kvs_move **ring)
{
    struct cuda *cuda = device;
    size_t table_bytes = copy->n_buffers * sizeof(*buffers);
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = allocate_copier(cuda, table_bytes, copy->ring_moves * sizeof(**ring));
    if (!status) {
        memcpy(cuda->copy_staging, buffers, table_bytes);
        status = CU(&cuda->gpu, MemcpyHtoDAsync, cuda->copy_table, cuda->copy_staging, table_bytes,
                    cuda->copy_stream);
    }
    if (status) {
        free_copier(cuda);
        return kvs_gpu_leave(&cuda->gpu, status);
    }

    copy->buffers = kvs_gpu_pointer(cuda->copy_table);
    copy->ring = *ring = (struct kvs_move *)((char *)cuda->copy_staging + table_bytes);
    return kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
}

static void cuda_close_copier(void *device)
{
    struct cuda *cuda = device;

    if (cuda->gpu.driver.CtxPushCurrent(cuda->gpu.context) == 0) {
        free_copier(cuda);
        kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
    }
}

static enum kvshm_status cuda_launch_moves(void *device, struct kvs_copy copy)
{
    struct cuda *cuda = device;
    void *arguments[] = {&copy};
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = CU(&cuda->gpu, LaunchKernel, cuda->copy_kernel, KVS_COPY_TEAMS, 1, 1,
                KVS_COPY_TEAM_THREADS, 1, 1, 0, cuda->copy_stream, arguments, NULL);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static enum kvshm_status cuda_mark_moves(void *device)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    return status ? status
                  : kvs_gpu_leave(&cuda->gpu,
                                  CU(&cuda->gpu, EventRecord, cuda->copy_event, cuda->copy_stream));
}

static enum kvshm_status cuda_poll_moves(void *device)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    return kvs_gpu_leave(&cuda->gpu,
                         kvs_gpu_check_query(&cuda->gpu, "cuEventQuery",
                                             cuda->gpu.driver.EventQuery(cuda->copy_event)));
}

const struct kvs_backend kvs_backend_cuda = {
    .name = "cuda",
    .is_present = kvs_cuda_may_have_gpu,
    .open = cuda_open,
    .gpu = cuda_gpu,
    .close = cuda_close,
    .allocate = cuda_allocate,
    .staging = cuda_staging,
    .submit = cuda_submit,
    .poll = cuda_poll,
    .join = cuda_join,
    .has_halted = cuda_has_halted,
    .download = cuda_download,
    .may_be_busy = cuda_may_be_busy,
    .find_address = cuda_find_address,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .open_copier = cuda_open_copier,
    .close_copier = cuda_close_copier,
    .launch_moves = cuda_launch_moves,
    .mark_moves = cuda_mark_moves,
    .poll_moves = cuda_poll_moves,
};

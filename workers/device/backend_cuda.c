/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The CUDA back end: one copy from pinned memory and one launch for each step, on the caller's
 * stream. The host tier's moves take one more launch, on a stream of their own.
 *
 * A step's "fence" is a CUDA event behind all its work. It is recorded as late as possible, when
 * the next step is uploaded or this one is finished, since by then the caller has queued its
 * kernels. A step is not done before its fence completes, and its ring entry is not reused before
 * it is done. So a staging buffer is never refilled while it is being copied.
 */
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "workers/device/backend.h"

enum {
    TEAM_THREADS = 256,
    DEVICE_ALIGN_BYTES = 256,
    NO_RING_ENTRY = KVSHM_MAX_IN_FLIGHT
};

struct cuda {
    struct kvs_gpu gpu;
    kvs_cu_module module;
    kvs_cu_function kernel;

    kvs_cu_address memory; /* the arrays, then the packet */
    kvs_cu_address packet;
    struct kvs_arrays arrays;
    void *staging;
    size_t staging_stride;

    kvs_cu_event fences[KVSHM_MAX_IN_FLIGHT];
    uint32_t n_fences;       /* those in use: one for each step in flight */
    kvs_cu_stream stream;    /* of the last upload */
    uint32_t unfenced_entry; /* that upload's ring entry, until its fence is recorded */

    kvs_cu_function copy_kernel;
    void *copy_staging; /* pinned: the table of buffers, then the ring of moves */
    kvs_cu_address copy_table;
    kvs_cu_stream copy_stream;
    kvs_cu_event copy_event;
};

static void free_buffers(struct cuda *cuda)
{
    if (cuda->memory)
        cuda->gpu.driver.MemFree(cuda->memory);
    if (cuda->staging)
        cuda->gpu.driver.MemFreeHost(cuda->staging);
    cuda->memory = 0;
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
    for (size_t i = 0; cuda->memory && i < cuda->n_fences; i++)
        if (cuda->gpu.driver.EventQuery(cuda->fences[i]) == KVS_CU_NOT_READY)
            return true;
    return cuda->unfenced_entry != NO_RING_ENTRY ||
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
        for (size_t i = 0; i < KVS_COUNT(cuda->fences) && cuda->fences[i]; i++)
            cuda->gpu.driver.EventDestroy(cuda->fences[i]);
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
    for (size_t i = 0; !status && i < KVS_COUNT(cuda->fences); i++)
        status = CU(&cuda->gpu, EventCreate, &cuda->fences[i], KVS_CU_EVENT_DISABLE_TIMING);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static bool cuda_is_present(void)
{
    struct kvs_cuda_driver driver;
    int n_gpus = 0;

    return kvs_cuda_image() && kvs_cuda_load(&driver) == KVSHM_OK &&
           driver.DeviceGetCount(&n_gpus) == 0 && n_gpus > 0;
}

static enum kvshm_status cuda_open(const struct kvshm_worker_opts *opts, uint32_t local_rank,
                                   void **device)
{
    if (!kvs_cuda_image())
        return KVS_FAIL(KVSHM_DEVICE, "this kvshm has no CUDA kernel: it was built without nvcc");

    struct cuda *cuda = calloc(1, sizeof(*cuda));
    if (!cuda)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    cuda->unfenced_entry = NO_RING_ENTRY;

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
                                       struct kvs_arrays *arrays)
{
    struct cuda *cuda = device;
    size_t positions_at = kvs_round_up(sizes->cells_bytes, DEVICE_ALIGN_BYTES);
    size_t slots_at = positions_at + kvs_round_up(sizes->positions_bytes, DEVICE_ALIGN_BYTES);
    size_t tables_at = slots_at + kvs_round_up(sizes->slots_bytes, DEVICE_ALIGN_BYTES);
    size_t packet_at = tables_at + kvs_round_up(sizes->tables_bytes, DEVICE_ALIGN_BYTES);
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    cuda->staging_stride = kvs_round_up(sizes->packet_bytes, DEVICE_ALIGN_BYTES);
    status = CU(&cuda->gpu, MemAlloc, &cuda->memory, packet_at + sizes->packet_bytes);
    if (!status)
        status = CU(&cuda->gpu, MemHostAlloc, &cuda->staging,
                    sizes->steps_in_flight * cuda->staging_stride, 0);
    if (status) {
        free_buffers(cuda);
        return kvs_gpu_leave(&cuda->gpu, status);
    }

    cuda->n_fences = sizes->steps_in_flight;
    cuda->arrays.cells = kvs_gpu_pointer(cuda->memory);
    cuda->arrays.positions = kvs_gpu_pointer(cuda->memory + positions_at);
    cuda->arrays.slots = kvs_gpu_pointer(cuda->memory + slots_at);
    cuda->arrays.tables = kvs_gpu_pointer(cuda->memory + tables_at);
    cuda->packet = cuda->memory + packet_at;
    *arrays = cuda->arrays;
    return kvs_gpu_leave(&cuda->gpu, KVSHM_OK);
}

static struct kvs_packet *cuda_staging(void *device, uint32_t ring_entry)
{
    const struct cuda *cuda = device;

    return (struct kvs_packet *)((char *)cuda->staging + ring_entry * cuda->staging_stride);
}

static enum kvshm_status record_fence(struct cuda *cuda)
{
    enum kvshm_status status =
        CU(&cuda->gpu, EventRecord, cuda->fences[cuda->unfenced_entry], cuda->stream);

    if (!status)
        cuda->unfenced_entry = NO_RING_ENTRY;
    return status;
}

/* The previous step's kernels read the table that this upload is about to edit. */
static enum kvshm_status queue_behind_last_step(struct cuda *cuda, uint32_t ring_entry,
                                                kvs_cu_stream stream)
{
    enum kvshm_status status = KVSHM_OK;

    if (cuda->unfenced_entry != NO_RING_ENTRY)
        status = record_fence(cuda);
    /* Waiting for an event that is complete, or was never recorded, does nothing. */
    for (size_t i = 0; !status && stream != cuda->stream && i < cuda->n_fences; i++)
        status = CU(&cuda->gpu, StreamWaitEvent, stream, cuda->fences[i], 0);
    /*
     * This fails for a stream of another context, which must be refused now: if it became
     * cuda->stream, its fence could never be recorded, and every later upload would fail.
     */
    if (!status && stream != cuda->stream)
        status = CU(&cuda->gpu, EventRecord, cuda->fences[ring_entry], stream);
    return status;
}

static enum kvshm_status cuda_submit(void *device, uint32_t ring_entry,
                                     const struct kvs_packed *packed, void *stream)
{
    struct cuda *cuda = device;
    void *arguments[] = {&cuda->packet, &cuda->arrays};
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    status = queue_behind_last_step(cuda, ring_entry, stream);
    if (status)
        return kvs_gpu_leave(&cuda->gpu, status);

    cuda->stream = stream;
    cuda->unfenced_entry = ring_entry;
    if (packed->n_items)
        status = CU(&cuda->gpu, MemcpyHtoDAsync, cuda->packet, cuda_staging(cuda, ring_entry),
                    packed->bytes, stream);
    if (packed->n_items && !status)
        status = CU(&cuda->gpu, LaunchKernel, cuda->kernel, packed->n_items, 1, 1, TEAM_THREADS, 1,
                    1, 0, stream, arguments, NULL);
    return kvs_gpu_leave(&cuda->gpu, status);
}

static enum kvshm_status cuda_poll(void *device, uint32_t ring_entry)
{
    struct cuda *cuda = device;
    enum kvshm_status status = kvs_gpu_enter(&cuda->gpu);

    if (status)
        return status;
    if (cuda->unfenced_entry == ring_entry)
        status = record_fence(cuda);
    if (!status)
        status = kvs_gpu_check_query(&cuda->gpu, "cuEventQuery",
                                     cuda->gpu.driver.EventQuery(cuda->fences[ring_entry]));
    return kvs_gpu_leave(&cuda->gpu, status);
}

/* After a fatal fault every driver call returns it, so any call can test for one. */
static bool cuda_has_halted(void *device)
{
    struct cuda *cuda = device;
    kvs_cu_result result = cuda->gpu.driver.CtxPushCurrent(cuda->gpu.context);

    if (result == 0) {
        result = cuda->gpu.driver.EventQuery(cuda->fences[0]);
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
    status = kvs_gpu_check_query(&cuda->gpu, "cuStreamQuery",
                                 cuda->gpu.driver.StreamQuery(cuda->stream));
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
    .is_present = cuda_is_present,
    .open = cuda_open,
    .gpu = cuda_gpu,
    .close = cuda_close,
    .allocate = cuda_allocate,
    .staging = cuda_staging,
    .submit = cuda_submit,
    .poll = cuda_poll,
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

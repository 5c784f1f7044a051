/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/workers/fake_cuda.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "tests/workers/cuda_graphs.h"
#include "workers/device/gather.h"

enum {
    INVALID_VALUE = 1,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    FAULT = 999,
    MAX_OPS = 1024
};

#define DEVICE_BIT (1ULL << 55)

/* Each definition below must match its line in the table. */
#define DECLARE(name, suffix, ...) kvs_cu_result cu##name##suffix(__VA_ARGS__);
KVS_CUDA_CALLS(DECLARE)
GRAPH_CALLS(DECLARE)

struct op {
    enum {
        COPY,
        LAUNCH,
        CALL,
        GATE,
        WAIT
    } kind;
    void *to;
    const void *from;
    size_t count; /* bytes, thread blocks, or the other stream's operations */
    unsigned n_threads;
    struct kvs_arrays arrays;
    void (*function)(void *);
    bool (*gate)(void *);
    kvs_cu_stream other;
};

struct CUstream_st {
    struct op ops[MAX_OPS];
    size_t n_queued;
    size_t n_run;
};

struct CUevent_st {
    kvs_cu_stream stream;
    size_t n_ops;
};

static struct CUstream_st default_stream;
static struct CUstream_st graph; /* there is one at a time, and it never runs itself */
static kvs_cu_stream capturing;
static kvs_cu_context contexts[8];
static char primaries[2];
static struct {
    void *start;
    size_t bytes;
} pinned[16];

static void *host_address(const void *device_address)
{
    return (void *)((uintptr_t)device_address - DEVICE_BIT); /* NOLINT(performance-no-int-to-ptr) */
}

static void *host_of(kvs_cu_address address)
{
    return host_address((void *)(uintptr_t)address); /* NOLINT(performance-no-int-to-ptr) */
}

static kvs_cu_stream or_default(kvs_cu_stream stream)
{
    return stream ? stream : &default_stream;
}

static bool is_pinned(uintptr_t address, size_t bytes)
{
    for (size_t i = 0; i < KVS_COUNT(pinned); i++)
        if (address >= (uintptr_t)pinned[i].start &&
            address + bytes <= (uintptr_t)pinned[i].start + pinned[i].bytes)
            return true;
    return false;
}

static kvs_cu_result query(kvs_cu_stream stream, size_t n_ops);

/* As in the real driver, a full queue holds up its caller. */
static kvs_cu_result queue(kvs_cu_stream stream, struct op op)
{
    stream = stream && stream == capturing ? &graph : or_default(stream);
    while (stream->n_queued - stream->n_run == MAX_OPS)
        query(stream, stream->n_queued);
    stream->ops[stream->n_queued++ % MAX_OPS] = op;
    return 0;
}

static void enqueue(kvs_cu_stream stream, void (*function)(void *), void *argument)
{
    queue(stream, (struct op){CALL, .to = argument, .function = function});
}

static void enqueue_gate(kvs_cu_stream stream, bool (*gate)(void *), void *argument)
{
    queue(stream, (struct op){GATE, .to = argument, .gate = gate});
}

struct fake_cuda fake_cuda = {
    .enqueue = enqueue, .enqueue_gate = enqueue_gate, .host_address = host_address};

/* Thread blocks and threads run last first, since nothing promises an order. */
static void run_kernel(const struct op *op)
{
    for (uint32_t block = (uint32_t)op->count; block--;) {
        struct kvs_packet_item item = kvs_packet_get_item(op->from, block);

        for (struct kvs_team team = {op->n_threads, op->n_threads}; team.thread--;)
            kvs_packet_apply_edits(op->from, item, op->arrays, team);
        for (struct kvs_team team = {op->n_threads, op->n_threads}; team.thread--;) {
            kvs_packet_map_items(op->from, block, block + 1, op->arrays, team);
            kvs_gather_item(op->from, block, (uint32_t)op->count, op->arrays, team);
        }
    }
}

/* Whether the stream's first n_ops operations had run before this call. If not, run one more. */
static kvs_cu_result query(kvs_cu_stream stream, size_t n_ops)
{
    if (stream->n_run >= n_ops)
        return 0;

    const struct op *op = &stream->ops[stream->n_run % MAX_OPS];
    while (op->kind == WAIT && op->other->n_run < op->count) {
        stream = op->other;
        op = &stream->ops[stream->n_run % MAX_OPS];
    }
    if (fake_cuda.stalled || (op->kind == GATE && !op->gate(op->to)))
        return KVS_CU_NOT_READY;
    if (op->kind == COPY)
        memcpy(op->to, op->from, op->count);
    else if (op->kind == LAUNCH)
        run_kernel(op);
    else if (op->kind == CALL)
        op->function(op->to);
    stream->n_run++;
    return KVS_CU_NOT_READY;
}

static kvs_cu_result begin(const char *name, bool needs_context)
{
    size_t used = strlen(fake_cuda.log);

    if (!strstr(name, "cuCtx"))
        snprintf(fake_cuda.log + used, sizeof(fake_cuda.log) - used, "%s ", name);
    if (fake_cuda.calls_to_fault > 0 && --fake_cuda.calls_to_fault == 0)
        return FAULT;
    if (needs_context && !fake_cuda.context_depth)
        return INVALID_CONTEXT;
    if (needs_context && fake_cuda.halted)
        return ILLEGAL_ADDRESS;
    if (needs_context)
        fake_cuda.used_context = contexts[fake_cuda.context_depth - 1];
    return 0;
}

#define BEGIN(needs_context)                                                                       \
    kvs_cu_result refusal = begin(__func__, needs_context);                                        \
    if (refusal)                                                                                   \
    return refusal

static void *acquire(size_t bytes, int fill)
{
    fake_cuda.n_resources++;
    return memset(malloc(bytes), fill, bytes);
}

/* Freeing a resource never gets a planted fault, since the caller could do nothing about it. */
static kvs_cu_result give_back(void *resource)
{
    fake_cuda.n_resources -= fake_cuda.context_depth > 0;
    free(resource);
    return 0;
}

kvs_cu_result cuInit(unsigned flags)
{
    BEGIN(false);
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuGetErrorName(kvs_cu_result result, const char **name)
{
    *name = result == FAULT ? "CUDA_ERROR_UNKNOWN" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

kvs_cu_result cuDeviceGetCount(int *count)
{
    BEGIN(false);
    *count = 2;
    return 0;
}

kvs_cu_result cuDeviceGet(int *device, int ordinal)
{
    BEGIN(false);
    *device = ordinal;
    return ordinal < 2 ? 0 : INVALID_VALUE;
}

kvs_cu_result cuDeviceGetPCIBusId(char *address, int room, int device)
{
    BEGIN(false);
    snprintf(address, (size_t)room, "0000:%X:00.0", 0x3b + device);
    return 0;
}

kvs_cu_result cuCtxGetDevice(int *device)
{
    BEGIN(true);
    *device = contexts[fake_cuda.context_depth - 1] == (kvs_cu_context)&primaries[1];
    return 0;
}

kvs_cu_result cuDevicePrimaryCtxRetain(kvs_cu_context *context, int device)
{
    BEGIN(false);
    *context = (kvs_cu_context)&primaries[device];
    fake_cuda.n_resources++;
    return 0;
}

kvs_cu_result cuDevicePrimaryCtxRelease_v2(int device)
{
    (void)device;
    fake_cuda.n_resources--;
    return 0;
}

kvs_cu_result cuCtxGetCurrent(kvs_cu_context *context)
{
    BEGIN(false);
    *context = fake_cuda.context_depth ? contexts[fake_cuda.context_depth - 1] : NULL;
    return 0;
}

kvs_cu_result cuCtxPushCurrent_v2(kvs_cu_context context)
{
    BEGIN(false);
    contexts[fake_cuda.context_depth++] = context;
    return 0;
}

kvs_cu_result cuCtxPopCurrent_v2(kvs_cu_context *context)
{
    *context = contexts[--fake_cuda.context_depth];
    return 0;
}

kvs_cu_result cuModuleLoadData(kvs_cu_module *module, const void *image)
{
    BEGIN(true);
    *module = acquire(1, 0);
    return image ? 0 : INVALID_VALUE;
}

kvs_cu_result cuModuleGetFunction(kvs_cu_function *function, kvs_cu_module module, const char *name)
{
    BEGIN(true);
    *function = (kvs_cu_function)module;
    return strcmp(name, "kvs_apply") == 0 ? 0 : NOT_FOUND;
}

kvs_cu_result cuModuleUnload(kvs_cu_module module)
{
    return give_back(module);
}

kvs_cu_result cuMemAlloc_v2(kvs_cu_address *address, size_t bytes)
{
    BEGIN(true);
    *address = (uintptr_t)acquire(bytes, 0xff) + DEVICE_BIT;
    return 0;
}

/* The real call waits for the device, so it would never return while the device is stalled. */
kvs_cu_result cuMemFree_v2(kvs_cu_address address)
{
    if (fake_cuda.stalled)
        abort();
    return give_back(host_of(address));
}

kvs_cu_result cuMemHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    static size_t n_pinned;

    BEGIN(true);
    *memory = pinned[n_pinned % KVS_COUNT(pinned)].start = acquire(bytes, 0xff);
    pinned[n_pinned++ % KVS_COUNT(pinned)].bytes = bytes;
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuMemFreeHost(void *memory)
{
    return give_back(memory);
}

kvs_cu_result cuMemcpyHtoDAsync_v2(kvs_cu_address to, const void *from, size_t bytes,
                                   kvs_cu_stream stream)
{
    BEGIN(true);
    if (!is_pinned((uintptr_t)from, bytes))
        return INVALID_VALUE;
    return queue(stream, (struct op){COPY, host_of(to), from, .count = bytes});
}

kvs_cu_result cuMemcpyDtoH_v2(void *to, kvs_cu_address from, size_t bytes)
{
    BEGIN(true);
    memcpy(to, host_of(from), bytes);
    return 0;
}

/* One side is pinned. A replay's KV is in pageable memory, which the real driver accepts too. */
kvs_cu_result cuMemcpyAsync(kvs_cu_address to, kvs_cu_address from, size_t bytes,
                            kvs_cu_stream stream)
{
    BEGIN(true);
    if (!stream || is_pinned(to, bytes) == is_pinned(from, bytes))
        return INVALID_VALUE;
    return queue(stream, (struct op){COPY, host_of(to | DEVICE_BIT), host_of(from | DEVICE_BIT),
                                     .count = bytes});
}

kvs_cu_result cuEventCreate(kvs_cu_event *event, unsigned flags)
{
    BEGIN(true);
    *event = acquire(sizeof(**event), 0);
    (*event)->stream = &default_stream;
    return flags == KVS_CU_EVENT_DISABLE_TIMING ? 0 : INVALID_VALUE;
}

kvs_cu_result cuEventDestroy_v2(kvs_cu_event event)
{
    return give_back(event);
}

kvs_cu_result cuEventRecord(kvs_cu_event event, kvs_cu_stream stream)
{
    BEGIN(true);
    if (stream && stream == fake_cuda.foreign_stream)
        return INVALID_HANDLE;
    *event = (struct CUevent_st){or_default(stream), or_default(stream)->n_queued};
    return 0;
}

kvs_cu_result cuEventQuery(kvs_cu_event event)
{
    BEGIN(true);
    return query(event->stream, event->n_ops);
}

kvs_cu_result cuStreamQuery(kvs_cu_stream stream)
{
    BEGIN(true);
    return query(or_default(stream), or_default(stream)->n_queued);
}

kvs_cu_result cuStreamWaitEvent(kvs_cu_stream stream, kvs_cu_event event, unsigned flags)
{
    BEGIN(true);
    queue(stream, (struct op){WAIT, .other = event->stream, .count = event->n_ops});
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuLaunchKernel(kvs_cu_function function, unsigned grid_x, unsigned grid_y,
                             unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, kvs_cu_stream stream, void **arguments,
                             void **extra)
{
    const struct kvs_arrays *arrays = arguments[1];

    BEGIN(true);
    if (!function || !grid_x || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1 ||
        shared_bytes || extra)
        return INVALID_VALUE;
    return queue(
        stream, (struct op){LAUNCH, .from = host_of(*(kvs_cu_address *)arguments[0]),
                            .count = grid_x, .n_threads = block_x,
                            .arrays = {host_address(arrays->cells), host_address(arrays->positions),
                                       host_address(arrays->slots), host_address(arrays->tables)}});
}

kvs_cu_result cuStreamCreate(kvs_cu_stream *stream, unsigned flags)
{
    static struct CUstream_st streams[4];
    static size_t n_streams;

    BEGIN(false);
    *stream = &streams[n_streams++ % KVS_COUNT(streams)];
    (*stream)->n_run = (*stream)->n_queued; /* what an earlier one had left */
    return flags == KVS_CU_STREAM_NON_BLOCKING ? 0 : INVALID_VALUE;
}

kvs_cu_result cuStreamDestroy_v2(kvs_cu_stream stream)
{
    return stream ? 0 : INVALID_HANDLE;
}

kvs_cu_result cuMemcpyDtoDAsync_v2(kvs_cu_address to, kvs_cu_address from, size_t bytes,
                                   kvs_cu_stream stream)
{
    BEGIN(true);
    return queue(stream, (struct op){COPY, host_of(to), host_of(from), .count = bytes});
}

kvs_cu_result cuStreamBeginCapture_v2(kvs_cu_stream stream, unsigned mode)
{
    BEGIN(true);
    capturing = stream;
    graph.n_queued = 0;
    return stream && !mode ? 0 : INVALID_VALUE;
}

kvs_cu_result cuStreamEndCapture(kvs_cu_stream stream, cu_graph *captured)
{
    if (stream != capturing)
        return INVALID_VALUE;
    capturing = NULL;
    *captured = (cu_graph)&graph;
    return 0;
}

kvs_cu_result cuGraphInstantiateWithFlags(cu_graph_exec *exec, cu_graph captured,
                                          unsigned long long flags)
{
    *exec = (cu_graph_exec)captured;
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuGraphLaunch(cu_graph_exec exec, kvs_cu_stream stream)
{
    for (size_t i = 0; i < graph.n_queued; i++)
        queue(stream, graph.ops[i]);
    return exec ? 0 : INVALID_VALUE;
}

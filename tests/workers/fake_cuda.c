/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/workers/fake_cuda.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "tests/support/kept_memory.h"
#include "tests/workers/cuda_graphs.h"
#include "tests/workers/grid.h"

enum {
    INVALID_VALUE = KVS_CU_INVALID_VALUE,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    DRIVER_MISMATCH = 803,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
    FAULT = 999,
    MAX_OPS = 1024
};

/* A device address is a host address with one of these bits set. */
#define DEVICE_BIT     (1ULL << 55)
#define REGISTERED_BIT (1ULL << 54)
#define SCATTERED_BIT  (1ULL << 53)

/* Each definition below must match its line in the table. */
#define DECLARE(name, suffix, ...) kvs_cu_result cu##name##suffix(__VA_ARGS__);
KVS_CUDA_CALLS(DECLARE)
GRAPH_CALLS(DECLARE)

struct op {
    enum {
        COPY,
        LAUNCH,
        MOVE,
        CALL,
        GATE,
        WAIT
    } kind;
    void *to;
    const void *from;
    size_t count; /* bytes, or the other stream's operations */
    struct grid grid;
    struct kvs_arrays arrays;
    struct kvs_copy copy;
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

static struct CUstream_st default_stream; /* the legacy one */
static struct CUstream_st thread_streams[4];
static struct CUstream_st graph; /* there is one at a time, and it never runs itself */
static kvs_cu_stream capturing;
static bool is_capture_spoilt;
static kvs_cu_context contexts[8];
static int primaries[2]; /* the references to each GPU's primary context */
static char apply_kernel;
static char copy_kernel;

/* Pinned host memory. An unused entry has no bytes. */
static struct pin {
    uintptr_t start;
    size_t bytes;
    uintptr_t bit; /* of its device address; zero for memory from cuMemHostAlloc */
} pins[1024];

static void *host_address(const void *device_address)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)((uintptr_t)device_address & ~(DEVICE_BIT | REGISTERED_BIT | SCATTERED_BIT));
}

static void *host_of(kvs_cu_address address)
{
    return host_address((void *)(uintptr_t)address); /* NOLINT(performance-no-int-to-ptr) */
}

static kvs_cu_stream resolve(kvs_cu_stream stream)
{
    static size_t n_threads;
    static _Thread_local kvs_cu_stream own;

    if (stream != KVS_CU_STREAM_PER_THREAD)
        return stream && stream != KVS_CU_STREAM_LEGACY ? stream : &default_stream;
    if (!own)
        own = &thread_streams[n_threads++ % KVS_COUNT(thread_streams)];
    return own;
}

/* Where work for that stream goes. */
static kvs_cu_stream destination(kvs_cu_stream stream)
{
    return resolve(stream) == capturing ? &graph : resolve(stream);
}

/* A call that conflicts with a capture fails, and so does the capture. */
static kvs_cu_result spoil_capture(kvs_cu_result result)
{
    is_capture_spoilt = true;
    return result;
}

/* A pin that overlaps that range of host memory, or NULL. */
static struct pin *find_pin(uintptr_t start, size_t bytes)
{
    for (struct pin *pin = pins; pin < pins + KVS_COUNT(pins); pin++)
        if (start < pin->start + pin->bytes && pin->start < start + bytes)
            return pin;
    return NULL;
}

static void add_pin(struct pin added)
{
    for (struct pin *pin = pins; pin < pins + KVS_COUNT(pins); pin++)
        if (!pin->bytes) {
            *pin = added;
            return;
        }
    abort();
}

/* The source of a copy must lie within one pin. */
static bool is_pinned(uintptr_t address, size_t bytes)
{
    const struct pin *pin = find_pin(address, 1);

    return pin && address + bytes <= pin->start + pin->bytes;
}

/* A kernel's access may span adjacent pins, but must use their device addresses. */
static bool kernel_can_touch(const void *device_address, size_t bytes)
{
    uintptr_t start = (uintptr_t)host_address(device_address);
    uintptr_t bit = (uintptr_t)device_address - start;

    for (uintptr_t at = start; bit != DEVICE_BIT && at < start + bytes;) {
        const struct pin *pin = find_pin(at, 1);

        if (!pin || pin->bit != bit)
            return false;
        at = pin->start + pin->bytes;
    }
    return true;
}

static kvs_cu_result query(kvs_cu_stream stream, size_t n_ops);

/* As in the real driver, a full queue holds up its caller. */
static void append(kvs_cu_stream stream, struct op op)
{
    while (stream->n_queued - stream->n_run == MAX_OPS)
        query(stream, stream->n_queued);
    stream->ops[stream->n_queued++ % MAX_OPS] = op;
}

static void wait_for_stream(kvs_cu_stream stream, kvs_cu_stream other)
{
    if (other->n_run < other->n_queued)
        append(stream, (struct op){WAIT, .other = other, .count = other->n_queued});
}

/* The legacy stream and the per-thread ones wait for each other. All others are non-blocking. */
static void synchronise_implicitly(kvs_cu_stream stream)
{
    for (size_t i = 0; i < KVS_COUNT(thread_streams); i++)
        if (stream == &default_stream)
            wait_for_stream(stream, &thread_streams[i]);
        else if (stream == &thread_streams[i])
            wait_for_stream(stream, &default_stream);
}

static kvs_cu_result queue(kvs_cu_stream stream, struct op op)
{
    synchronise_implicitly(destination(stream));
    append(destination(stream), op);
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

static bool touches_only_what_it_can(struct kvs_copy copy)
{
    const struct kvs_copy_buffer *buffers = host_address(copy.buffers);

    if (!kernel_can_touch(copy.buffers, copy.n_buffers * sizeof(*buffers)) ||
        !kernel_can_touch(copy.ring, copy.ring_moves * sizeof(*copy.ring)))
        return false;
    copy.ring = host_address(copy.ring);
    for (uint32_t i = 0; i < copy.n_moves; i++) {
        struct kvs_move move = kvs_copy_get_move(copy, i);

        for (const struct kvs_copy_buffer *b = buffers; b < buffers + copy.n_buffers; b++)
            if (!kernel_can_touch(b->pages + (size_t)move.block * b->page_bytes, b->page_bytes) ||
                !kernel_can_touch(copy.region + move.offset + b->offset, b->page_bytes))
                return false;
    }
    return true;
}

static void run_copy_kernel(const struct op *op)
{
    struct kvs_copy copy = op->copy;

    if (!copy.n_buffers || !touches_only_what_it_can(copy)) {
        fake_cuda.halted = true;
        return;
    }

    struct kvs_copy_buffer *buffers = malloc(copy.n_buffers * sizeof(*buffers));
    memcpy(buffers, host_address(copy.buffers), copy.n_buffers * sizeof(*buffers));
    for (uint32_t i = 0; i < copy.n_buffers; i++)
        buffers[i].pages = host_address(buffers[i].pages);
    copy.buffers = buffers;
    copy.ring = host_address(copy.ring);
    copy.region = host_address(copy.region);
    grid_copy_moves(op->grid, copy);
    free(buffers);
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
        grid_apply(op->grid, op->from, op->arrays);
    else if (op->kind == MOVE)
        run_copy_kernel(op);
    else if (op->kind == CALL)
        op->function(op->to);
    stream->n_run++;
    return KVS_CU_NOT_READY;
}

static kvs_cu_result begin(const char *name, bool needs_context)
{
    size_t used = strlen(fake_cuda.log);

    fake_cuda.n_calls++;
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

/* From here on, the process's mappings last until it and its forked children have all ended. */
kvs_cu_result cuInit(unsigned flags)
{
    static pid_t initialised;

    BEGIN(false);
    if (initialised != getpid())
        keep_memory();
    initialised = getpid();
    return flags ? INVALID_VALUE : fake_cuda.init_result;
}

kvs_cu_result cuGetErrorName(kvs_cu_result result, const char **name)
{
    *name = result == FAULT             ? "CUDA_ERROR_UNKNOWN"
            : result == DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                                        : NULL;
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
    primaries[device]++;
    fake_cuda.n_resources++;
    return 0;
}

kvs_cu_result cuDevicePrimaryCtxRelease_v2(int device)
{
    primaries[device]--;
    fake_cuda.n_resources--;
    return 0;
}

kvs_cu_result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
    BEGIN(false);
    *flags = 0;
    *is_active = primaries[device] > 0;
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
    *function = strcmp(name, "kvs_apply") == 0        ? (kvs_cu_function)&apply_kernel
                : strcmp(name, "kvs_copy_moves") == 0 ? (kvs_cu_function)&copy_kernel
                                                      : NULL;
    return module && *function ? 0 : NOT_FOUND;
}

kvs_cu_result cuModuleUnload(kvs_cu_module module)
{
    return give_back(module);
}

kvs_cu_result cuMemAlloc_v2(kvs_cu_address *address, size_t bytes)
{
    BEGIN(true);
    if (!bytes)
        return INVALID_VALUE;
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
    BEGIN(true);
    *memory = acquire(bytes, 0xff);
    add_pin((struct pin){(uintptr_t)*memory, bytes, 0});
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuMemFreeHost(void *memory)
{
    *find_pin((uintptr_t)memory, 1) = (struct pin){0};
    return give_back(memory);
}

kvs_cu_result cuMemHostRegister_v2(void *start, size_t bytes, unsigned flags)
{
    BEGIN(true);
    if (!bytes || start != host_address(start) ||
        flags != (KVS_CU_MEMHOSTREGISTER_PORTABLE | KVS_CU_MEMHOSTREGISTER_DEVICEMAP))
        return INVALID_VALUE;
    if (find_pin((uintptr_t)start, bytes))
        return ALREADY_REGISTERED;

    bool scatters = fake_cuda.scatters_pins && find_pin((uintptr_t)start - 1, 1);
    add_pin((struct pin){(uintptr_t)start, bytes, scatters ? SCATTERED_BIT : REGISTERED_BIT});
    fake_cuda.n_resources++;
    return 0;
}

/* Like cuMemFree, the real call may wait for the device. */
kvs_cu_result cuMemHostUnregister(void *start)
{
    struct pin *pin = find_pin((uintptr_t)start, 1);

    if (fake_cuda.stalled)
        abort();
    if (!fake_cuda.context_depth)
        return INVALID_CONTEXT;
    if (!pin)
        return NOT_REGISTERED;
    if (!pin->bit || pin->start != (uintptr_t)start)
        return INVALID_VALUE;
    *pin = (struct pin){0};
    fake_cuda.n_resources--;
    return 0;
}

static kvs_cu_result find_device_address(kvs_cu_address *address, uintptr_t memory)
{
    const struct pin *pin = find_pin(memory, 1);

    if (!pin)
        return INVALID_VALUE;
    *address = memory + pin->bit;
    return 0;
}

kvs_cu_result cuMemHostGetDevicePointer_v2(kvs_cu_address *address, void *memory, unsigned flags)
{
    BEGIN(true);
    return flags ? INVALID_VALUE : find_device_address(address, (uintptr_t)memory);
}

kvs_cu_result cuPointerGetAttribute(void *value, unsigned attribute, kvs_cu_address memory)
{
    BEGIN(true);
    if (attribute != KVS_CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        return INVALID_VALUE;
    if (!(memory & DEVICE_BIT))
        return find_device_address(value, memory);
    *(kvs_cu_address *)value = memory;
    return 0;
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
    synchronise_implicitly(&default_stream); /* the copy is on that stream, and blocks */
    while (query(&default_stream, default_stream.n_queued) && !fake_cuda.stalled)
        continue;
    memcpy(to, host_of(from), bytes);
    return 0;
}

/* One side is pinned, and the other is on the device. */
kvs_cu_result cuMemcpyAsync(kvs_cu_address to, kvs_cu_address from, size_t bytes,
                            kvs_cu_stream stream)
{
    BEGIN(true);
    if (!stream || is_pinned(to, bytes) == is_pinned(from, bytes))
        return INVALID_VALUE;
    return queue(stream, (struct op){COPY, host_of(to), host_of(from), .count = bytes});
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
    stream = destination(stream);
    synchronise_implicitly(stream);
    *event = (struct CUevent_st){stream, stream->n_queued};
    return 0;
}

kvs_cu_result cuEventQuery(kvs_cu_event event)
{
    BEGIN(true);
    return event->stream == &graph ? spoil_capture(CAPTURED_EVENT)
                                   : query(event->stream, event->n_ops);
}

kvs_cu_result cuStreamQuery(kvs_cu_stream stream)
{
    BEGIN(true);
    stream = destination(stream);
    return stream == &graph ? spoil_capture(CAPTURE_UNSUPPORTED) : query(stream, stream->n_queued);
}

kvs_cu_result cuStreamIsCapturing(kvs_cu_stream stream, unsigned *state)
{
    BEGIN(true);
    for (size_t i = 0; i < KVS_COUNT(thread_streams); i++)
        if (resolve(stream) == &default_stream && capturing == &thread_streams[i])
            return KVS_CU_STREAM_CAPTURE_IMPLICIT;
    *state = destination(stream) == &graph ? 1U + is_capture_spoilt : 0;
    return 0;
}

kvs_cu_result cuStreamWaitEvent(kvs_cu_stream stream, kvs_cu_event event, unsigned flags)
{
    BEGIN(true);
    if (destination(stream) == &graph && event->stream != &graph && event->n_ops)
        return spoil_capture(CAPTURE_ISOLATION);
    queue(stream, (struct op){WAIT, .other = event->stream, .count = event->n_ops});
    return flags ? INVALID_VALUE : 0;
}

kvs_cu_result cuLaunchKernel(kvs_cu_function function, unsigned grid_x, unsigned grid_y,
                             unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, kvs_cu_stream stream, void **arguments,
                             void **extra)
{
    BEGIN(true);
    if (!function || !grid_x || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1 ||
        shared_bytes || extra)
        return INVALID_VALUE;
    if (function == (kvs_cu_function)&copy_kernel)
        return queue(stream, (struct op){MOVE, .grid = {grid_x, block_x},
                                         .copy = *(struct kvs_copy *)arguments[0]});

    const struct kvs_arrays *arrays = arguments[1];
    return queue(
        stream, (struct op){LAUNCH, .from = host_of(*(kvs_cu_address *)arguments[0]),
                            .grid = {grid_x, block_x},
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
    if (resolve(stream) == &default_stream || mode)
        return INVALID_VALUE;
    capturing = resolve(stream);
    is_capture_spoilt = false;
    graph.n_queued = 0;
    return 0;
}

kvs_cu_result cuStreamEndCapture(kvs_cu_stream stream, cu_graph *captured)
{
    if (resolve(stream) != capturing)
        return INVALID_VALUE;
    capturing = NULL;
    *captured = (cu_graph)&graph;
    return is_capture_spoilt ? CAPTURE_INVALIDATED : 0;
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

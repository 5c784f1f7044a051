/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/fences.h"

#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"

enum kvshm_status kvs_fences_create(struct kvs_fences *fences, const struct kvs_gpu *gpu)
{
    enum kvshm_status status = KVSHM_OK;

    fences->gpu = gpu;
    for (size_t i = 0; !status && i < KVS_COUNT(fences->events); i++)
        status = CU(gpu, EventCreate, &fences->events[i], KVS_CU_EVENT_DISABLE_TIMING);
    return status;
}

void kvs_fences_destroy(struct kvs_fences *fences)
{
    for (size_t i = 0; i < KVS_COUNT(fences->events) && fences->events[i]; i++)
        fences->gpu->driver.EventDestroy(fences->events[i]);
}

static kvs_cu_stream or_legacy(kvs_cu_stream stream)
{
    return stream ? stream : KVS_CU_STREAM_LEGACY;
}

/*
 * A stream that is behind the last upload. No thread can name another's per-thread stream, but the
 * legacy stream waits for all of those.
 */
static kvs_cu_stream last_stream(const struct kvs_fences *fences)
{
    bool is_anothers = fences->stream == KVS_CU_STREAM_PER_THREAD && fences->thread != gettid();

    return is_anothers ? KVS_CU_STREAM_LEGACY : fences->stream;
}

static enum kvshm_status is_capturing(const struct kvs_gpu *gpu, kvs_cu_stream stream, bool *is)
{
    unsigned state = 0;
    kvs_cu_result result = gpu->driver.StreamIsCapturing(stream, &state);

    /* That is the legacy stream's answer while a stream that it waits for is being captured. */
    *is = result == KVS_CU_STREAM_CAPTURE_IMPLICIT || state != 0;
    return *is ? KVSHM_OK : kvs_cuda_check(&gpu->driver, "cuStreamIsCapturing", result);
}

/*
 * A captured upload would not run now, and each replay would send a staging buffer that is another
 * step's by then. A captured fence cannot be queried. Asking leaves the capture intact.
 */
static enum kvshm_status refuse_capture(const struct kvs_gpu *gpu, kvs_cu_stream stream)
{
    bool captures;
    enum kvshm_status status = is_capturing(gpu, stream, &captures);

    if (captures)
        return KVS_FAIL(KVSHM_INVALID, "its stream is being captured into a CUDA graph: upload "
                                       "before the capture, and finish the step after it");
    return status;
}

static kvs_cu_event last_fence(const struct kvs_fences *fences)
{
    return fences->events[fences->ring_entry];
}

/* Move the last fence behind all that its step has queued so far. */
static enum kvshm_status record(const struct kvs_fences *fences)
{
    if (!fences->is_open)
        return KVSHM_OK;

    kvs_cu_stream stream = last_stream(fences);
    enum kvshm_status status = refuse_capture(fences->gpu, stream);
    return status ? status : CU(fences->gpu, EventRecord, last_fence(fences), stream);
}

static enum kvshm_status close_step(struct kvs_fences *fences)
{
    enum kvshm_status status = record(fences);

    if (!status)
        fences->is_open = false;
    return status;
}

enum kvshm_status kvs_fences_begin(struct kvs_fences *fences, uint32_t ring_entry,
                                   kvs_cu_stream stream)
{
    stream = or_legacy(stream);

    bool is_same = stream == last_stream(fences);
    enum kvshm_status status = refuse_capture(fences->gpu, stream);
    if (!status)
        status = close_step(fences);
    /* The previous step's kernels read the table that this upload is about to edit. */
    if (!status && !is_same)
        status = CU(fences->gpu, StreamWaitEvent, stream, last_fence(fences), 0);
    /*
     * This fails for a stream of another context, which must be refused now: its fence could never
     * be recorded, and every later upload would fail.
     */
    if (!status && !is_same)
        status = CU(fences->gpu, EventRecord, fences->events[ring_entry], stream);
    if (status)
        return status;

    fences->ring_entry = ring_entry;
    fences->is_open = true;
    fences->stream = stream;
    if (stream == KVS_CU_STREAM_PER_THREAD && !is_same)
        fences->thread = gettid();
    return KVSHM_OK;
}

static enum kvshm_status query(const struct kvs_gpu *gpu, kvs_cu_event event)
{
    return kvs_gpu_check_query(gpu, "cuEventQuery", gpu->driver.EventQuery(event));
}

enum kvshm_status kvs_fences_poll(struct kvs_fences *fences, uint32_t ring_entry)
{
    enum kvshm_status status = ring_entry == fences->ring_entry ? close_step(fences) : KVSHM_OK;

    return status ? status : query(fences->gpu, fences->events[ring_entry]);
}

enum kvshm_status kvs_fences_poll_last(const struct kvs_fences *fences)
{
    const struct kvs_gpu *gpu = fences->gpu;

    if (!fences->is_open)
        return query(gpu, last_fence(fences));

    kvs_cu_stream stream = last_stream(fences);
    enum kvshm_status status = refuse_capture(gpu, stream);
    return status ? status
                  : kvs_gpu_check_query(gpu, "cuStreamQuery", gpu->driver.StreamQuery(stream));
}

enum kvshm_status kvs_fences_join(const struct kvs_fences *fences, kvs_cu_stream stream)
{
    stream = or_legacy(stream);
    if (stream == last_stream(fences))
        return KVSHM_OK;

    /*
     * A graph cannot wait for work outside it, and whoever launches it orders it behind an upload.
     * Some importers name no stream, so a capture of the upload's own stream counts too.
     */
    bool captures;
    enum kvshm_status status = is_capturing(fences->gpu, stream, &captures);
    if (!status && !captures && fences->is_open)
        status = is_capturing(fences->gpu, last_stream(fences), &captures);
    if (status || captures || (status = record(fences)))
        return status;
    return CU(fences->gpu, StreamWaitEvent, stream, last_fence(fences), 0);
}

bool kvs_fences_may_be_busy(const struct kvs_fences *fences)
{
    return fences->is_open || (fences->stream && fences->gpu->driver.EventQuery(
                                                     last_fence(fences)) == KVS_CU_NOT_READY);
}

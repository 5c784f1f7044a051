/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/nccl/sum.h"

#include "src/base/clock.h"

enum {
    DRAIN_MS = 100
};

enum kvshm_status kvs_sum_open(struct kvs_sum *sum, const struct kvs_gpu *gpu)
{
    enum kvshm_status status = KVSHM_OK;

    sum->gpu = gpu;
    if (!sum->stream)
        status = CU(gpu, StreamCreate, &sum->stream, KVS_CU_STREAM_NON_BLOCKING);
    if (!status && !sum->device_word)
        status = CU(gpu, MemAlloc, &sum->device_word, sizeof(uint64_t));
    if (!status && !sum->host_words)
        status = CU(gpu, MemHostAlloc, (void **)&sum->host_words, 2 * sizeof(uint64_t), 0);
    return status;
}

/* The copies of an aborted sum may still be queued. */
static bool stream_drains(const struct kvs_sum *sum)
{
    for (int i = 0; i < DRAIN_MS; i++, kvs_sleep_ns(KVS_MS))
        if (sum->gpu->driver.StreamQuery(sum->stream) != KVS_CU_NOT_READY)
            return true;
    return false;
}

void kvs_sum_close(struct kvs_sum *sum, bool device_is_idle)
{
    if (!sum->stream)
        return;
    if (device_is_idle && stream_drains(sum)) {
        if (sum->device_word)
            sum->gpu->driver.MemFree(sum->device_word);
        if (sum->host_words)
            sum->gpu->driver.MemFreeHost(sum->host_words);
    }
    sum->gpu->driver.StreamDestroy(sum->stream);
}

enum kvshm_status kvs_sum_start(struct kvs_sum *sum, const struct kvs_nccl *nccl,
                                kvs_nccl_comm comm, uint64_t value)
{
    void *word = kvs_gpu_pointer(sum->device_word);

    sum->host_words[0] = value;
    sum->is_fetching = false;

    enum kvshm_status status = CU(sum->gpu, MemcpyHtoDAsync, sum->device_word, sum->host_words,
                                  sizeof(value), sum->stream);
    if (!status)
        status = kvs_nccl_check(
            nccl, "ncclAllReduce",
            nccl->AllReduce(word, word, 1, KVS_NCCL_UINT64, KVS_NCCL_SUM, comm, sum->stream));
    return status == KVSHM_WAIT ? KVSHM_OK : status;
}

/* While NCCL's call is in progress its kernel is not queued, so the result's copy must wait. */
enum kvshm_status kvs_sum_poll(struct kvs_sum *sum, const struct kvs_nccl *nccl, kvs_nccl_comm comm,
                               uint64_t *result)
{
    enum kvshm_status status = kvs_nccl_poll(nccl, comm);

    if (!status && !sum->is_fetching) {
        status = CU(sum->gpu, MemcpyAsync, (uintptr_t)&sum->host_words[1], sum->device_word,
                    sizeof(*result), sum->stream);
        sum->is_fetching = true;
    }
    if (!status && !(status = kvs_gpu_poll_stream(sum->gpu, sum->stream)))
        *result = sum->host_words[1];
    return status;
}

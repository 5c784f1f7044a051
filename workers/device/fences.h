/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The order of a rank's steps on the caller's CUDA streams.
 *
 * A step's "fence" is a CUDA event behind all its work. It is recorded as late as possible, when
 * the next step is uploaded or this one is finished, since by then the caller has queued its
 * kernels. Each upload is queued behind the last fence, so that one is behind all earlier steps
 * too. Once it is recorded, the step's stream is not used again, and the caller may destroy it.
 *
 * Call all of these with the GPU's context current. None of them waits.
 */
#ifndef KVS_WORKERS_DEVICE_FENCES_H
#define KVS_WORKERS_DEVICE_FENCES_H

#include <sys/types.h>

#include <kvshm/types.h>

#include "workers/device/gpu.h"

struct kvs_fences {
    const struct kvs_gpu *gpu;
    kvs_cu_event events[KVSHM_MAX_IN_FLIGHT]; /* for each entry of the step ring */

    /* The last upload. */
    uint32_t ring_entry;
    bool is_open;         /* its fence is not recorded yet */
    kvs_cu_stream stream; /* NULL before the first upload; the default stream is the legacy one */
    pid_t thread;         /* whose stream that is, if it is KVS_CU_STREAM_PER_THREAD */
};

/* *fences is all zeros. Call kvs_fences_destroy() even after a failure. */
enum kvshm_status kvs_fences_create(struct kvs_fences *fences, const struct kvs_gpu *gpu);
void kvs_fences_destroy(struct kvs_fences *fences);

/*
 * Begin an upload: what is queued on `stream` from now on runs behind the previous step's work,
 * and belongs to this ring entry. KVSHM_INVALID: either stream is being captured into a graph.
 */
enum kvshm_status kvs_fences_begin(struct kvs_fences *fences, uint32_t ring_entry,
                                   kvs_cu_stream stream);

/* Close that ring entry's step to further work. KVSHM_WAIT, without a message, while it runs. */
enum kvshm_status kvs_fences_poll(struct kvs_fences *fences, uint32_t ring_entry);

/* Likewise for the last upload and what is queued behind it, but the step stays open. */
enum kvshm_status kvs_fences_poll_last(const struct kvs_fences *fences);

/* Make another stream wait for the last upload. */
enum kvshm_status kvs_fences_join(const struct kvs_fences *fences, kvs_cu_stream stream);

/* Whether any step may still be running. It does not change the error message. */
bool kvs_fences_may_be_busy(const struct kvs_fences *fences);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An all-reduce of one 64-bit number, on a stream of its own. It checks each new communicator, and
 * serves kvshm_worker_sum(). Call everything here with the GPU's context current.
 */
#ifndef KVS_WORKERS_NCCL_SUM_H
#define KVS_WORKERS_NCCL_SUM_H

#include "workers/nccl/library.h"

struct kvs_sum {
    const struct kvs_gpu *gpu;
    kvs_cu_stream stream;
    kvs_cu_address device_word;
    uint64_t *host_words; /* pinned: the input, then the result */
    bool is_fetching;     /* the copy of the result to the host is queued */
};

/* *sum starts as all zeros. May be repeated, and needs kvs_sum_close() after a failure too. */
enum kvshm_status kvs_sum_open(struct kvs_sum *sum, const struct kvs_gpu *gpu);

/*
 * Freeing memory waits for the whole device. So unless the caller knows that its `device_is_idle`,
 * and our own stream drains within 100 ms, the memory is left to the process's exit.
 */
void kvs_sum_close(struct kvs_sum *sum, bool device_is_idle);

enum kvshm_status kvs_sum_start(struct kvs_sum *sum, const struct kvs_nccl *nccl,
                                kvs_nccl_comm comm, uint64_t value);

/* KVSHM_WAIT, without a message, until *result is set. */
enum kvshm_status kvs_sum_poll(struct kvs_sum *sum, const struct kvs_nccl *nccl, kvs_nccl_comm comm,
                               uint64_t *result);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's private state, shared by the files of this folder. */
#ifndef KVS_WORKERS_WORKER_H
#define KVS_WORKERS_WORKER_H

#include "shm/segment.h"
#include "src/base/error.h"
#include "workers/backend.h"
#include "workers/transfers.h"

struct kvshm_worker {
    uint64_t taken;    /* the newest step handed to the caller */
    uint64_t done;     /* the newest one finished */
    uint64_t uploaded; /* the one that the device's tables are at; zero if they are at none */
    uint64_t failed;   /* the newest one whose failure the leader was told of */
    struct kvs_rank *own;
    uint64_t spin_ns;
    uint32_t capacity; /* as reported, or zero */
    bool has_pool;

    const struct kvs_backend *backend;
    void *device;
    struct kvs_device_sizes sizes;
    struct kvs_arrays arrays;
    struct kvs_packer packer;

    struct {
        uint64_t tail;
        char *buffer;
        size_t buffer_bytes;
        uint32_t received_bytes; /* of the message that is coming in */
        bool owes_reply;
        uint64_t n_replies;
        struct kvshm_message message;
    } mail;

    struct kvshm_worker_info info;
    struct kvshm_step steps[KVSHM_MAX_IN_FLIGHT];
    struct kvshm_view views[KVSHM_MAX_GROUPS];
    struct kvs_segment segment;
    struct kvs_transfers transfers;
};

/* What a rank can wait for. It may wait for several. */
enum {
    KVS_NEWS_POOL = 1,
    KVS_NEWS_STEP = 2,
    KVS_NEWS_MESSAGE = 4,
    KVS_NEWS_DOOM = 8 /* the leader is discarding a step that we are in */
};

/* Which of `wanted` are there now. */
unsigned kvs_worker_news(const struct kvshm_worker *worker, unsigned wanted);

/* Wait for any of `wanted`. KVSHM_CLOSED if the group closed without one. */
enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns);

/* KVSHM_PEER_DEAD unless the leader lives or has closed the group. */
enum kvshm_status kvs_worker_check_leader(const struct kvshm_worker *worker);

/* Say who and where we are, in front of the message. Passes KVSHM_OK through. */
enum kvshm_status kvs_worker_explain(const struct kvshm_worker *worker, enum kvshm_status status);

void kvs_worker_set_phase(struct kvshm_worker *worker, enum kvs_phase phase);

/* KVSHM_TOO_LARGE or KVSHM_INVALID unless the caller's reply can be sent. */
enum kvshm_status kvs_worker_check_reply(const struct kvshm_worker *worker, const void *data,
                                         size_t bytes);

/* Fill a reply slot. The caller then moves the counter that announces it. */
struct kvs_reply *kvs_worker_write_reply(struct kvshm_worker *worker, uint32_t slot,
                                         const void *data, size_t bytes);

/* kvshm_worker_wait_pool(), without the explanation. */
enum kvshm_status kvs_worker_join_pool(struct kvshm_worker *worker, uint64_t deadline_ns);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank. The engine runs this loop, and the files of this folder implement its calls:
 *
 *   kvshm_worker_attach                       attach.c
 *   kvshm_worker_wait_pool                    start_up.c
 *   for each step:
 *       kvshm_worker_next                     step.c
 *       kvshm_worker_upload                   upload.c
 *       (the engine queues its kernels)
 *       kvshm_worker_done                     step.c
 *   as needed: messages, KV transfers, NCCL   message.c, transfer.c, collective.c
 *   in an event loop                          poll.c
 *
 * The work is done by parts that each own their state and never see a struct kvshm_worker:
 *
 *   link/     the protocols with the leader, over shared memory
 *   device/   the arrays on the device, and copies to and from the store
 *   host_memory.h   the store's memory, as this rank has it mapped
 *   nccl/     the communicator; it uses device/
 *
 * This folder calls the parts in the right order, and does the waiting (leader_wait.c and
 * device_wait.c). A rank has no thread of its own, so a wait must also keep the communicator going,
 * and a wait for the leader must join any recovery (rejoin.c).
 */
#ifndef KVS_WORKERS_WORKER_H
#define KVS_WORKERS_WORKER_H

#include "shm/alarm.h"
#include "src/base/error.h"
#include "workers/device/offload.h"
#include "workers/device/views.h"
#include "workers/host_memory.h"
#include "workers/link/inbox.h"
#include "workers/link/membership.h"
#include "workers/link/reporter.h"
#include "workers/link/step_reader.h"
#include "workers/nccl/comm.h"

struct kvshm_worker {
    struct kvshm_worker_info info;
    uint64_t spin_ns; /* how long a wait spins before it sleeps */
    bool awaits_comm; /* leader_wait.c: steps are held back until the communicator is ready */
    uint64_t offloaded_step; /* transfer.c: the newest step whose store copies are queued */
    struct {
        bool is_pending;
        uint32_t ring_entry;
        uint32_t n_entries;
        struct kvshm_entry entry;
        void *stream;
    } inert; /* upload.c: an inert batch whose staging buffer the device may still be reading */

    struct kvs_step_reader steps;
    struct kvs_inbox inbox;
    struct kvs_membership membership;
    struct kvs_link link;
    struct kvs_reporter reporter;

    struct kvs_device device;
    struct kvs_views views;
    struct kvs_offload offload;
    struct kvs_host_memory host_memory;

    struct kvs_comm comm;
    struct kvs_alarm alarm; /* closed, unless the engine polls */
};

static inline const struct kvs_step_cursor *kvs_worker_cursor(const struct kvshm_worker *worker)
{
    return &worker->steps.cursor;
}

/* Whether a step has been taken and not finished. */
static inline bool kvs_worker_is_in_step(const struct kvshm_worker *worker)
{
    return kvs_cursor_is_in_step(kvs_worker_cursor(worker));
}

/*
 * Return `status`. If it is a failure, first put the rank's context in front of the message:
 * rank 1 of group "chat" (step 7, running): ...
 */
static inline enum kvshm_status kvs_worker_explain(const struct kvshm_worker *worker,
                                                   enum kvshm_status status)
{
    if (status)
        kvs_set_error("rank %u of group \"%s\" (step %" PRIu64 ", %s): %s", worker->info.rank,
                      worker->info.name, kvs_worker_cursor(worker)->taken,
                      kvs_link_activity(&worker->link).name, kvshm_last_error());
    return status;
}

#endif

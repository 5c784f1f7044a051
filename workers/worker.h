/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's private state, shared by the files of this folder. */
#ifndef KVS_WORKERS_WORKER_H
#define KVS_WORKERS_WORKER_H

#include "shm/recovery.h"
#include "shm/segment_rank.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "workers/device/backend.h"
#include "workers/nccl/comm.h"
#include "workers/link/reporter.h"

/* The back end's device is closed by the last to let go of it. */
struct kvshm_arrays {
    _Atomic uint64_t n_holds;
    const struct kvs_backend *backend;
    void *device;
};

struct kvshm_worker {
    uint64_t taken;    /* the newest step handed to the caller */
    uint64_t done;     /* the newest one finished */
    uint64_t uploaded; /* the one that the device's tables are at; zero if they are at none */
    uint64_t failed;   /* the newest one whose failure the leader was told of */
    struct kvs_rank *own;
    uint64_t spin_ns;
    uint32_t capacity; /* as reported, or zero */
    bool has_pool;
    uint32_t model_id_bytes; /* of its statement, which is in `model` */

    /* See shm/recovery.h. */
    uint32_t recovery_generation; /* the last odd one that it has joined */
    uint32_t leader_restarts;     /* as of then */
    bool is_newcomer;             /* it replaces another process, and has not been admitted yet */
    bool is_fresh;                /* it has taken no step since it joined */
    struct kvshm_row_event *rows; /* how to release each row; KVSHM_NO_ROW unless it is started */
    struct kvshm_row_event *abandoned; /* those that a fresh step releases */

    const struct kvs_backend *backend;
    void *device;
    struct kvshm_arrays *held; /* NULL until someone asks for a hold */
    struct kvs_device_sizes sizes;
    struct kvs_arrays arrays;
    struct kvs_packer packer;
    struct kvs_batch_tables batch_tables;
    bool has_inert; /* such a batch may still be on its way from inert_ring_entry */
    uint32_t inert_ring_entry;
    void *cuda_context; /* as given */
    uint32_t local_rank;
    struct kvs_placer placer;
    struct kvs_comm comm;
    bool awaits_comm; /* and so sees no step */

    struct {
        uint64_t tail;
        char *buffer;
        size_t buffer_bytes;
        uint32_t received_bytes; /* of the message that is coming in */
        bool owes_reply;
        bool is_cut_short;  /* a recovery has dropped the message that was coming in */
        bool reply_is_void; /* the question is from before a recovery */
        uint64_t n_replies;
        struct kvshm_message message;
    } mail;

    struct kvs_model model;
    struct kvshm_worker_info info;
    struct kvshm_step steps[KVSHM_MAX_IN_FLIGHT];
    struct kvshm_view views[KVSHM_MAX_GROUPS];
    struct kvshm_tables tables[KVSHM_MAX_GROUPS];
    struct kvs_segment segment;
    struct kvs_transfers transfers;
};

/* What a rank can wait for. It may wait for several. */
enum {
    KVS_NEWS_POOL = 1,
    KVS_NEWS_STEP = 2,
    KVS_NEWS_MESSAGE = 4,
    KVS_NEWS_ABORT = 8,    /* the message that we wait for will not come */
    KVS_NEWS_RECOVERY = 16 /* there is one that we can join; every wait sees to that */
};

/* Which of `wanted` are there now. */
unsigned kvs_worker_news(const struct kvshm_worker *worker, unsigned wanted);

/* Wait for any of `wanted`. KVSHM_CLOSED if the group closed without one. */
enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns);

/* KVSHM_PEER_DEAD unless the leader lives, has closed the group, or may yet be replaced. */
enum kvshm_status kvs_worker_check_leader(struct kvshm_worker *worker);

/* Say who and where we are, in front of the message. Passes KVSHM_OK through. */
enum kvshm_status kvs_worker_explain(const struct kvshm_worker *worker, enum kvshm_status status);

/* Either counts as progress, but the second only while this rank owes something: shm/stall.h. */
void kvs_worker_set_phase(struct kvshm_worker *worker, enum kvs_phase phase);
void kvs_worker_note_mail(struct kvshm_worker *worker);

/* Show a wait for a message in mid-step, or its end. Neither is progress. */
void kvs_worker_set_listening(struct kvshm_worker *worker, bool is_listening);

/* KVSHM_TOO_LARGE or KVSHM_INVALID unless the caller's reply can be sent. */
enum kvshm_status kvs_worker_check_reply(const struct kvshm_worker *worker, const void *data,
                                         size_t bytes);

/* Fill a reply slot. The caller then moves the counter that announces it. */
struct kvs_reply *kvs_worker_write_reply(struct kvshm_worker *worker, uint32_t ring_entry,
                                         const void *data, size_t bytes);

/* kvshm_worker_wait_pool(), without the explanation. */
enum kvshm_status kvs_worker_join_pool(struct kvshm_worker *worker, uint64_t deadline_ns);

/* upload.c: allocate the device's arrays for the pool. May be repeated after a failure. */
enum kvshm_status kvs_upload_allocate(struct kvshm_worker *worker);

/* vigil.c */

struct kvs_device_wait {
    uint64_t start_ns;
    uint64_t probed_ns; /* the time waited when the peers were last seen alive */
    uint32_t timeout_ms;
};

struct kvs_device_wait kvs_device_wait_begin(uint32_t timeout_ms);

/* Let a little time pass, and watch the peers. Any status but KVSHM_OK ends the wait. */
enum kvshm_status kvs_device_wait_pause(struct kvshm_worker *worker,
                                        struct kvs_device_wait *device_wait);

/* Wait for a slot's work. With needs_result, not if the oldest step has lost its communicator. */
enum kvshm_status kvs_device_wait_step(struct kvshm_worker *worker, uint32_t ring_entry,
                                       uint32_t timeout_ms, bool needs_result);

/* rejoin.c */

/* Take the place of a process that was this rank before, if there was one. */
void kvs_rejoin_replace(struct kvshm_worker *worker);

bool kvs_rejoin_is_due(const struct kvshm_worker *worker);

/* Join an era if that is due, and notice our admission. */
void kvs_rejoin(struct kvshm_worker *worker);

/* Follow the rows of a step that has just been taken. A fresh one is made to release them all. */
void kvs_rejoin_track_rows(struct kvshm_worker *worker, struct kvshm_step *step);

#endif

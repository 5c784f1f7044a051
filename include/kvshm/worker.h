/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank: it takes each step, uploads the step's tables, and says when it is done.
 * A handle may move between threads, one user at a time. It does not survive into a forked child.
 */
#ifndef KVSHM_WORKER_H
#define KVSHM_WORKER_H

#include <kvshm/kernel.h>
#include <kvshm/transfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Joining a group: kvshm_worker_attach(3) ---- */

#define KVSHM_RANK_FROM_ENV (-1)

struct kvshm_worker_opts {
    uint32_t size;
    uint32_t spin_us;   /* before a wait sleeps; default 50, or none if CPUs are few */
    const char *device; /* "host", the default; "cuda"; or "auto": cuda if there is a GPU */
    /* A CUcontext. Default: the current one, or else the primary one of GPU local rank % count. */
    void *cuda_context;
    const struct kvshm_tables_opts *tables; /* default: only the views */
    const char *numa; /* "auto", "off", "strict" or "node=N": see kvshm(7); default $KVSHM_NUMA */
    const char *model_id; /* as for kvshm_worker_set_model(); default: it runs any group's steps */
};

/*
 * Wait for a group to exist and become one of its ranks. A NULL name and KVSHM_RANK_FROM_ENV mean
 * those that kvshm run, torchrun, mpirun or srun implies. opts may be NULL. KVSHM_BUSY: the rank is
 * taken, or was, in a group without recovery_ms. KVSHM_INVALID: the group has another model.
 */
enum kvshm_status kvshm_worker_attach(const char *name, int rank,
                                      const struct kvshm_worker_opts *opts, uint32_t timeout_ms,
                                      struct kvshm_worker **worker);

/* Leave the group, and free the views unless the device may still use them. Accepts NULL. */
void kvshm_worker_detach(struct kvshm_worker *worker);

struct kvshm_worker_info {
    const char *name;
    const char *device; /* "host" or "cuda" */
    uint32_t rank;
    uint32_t n_ranks;
    uint64_t upload_bytes; /* sent to the device so far */
    const char *warning;   /* why it is not placed as it should be, or "" */
    int32_t gpu;           /* its ordinal in this process, or -1 with the host back end */
};

const struct kvshm_worker_info *kvshm_worker_get(const struct kvshm_worker *worker);

/*
 * State which model this rank has loaded, at any time. From then on kvshm_worker_next() refuses a
 * step that was published under another model_id.
 */
enum kvshm_status kvshm_worker_set_model(struct kvshm_worker *worker, const char *model_id);

/*
 * Tell the leader, once, how many blocks this rank has room for, the null block included. A rank
 * that waits for the pool or for a step without having reported has no limit.
 */
enum kvshm_status kvshm_worker_report(struct kvshm_worker *worker, uint32_t capacity_blocks);

/*
 * Say that this rank is about something long, such as "warm-up", so that the group has not stalled
 * before limit_ms have passed. It lasts until the rank finishes a step, or declares NULL.
 */
enum kvshm_status kvshm_worker_declare(struct kvshm_worker *worker, const char *phase,
                                       uint32_t limit_ms);

/*
 * Wait for the pool, map its tables and allocate the device's arrays. pool may be NULL.
 * KVSHM_NEVER_FITS: the pool is larger than this rank reported.
 * KVSHM_MESSAGE: there is no pool yet, but there is a message.
 */
enum kvshm_status kvshm_worker_wait_pool(struct kvshm_worker *worker, uint32_t timeout_ms,
                                         const struct kvshm_pool_info **pool);

/* One group's arrays on the device. The addresses are fixed; each upload sets the contents. */
struct kvshm_view {
    const int32_t *table;     /* [max_seqs][row_width] ids of kernel blocks; null where unused */
    const int64_t *positions; /* for each token of the step, in batch order */
    /*
     * Likewise, where its data goes, or KVSHM_NO_SLOT: id * block_tokens + offset for its KV, or
     * the id of the block that takes the state after it. With states a rank has two more duties:
     * to read each where its last step left it, and to store the one at a block boundary that
     * accepted drafts reach. See kvshm_worker_next(3).
     */
    const int64_t *slots;
    const struct kvshm_copy *copies; /* the step's two lists, which are the same in every view */
    const int32_t *clears;
    uint32_t row_width;
    uint32_t block_tokens; /* of a kernel block, on this rank */
    uint32_t split;        /* kernel blocks in each block of the pool */
    uint32_t n_blocks;     /* the pool's, or a compact group's own */
    uint32_t content;      /* enum kvshm_content */
    uint32_t cp_ranks;     /* this rank has position p if p / cp_interleave % cp_ranks is cp_rank */
    uint32_t cp_rank;
    uint32_t cp_interleave;
};

enum kvshm_status kvshm_worker_view(const struct kvshm_worker *worker, uint32_t group,
                                    const struct kvshm_view **view);

/* For bindings: the views and tables stay allocated, detached or not, until this is released. */
struct kvshm_arrays;

enum kvshm_status kvshm_arrays_hold(struct kvshm_worker *worker, struct kvshm_arrays **arrays);

/* From any thread. Accepts NULL. */
void kvshm_arrays_release(struct kvshm_arrays *arrays);

/* ---- Steps: kvshm_worker_next(3) ---- */

struct kvshm_row_event {
    uint64_t request_id;
    uint32_t row;
    uint32_t computed_tokens; /* what the row holds as it starts, or as it is released */
    uint32_t parent_row;     /* whose blocks it starts with, as of the last step; or KVSHM_NO_ROW */
    uint32_t encoder_tokens; /* to write in cross-attention groups, unless it has a parent_row */
};

/* Everything here is read-only, and valid until this rank is done with the step. */
struct kvshm_step {
    uint64_t number;
    const struct kvshm_entry *entries;
    const struct kvshm_row_event *released; /* handle these first: a row can be in both lists */
    const struct kvshm_row_event *started;
    const int32_t *const *tables; /* each group's whole table, unsplit, in host memory */
    const void *payload;          /* aligned to 64 bytes */
    size_t payload_bytes;
    const struct kvshm_copy *copies;
    const int32_t *clears; /* blocks of the pool to fill with zeros before the step runs */
    const struct kvshm_transfer *transfers;
    const struct kvshm_move *moves;
    uint32_t n_entries;
    uint32_t n_tokens;
    uint32_t n_released;
    uint32_t n_started;
    uint32_t n_copies;
    uint32_t n_clears;
    uint32_t n_transfers;
    uint32_t n_moves;
    uint32_t is_fresh;         /* the first after a restart: `released` has every started row */
    uint32_t max_query_tokens; /* the most n_tokens of any entry */
    uint32_t max_key_tokens;   /* and the most that any has after the step */
};

/*
 * Wait for the next step, which may be taken before the last one is done.
 * KVSHM_MESSAGE: a message was sent before it. KVSHM_CLOSED: there will be no more.
 * KVSHM_INVALID: it is for another model than this rank has stated, and stays the next.
 */
enum kvshm_status kvshm_worker_next(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_step **step);

/*
 * Bring the views up to the step taken last, on a CUstream (ignored by the host back end).
 * Queue all of the previous step's kernels first. If the previous step was not uploaded, the
 * whole table is sent.
 */
enum kvshm_status kvshm_worker_upload(struct kvshm_worker *worker, void *stream);

/*
 * Finish the oldest unfinished step: wait for the work queued behind its upload on that stream,
 * then copy the reply and tell the leader. A step that was not uploaded has no stream, and is done
 * on your word. KVSHM_TOO_LARGE: the reply is over reply_bytes.
 */
enum kvshm_status kvshm_worker_done(struct kvshm_worker *worker, const void *reply,
                                    size_t reply_bytes, uint32_t timeout_ms);

/*
 * The same, but the step has failed. The leader gets that, and the first 255 bytes of text, even if
 * the wait for the device then times out; repeat the call until it succeeds.
 */
enum kvshm_status kvshm_worker_fail(struct kvshm_worker *worker, const char *text,
                                    uint32_t timeout_ms);

/* Copy part of a view to host memory, behind the last upload. For checks, not for speed. */
enum kvshm_status kvshm_worker_download(struct kvshm_worker *worker, void *to, const void *from,
                                        size_t bytes, uint32_t timeout_ms);

/* ---- Messages: kvshm_message_send(3) ---- */

struct kvshm_message {
    const void *data; /* aligned as by malloc */
    size_t bytes;
    uint32_t wants_reply;
};

/*
 * Wait for the next message, even if steps were published before it. It is valid until the next
 * call of this function. The pieces received before a KVSHM_TIMED_OUT are kept.
 * KVSHM_STEP_FAILED: none will come, for this rank's step is being discarded or the sender died.
 */
enum kvshm_status kvshm_worker_recv(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_message **message);

/* Answer the last message that wanted a reply. KVSHM_TOO_LARGE: it is over reply_bytes. */
enum kvshm_status kvshm_worker_reply(struct kvshm_worker *worker, const void *data, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif

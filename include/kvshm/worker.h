/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank takes each step, uploads the step's tables, and tells the leader when it is done.
 * Use a handle from one thread at a time, and never in a forked child.
 */
#ifndef KVSHM_WORKER_H
#define KVSHM_WORKER_H

#include <kvshm/kernel.h>
#include <kvshm/transfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Joining a worker group: kvshm_worker_attach(3) ---- */

#define KVSHM_RANK_FROM_ENV (-1)

struct kvshm_worker_opts {
    uint32_t size;
    uint32_t spin_us;   /* how long a wait spins; default 50, or 0 with few CPUs */
    const char *device; /* "host", the default; "cuda"; or "auto": cuda if there is a GPU */
    /*
     * A CUcontext. Default: the current one, or else the primary context of the GPU whose ordinal
     * is the local rank modulo the number of GPUs.
     */
    void *cuda_context;
    const struct kvshm_tables_opts *tables; /* for kvshm_worker_tables(); default: none */
    const char *numa; /* "auto", "off", "strict" or "node=N": see kvshm(7); default $KVSHM_NUMA */
    const char *model_id; /* as for kvshm_worker_set_model(); default: any model */
};

/*
 * Wait for a worker group to exist, and become one of its ranks. A NULL name and
 * KVSHM_RANK_FROM_ENV are taken from the variables of kvshm run, torchrun, mpirun or srun. opts may
 * be NULL.
 * KVSHM_BUSY: another process is this rank; or one was, and the group has no recovery_ms.
 * KVSHM_INVALID: the group has another model.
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
    const char *warning;   /* why its NUMA placement failed, or "" */
    int32_t gpu;           /* its ordinal in this process, or -1 with the host back end */
    uint32_t stage;        /* its pipeline stage; the last one samples and replies */
    uint32_t n_stages;
    uint32_t stage_rank; /* its number among the ranks of its stage, and in their communicator */
    uint32_t stage_ranks;
};

const struct kvshm_worker_info *kvshm_worker_get(const struct kvshm_worker *worker);

/*
 * State which model this rank has loaded, at any time. From then on kvshm_worker_next() refuses a
 * step that was published under another model_id.
 */
enum kvshm_status kvshm_worker_set_model(struct kvshm_worker *worker, const char *model_id);

/*
 * Tell the leader, once, how many blocks this rank has room for, the null block included. A rank
 * that waits for the pool or for a step without this call accepts a pool of any size.
 */
enum kvshm_status kvshm_worker_report(struct kvshm_worker *worker, uint32_t capacity_blocks);

/*
 * Declare a long phase, such as "warm-up", so that the group does not count as stalled for the next
 * limit_ms. The phase ends when the rank finishes a step, or declares NULL.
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

/* One cache group's arrays on the device. The addresses are fixed; each upload fills them. */
struct kvshm_view {
    const int32_t *table;     /* [max_seqs][row_width] ids of kernel blocks; null where unused */
    const int64_t *positions; /* for each token of the step, in batch order */
    /*
     * For each token, in the same order: where to store its KV, which is block id * block_tokens +
     * offset, or KVSHM_NO_SLOT. In a Mamba group it is the id of the block that takes the state
     * after that token. kvshm_worker_next(3) says where to read a state, and when drafts require
     * one more to be stored. In a compressed group only the last token of each run has a slot, and
     * in a circular one only an entry's last block_tokens tokens have. Read a circular buffer
     * before you write to it.
     */
    const int64_t *slots;
    const struct kvshm_copy *copies; /* this and `clears` are the step's, in every view */
    const int32_t *clears;
    uint32_t row_width;
    uint32_t block_tokens; /* the slots of a kernel block, on this rank */
    uint32_t split;        /* kernel blocks in each block of the pool */
    uint32_t n_blocks;     /* ids in the pool, or in a KVSHM_GROUP_COMPACT group */
    uint32_t content;      /* enum kvshm_content */
    uint32_t cp_ranks;     /* this rank has position p if p / cp_interleave % cp_ranks is cp_rank */
    uint32_t cp_rank;
    uint32_t cp_interleave;
    uint32_t tokens_per_slot; /* 1, except in a compressed group */
};

/* KVSHM_INVALID: there is no such cache group, or this rank's stage has no layers in it. */
enum kvshm_status kvshm_worker_view(const struct kvshm_worker *worker, uint32_t group,
                                    const struct kvshm_view **view);

/* For language bindings: keeps the views and tables allocated, even after detaching. */
struct kvshm_arrays;

enum kvshm_status kvshm_arrays_hold(struct kvshm_worker *worker, struct kvshm_arrays **arrays);

/*
 * Make a CUstream wait for the last upload, as DLPack asks of a producer. It does not block. Until
 * the rank detaches, this counts as a use of its handle.
 */
enum kvshm_status kvshm_arrays_wait(struct kvshm_arrays *arrays, void *stream);

/* From any thread. Accepts NULL. */
void kvshm_arrays_release(struct kvshm_arrays *arrays);

/* ---- Steps: kvshm_worker_next(3) ---- */

struct kvshm_row_event {
    uint64_t request_id;
    uint32_t row;
    uint32_t computed_tokens; /* its tokens with KV when it starts, or is released */
    /* For a fork: the row that its parent had in the previous step. Otherwise KVSHM_NO_ROW. */
    uint32_t parent_row;
    uint32_t encoder_tokens; /* encoder KV to write, unless the row has a parent_row */
};

struct kvshm_data {
    const void *data; /* aligned to 16 bytes */
    size_t bytes;
};

/* Everything here is read-only, and valid until this rank is done with the step. */
struct kvshm_step {
    uint64_t number;
    const struct kvshm_entry *entries;
    const struct kvshm_row_event *released; /* handle these first: a row can be in both lists */
    const struct kvshm_row_event *started;
    /*
     * Each cache group's table of pool blocks, on the host. It can be NULL for a window, a chunk or
     * a state, since shared memory may have only the ends of their rows. The view has them whole.
     */
    const int32_t *const *tables;
    const void *payload; /* aligned to 64 bytes */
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
    uint32_t is_fresh;         /* the first step after a restart; it releases all old rows */
    uint32_t max_query_tokens; /* the largest n_tokens of any entry */
    uint32_t max_key_tokens;   /* the largest computed_tokens + n_tokens, or encoder_tokens */
    uint32_t unused;
    const struct kvshm_data *started_data; /* for each started row, its sequence's `data` */
    /*
     * The sequences that have ended for good. A released row that is not listed here too was
     * preempted. A sequence that ends while it is preempted is listed with KVSHM_NO_ROW.
     */
    const struct kvshm_row_event *finished;
    uint32_t n_finished;
};

/*
 * Wait for the next step. A rank may take it before it has finished the previous one.
 * KVSHM_MESSAGE: a message was sent before it; call kvshm_worker_recv().
 * KVSHM_CLOSED: there will be no more steps.
 * KVSHM_INVALID: the step is for another model than this rank has stated. It is not consumed.
 */
enum kvshm_status kvshm_worker_next(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_step **step);

/*
 * Update the views for the step that was taken last, on a CUstream, which the host back end
 * ignores. Queue all of the previous step's kernels first. If the previous step was not uploaded,
 * the whole table is sent.
 * KVSHM_INVALID: the stream is being captured into a graph.
 */
enum kvshm_status kvshm_worker_upload(struct kvshm_worker *worker, void *stream);

/*
 * For a rank that waits for something of its own in mid-step, such as the previous stage's output:
 * whether its oldest unfinished step is still wanted. Never blocks, but makes a system call.
 * KVSHM_STEP_FAILED: the leader is discarding the step, as after another rank's failure or death.
 * KVSHM_PEER_DEAD, KVSHM_CLOSED: the leader is gone, and no other will come.
 */
enum kvshm_status kvshm_worker_check_step(struct kvshm_worker *worker);

/*
 * Finish the oldest unfinished step: wait for the work that was queued on the stream after its
 * upload, copy the reply, and tell the leader. For a step that was not uploaded, there is no such
 * wait.
 * KVSHM_TOO_LARGE: the reply exceeds the leader's reply_bytes.
 */
enum kvshm_status kvshm_worker_done(struct kvshm_worker *worker, const void *reply,
                                    size_t reply_bytes, uint32_t timeout_ms);

/*
 * Like kvshm_worker_done(), but the step has failed. The leader learns that at once, with the first
 * 255 bytes of text. If the wait for the device times out, repeat the call until it succeeds.
 */
enum kvshm_status kvshm_worker_fail(struct kvshm_worker *worker, const char *text,
                                    uint32_t timeout_ms);

/* Copy part of a view to host memory, after the last upload. For checks, not for speed. */
enum kvshm_status kvshm_worker_download(struct kvshm_worker *worker, void *to, const void *from,
                                        size_t bytes, uint32_t timeout_ms);

/* ---- Event loops: kvshm_leader_fd(3) ---- */

/* Like kvshm_leader_fd(), for all that a rank waits on: the leader, its device and its peers. */
enum kvshm_status kvshm_worker_fd(struct kvshm_worker *worker, int *fd);

/* Like kvshm_leader_poll(). KVSHM_PEER_DEAD: the leader is gone, and no other will come. */
enum kvshm_status kvshm_worker_poll(struct kvshm_worker *worker);

/* ---- Messages: kvshm_message_send(3) ---- */

struct kvshm_message {
    const void *data; /* aligned as by malloc */
    size_t bytes;
    uint32_t wants_reply;
};

/*
 * Wait for the next message, even if steps were published before it. It is valid until the next
 * call of this function. The pieces received before a KVSHM_TIMED_OUT are kept.
 * KVSHM_STEP_FAILED: no message will come, because the leader is discarding this rank's step or a
 * restart has cut the message short.
 */
enum kvshm_status kvshm_worker_recv(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_message **message);

/* Answer the last message that wanted a reply. KVSHM_TOO_LARGE: it is over reply_bytes. */
enum kvshm_status kvshm_worker_reply(struct kvshm_worker *worker, const void *data, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif

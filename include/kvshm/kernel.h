/* SPDX-License-Identifier: Apache-2.0 */
/* For a rank's kernels: block tables in the layouts of attention kernels, and NCCL. */
#ifndef KVSHM_KERNEL_H
#define KVSHM_KERNEL_H

#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_worker;

/* ---- Tables in batch order: kvshm_worker_tables(3) ---- */

#define KVSHM_TABLES_DENSE      0x1U /* as FlashAttention takes them */
#define KVSHM_TABLES_COMPRESSED 0x2U /* as FlashInfer does */
#define KVSHM_TABLES_PAD_SLOT_0 0x4U /* pad the view's slots with 0, not with KVSHM_NO_SLOT */

struct kvshm_tables_opts {
    uint32_t size;
    uint32_t flags;        /* KVSHM_TABLES_*, with one layout or both */
    uint32_t id_bytes;     /* of a block id: 4, the default, or 8 */
    uint32_t length_bytes; /* of a length or an offset: 4, the default, or 8 */
    int32_t pad_block;     /* fills unused cells; default: the null block */
    uint32_t pad_length;   /* length of the padding sequences: 0, or 1 token in pad_block */
};

/*
 * One cache group's arrays on the device, at fixed addresses. Each is padded to its full size, and
 * so are the view's positions and slots. A CUDA graph may therefore read a larger batch than the
 * step has. Blocks are kernel blocks, and lengths count the slots that this rank has filled after
 * the step.
 */
struct kvshm_tables {
    const void *query_offsets; /* [max_seqs + 1] where each entry's tokens begin in the batch */
    const void *key_offsets;   /* [max_seqs + 1] the running sums of the lengths */
    const void *lengths;       /* [max_seqs] */
    const void *dense;         /* [max_seqs][row_width], or NULL */
    const void *indptr;        /* [max_seqs + 1] into `indices`; these three may be NULL too */
    const void *indices;       /* [max_seqs * row_width] */
    const void *last_lengths;  /* [max_seqs] tokens in each entry's last block */
    uint32_t id_bytes;
    uint32_t length_bytes;
};

/* KVSHM_INVALID: the rank attached without `tables`, or has not waited for the pool. */
enum kvshm_status kvshm_worker_tables(const struct kvshm_worker *worker, uint32_t group,
                                      const struct kvshm_tables **tables);

/*
 * The last upload's lengths and offsets in host memory, for kernels that are planned there, as
 * FlashInfer's are. The arrays equal those of struct kvshm_tables, but their addresses change with
 * each upload. They are pinned if the device is a GPU, and keep their contents until the upload's
 * step is done, so the step may copy from them on its stream.
 */
struct kvshm_host_tables {
    const void *query_offsets;
    const void *key_offsets;
    const void *lengths;
    const void *indptr; /* these two are NULL without KVSHM_TABLES_COMPRESSED */
    const void *last_lengths;
    uint32_t max_key_tokens; /* the largest length of any entry, in this cache group */
    uint32_t n_indices;      /* the blocks that the entries' lengths cover */
};

/*
 * Never waits for the device. *tables is valid until the next upload.
 * KVSHM_INVALID: as above; or there was no upload yet, or the last one failed.
 */
enum kvshm_status kvshm_worker_host_tables(struct kvshm_worker *worker, uint32_t group,
                                           const struct kvshm_host_tables **tables);

/*
 * For warm-up and graph capture, outside any step: fill those arrays with a dummy batch, and wait
 * for that. It has n_entries sequences of `length` tokens, of which the last n_tokens are queries.
 * Each cache group cuts `length` to its own limit, so the longest encoder output is allowed too.
 * All its blocks are the null block and all its slots are padding, so kernels that run on it touch
 * no sequence's KV.
 */
enum kvshm_status kvshm_worker_upload_inert(struct kvshm_worker *worker, uint32_t n_entries,
                                            uint32_t n_tokens, uint32_t length, void *stream,
                                            uint32_t timeout_ms);

/* ---- The ranks' communicator: kvshm_worker_comm(3) ---- */

/*
 * The non-blocking ncclComm_t of this rank's stage, which without a pipeline has all ranks. Every
 * rank makes its first call before kvshm_worker_report(). That call waits until all of the stage
 * have joined, and a test all-reduce has given the right sum. Later calls are cheap. Make one in
 * each step, because the communicator is aborted and replaced after a failure.
 * KVSHM_PEER_DEAD: there is no communicator for this step, so fail the step.
 * KVSHM_INVALID: there is no NCCL of 2.27 or later, the CUDA context is not the primary one, or
 * NCCL refuses the ranks, as when they share a GPU.
 */
enum kvshm_status kvshm_worker_comm(struct kvshm_worker *worker, uint32_t timeout_ms, void **comm);

/* Wait until a CUstream has finished its work. KVSHM_PEER_DEAD: the communicator was aborted. */
enum kvshm_status kvshm_worker_wait_stream(struct kvshm_worker *worker, void *stream,
                                           uint32_t timeout_ms);

/*
 * Add up *value over the stage's ranks through the communicator, modulo 2^64, and wait for that.
 * None of your own collectives may be running.
 */
enum kvshm_status kvshm_worker_sum(struct kvshm_worker *worker, uint64_t *value,
                                   uint32_t timeout_ms);

#ifdef __cplusplus
}
#endif
#endif

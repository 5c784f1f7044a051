/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Loading and saving KV outside the pool: kvshm_connector(3).
 * A connector in the leader decides which blocks move. The ranks move the bytes, and report how
 * many tokens succeeded.
 */
#ifndef KVSHM_TRANSFER_H
#define KVSHM_TRANSFER_H

#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVSHM_MAX_TRANSFERS 2048U /* open at once; further loads wait */

/* For valid_tokens: all of it arrived. */
#define KVSHM_ALL_TOKENS UINT32_MAX

/* For a move's place: do not save this block. */
#define KVSHM_NO_PLACE UINT64_MAX

enum kvshm_transfer_type {
    KVSHM_TRANSFER_LOAD = 1,       /* its step reads the blocks, so report it before that is done */
    KVSHM_TRANSFER_LOAD_ASYNC = 2, /* its sequence computes nothing until it has ended */
    KVSHM_TRANSFER_SAVE = 3,       /* its blocks are complete, and no longer change */
};

/* One whole block of a transfer. */
struct kvshm_move {
    uint64_t place; /* where the block is in the connector's store, in its own terms */
    int32_t block;
    uint32_t group;
    uint32_t end_tokens; /* the block's key is that of the sequence's first end_tokens tokens */
    uint32_t unused;
};

/* A load or a save. It holds its blocks until it has ended, even if its sequence is freed. */
struct kvshm_transfer {
    uint64_t ticket;
    uint64_t request_id;
    uint32_t type;       /* enum kvshm_transfer_type */
    uint32_t first_move; /* index into the step's moves, sorted by cache group, then position */
    uint32_t n_moves;
    uint32_t unused;
};

struct kvshm_seq_info;

/* For a match's flags. */
#define KVSHM_MATCH_ASYNC 0x1U /* load it asynchronously */
#define KVSHM_MATCH_LATER 0x2U /* there is no answer yet: the admission returns KVSHM_WAIT */

/* These run inside the leader's calls, so they must not call the leader's functions. */
struct kvshm_connector {
    uint32_t size;
    uint32_t flags; /* none yet */
    void *context;
    /*
     * Return how many tokens, counted from the sequence's start, could be supplied, given that the
     * pool has the first local_tokens. It must have no side effects, because the admission may
     * still be refused. May be NULL.
     */
    uint32_t (*match)(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags);
    /*
     * Set each move's `place`. For a load, this follows `match` at once, and every move needs a
     * place. A save offers each cached block of a sequence once. Leave KVSHM_NO_PLACE to skip a
     * block; if all are skipped, there is no transfer.
     */
    void (*begin)(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves);
    /*
     * Called exactly once for each transfer, with the moves that have a place. Those whose
     * end_tokens is at most valid_tokens succeeded on every rank. valid_tokens is 0 if the transfer
     * was withdrawn, or is still open when the leader closes.
     */
    void (*end)(void *context, const struct kvshm_transfer *transfer,
                const struct kvshm_move *moves, uint32_t valid_tokens);
    /* The cache was reset, with no transfer open. May be NULL. */
    void (*reset)(void *context);
};

struct kvshm_leader;
struct kvshm_worker;

/*
 * Wait until every rank has reported some transfer, and end all such transfers. A commit ends them
 * too, without waiting. It also returns when the store has answered something that was awaited.
 * KVSHM_INVALID: no published transfer is open, and nothing is awaited.
 */
enum kvshm_status kvshm_transfer_wait(struct kvshm_leader *leader, uint32_t timeout_ms);

/* For a leader without ranks: report a published transfer in their place, which ends it. */
enum kvshm_status kvshm_transfer_end(struct kvshm_leader *leader, uint64_t ticket,
                                     uint32_t valid_tokens);

/*
 * Report that this rank has finished a transfer, and that the moves whose end_tokens is at most
 * valid_tokens succeeded. Report each transfer of each step once, even if the step fails.
 */
enum kvshm_status kvshm_worker_end_transfer(struct kvshm_worker *worker, uint64_t ticket,
                                            uint32_t valid_tokens);

/* Block i of a buffer is the page_bytes at address + i * page_bytes, on the rank's device. */
struct kvshm_buffer {
    void *address;
    uint64_t page_bytes;
};

/*
 * For a pool with a store or host_blocks: register all of this rank's KV buffers, once. The library
 * then carries out and reports the store's transfers, which the rank's steps do not list.
 */
enum kvshm_status kvshm_worker_register(struct kvshm_worker *worker,
                                        const struct kvshm_buffer *buffers, uint32_t n_buffers);

#ifdef __cplusplus
}
#endif
#endif

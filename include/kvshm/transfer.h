/* SPDX-License-Identifier: Apache-2.0 */
/*
 * KV that comes from, or goes to, a place outside the pool: kvshm_connector(3).
 * A connector decides in the leader what is to move. The ranks move it, and say how far they got.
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
    KVSHM_TRANSFER_LOAD = 1,       /* its step reads the blocks, so it ends before that is done */
    KVSHM_TRANSFER_LOAD_ASYNC = 2, /* its sequence computes nothing until it has ended */
    KVSHM_TRANSFER_SAVE = 3,       /* of blocks that are written, and no longer change */
};

/* One whole block. */
struct kvshm_move {
    uint64_t place; /* the connector's own name for the other side */
    int32_t block;
    uint32_t group;
    uint32_t end_tokens; /* it goes by the key of the sequence's first so many tokens */
    uint32_t unused;
};

/* It holds its blocks until it has ended, whatever becomes of its sequence. */
struct kvshm_transfer {
    uint64_t ticket;
    uint64_t request_id;
    uint32_t type;       /* enum kvshm_transfer_type */
    uint32_t first_move; /* in its step's moves, which go by group and then by position */
    uint32_t n_moves;
    uint32_t unused;
};

struct kvshm_seq_info;

/* For a match's flags. */
#define KVSHM_MATCH_ASYNC 0x1U /* load it asynchronously */
#define KVSHM_MATCH_LATER 0x2U /* there is no answer yet: the admission gives KVSHM_WAIT */

/* The leader calls these from within its own calls, so they must not call the leader. */
struct kvshm_connector {
    uint32_t size;
    uint32_t flags; /* none yet */
    void *context;
    /*
     * How many leading tokens, in all, a sequence could start from, given the pool's local_tokens.
     * It has no side effects, for the admission may yet be refused. May be NULL.
     */
    uint32_t (*match)(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags);
    /*
     * Set each move's place. A load follows its match at once, and takes every move. A save offers
     * each of a sequence's cached blocks once, and comes about only if a move gets a place.
     */
    void (*begin)(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves);
    /*
     * Called exactly once for each transfer that came about, with the moves that have a place.
     * Those with end_tokens up to valid_tokens succeeded on every rank. That is zero for a transfer
     * that was withdrawn, or is still open when the leader closes.
     */
    void (*end)(void *context, const struct kvshm_transfer *transfer,
                const struct kvshm_move *moves, uint32_t valid_tokens);
    /* The cache was reset, with no transfer open. May be NULL. */
    void (*reset)(void *context);
};

struct kvshm_leader;
struct kvshm_worker;

/*
 * End the transfers that every rank has reported, waiting until there is one. A commit does the
 * same without waiting. KVSHM_INVALID: no published transfer is open.
 */
enum kvshm_status kvshm_transfer_wait(struct kvshm_leader *leader, uint32_t timeout_ms);

/* For a leader without ranks: end a published transfer on your word. */
enum kvshm_status kvshm_transfer_end(struct kvshm_leader *leader, uint64_t ticket,
                                     uint32_t valid_tokens);

/*
 * Report that this rank is through with a transfer, and that the moves with end_tokens up to
 * valid_tokens succeeded. Each transfer of each step taken needs one report, even if the step
 * fails.
 */
enum kvshm_status kvshm_worker_end_transfer(struct kvshm_worker *worker, uint64_t ticket,
                                            uint32_t valid_tokens);

/* Block i of a buffer is the page_bytes at address + i * page_bytes, on the rank's device. */
struct kvshm_buffer {
    void *address;
    uint64_t page_bytes;
};

/*
 * For a pool with host_blocks: name all the buffers that the pool's blocks are in, once, and
 * allocate the host's copy. The library then carries out every transfer, and reports it.
 */
enum kvshm_status kvshm_worker_register(struct kvshm_worker *worker,
                                        const struct kvshm_buffer *buffers, uint32_t n_buffers);

#ifdef __cplusplus
}
#endif
#endif

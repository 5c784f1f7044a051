/* SPDX-License-Identifier: Apache-2.0 */
/* Open transfers: from the connector's first word on each, through the ranks, to its last. */
#ifndef KVS_LEADER_TRANSFER_TICKETS_H
#define KVS_LEADER_TRANSFER_TICKETS_H

#include "src/cache/host_tier.h"

struct kvs_ticket {
    struct kvshm_transfer transfer; /* its ticket is zero while the slot is free */
    kvshm_seq seq;                  /* it may have gone its own way since */
    bool published;
    uint32_t first_node;
    uint32_t valid_tokens; /* the least that a rank has reported */
    uint32_t n_reports;
    uint64_t reported[KVSHM_MAX_RANKS / 64];
};

/* A ticket's moves are a list, since tickets differ in size and end in any order. */
struct kvs_move_node {
    struct kvshm_move move;
    uint32_t next;
};

struct kvs_tickets {
    struct kvshm_connector connector; /* its size is zero if there is none */
    struct kvs_host_tier *host_tier;
    uint64_t n_issued;

    struct kvs_ticket *slots;
    uint32_t *free_slots;
    uint32_t n_open;
    uint32_t *unsent; /* in their order; the plan's n_transfers counts them */

    struct kvs_move_node *nodes;
    uint32_t free_node;
    uint32_t n_used_nodes;
    struct kvshm_move *scratch; /* for the moves of one transfer */
    struct kvshm_move *lent;    /* the connector's copy of those */

    /* Blocks that an earlier leader's transfers may still touch. They are released together. */
    int32_t *fenced;
    uint32_t n_fenced;

    uint64_t n_read[KVSHM_MAX_RANKS]; /* of each rank's reports */
    uint32_t n_owed[KVSHM_MAX_RANKS]; /* and how many are yet to be read */
    uint64_t reserved_blocks;         /* what asynchronously loaded sequences have yet to take */
};

/* Saves stay within one pool's worth of moves, so that loads, which own their blocks, always fit.
 */
static inline uint32_t kvs_tickets_max_moves(const struct kvs_config *config)
{
    return config->has_connector ? 2 * config->n_blocks : 0;
}

/* The fence counts as one. */
static inline uint32_t kvs_tickets_count(const struct kvs_tickets *tickets)
{
    return tickets->n_open + (tickets->n_fenced > 0);
}

/* ---- tickets.c ---- */

void kvs_tickets_carve(struct kvs_tickets *tickets, struct kvs_arena *arena,
                       const struct kvs_config *config);

/* The leader has its cache, and the arrays are carved. */
enum kvshm_status kvs_tickets_start(struct kvshm_leader *leader);

/* Fence the blocks that are pinned in a pool that has just been rebuilt. */
void kvs_tickets_fence(struct kvshm_leader *leader);

/* Report, as failed, all that a rank which is gone had yet to report. */
void kvs_tickets_write_off(struct kvshm_leader *leader, uint32_t r);

/* Tell the connector that every ticket has failed. Ranks may be at them, so the pins stay. */
void kvs_tickets_close(struct kvshm_leader *leader);

/*
 * Offer the scratch's n_moves to the connector, and open a ticket for those that get a place. There
 * is a free slot. Returns the ticket, or zero.
 */
uint64_t kvs_tickets_begin(struct kvshm_leader *leader, enum kvshm_transfer_type type,
                           kvshm_seq seq, uint32_t n_moves);

/* End a ticket that is not published. */
void kvs_tickets_cancel(struct kvshm_leader *leader, uint64_t ticket);

/* Likewise for all saves that are not. The plan has no loads. */
void kvs_tickets_cancel_unsent(struct kvshm_leader *leader);

/* Put the unsent tickets into the plan's arrays. */
void kvs_tickets_send(struct kvshm_leader *leader);

/* End those that every rank has reported. KVSHM_CORRUPT names a rank whose report makes no sense.
 */
enum kvshm_status kvs_tickets_collect(struct kvshm_leader *leader);

/* Whether n_blocks, at least one, may each be held by tickets and by no row. */
bool kvs_tickets_hold_alone(const struct kvshm_leader *leader, uint64_t n_blocks);

/* Add each ticket's holds to refs, which has a count for each block. */
void kvs_tickets_count_holds(const struct kvshm_leader *leader, uint32_t *refs);

/* ---- seq_transfer.c ---- */

struct kvs_seq;

/* What the connector adds to an admission. */
struct kvs_load {
    uint32_t n_tokens; /* zero for nothing */
    bool is_async;
};

/* Ask the connector. With a load, *hit is cut back to whole blocks. KVSHM_WAIT: ask again later. */
enum kvshm_status kvs_seq_match(struct kvshm_leader *leader, struct kvs_seq *seq,
                                struct kvs_hit *hit, struct kvs_load *load);

/* The sequence has just been admitted with that load. */
void kvs_seq_begin_load(struct kvshm_leader *leader, kvshm_seq handle, uint32_t local_tokens,
                        struct kvs_load load);

/*
 * Its step has committed. Returns false if the load came short, so that what the step computed is
 * void. An asynchronous load that is still open is settled when it ends.
 */
bool kvs_seq_settle_load(struct kvshm_leader *leader, struct kvs_seq *seq);

/* Offer the cached blocks that committed steps have filled since the last offer. */
void kvs_seq_offer_saves(struct kvshm_leader *leader, kvshm_seq handle);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The open transfers, of the connector and of the store. Each has a ticket, which pins its blocks.
 * A ticket is unsent until the next step is published, and it ends once all ranks have reported it.
 * Only the files of this folder change these structs.
 */
#ifndef KVS_LEADER_TRANSFER_TICKETS_H
#define KVS_LEADER_TRANSFER_TICKETS_H

#include "src/leader/peers/changes.h"
#include "src/leader/peers/ranks.h"
#include "src/leader/seq/seq.h"

struct kvs_ticket {
    struct kvshm_transfer transfer; /* transfer.ticket is zero while this entry is unused */
    kvshm_seq seq;                  /* which may have been preempted or freed since */
    bool published;
    bool is_of_store;
    uint32_t first_node;
    uint32_t valid_tokens; /* the least that any rank has reported */
    uint32_t n_reports;
    uint64_t reported[KVSHM_MAX_RANKS / 64]; /* a bit for each rank */
};

/* A ticket's moves are a linked list, since tickets differ in size and end in any order. */
struct kvs_move_node {
    struct kvshm_move move;
    uint64_t receipt; /* the store's, for the object that it moves */
    uint32_t next;
};

/* Is told of the end of each of the store's tickets, and returns how many tokens are valid. */
struct kvs_store_ender {
    uint32_t (*end)(void *context, const struct kvs_ticket *ticket, const struct kvshm_move *moves,
                    const uint64_t *receipts);
    void *context;
};

/* What a step carries. */
struct kvs_sent {
    uint32_t n_moves;
    uint32_t n_store_transfers; /* the last ones */
    uint32_t n_store_moves;
};

/* Saves stop at this many open transfers, which leaves the other tickets to loads. */
#define KVS_MAX_OPEN_FOR_SAVES (KVSHM_MAX_TRANSFERS * 3 / 4)

struct kvs_tickets {
    struct kvshm_connector connector; /* its size is zero if there is none */
    struct kvs_store_ender store;
    bool awaits_store; /* for an answer, on which a save or an admission depends */
    uint64_t n_issued;

    struct kvs_ticket *table; /* indexed by a ticket's number modulo KVSHM_MAX_TRANSFERS */
    uint32_t *unused;         /* from n_open on, the indices of the unused entries */
    uint32_t n_open;
    uint32_t *unsent;   /* the indices of the unsent tickets, oldest first */
    uint32_t *n_unsent; /* points at the open plan's n_transfers, where the engine reads it */

    struct kvs_move_node *nodes;
    uint32_t free_node;
    uint32_t n_used_nodes;
    struct kvshm_move *scratch; /* the moves of one transfer */
    struct kvshm_move *lent;    /* the connector's copy of those */
    uint64_t *receipts;         /* or the store's receipts for them */

    /*
     * The fence: blocks that an earlier leader's transfers may still touch. They stay pinned until
     * every rank has ended all of those transfers.
     */
    int32_t *fenced;
    uint32_t n_fenced;

    uint64_t n_read[KVSHM_MAX_RANKS]; /* how many of each rank's reports have been read */
    uint32_t n_owed[KVSHM_MAX_RANKS]; /* and how many more are expected */

    struct kvs_seqs *seqs;
    struct kvs_ranks *ranks;
    struct kvs_changes *changes;
};

/*
 * Saves are limited to n_blocks moves. Loads write blocks that only their sequence holds, so they
 * have at most n_blocks moves too, and always find room.
 */
static inline uint32_t kvs_tickets_max_moves(const struct kvs_config *config)
{
    return config->has_transfers ? 2 * config->n_blocks : 0;
}

/* The most moves in one ticket: those of a row, or a step's worth of saves to the store. */
static inline uint32_t kvs_tickets_scratch_moves(const struct kvs_config *config)
{
    return (uint32_t)kvs_max64(kvs_config_row_cells(config), kvs_min(config->n_blocks, 4096));
}

/* How many transfers are open. The fence counts as one, and so does a wait for the store. */
static inline uint32_t kvs_tickets_count(const struct kvs_tickets *tickets)
{
    return tickets->n_open + (tickets->n_fenced > 0) + tickets->awaits_store;
}

/* How many of those the ranks know of. */
static inline uint32_t kvs_tickets_count_sent(const struct kvs_tickets *tickets)
{
    return kvs_tickets_count(tickets) - tickets->awaits_store - *tickets->n_unsent;
}

/* The entry that a ticket with this number has or had. */
static inline struct kvs_ticket *kvs_tickets_entry(const struct kvs_tickets *tickets,
                                                   uint64_t ticket)
{
    return &tickets->table[ticket % KVSHM_MAX_TRANSFERS];
}

void kvs_tickets_init(struct kvs_tickets *tickets, struct kvs_seqs *seqs, struct kvs_ranks *ranks,
                      struct kvs_changes *changes);

void kvs_tickets_carve(struct kvs_tickets *tickets, struct kvs_arena *arena,
                       const struct kvs_config *config);

/* Call this once the arrays are carved and the cache is open. */
void kvs_tickets_start(struct kvs_tickets *tickets);

static inline void kvs_tickets_attach_store(struct kvs_tickets *tickets,
                                            struct kvs_store_ender store)
{
    tickets->store = store;
}

void kvs_tickets_await_store(struct kvs_tickets *tickets, bool awaits);

/*
 * Tell the connector that each of its transfers has failed. Ranks may still run them, so the pins
 * stay, and so do the store's reservations.
 */
void kvs_tickets_close(struct kvs_tickets *tickets);

/* A new plan is open. From now on, count the unsent tickets in its view. */
static inline void kvs_tickets_count_in(struct kvs_tickets *tickets, struct kvshm_batch *plan)
{
    tickets->n_unsent = &plan->n_transfers;
}

/*
 * Offer the first n_moves of `scratch` to the connector, and open a ticket. A save keeps only the
 * moves that the connector gives a place; if there are none, it opens no ticket and returns zero.
 * Fewer than KVSHM_MAX_TRANSFERS must be open.
 */
uint64_t kvs_tickets_begin(struct kvs_tickets *tickets, enum kvshm_transfer_type type,
                           kvshm_seq seq, uint32_t n_moves);

/* The same for the store, which has set the places and `receipts`. Its saves are of no one `seq`.
 */
uint64_t kvs_tickets_begin_for_store(struct kvs_tickets *tickets, enum kvshm_transfer_type type,
                                     kvshm_seq seq, uint32_t n_moves);

/* Write the unsent tickets into the arrays of a step. */
struct kvs_sent kvs_tickets_send(struct kvs_tickets *tickets, struct kvshm_transfer *transfers,
                                 struct kvshm_move *moves);

/* End a sent ticket with its valid_tokens, and tell its sequence if that waits for it. */
void kvs_tickets_end(struct kvs_tickets *tickets, struct kvs_ticket *ticket);

/* End an unsent ticket as failed. */
void kvs_tickets_cancel(struct kvs_tickets *tickets, uint64_t ticket);

/* The same for all unsent tickets. The open plan must have no loads. */
void kvs_tickets_cancel_unsent(struct kvs_tickets *tickets);

/* The leader has made progress, so its wait for a transfer no longer counts towards a stall. */
void kvs_tickets_end_wait(const struct kvs_tickets *tickets);

/* In a newly rebuilt pool, keep the blocks that an earlier leader left pinned. */
void kvs_tickets_raise_fence(struct kvs_tickets *tickets);

/* Unpin them, once no rank runs that leader's transfers. */
void kvs_tickets_lift_fence(struct kvs_tickets *tickets);

/*
 * Whether transfers pin at least n_blocks (above zero) that are in no row, and so will become free.
 * A block that several transfers pin counts once for each.
 */
bool kvs_tickets_will_free(const struct kvs_tickets *tickets, uint64_t n_blocks);

/* Add the transfers' pins to `pins`, which has a count for each block. */
void kvs_tickets_count_pins(const struct kvs_tickets *tickets, uint32_t *pins);

#endif

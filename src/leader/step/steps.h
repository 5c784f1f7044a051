/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The open plan and the steps in flight. Only the files of this folder change these structs, except
 * that the tickets keep the plan's n_transfers up to date.
 *
 * A step is planned (admit.h, extend.h, withdraw.h), published to the ranks (publish.h), and then
 * committed or discarded (flight.h). Its batch stays where it is throughout.
 */
#ifndef KVS_LEADER_STEP_STEPS_H
#define KVS_LEADER_STEP_STEPS_H

#include "src/cache/audit.h"
#include "src/leader/peers/mail.h"
#include "src/leader/store/store_link.h"

struct kvs_batch {
    struct kvshm_batch view; /* what the engine reads: the counts, and const pointers to the rest */
    struct kvshm_entry *entries;
    kvshm_seq *seqs;
    uint32_t *inputs; /* for each entry of one token: that token, as kvshm_plan_tokens() gives it */
    uint32_t n_inputs; /* how many such entries there are */
    struct kvs_block_ops ops;
    struct kvshm_transfer *transfers;
    struct kvshm_move *moves;
    uint32_t n_admitted;
    uint32_t data_bytes; /* of the admitted sequences, as in struct kvs_frame_head */
    struct kvs_sent sent;
    uint64_t published_ns;
};

struct kvs_steps {
    struct kvs_timeline timeline;
    struct kvs_batch *plan;  /* NULL until there is a pool */
    uint64_t aborted;        /* the ranks were told that no step up to this one will commit */
    uint64_t replies_erased; /* the newest step whose replies are gone */
    uint64_t wait_step;      /* what the last KVSHM_WAIT waits for; zero for a transfer */
    uint64_t missing_blocks; /* of the last admission */

    /* How many blocks the steps in flight will trim away, as of that point of the timeline. */
    struct {
        struct kvs_timeline timeline;
        uint64_t n_blocks;
    } passing;

    struct kvs_cache *cache;
    struct kvs_seqs *seqs;
    struct kvs_tickets *tickets;
    struct kvs_store_link *store;
    struct kvs_segment *segment;
    struct kvs_ranks *ranks;
    struct kvs_mail *mail;
    struct kvs_changes *changes;

    struct kvs_batch batches[KVSHM_MAX_IN_FLIGHT + 1]; /* a ring of steps_in_flight + 1 */
};

/* In an adopted worker group, the numbers go on from the last step that was published. */
void kvs_steps_init(struct kvs_steps *steps, struct kvs_tickets *tickets,
                    struct kvs_store_link *store, struct kvs_mail *mail);

void kvs_steps_carve(struct kvs_steps *steps, struct kvs_arena *arena,
                     const struct kvs_config *config);

/* Open an empty plan for the step after the last published one. */
void kvs_steps_open_plan(struct kvs_steps *steps);

/* For an audit: the block operations of the steps in flight and of the open plan. */
struct kvs_open_ops kvs_steps_open_ops(const struct kvs_steps *steps);

static inline uint32_t kvs_steps_batch_index(const struct kvs_steps *steps, uint64_t step)
{
    return (uint32_t)(step % (steps->segment->params.steps_in_flight + 1));
}

/* The batch of a step in flight, or of the open plan. */
static inline const struct kvs_batch *kvs_steps_batch(const struct kvs_steps *steps, uint64_t step)
{
    return &steps->batches[kvs_steps_batch_index(steps, step)];
}

#endif

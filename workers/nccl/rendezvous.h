/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How the ranks of a pipeline stage agree on an NCCL unique id, and notice that a peer has gone.
 * Below, "rank 0" is the stage's first rank. They agree in numbered rounds:
 *
 *   1. A rank that needs a communicator sets `comm_request` to one more than rank 0's `comm_round`.
 *   2. Once all request the same round, rank 0 stores a new id and then sets `comm_round` to it.
 *   3. Each rank copies the id, and initialises NCCL with it.
 *
 * A rank that gives up a communicator, finished or not, requests a round again. A rank that sees a
 * request for a later round than its own gives up too. So all ranks end in the same round, however
 * many processes died on the way.
 *
 * Each rank writes only its own part of the sync object, and maps the others' read-only. All
 * accesses to the counters are sequentially consistent. Rank 0's store of `comm_round` announces
 * `comm_id`, and pairs with the load in kvs_rendezvous_get_id(). The copy of the id cannot be torn,
 * since rank 0 writes no other until the reader too has requested a later round. A stale request
 * only delays the round until the next poll. If rank 0 dies between the id and `comm_round`, nobody
 * reads that id, and its replacement makes a new one for the same round.
 *
 * A death or a failure in another stage counts too, since no step can then be finished.
 *
 * This file calls neither NCCL nor CUDA, and never waits.
 */
#ifndef KVS_WORKERS_NCCL_RENDEZVOUS_H
#define KVS_WORKERS_NCCL_RENDEZVOUS_H

#include "shm/segment_rank.h"
#include "shm/stages.h"
#include "workers/nccl/library.h"

struct kvs_rendezvous {
    struct kvs_segment *segment; /* the rank's */
    struct kvs_segment *peers;   /* a copy of it that maps every rank's part, or NULL */
    uint32_t rank;
    struct kvs_stage stage;
    uint32_t round; /* the last that this rank has requested */
};

/*
 * Map the other ranks' parts. Call it before any other call here but kvs_rendezvous_close() and
 * kvs_rendezvous_set_failure(). May be repeated.
 */
enum kvshm_status kvs_rendezvous_map(struct kvs_rendezvous *rendezvous);
void kvs_rendezvous_close(struct kvs_rendezvous *rendezvous);

/* Tell the peers that this rank cannot make a communicator, and why. KVSHM_OK takes that back. */
void kvs_rendezvous_set_failure(struct kvs_rendezvous *rendezvous, enum kvshm_status status);

/* This rank's number in the communicator. */
static inline uint32_t kvs_rendezvous_rank(const struct kvs_rendezvous *rendezvous)
{
    return rendezvous->rank - rendezvous->stage.first_rank;
}

/* Step 1. */
void kvs_rendezvous_request(struct kvs_rendezvous *rendezvous);

/* Make the peers give up the present round, because this rank aborts it as it detaches. */
void kvs_rendezvous_abandon(struct kvs_rendezvous *rendezvous);

/* Step 2: whether this is rank 0 and must now make the id, and the call that publishes it. */
bool kvs_rendezvous_needs_id(const struct kvs_rendezvous *rendezvous);
void kvs_rendezvous_publish_id(struct kvs_rendezvous *rendezvous, const struct kvs_nccl_id *id);

/* Step 3. False until rank 0 has published the id of this rank's round. */
bool kvs_rendezvous_get_id(const struct kvs_rendezvous *rendezvous, struct kvs_nccl_id *id);

/* KVSHM_INVALID or KVSHM_DEVICE, naming the rank, if one cannot make a communicator. */
enum kvshm_status kvs_rendezvous_check_failures(const struct kvs_rendezvous *rendezvous);

/* Set the message to name the first rank that has not requested this round, or else rank 0. */
void kvs_rendezvous_blame_late_rank(const struct kvs_rendezvous *rendezvous);

/* Whether every rank that has attached is alive and admitted. It makes system calls. */
bool kvs_rendezvous_all_live(const struct kvs_rendezvous *rendezvous);

/* Each of the three below, if it finds such a rank, sets a message that names it. */

/*
 * A rank whose process has ended. This makes system calls. If `has_id`, which says that we have
 * this round's id, a rank does not count if it finished our newest step and detached in good order,
 * since no collective of ours still needs it.
 */
bool kvs_rendezvous_find_dead(const struct kvs_rendezvous *rendezvous,
                              const struct kvs_step_cursor *cursor, bool has_id);

/* A rank that will not enter our unfinished step's collectives: it failed, or was replaced. */
bool kvs_rendezvous_find_dropout(const struct kvs_rendezvous *rendezvous,
                                 const struct kvs_step_cursor *cursor);

/* A rank that requests a later round than ours. It makes no system call unless it finds one. */
bool kvs_rendezvous_find_later_request(const struct kvs_rendezvous *rendezvous,
                                       const struct kvs_step_cursor *cursor);

#endif

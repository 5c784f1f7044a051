/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The dense passes of a step. Most entries take one token into a slot that their row already has,
 * and complete no block. They need only the first two cache lines of their sequence's record.
 *
 * So both planning and committing go over a strip of entries twice. The dense pass deals with the
 * simple ones, and lists those at a block boundary. The boundary pass then does the work of those,
 * in their order, which gives the same blocks as if each entry had been handled in turn. Boundary
 * work touches scattered memory, and listing it first lets all its cache misses overlap.
 */
#ifndef KVS_LEADER_STEP_DECODE_H
#define KVS_LEADER_STEP_DECODE_H

#include "src/leader/step/steps.h"

/* Short enough that what is prefetched for a strip is still in the cache and the TLB at its end. */
#define KVS_STRIP_ENTRIES 256U

/*
 * Extend each sequence by its last token, with those checked options, which have no external
 * tokens. Stops before the first for which that is not possible, and returns how many were planned.
 */
uint32_t kvs_decode_plan(struct kvs_steps *steps, const kvshm_seq *handles, uint32_t n_seqs,
                         const struct kvshm_slot_opts *opts);

/* Commit all entries of a batch, of any sort. `tokens` is as for kvshm_step_commit(). */
void kvs_decode_commit(struct kvs_steps *steps, const struct kvs_batch *batch,
                       const uint32_t *tokens);

#endif

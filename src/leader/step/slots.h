/* SPDX-License-Identifier: Apache-2.0 */
/* Finding KV slots for an entry of the open plan, and saying what to do if there are too few. */
#ifndef KVS_LEADER_STEP_SLOTS_H
#define KVS_LEADER_STEP_SLOTS_H

#include "src/leader/step/plan.h"

/* Copy and check a caller's options, which may be NULL: by themselves, or for a sequence. */
enum kvshm_status kvs_slots_check_opts(const struct kvs_config *config,
                                       struct kvshm_slot_opts *opts,
                                       const struct kvshm_slot_opts *given);
enum kvshm_status kvs_slots_read_opts(const struct kvs_steps *steps, struct kvshm_slot_opts *opts,
                                      const struct kvshm_slot_opts *given,
                                      const struct kvs_seq *seq);

/* The external tokens that count as computed. The last token never does, for its logits. */
static inline uint32_t kvs_slots_external_tokens(const struct kvshm_slot_opts *opts,
                                                 const struct kvs_seq *seq)
{
    return kvs_min(opts->external_tokens, seq->info.n_tokens - 1);
}

/* Fill in the rest of a request, as kvs_slots_allocate() does. */
void kvs_slots_complete(struct kvs_steps *steps, const struct kvs_seq *seq,
                        const struct kvshm_slot_opts *opts, struct kvs_alloc_request *request);

/* The flags that an entry gets from its completed request. */
static inline uint16_t kvs_slots_flags(const struct kvs_alloc_request *request)
{
    return request->reach.checkpoint_tokens ? KVSHM_ENTRY_CHECKPOINT : 0;
}

/*
 * Allocate for the sequence's next entry. The caller sets the request's prefix, the start and end
 * of its reach, and what only admissions or extensions have; the rest is filled in here.
 *
 * KVSHM_WAIT: enough blocks may come back without a preemption, or the allocator needs a step to
 * run first. KVSHM_NO_ROOM: only a preemption can help.
 */
enum kvshm_status kvs_slots_allocate(struct kvs_steps *steps, struct kvs_seq *seq,
                                     const struct kvshm_slot_opts *opts,
                                     struct kvs_alloc_request *request, struct kvs_demand *demand);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The output of a sequence whose engine runs its own workers. Such an engine plans and commits one
 * token in each step, whatever the drafts, and may commit before it knows that token. So the
 * sequence's lengths are lower bounds, and its last ids are placeholders, until the engine sets
 * them.
 */
#ifndef KVS_LEADER_SEQ_OUTPUT_H
#define KVS_LEADER_SEQ_OUTPUT_H

#include "src/leader/seq/seq.h"

/* The sequence must not be in the open plan. A refusal changes nothing. */
enum kvshm_status kvs_seq_set_output(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                     uint32_t first_token, const uint32_t *tokens,
                                     uint32_t n_tokens);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Replacing the end of a sequence's tokens, and keeping as much of its KV as still holds. */
#ifndef KVS_LEADER_SEQ_TRUNCATE_H
#define KVS_LEADER_SEQ_TRUNCATE_H

#include "src/leader/seq/seq.h"

/* Keep the first n_kept tokens, and append n_tokens new ones. */
struct kvs_truncation {
    uint32_t n_kept;
    const uint32_t *tokens;
    uint32_t n_tokens;
    uint32_t n_media; /* how many media items remain; set by the check */
};

enum kvshm_status kvs_seq_check_truncation(const struct kvs_seq *seq,
                                           struct kvs_truncation *truncation);

/*
 * Carry out a checked truncation. No step may name the sequence, and no load be open for it. A
 * running sequence that cannot be rolled back is preempted. KVSHM_NO_MEMORY changes nothing.
 */
enum kvshm_status kvs_seq_truncate(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                   const struct kvs_truncation *truncation);

#endif

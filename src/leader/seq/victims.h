/* SPDX-License-Identifier: Apache-2.0 */
/* Working out how many preemptions an admission takes, without making any. */
#ifndef KVS_LEADER_SEQ_VICTIMS_H
#define KVS_LEADER_SEQ_VICTIMS_H

#include "src/cache/allocate.h"
#include "src/leader/seq/seq.h"

/* Victims are taken from the end. A handle that is stale or not running frees nothing. */
struct kvs_candidates {
    const kvshm_seq *handles;
    uint32_t n;
};

/*
 * `request` is that of an admission, just after its lookup. Sequences that are draining count as
 * gone. KVSHM_NO_ROOM: all candidates together free too little.
 */
enum kvshm_status kvs_seqs_count_victims(struct kvs_seqs *seqs,
                                         const struct kvs_alloc_request *request,
                                         struct kvs_candidates candidates, uint32_t *n_victims);

#endif

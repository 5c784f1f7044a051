/* SPDX-License-Identifier: Apache-2.0 */
/* The array of sequence records. A record outlives its handle until no step names it. */
#ifndef KVS_LEADER_SEQ_RECORDS_H
#define KVS_LEADER_SEQ_RECORDS_H

#include "shm/segment.h"
#include "src/leader/seq/seq.h"

/* The cache need not be open yet. */
void kvs_seqs_init(struct kvs_seqs *seqs, const struct kvs_segment *segment,
                   struct kvs_cache *cache, const struct kvs_timeline *timeline);

/* A step that was published at that time is committing. */
static inline void kvs_seqs_begin_commit(struct kvs_seqs *seqs, uint64_t published_ns)
{
    kvs_timing_begin_commit(&seqs->timing, published_ns);
}

/* Free all sequences' memory. Their blocks stay as they are, for a successor. */
void kvs_seqs_close(struct kvs_seqs *seqs);

/*
 * An unused record, or NULL if there is no memory. It may move all records. It stays unused until
 * kvs_seqs_take_record(), so a creation that fails in between has nothing to undo.
 */
struct kvs_seq *kvs_seqs_next_record(struct kvs_seqs *seqs);

/* Put that record to use, and return its handle. */
kvshm_seq kvs_seqs_take_record(struct kvs_seqs *seqs);

/*
 * Free the memory of a sequence that was freed and has no row, and let its record be reused. If it
 * is untold, the record stays until this is called again.
 */
void kvs_seq_delete(struct kvs_seqs *seqs, struct kvs_seq *seq);

#endif

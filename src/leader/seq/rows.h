/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How a sequence gets its row and gives it up. The ranks may still read and write its blocks while
 * a step in flight names it, so a sequence that stops keeps them until that step is over.
 */
#ifndef KVS_LEADER_SEQ_ROWS_H
#define KVS_LEADER_SEQ_ROWS_H

#include "src/cache/lookup.h"
#include "src/leader/seq/seq.h"

void kvs_rows_carve(struct kvs_rows *rows, struct kvs_arena *arena, uint32_t n_rows);

/* Make all rows free. They are handed out from row 0 up. */
void kvs_rows_start(struct kvs_rows *rows, uint32_t n_rows);

/* Before a frame is written: list up to n_rows of the untold sequences in `finished`. */
void kvs_seqs_list_untold(struct kvs_seqs *seqs);

/* A frame has told the ranks of the rows in `released` and `finished`. */
static inline void kvs_rows_clear_released(struct kvs_rows *rows)
{
    rows->n_released = 0;
    rows->n_finished = 0;
}

static inline uint32_t kvs_seqs_used_rows(const struct kvs_seqs *seqs)
{
    return seqs->cache->config.n_rows - seqs->rows.n_free;
}

/* Point a waiting sequence at a row to allocate into. The row stays free until it is taken. */
static inline void kvs_seq_pick_row(const struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    seq->row_state.row = seqs->rows.free[seqs->rows.n_free - 1];
}

/* That allocation has succeeded, so it runs. Its first start_tokens are hit or will be loaded. */
void kvs_seq_take_row(struct kvs_seqs *seqs, struct kvs_seq *seq, struct kvs_hit hit,
                      uint32_t start_tokens);

/* The entry that admits it is being published: add it to the totals. */
void kvs_seq_count_admission(struct kvs_seqs *seqs, struct kvs_seq *seq,
                             const struct kvshm_entry *entry);

static inline void kvs_seq_count_hit(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t n_tokens)
{
    seq->hit_tokens += n_tokens;
    kvs_total_add(&seqs->totals->hit_tokens, n_tokens);
}

/* Keep that many free blocks from other admissions, until it has taken them or stopped. */
static inline void kvs_seq_reserve_blocks(struct kvs_seqs *seqs, struct kvs_seq *seq, uint64_t n)
{
    seq->reserved_blocks += n;
    seqs->rows.reserved_blocks += n;
}

static inline void kvs_seq_lower_reservation(struct kvs_seqs *seqs, struct kvs_seq *seq, uint64_t n)
{
    n = kvs_min64(n, seq->reserved_blocks);
    seq->reserved_blocks -= n;
    seqs->rows.reserved_blocks -= n;
}

/* None of the following may be called for a sequence in the open plan. */

/* Make a running sequence drain. If no step in flight names it, it is waiting at once. */
void kvs_seq_stop(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* The same for all that are running. */
void kvs_seqs_stop_all(struct kvs_seqs *seqs);

/* The engine's ways to stop a sequence, which may be in any state. */
void kvs_seq_preempt(struct kvs_seqs *seqs, struct kvs_seq *seq);
void kvs_seq_finish(struct kvs_seqs *seqs, struct kvs_seq *seq);
void kvs_seq_free(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* The last step that names a draining sequence is over: release its row, and tell the ranks. */
void kvs_seq_drained(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* Release the row without telling the ranks, as for an admission that was never published. */
void kvs_seq_vacate(struct kvs_seqs *seqs, struct kvs_seq *seq);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A sequence's side of a load from the store or the connector. The sequence is admitted with blocks
 * for the tokens to be loaded, and its load is open until it is settled. A synchronous load is
 * settled when the admitting step commits. An asynchronous one also waits for its transfer to end.
 *
 * An engine's own load has no transfer, and does not hold up the sequence. It only keeps the
 * sequence's blocks from getting keys until the engine has ended it.
 */
#ifndef KVS_LEADER_SEQ_LOAD_H
#define KVS_LEADER_SEQ_LOAD_H

#include "src/leader/seq/seq.h"

/* What a load adds to an admission. */
struct kvs_load {
    uint32_t local_tokens; /* the hit in the pool, in whole blocks */
    uint32_t n_tokens;     /* the load brings it to this length; zero for no load */
    bool is_async;         /* the admitting step computes nothing, and does not wait for the load */
    bool is_from_store;
    bool is_own; /* KVSHM_SLOT_OWN_LOAD */
};

/* The sequence has just been admitted with that load. Its transfer's ticket follows. */
void kvs_seq_open_load(struct kvs_seq *seq, struct kvs_load load);

static inline void kvs_seq_await_ticket(struct kvs_seq *seq, uint64_t ticket)
{
    seq->load.ticket = ticket;
}

/* That transfer has ended, with the KV of valid_tokens in place. */
void kvs_seq_end_load(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens);

/*
 * Call this when the admitting step has committed. It leaves an asynchronous load open while that
 * is still running. Returns false if the load came short: the sequence has then been rolled back or
 * preempted, and the token that the step sampled must be ignored.
 */
bool kvs_seq_settle_load(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* The engine's own load has ended. The sequence must not be in the open plan. */
void kvs_seq_end_own_load(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t valid_tokens);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Where a sequence's tokens and keys live.
 *
 * A running sequence has room for its max_tokens, so that decoding never allocates or copies. If
 * that is not much more than its prompt, the room comes from the heap. Otherwise it is a mapping
 * for the pool's longest sequence, of which only the pages in use are resident. A short prompt,
 * which is quick to copy, waits on the heap and moves to its mapping when it is first admitted.
 */
#ifndef KVS_LEADER_SEQ_MEMORY_H
#define KVS_LEADER_SEQ_MEMORY_H

#include "src/leader/seq/seq.h"

/*
 * Give a new record, which has its n_tokens and max_tokens, room for its prompt and its media.
 * Its `data` becomes a copy, and it gets one of `name`.
 */
enum kvshm_status kvs_seq_memory_init(struct kvs_seqs *seqs, struct kvs_seq *seq, const char *name,
                                      uint32_t n_media, struct kvs_media **media);

/*
 * Moving to a mapping takes two calls, so that a caller can fail before it has changed anything.
 * The first makes sure that there is a spare mapping. The second takes it, and cannot fail.
 */
enum kvshm_status kvs_seq_memory_reserve(struct kvs_seqs *seqs);
void kvs_seq_memory_grow(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* Whether it has to move before it can run. */
static inline bool kvs_seq_memory_is_short(const struct kvs_seq *seq)
{
    return seq->memory.capacity_tokens <= seq->max_tokens;
}

void kvs_seq_memory_free(struct kvs_seqs *seqs, struct kvs_seq *seq);
void kvs_seq_memory_free_spares(struct kvs_seqs *seqs);

/* Its request_name, or "". It follows the data, so that the record needs no room for a pointer. */
static inline char *kvs_seq_name(const struct kvs_seq *seq)
{
    return seq->adapter + KVS_ADAPTER_BYTES + seq->data_bytes;
}

#endif

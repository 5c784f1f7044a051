/* SPDX-License-Identifier: Apache-2.0 */
/* What an admission takes from the store. Its loads are asynchronous, and always from memory. */
#ifndef KVS_LEADER_STORE_LOADS_H
#define KVS_LEADER_STORE_LOADS_H

#include "src/leader/seq/load.h"
#include "src/leader/store/store_link.h"

static inline void kvs_store_begin_admission(struct kvs_store_link *link)
{
    link->has_deferred = false;
}

/*
 * *n_tokens is a waiting sequence's hit in the pool. Raise it to what a load would give.
 * KVSHM_WAIT: its KV is on its way into the memory, or into the pool with another sequence's load.
 */
enum kvshm_status kvs_store_match(struct kvs_store_link *link, struct kvs_seq *seq,
                                  uint32_t *n_tokens);

/* The sequence has just been admitted, with or without a load. */
void kvs_store_note_admission(struct kvs_store_link *link, struct kvs_seq *seq);

/* And with that load from the store. */
void kvs_store_load(struct kvs_store_link *link, kvshm_seq handle, struct kvs_load load);

#endif

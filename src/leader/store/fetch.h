/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Having a sequence's KV brought from the disk and the remote into the store's memory. Its
 * admission waits for that, up to store_timeout_ms, and then loads whatever the memory has.
 *
 * Fetches begin while sequences queue, in the order of their creation, as long as what has been
 * read ahead stays within the client's quota.
 */
#ifndef KVS_LEADER_STORE_FETCH_H
#define KVS_LEADER_STORE_FETCH_H

#include "src/leader/store/store_link.h"

/* A sequence has been created. Returns whether that has started a fetch. */
bool kvs_store_fetch_ahead(struct kvs_store_link *link, kvshm_seq handle);

/* It has been admitted or has ended, so what was read ahead for it no longer counts. */
void kvs_store_end_fetch_ahead(struct kvs_store_link *link, struct kvs_seq *seq);

/*
 * For an admission whose hit in the pool is pool_tokens, and with the memory memory_tokens. Starts
 * a fetch if the lower tiers may have more. KVSHM_WAIT: the admission must wait for a fetch.
 */
enum kvshm_status kvs_store_fetch_for(struct kvs_store_link *link, struct kvs_seq *seq,
                                      uint32_t pool_tokens, uint32_t memory_tokens);

/* End the fetches that are over or late, and read further ahead. Returns whether any has ended. */
bool kvs_store_advance_fetches(struct kvs_store_link *link);

/* Whether that would end one that is over. The context is the link. */
bool kvs_store_has_fetched(void *context);

#endif

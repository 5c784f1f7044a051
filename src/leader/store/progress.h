/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Moving the store's work along. An admission that was told to wait becomes possible only in
 * kvs_store_advance(), which runs where transfers end too: at a commit, a poll or a wait. So an
 * engine that plans again after each of those misses nothing.
 */
#ifndef KVS_LEADER_STORE_PROGRESS_H
#define KVS_LEADER_STORE_PROGRESS_H

#include "src/leader/store/store_link.h"

/* Send the queued commands, and note whether an answer is awaited. It reads no answer. */
void kvs_store_flush(struct kvs_store_link *link);

/* The same, with the saves that have become possible. A private store answers them at once. */
void kvs_store_send(struct kvs_store_link *link);

/* Also take all answers, and end the fetches that are over. Returns whether anything has moved. */
bool kvs_store_advance(struct kvs_store_link *link);

/* Sleep until the store or a rank may have news, for a short while at most. */
enum kvshm_status kvs_store_sleep(struct kvs_store_link *link, bool (*has_news)(void *context),
                                  void *context, uint64_t deadline_ns);

/* kvshm_transfer_wait(), for a pool with or without a store. */
enum kvshm_status kvs_store_wait_for_transfer(struct kvs_store_link *link,
                                              struct kvs_tickets *tickets, uint32_t timeout_ms);

#endif

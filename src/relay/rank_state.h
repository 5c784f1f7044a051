/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Copying between a rank's part of the sync object and the struct kvs_rank_state that relays send.
 *
 * A rank stores its data first and then the counter that announces it. The copy keeps that promise
 * across hosts: loading reads each counter before the data that it announces, and storing writes
 * the fields in the reverse order.
 */
#ifndef KVS_RELAY_RANK_STATE_H
#define KVS_RELAY_RANK_STATE_H

#include "src/relay/records.h"

/* Load the fields of the rank's progress. To get the whole state, load the outline after it. */
void kvs_rank_state_load_progress(struct kvs_rank_state *state, const struct kvs_rank *rank);
void kvs_rank_state_load_outline(struct kvs_rank_state *state, const struct kvs_rank *rank);

/* Whether the rank has moved a counter that the leader may be waiting for, since `state`. */
bool kvs_rank_state_is_behind(const struct kvs_rank_state *state, const struct kvs_rank *rank);

/* Store the fields in which `now` differs from `was`. skew_ns is added to the times. */
void kvs_rank_state_store(struct kvs_rank *rank, const struct kvs_rank_state *now,
                          const struct kvs_rank_state *was, uint64_t skew_ns);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* What the leader asks of the connector: to load a sequence's KV, to save it, and to forget it. */
#ifndef KVS_LEADER_TRANSFER_CONNECTOR_H
#define KVS_LEADER_TRANSFER_CONNECTOR_H

#include "src/leader/seq/load.h"
#include "src/leader/transfer/tickets.h"

/*
 * Ask whether the connector has more of a waiting sequence than load->n_tokens. If so, *load
 * becomes the connector's. KVSHM_WAIT: ask again later.
 */
enum kvshm_status kvs_connector_match(struct kvs_tickets *tickets, const struct kvs_seq *seq,
                                      struct kvs_load *load);

/* The sequence has just been admitted with that load. */
void kvs_connector_load(struct kvs_tickets *tickets, kvshm_seq handle, struct kvs_load load);

/* Tell the connector, if there is one and it cares, to forget all that it has saved. */
void kvs_connector_reset(const struct kvs_tickets *tickets);

#endif

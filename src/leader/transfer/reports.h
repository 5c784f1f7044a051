/* SPDX-License-Identifier: Apache-2.0 */
/* How sent transfers end: by the ranks' reports, by a rank's death, or by the engine's word. */
#ifndef KVS_LEADER_TRANSFER_REPORTS_H
#define KVS_LEADER_TRANSFER_REPORTS_H

#include "src/leader/transfer/tickets.h"

/*
 * Read the new reports, and end the transfers that all ranks have now reported. KVSHM_CORRUPT
 * names a rank that has reported a transfer which is not open.
 */
enum kvshm_status kvs_reports_collect(struct kvs_tickets *tickets);

/* Whether the ranks have a transfer to report. */
static inline bool kvs_reports_are_due(const struct kvs_tickets *tickets)
{
    return kvs_tickets_count_sent(tickets) && tickets->ranks->n_ranks;
}

/* Collect until at least one transfer has ended. KVSHM_INVALID: the ranks know of none. */
enum kvshm_status kvs_reports_wait(struct kvs_tickets *tickets, uint32_t timeout_ms);

/* Count all transfers that rank r has yet to report as failed, and skip its unread reports. */
void kvs_reports_write_off(struct kvs_tickets *tickets, uint32_t r);

/* In a worker group without ranks, the engine reports. KVSHM_STALE: no such transfer was sent. */
enum kvshm_status kvs_reports_take_own(struct kvs_tickets *tickets, uint64_t ticket,
                                       uint32_t valid_tokens);

#endif

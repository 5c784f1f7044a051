/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reports finished KV transfers to the leader. A transfer is open from the step that carries it
 * until the rank reports it, and the leader keeps its blocks pinned for that long.
 *
 * A new leader does not know the tickets of the one before it. Transfers that are open when the
 * leader changes become "orphans": the rank shows only how many there are, and the new leader
 * unpins their blocks once every rank's count is zero.
 */
#ifndef KVS_WORKERS_LINK_REPORTER_H
#define KVS_WORKERS_LINK_REPORTER_H

#include "workers/link/link.h"

struct kvs_open_transfer {
    uint64_t ticket;     /* zero if there is none */
    uint64_t awaited_by; /* the step that cannot finish before this load, or zero */
    bool is_of_store;    /* so the library reports it, and not the engine */
};

struct kvs_reporter {
    struct kvs_open_transfer open[KVSHM_MAX_TRANSFERS]; /* at ticket % KVSHM_MAX_TRANSFERS */
    uint32_t n_open;
    uint32_t n_awaited[KVSHM_MAX_IN_FLIGHT]; /* for each ring entry, its step's open loads */
    uint64_t orphans[KVSHM_MAX_TRANSFERS];
    uint32_t n_orphans;
};

/* Open the transfers of a step that has just been taken. */
void kvs_reporter_add_step(struct kvs_reporter *reporter, const struct kvs_link *link,
                           const struct kvshm_step *step);

/* Report an open transfer or an orphan. KVSHM_STALE: the ticket is neither. */
enum kvshm_status kvs_reporter_report(struct kvs_reporter *reporter, struct kvs_link *link,
                                      const struct kvs_step_cursor *cursor, uint64_t ticket,
                                      uint32_t valid_tokens);

static inline bool kvs_reporter_is_of_store(const struct kvs_reporter *reporter, uint64_t ticket)
{
    const struct kvs_open_transfer *open = &reporter->open[ticket % KVSHM_MAX_TRANSFERS];

    return ticket && open->ticket == ticket && open->is_of_store;
}

/* For a recovery. With a new leader, kvs_reporter_can_change_leader() must be true. */
void kvs_reporter_rejoin(struct kvs_reporter *reporter, struct kvs_link *link, bool has_new_leader);

/* Whether there is room for all open transfers to become orphans. */
static inline bool kvs_reporter_can_change_leader(const struct kvs_reporter *reporter)
{
    return reporter->n_open + reporter->n_orphans <= KVSHM_MAX_TRANSFERS;
}

/* How many loads must be reported before the step in that ring entry can finish. */
static inline uint32_t kvs_reporter_n_awaited(const struct kvs_reporter *reporter,
                                              uint32_t ring_entry)
{
    return reporter->n_awaited[ring_entry];
}

#endif

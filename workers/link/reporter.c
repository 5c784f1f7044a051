/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/link/reporter.h"

#include "src/base/error.h"

void kvs_reporter_add_step(struct kvs_reporter *reporter, const struct kvs_link *link,
                           const struct kvshm_step *step)
{
    uint32_t ring_entry = kvs_link_ring_entry(link, step->number);
    uint32_t n_transfers =
        step->n_transfers + kvs_link_frame(link, ring_entry)->head->n_store_transfers;
    uint32_t n_awaited = 0;

    for (uint32_t i = 0; i < n_transfers; i++) {
        const struct kvshm_transfer *transfer = &step->transfers[i];
        bool is_awaited = transfer->type == KVSHM_TRANSFER_LOAD;

        reporter->open[transfer->ticket % KVSHM_MAX_TRANSFERS] = (struct kvs_open_transfer){
            transfer->ticket, is_awaited ? step->number : 0, .is_of_store = i >= step->n_transfers};
        n_awaited += is_awaited;
    }
    reporter->n_awaited[ring_entry] = n_awaited;
    reporter->n_open += n_transfers;
}

/*
 * The ring of reports cannot overflow: the leader has at most KVSHM_MAX_TRANSFERS transfers open,
 * and closes one only after it has read every rank's report of it.
 */
static void send_report(struct kvs_link *link, uint64_t ticket, uint32_t valid_tokens)
{
    struct kvs_rank *own = link->own;
    uint64_t n_reports = atomic_load_explicit(&own->n_reports, memory_order_relaxed);

    own->reports[n_reports % KVSHM_MAX_TRANSFERS] =
        (struct kvs_report){(uint32_t)ticket, valid_tokens};
    /* The leader must see the report, and may then give the blocks to other sequences. */
    atomic_store_explicit(&own->n_reports, n_reports + 1, memory_order_release);
    kvs_link_wake_leader(link);
}

static enum kvshm_status report_orphan(struct kvs_reporter *reporter, struct kvs_link *link,
                                       uint64_t ticket)
{
    for (uint32_t i = 0; i < reporter->n_orphans; i++) {
        if (reporter->orphans[i] == ticket) {
            reporter->orphans[i] = reporter->orphans[--reporter->n_orphans];
            atomic_store_explicit(&link->own->n_orphans, reporter->n_orphans, memory_order_release);
            kvs_link_wake_leader(link);
            return KVSHM_OK;
        }
    }
    return KVS_FAIL(KVSHM_STALE, "transfer %" PRIu64 " was reported, or never taken", ticket);
}

enum kvshm_status kvs_reporter_report(struct kvs_reporter *reporter, struct kvs_link *link,
                                      const struct kvs_step_cursor *cursor, uint64_t ticket,
                                      uint32_t valid_tokens)
{
    struct kvs_open_transfer *open = &reporter->open[ticket % KVSHM_MAX_TRANSFERS];

    if (!ticket || open->ticket != ticket)
        return report_orphan(reporter, link, ticket);

    /* A failed step finishes without its loads, and its ring entry may be another step's by now. */
    if (open->awaited_by > cursor->done)
        reporter->n_awaited[kvs_link_ring_entry(link, open->awaited_by)]--;
    open->ticket = 0;
    reporter->n_open--;
    send_report(link, ticket, valid_tokens);
    return KVSHM_OK;
}

void kvs_reporter_rejoin(struct kvs_reporter *reporter, struct kvs_link *link, bool has_new_leader)
{
    if (has_new_leader) {
        for (uint32_t i = 0; i < KVSHM_MAX_TRANSFERS; i++) {
            if (reporter->open[i].ticket)
                reporter->orphans[reporter->n_orphans++] = reporter->open[i].ticket;
            reporter->open[i].ticket = 0;
        }
        reporter->n_open = 0;
    }
    atomic_store(&link->own->n_orphans, reporter->n_orphans);
}

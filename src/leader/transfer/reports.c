/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/transfer/reports.h"

#include "src/base/clock.h"

/*
 * The leader can sleep on only one rank at a time, but any rank's report may be the one that ends a
 * transfer. So it wakes this often to collect from all.
 */
#define SLICE_NS (5 * KVS_MS)

static struct kvs_rank *rank_at(const struct kvs_tickets *tickets, uint32_t r)
{
    return kvs_segment_rank(tickets->ranks->segment, r);
}

/* Returns false, with nothing changed, unless that rank owes a report on that transfer. */
static bool take_report(struct kvs_tickets *tickets, uint32_t r, struct kvs_report report)
{
    struct kvs_ticket *ticket = kvs_tickets_entry(tickets, report.ticket);
    uint64_t bit = UINT64_C(1) << r % 64;

    if (!ticket->transfer.ticket || (uint32_t)ticket->transfer.ticket != report.ticket ||
        !ticket->published || (ticket->reported[r / 64] & bit))
        return false;

    KVS_CHANGING(tickets->changes);
    tickets->n_owed[r]--;
    ticket->reported[r / 64] |= bit;
    ticket->valid_tokens = kvs_min(ticket->valid_tokens, report.valid_tokens);
    if (++ticket->n_reports == tickets->ranks->n_ranks)
        kvs_tickets_end(tickets, ticket);
    return true;
}

void kvs_reports_write_off(struct kvs_tickets *tickets, uint32_t r)
{
    for (uint32_t i = 0; tickets->n_owed[r] && i < KVSHM_MAX_TRANSFERS; i++)
        take_report(tickets, r,
                    (struct kvs_report){(uint32_t)tickets->table[i].transfer.ticket, 0});
    tickets->n_read[r] = atomic_load(&rank_at(tickets, r)->n_reports);
}

/* The first rank that still runs a transfer of an earlier leader, or n_ranks. */
static uint32_t rank_behind_fence(const struct kvs_tickets *tickets)
{
    uint32_t r = 0;

    while (r < tickets->ranks->n_ranks &&
           !atomic_load_explicit(&rank_at(tickets, r)->n_orphans, memory_order_acquire))
        r++;
    return r;
}

enum kvshm_status kvs_reports_collect(struct kvs_tickets *tickets)
{
    if (tickets->n_fenced && rank_behind_fence(tickets) == tickets->ranks->n_ranks) {
        KVS_CHANGING(tickets->changes);
        kvs_tickets_lift_fence(tickets);
    }
    for (uint32_t r = 0; tickets->n_open && r < tickets->ranks->n_ranks; r++) {
        struct kvs_rank *rank = rank_at(tickets, r);
        /* Pairs with the rank's release of this count, after it has written the report. */
        uint64_t n_reports = atomic_load_explicit(&rank->n_reports, memory_order_acquire);

        for (uint64_t *n_read = &tickets->n_read[r]; *n_read < n_reports; ++*n_read) {
            if (!take_report(tickets, r, rank->reports[*n_read % KVSHM_MAX_TRANSFERS])) {
                kvs_set_error("reports a transfer that is not open for it");
                return kvs_ranks_blame(tickets->ranks, r, KVSHM_CORRUPT);
            }
        }
    }
    return KVSHM_OK;
}

/* The next report of the rank that owes the most; or, if none owes any, the end of the fence. */
static struct kvs_goal next_goal(const struct kvs_tickets *tickets)
{
    uint32_t r = 0;

    for (uint32_t other = 1; other < tickets->ranks->n_ranks; other++)
        r = tickets->n_owed[other] > tickets->n_owed[r] ? other : r;
    if (tickets->n_owed[r])
        return (struct kvs_goal){KVS_GOAL_TRANSFERRED, tickets->n_read[r] + 1, r, r + 1, false};
    return kvs_goal_for_all(tickets->ranks, KVS_GOAL_UNFENCED, 0);
}

/* Record the wait for stall detection. Waits that are up to two seconds apart count as one. */
static void show_wait(const struct kvs_tickets *tickets, const struct kvs_goal *goal)
{
    struct kvs_transfer_wait *wait = &tickets->ranks->segment->header->transfer_wait;
    uint64_t now_ns = kvs_now_ns();

    atomic_store(&wait->rank, goal->counter == KVS_GOAL_UNFENCED ? rank_behind_fence(tickets)
                                                                 : goal->first_rank);
    if (!atomic_load(&wait->first_ns) || now_ns - atomic_load(&wait->last_ns) > 2 * KVS_S)
        atomic_store(&wait->first_ns, now_ns);
    atomic_store(&wait->last_ns, now_ns);
}

enum kvshm_status kvs_reports_wait(struct kvs_tickets *tickets, uint32_t timeout_ms)
{
    if (!kvs_reports_are_due(tickets))
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no transfer that ranks could report",
                        tickets->ranks->segment->name.text);

    uint32_t n_open = kvs_tickets_count_sent(tickets);
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status;
    while (!(status = kvs_reports_collect(tickets)) && kvs_tickets_count_sent(tickets) == n_open) {
        const struct kvs_goal goal = next_goal(tickets);
        uint64_t slice_end_ns = kvs_min64(deadline_ns, kvs_now_ns() + SLICE_NS);

        /* A leader that only looks is not held up, unless it then sleeps on its descriptor. */
        if (timeout_ms || kvs_alarm_is_open(&tickets->ranks->alarm))
            show_wait(tickets, &goal);
        status = kvs_ranks_wait(tickets->ranks, &goal, slice_end_ns);
        if (status && (status != KVSHM_TIMED_OUT || slice_end_ns == deadline_ns))
            break;
    }
    return status;
}

enum kvshm_status kvs_reports_take_own(struct kvs_tickets *tickets, uint64_t ticket,
                                       uint32_t valid_tokens)
{
    if (tickets->ranks->n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "only the ranks of group \"%s\" can end its transfers",
                        tickets->ranks->segment->name.text);

    struct kvs_ticket *open = ticket && tickets->n_open ? kvs_tickets_entry(tickets, ticket) : NULL;
    if (!open || open->transfer.ticket != ticket || !open->published)
        return KVS_FAIL(KVSHM_STALE, "transfer %" PRIu64 " has ended, or was never published",
                        ticket);
    open->valid_tokens = valid_tokens;
    kvs_tickets_end(tickets, open);
    return KVSHM_OK;
}

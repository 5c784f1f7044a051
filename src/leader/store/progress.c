/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/progress.h"

#include "src/leader/store/fetch.h"
#include "src/leader/store/saves.h"
#include "src/leader/transfer/reports.h"
#include "src/store/commands.h"

/* The leader can sleep on only one thing, and the store cannot set off its alarm. */
#define POLL_NS KVS_MS

/* Only kvs_store_advance() ends a wait for the store, so that the engine learns of its end. */
static void note_busy(struct kvs_store_link *link)
{
    if (!kvs_store_link_is_busy(link))
        return;
    kvs_tickets_await_store(link->tickets, true);
    kvs_alarm_hasten(&link->tickets->ranks->alarm, link->now_ns + POLL_NS);
}

void kvs_store_flush(struct kvs_store_link *link)
{
    if (!link->tickets)
        return;
    if (kvs_channel_is_open(&link->channel)) {
        kvs_backlog_drain(&link->backlog, &link->channel);
        if (link->channel.n_sent < link->channel.n_written)
            kvs_channel_send(&link->channel, link->n_fetches);
    }
    note_busy(link);
}

/* The leader is a private store's server, so that has no backlog for long. */
static bool exchange(struct kvs_store_link *link)
{
    struct kvs_channel *channel = &link->channel;
    bool has_moved = false;

    do {
        kvs_backlog_drain(&link->backlog, channel);
        if (kvs_store_is_private(&channel->store) && channel->n_read < channel->n_written) {
            kvs_channel_send(channel, false);
            kvs_commands_execute(&channel->store, &link->private_tier, 0, NULL);
        }
    } while (kvs_store_take_answers(link) && (has_moved = true));
    return has_moved;
}

void kvs_store_send(struct kvs_store_link *link)
{
    if (!link->tickets)
        return;

    KVS_CHANGING(link->tickets->changes);
    kvs_store_offer_parked(link);
    if (kvs_store_is_private(&link->channel.store))
        exchange(link);
    kvs_store_flush(link);
}

bool kvs_store_advance(struct kvs_store_link *link)
{
    if (!link->tickets)
        return false;

    KVS_CHANGING(link->tickets->changes);
    bool was_busy = link->tickets->awaits_store;
    bool has_moved = false;

    kvs_store_link_refresh(link);
    kvs_store_offer_parked(link);
    if (kvs_channel_is_open(&link->channel))
        has_moved = exchange(link);
    has_moved |= kvs_store_advance_fetches(link);
    if (link->awaits_ranks && (!link->lacks_ranks || link->now_ns >= link->ranks_deadline_ns)) {
        link->awaits_ranks = false;
        has_moved = true;
    }
    kvs_store_flush(link);
    kvs_tickets_await_store(link->tickets, kvs_store_link_is_busy(link));
    return has_moved || (was_busy && !link->tickets->awaits_store);
}

enum kvshm_status kvs_store_sleep(struct kvs_store_link *link, bool (*has_news)(void *context),
                                  void *context, uint64_t deadline_ns)
{
    struct kvs_tickets *tickets = link->tickets;

    if (link->is_served)
        kvs_channel_send(&link->channel, true);
    if (kvs_reports_are_due(tickets)) {
        enum kvshm_status status = kvs_reports_wait(tickets, POLL_NS / KVS_MS);

        return status == KVSHM_TIMED_OUT ? KVSHM_OK : status;
    }
    if (!link->is_served)
        kvs_sleep_ns(POLL_NS);
    else if (kvs_channel_wait(&link->channel, has_news, context,
                              kvs_min64(deadline_ns, link->now_ns + 10 * POLL_NS)))
        return KVSHM_OK;
    return kvs_ranks_check_health(tickets->ranks);
}

enum kvshm_status kvs_store_wait_for_transfer(struct kvs_store_link *link,
                                              struct kvs_tickets *tickets, uint32_t timeout_ms)
{
    if (!tickets->awaits_store) {
        enum kvshm_status status = kvs_reports_wait(tickets, timeout_ms);

        if (!status)
            kvs_store_advance(link);
        return status;
    }

    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    uint32_t n_sent = kvs_tickets_count_sent(tickets);
    for (;;) {
        enum kvshm_status status = kvs_reports_collect(tickets);

        if (status || kvs_store_advance(link) || kvs_tickets_count_sent(tickets) < n_sent)
            return status;
        if (link->now_ns >= deadline_ns)
            return KVS_FAIL(KVSHM_TIMED_OUT, "no transfer has ended, and the store has no news");
        if ((status = kvs_store_sleep(link, kvs_store_has_fetched, link, deadline_ns)))
            return status;
    }
}

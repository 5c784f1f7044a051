/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A relay's loop. The link between hosts offers nothing to sleep on, so the relay polls it between
 * short sleeps on a wakeup, which the local leader or a local rank can end early.
 */
#include "src/relay/relay.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shm/erase.h"
#include "shm/leftovers.h"
#include "shm/limits.h"
#include "shm/segment_leader.h"
#include "shm/segment_rank.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/relay/feed.h"
#include "src/relay/part.h"

enum {
    FULL_CHECK_MS = 10, /* between checks of locks and of fields that signal no wakeup */
    LONGEST_SLEEP_MS = 5,
    HEARTBEAT_MS = 100, /* fixed, since another host's link_ms may be shorter than ours */
    LINGER_MS = 200
};

struct relay {
    const struct kvs_relay_opts *opts;
    uint32_t first_peer; /* the hosts that it talks to */
    uint32_t end_peer;
    uint32_t first_rank; /* this host's */
    uint32_t end_rank;
    struct kvs_segment segment; /* without a header until the worker group exists */
    struct kvs_feed feed;
    struct kvs_writer writer;
    /* Except on the hub: how far the payloads and the message ring have been erased. */
    uint64_t erased_step;
    uint64_t erased_position;
    uint64_t active_ns;
    uint64_t checked_ns;
    uint64_t sent_ns;
    uint64_t heard_ns[KVSHM_MAX_RANKS]; /* zero once that host has said goodbye */
    struct kvs_part parts[KVSHM_MAX_RANKS];
};

static bool is_hub(const struct relay *relay)
{
    return relay->opts->host == 0;
}

static bool is_local(const struct relay *relay, uint32_t r)
{
    return r >= relay->first_rank && r < relay->end_rank;
}

static struct kvs_rank *rank_at(const struct relay *relay, uint32_t r)
{
    return kvs_segment_rank(&relay->segment, r);
}

static enum kvshm_status blame(const struct relay *relay, uint32_t host, enum kvshm_status status)
{
    return KVS_FAIL(status, "%s %s", relay->opts->host_names[host], kvshm_last_error());
}

static enum kvshm_status flush(struct relay *relay)
{
    const struct kvs_host_link *link = &relay->opts->link;
    struct kvs_writer *writer = &relay->writer;
    enum kvshm_status failure = KVSHM_OK;

    if (writer->has_failed)
        return KVS_FAIL(KVSHM_NO_MEMORY, "a message for other hosts is too large");
    for (uint32_t host = relay->first_peer; host < relay->end_peer; host++) {
        enum kvshm_status status =
            relay->heard_ns[host] ? link->send(link->context, host, writer->data, writer->bytes)
                                  : KVSHM_OK;

        failure = status ? blame(relay, host, status) : failure;
    }
    relay->sent_ns = kvs_now_ns();
    return failure;
}

static enum kvshm_status check_params(const struct relay *relay, const struct kvs_params *params)
{
    const struct kvs_relay_opts *opts = relay->opts;

    if (params->n_ranks != opts->n_hosts * opts->host_ranks)
        return KVS_FAIL(KVSHM_INVALID, "the group has %u ranks, not %u on each of %u hosts",
                        params->n_ranks, opts->host_ranks, opts->n_hosts);
    if (params->recovery_ms)
        return KVS_FAIL(KVSHM_INVALID, "a group on several hosts cannot have recovery_ms");
    return kvs_params_check(params);
}

static void name_hosts(const struct relay *relay)
{
    for (uint32_t r = 0; r < relay->segment.params.n_ranks; r++)
        if (!is_local(relay, r))
            memcpy(rank_at(relay, r)->host, relay->opts->host_names[r / relay->opts->host_ranks],
                   KVS_HOST_BYTES);
}

static enum kvshm_status find_group(struct relay *relay)
{
    struct kvs_segment *segment = &relay->segment;
    enum kvshm_status status = kvs_segment_stand_in(segment, &relay->opts->name);

    if (status || (status = check_params(relay, &segment->params)))
        return status == KVSHM_WAIT ? KVSHM_OK : status;
    name_hosts(relay);
    kvs_writer_record(&relay->writer, KVS_RECORD_GROUP, KVS_FORMAT);
    kvs_writer_put(&relay->writer, &(uint32_t){KVS_WIRE_VERSION}, sizeof(uint32_t));
    kvs_writer_put_structs(&relay->writer, &kvs_params_fields, &segment->params, 1);
    return KVSHM_OK;
}

static enum kvshm_status copy_group(struct relay *relay, uint32_t format,
                                    struct kvs_reader *content)
{
    struct kvs_segment_spec spec = {0};
    struct kvs_params *params = &spec.params;
    uint32_t version;

    if (format != KVS_FORMAT)
        return KVS_FAIL(KVSHM_INVALID, "the leader's segment has format %u, and ours would have %u",
                        format, KVS_FORMAT);
    if (relay->segment.header || !kvs_reader_get(content, &version, sizeof(version)))
        return KVSHM_CORRUPT;
    if (version != KVS_WIRE_VERSION)
        return KVS_FAIL(KVSHM_INVALID,
                        "the leader's relay has protocol version %u, and ours has %u: install the "
                        "same kvshm on every host",
                        version, KVS_WIRE_VERSION);
    if (!kvs_reader_get_structs(content, &kvs_params_fields, params, 1))
        return KVSHM_CORRUPT;

    enum kvshm_status status = check_params(relay, params);
    if (status)
        return status;
    spec.needed_bytes = kvs_segment_bytes(params, NULL, 0);
    status = kvs_segment_create(&relay->segment, &relay->opts->name, &spec);
    if (status)
        return status;
    relay->segment.header->is_relayed = 1;
    name_hosts(relay);
    kvs_segment_announce(&relay->segment);
    return KVSHM_OK;
}

/*
 * This also shows other hosts' ranks as up to date, so that an inspector on this host blames only
 * the ranks whose progress it can see.
 */
static void wake_local_ranks(const struct relay *relay)
{
    kvs_segment_wake_ranks(&relay->segment);
    for (uint32_t r = 0; r < relay->segment.params.n_ranks; r++) {
        if (!is_local(relay, r)) {
            atomic_store_explicit(&rank_at(relay, r)->done, kvs_feed_published(&relay->feed),
                                  memory_order_relaxed);
            atomic_store_explicit(&rank_at(relay, r)->step, kvs_feed_published(&relay->feed),
                                  memory_order_relaxed);
        }
    }
}

static enum kvshm_status read_part(struct relay *relay, uint32_t host,
                                   const struct kvs_record *record, struct kvs_reader *content,
                                   uint64_t skew_ns)
{
    uint32_t r = record->index;

    if (r >= relay->segment.params.n_ranks ||
        (is_hub(relay) ? r / relay->opts->host_ranks != host : record->type != KVS_RECORD_RANK))
        return KVSHM_CORRUPT;
    if (is_local(relay, r)) /* all hosts get the same message */
        return KVSHM_OK;

    enum kvshm_status status =
        kvs_part_read(&relay->parts[r], &relay->segment, record, content, skew_ns);
    if (is_hub(relay) && record->type == KVS_RECORD_RANK)
        kvs_segment_wake_leader(&relay->segment, rank_at(relay, r));
    else if (!is_hub(relay))
        atomic_store(&rank_at(relay, r)->worked_ns, kvs_now_ns());
    return status;
}

static enum kvshm_status read_record(struct relay *relay, uint32_t host,
                                     const struct kvs_record *record, struct kvs_reader *content,
                                     uint64_t skew_ns)
{
    if (record->type == KVS_RECORD_END) {
        relay->heard_ns[host] = 0;
        return KVS_FAIL(record->index ? KVSHM_CLOSED : KVSHM_PEER_DEAD, "%s has ended: %.*s",
                        relay->opts->host_names[host], (int)kvs_min64(content->left, 400),
                        content->at);
    }
    if (record->type == KVS_RECORD_GROUP && !is_hub(relay))
        return copy_group(relay, record->index, content);
    if (!relay->segment.header)
        return KVSHM_CORRUPT;
    if (record->type == KVS_RECORD_RANK || record->type == KVS_RECORD_REPLY ||
        record->type == KVS_RECORD_REPORTS)
        return read_part(relay, host, record, content, skew_ns);
    if (is_hub(relay)) {
        relay->heard_ns[host] = 0;
        return record->type == KVS_RECORD_BYE && kvs_feed_is_closed(&relay->feed) ? KVSHM_OK
                                                                                  : KVSHM_CORRUPT;
    }

    enum kvshm_status status = kvs_feed_read(&relay->feed, &relay->segment, record->type, content);
    if (!status && record->type == KVS_RECORD_COUNTERS)
        wake_local_ranks(relay);
    return status;
}

static enum kvshm_status read_message(struct relay *relay, uint32_t host,
                                      struct kvs_reader *message)
{
    uint64_t now_ns = relay->heard_ns[host] = kvs_now_ns();
    uint64_t sent_ns = 0;
    enum kvshm_status status =
        kvs_reader_get(message, &sent_ns, sizeof(sent_ns)) ? KVSHM_OK : KVSHM_CORRUPT;

    while (!status && message->left) {
        struct kvs_record record;
        struct kvs_reader content;

        relay->active_ns = now_ns;
        status = kvs_reader_record(message, &record, &content)
                     ? read_record(relay, host, &record, &content, now_ns - sent_ns)
                     : KVSHM_CORRUPT;
    }
    if (status == KVSHM_CORRUPT)
        kvs_set_error("%s has sent a damaged message", relay->opts->host_names[host]);
    return status;
}

static enum kvshm_status receive(struct relay *relay, uint32_t host)
{
    const struct kvs_host_link *link = &relay->opts->link;
    struct kvs_reader message;

    while (relay->heard_ns[host]) {
        enum kvshm_status status = link->receive(link->context, host, &message);

        if (status == KVSHM_WAIT &&
            kvs_now_ns() - relay->heard_ns[host] < relay->opts->link_ms * KVS_MS)
            break;
        if (status == KVSHM_WAIT)
            kvs_set_error("has been silent for %g s: it is down, or its link is",
                          relay->opts->link_ms / 1000.0);
        if (status)
            return blame(relay, host, KVSHM_PEER_DEAD);
        if ((status = read_message(relay, host, &message)))
            return status;
    }
    return KVSHM_OK;
}

/*
 * Call it between reading the ranks' progress and sending it. Until the leader hears of that
 * progress, it cannot send anything that reuses the bytes that it frees.
 */
static void erase_used(struct relay *relay)
{
    uint64_t done = kvs_feed_published(&relay->feed);

    for (uint32_t r = relay->first_rank; r < relay->end_rank; r++)
        done = kvs_min64(done, atomic_load(&rank_at(relay, r)->done));
    while (relay->erased_step < done)
        kvs_erase_payload(&relay->segment, ++relay->erased_step);
    kvs_erase_read_mail(&relay->segment, relay->first_rank, relay->end_rank,
                        &relay->erased_position);
}

/* A rank's lock is probed before its part is read, so its last stores are sent with its death. */
static enum kvshm_status write_changes(struct relay *relay, bool checks_all)
{
    struct kvs_segment *segment = &relay->segment;
    enum kvshm_status status =
        checks_all && is_hub(relay) ? kvs_segment_check_leader(segment) : KVSHM_OK;

    for (uint32_t r = relay->first_rank; checks_all && r < relay->end_rank; r++)
        kvs_part_probe(&relay->parts[r], segment, r);
    for (uint32_t r = relay->first_rank; !is_hub(relay) && r < relay->end_rank; r++)
        if (checks_all || kvs_part_is_behind(&relay->parts[r], segment, r))
            kvs_part_write(&relay->parts[r], segment, r, &relay->writer);
    if (!is_hub(relay))
        erase_used(relay);
    if (!is_hub(relay) || status == KVSHM_PEER_DEAD)
        return status;

    /* Ranks exit once the worker group has closed, which must not be reported as their death. */
    status = kvs_feed_write(&relay->feed, segment, &relay->writer);
    for (uint32_t r = 0;
         checks_all && !kvs_feed_is_closed(&relay->feed) && r < segment->params.n_ranks; r++)
        kvs_part_write_outline(&relay->parts[r], segment, r, &relay->writer);
    return status;
}

static enum kvshm_status send_changes(struct relay *relay)
{
    uint64_t now_ns = kvs_now_ns();
    bool checks_all = now_ns - relay->checked_ns >= FULL_CHECK_MS * KVS_MS || *relay->opts->stop;
    enum kvshm_status status = KVSHM_OK;

    kvs_writer_reset(&relay->writer);
    relay->checked_ns = checks_all ? now_ns : relay->checked_ns;
    if (is_hub(relay) && !relay->segment.header && checks_all)
        status = find_group(relay);
    if (!status && relay->segment.header)
        status = write_changes(relay, checks_all);
    if (!is_hub(relay) && kvs_feed_is_closed(&relay->feed))
        kvs_writer_record(&relay->writer, KVS_RECORD_BYE, 0);
    if (!kvs_writer_is_empty(&relay->writer))
        relay->active_ns = now_ns;
    else if (now_ns - relay->sent_ns < HEARTBEAT_MS * KVS_MS || kvs_feed_is_closed(&relay->feed))
        return status;
    return status ? status : flush(relay);
}

static bool has_changes(void *context)
{
    const struct relay *relay = context;

    for (uint32_t r = relay->first_rank; !is_hub(relay) && r < relay->end_rank; r++)
        if (kvs_part_is_behind(&relay->parts[r], &relay->segment, r))
            return true;
    return is_hub(relay) && kvs_feed_is_behind(&relay->feed, &relay->segment);
}

static enum kvshm_status restart_link_timeouts(void *context, bool was_suspended)
{
    struct relay *relay = context;

    for (uint32_t host = relay->first_peer; was_suspended && host < relay->end_peer; host++)
        relay->heard_ns[host] = relay->heard_ns[host] ? kvs_now_ns() : 0;
    return KVSHM_OK;
}

/* A sleep lasts about 1/64 of the time since the last activity, which bounds the added delay. */
static void sleep_briefly(struct relay *relay, uint64_t spin_ns)
{
    uint64_t now_ns = kvs_now_ns();
    uint64_t idle_ns = now_ns - relay->active_ns;
    uint64_t sleep_ns = kvs_min64(20 * KVS_US + idle_ns / 64, LONGEST_SLEEP_MS * KVS_MS);
    const struct kvs_wait wait = {has_changes, restart_link_timeouts, relay, 0, now_ns + sleep_ns};
    uint32_t r = relay->first_rank;

    if (idle_ns < spin_ns)
        return;
    if (!relay->segment.header) {
        kvs_sleep_ns(sleep_ns);
    } else if (is_hub(relay)) {
        kvs_wakeup_wait(&rank_at(relay, relay->end_rank)->rank_wakeup, &wait);
    } else {
        for (uint32_t i = r; i < relay->end_rank; i++)
            r = atomic_load(&rank_at(relay, i)->done) < atomic_load(&rank_at(relay, r)->done) ? i
                                                                                              : r;
        kvs_wakeup_wait(&rank_at(relay, r)->leader_wakeup, &wait);
    }
}

static bool has_finished(const struct relay *relay)
{
    for (uint32_t host = 1; is_hub(relay) && host < relay->end_peer; host++)
        if (relay->heard_ns[host])
            return false;
    return kvs_feed_is_closed(&relay->feed);
}

static enum kvshm_status serve(struct relay *relay)
{
    uint64_t spin_ns = kvs_spin_ns(0, relay->opts->host_ranks + 1);

    for (;; sleep_briefly(relay, spin_ns)) {
        bool stops = *relay->opts->stop;
        enum kvshm_status status = KVSHM_OK;

        for (uint32_t host = relay->first_peer; !status && host < relay->end_peer; host++)
            status = receive(relay, host);
        if (status || (status = send_changes(relay)) || has_finished(relay))
            return status;
        if (stops)
            return KVS_FAIL(KVSHM_CLOSED, "its group is being stopped");
    }
}

/*
 * Tell the other relays why we end. If another relay was told to stop, this host probably will be
 * too, so linger for that. Otherwise the other hosts' ranks would seem to have died first.
 */
static void announce_end(struct relay *relay, enum kvshm_status status)
{
    char reason[512];

    snprintf(reason, sizeof(reason), "%s", kvshm_last_error());
    relay->writer.has_failed = false;
    kvs_writer_reset(&relay->writer);
    kvs_writer_record(&relay->writer, KVS_RECORD_END, status == KVSHM_CLOSED);
    kvs_writer_put(&relay->writer, reason, strlen(reason) + 1);
    flush(relay);
    if (status == KVSHM_CLOSED && !*relay->opts->stop)
        kvs_sleep_ns(LINGER_MS * KVS_MS);
    kvs_set_error("%s", reason);
}

enum kvshm_status kvs_relay_run(const struct kvs_relay_opts *opts)
{
    struct relay *relay = calloc(1, sizeof(*relay));

    if (!relay)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    relay->opts = opts;
    relay->first_peer = opts->host ? 0 : 1;
    relay->end_peer = opts->host ? 1 : opts->n_hosts;
    relay->first_rank = opts->host * opts->host_ranks;
    relay->end_rank = relay->first_rank + opts->host_ranks;
    relay->segment.fd = relay->segment.sync_fd = -1;
    relay->active_ns = kvs_now_ns();
    for (uint32_t host = relay->first_peer; host < relay->end_peer; host++)
        relay->heard_ns[host] = relay->active_ns;
    for (uint32_t r = 0; r < KVSHM_MAX_RANKS; r++)
        kvs_part_init(&relay->parts[r]);

    enum kvshm_status status = opts->n_hosts > 1 ? serve(relay) : KVSHM_OK;
    if (status)
        announce_end(relay, status);
    relay->segment.unlinks &= !status || (status == KVSHM_CLOSED && !*opts->stop);
    kvs_segment_close(&relay->segment);
    kvs_leftovers_erase(opts->name.text);
    free(relay->writer.data);
    free(relay);
    return status;
}

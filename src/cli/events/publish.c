/* SPDX-License-Identifier: Apache-2.0 */
/* Passes a group's events through the key tree into batches, and decides when those are sent. */
#include "src/cli/events/publish.h"

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/events/key_tree.h"
#include "src/cli/events/wire.h"

enum {
    BATCH_BYTES = 1 << 16, /* a batch is sent once it has this many */
    ROUND_EVENTS = 1 << 17 /* the most to read before the subscribers get a turn */
};

/* A router notices a gap only when a batch comes, so an idle publisher sends empty ones. */
#define LONGEST_SILENCE_S 1.0

/* A snapshot goes to all subscribers, so those who ask at about the same time share one. */
#define SNAPSHOT_PAUSE_S 1.0

struct publisher {
    struct kvshm_events *events;
    struct key_tree *tree;
    struct wire_batch *batch;
    struct channel *channel;
    bool batch_clears;
    bool is_muted; /* the reader is listing its keys anew, and our own snapshot will follow */
    bool owes_snapshot;
    double sent_at_s;
    double next_snapshot_s;
};

static void send_batch(struct publisher *publisher)
{
    size_t bytes;
    const char *payload = wire_batch_finish(publisher->batch, &bytes);

    channel_send(publisher->channel, payload, bytes, publisher->batch_clears);
    publisher->batch_clears = false;
    publisher->sent_at_s = now_s();
}

static void add(void *context, const struct kvshm_event *event)
{
    struct publisher *publisher = context;

    if (publisher->is_muted)
        return;
    publisher->batch_clears |= event->type == KVSHM_EVENT_CLEARED;
    wire_batch_add(publisher->batch, event);
    if (wire_batch_bytes(publisher->batch) >= BATCH_BYTES)
        send_batch(publisher);
}

/* Wait for one event, and take those that are ready behind it. */
static enum kvshm_status read_events(struct publisher *publisher)
{
    for (int i = 0; i < ROUND_EVENTS; i++) {
        const struct kvshm_event *event;
        enum kvshm_status status =
            kvshm_events_next(publisher->events, i ? 0 : INTERRUPT_POLL_MS, &event);

        if (status)
            return status == KVSHM_TIMED_OUT ? KVSHM_OK : status;
        publisher->is_muted |= event->type == KVSHM_EVENT_SNAPSHOT;
        key_tree_apply(publisher->tree, event);
    }
    return KVSHM_OK;
}

static void send_what_is_due(struct publisher *publisher)
{
    bool pays = publisher->owes_snapshot && now_s() >= publisher->next_snapshot_s;

    if (pays || publisher->is_muted) {
        publisher->is_muted = publisher->owes_snapshot = false;
        key_tree_list(publisher->tree);
    }
    if (pays)
        publisher->next_snapshot_s = now_s() + SNAPSHOT_PAUSE_S;
    if (wire_batch_bytes(publisher->batch) || now_s() >= publisher->sent_at_s + LONGEST_SILENCE_S)
        send_batch(publisher);
}

static int serve(struct publisher *publisher)
{
    enum kvshm_status status = KVSHM_OK;

    while (!was_interrupted() && !(status = read_events(publisher))) {
        send_what_is_due(publisher);
        publisher->owes_snapshot |= channel_serve(publisher->channel);
    }

    /* Subscribers get no more updates, so have them forget all keys, even if the cache lives on. */
    wire_batch_add(publisher->batch, &(struct kvshm_event){.type = KVSHM_EVENT_CLEARED});
    send_batch(publisher);
    return status && status != KVSHM_CLOSED ? fail_with(status) : EXIT_OK;
}

int events_publish(struct kvshm_events *events, const struct publish_opts *opts)
{
    struct publisher publisher = {
        .events = events,
        .tree = key_tree_create(add, &publisher),
        .batch = wire_batch_create(opts->dp_rank, opts->whole_hashes),
    };
    int status = channel_open(&opts->channel, &publisher.channel);

    if (!status)
        status = serve(&publisher);
    channel_close(publisher.channel);
    wire_batch_free(publisher.batch);
    key_tree_free(publisher.tree);
    return status;
}

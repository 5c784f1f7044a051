/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Publishes events as vLLM does: numbered batches on a PUB socket, and a ROUTER socket that sends
 * the latest 10,000 again on request.
 *
 * In vLLM, a subscriber that needs an older batch stays wrong for good. Here such a request leads
 * to a snapshot of all cached keys, unless the kept batches already start over from an empty cache.
 */
#include "src/cli/events/publish.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/interrupt.h"
#include "src/cli/common/memory.h"
#include "src/cli/events/wire.h"

enum {
    KEPT_BATCHES = 10000,
    BATCH_BYTES = 1 << 16, /* a batch is sent once it has this many */
    LINGER_MS = 1000
};

#define END_OF_REPLAY UINT64_MAX

struct publisher {
    struct kvshm_events *events;
    const struct publish_opts *opts;
    void *context;
    void *live;
    void *replays;
    struct wire_batch *batch;
    uint64_t n_sent;
    uint64_t last_clearing_batch; /* the latest with an AllBlocksCleared */
    zmq_msg_t kept[KEPT_BATCHES];
};

static int bind_socket(struct publisher *publisher, int type, const char *endpoint, void **socket)
{
    /* A whole replay must fit in a peer's queue, or its end would be dropped. */
    const int queued_messages = 2 * KEPT_BATCHES;
    const int linger_ms = LINGER_MS;
    const int64_t request_bytes = 4096;

    *socket = zmq_socket(publisher->context, type);
    if (!*socket || zmq_setsockopt(*socket, ZMQ_SNDHWM, &queued_messages, sizeof(int)) != 0 ||
        zmq_setsockopt(*socket, ZMQ_LINGER, &linger_ms, sizeof(int)) != 0 ||
        zmq_setsockopt(*socket, ZMQ_MAXMSGSIZE, &request_bytes, sizeof(request_bytes)) != 0 ||
        zmq_bind(*socket, endpoint) != 0) {
        int error = errno;

        return FAIL(error == EINVAL || error == EPROTONOSUPPORT ? EXIT_USAGE : EXIT_FAILED,
                    "cannot bind \"%s\": %s", endpoint, zmq_strerror(error));
    }
    return EXIT_OK;
}

/*
 * Sending never blocks. ZeroMQ drops what a peer has no room for, and the peer sees a gap in the
 * batch numbers.
 */
static void send_batch(struct publisher *publisher, void *socket, uint64_t number)
{
    const char *topic = number == END_OF_REPLAY ? "" : publisher->opts->topic;
    uint64_t big_endian = htobe64(number);
    zmq_msg_t payload;

    zmq_msg_init(&payload);
    if (number != END_OF_REPLAY)
        zmq_msg_copy(&payload, &publisher->kept[number % KEPT_BATCHES]);
    zmq_send(socket, topic, strlen(topic), ZMQ_SNDMORE);
    zmq_send(socket, &big_endian, sizeof(big_endian), ZMQ_SNDMORE);
    zmq_msg_send(&payload, socket, 0);
    zmq_msg_close(&payload);
}

static void flush(struct publisher *publisher)
{
    zmq_msg_t *kept = &publisher->kept[publisher->n_sent % KEPT_BATCHES];
    size_t bytes;

    if (!wire_batch_bytes(publisher->batch))
        return;

    const char *payload = wire_batch_finish(publisher->batch, &bytes);
    zmq_msg_close(kept);
    if (zmq_msg_init_size(kept, bytes) != 0)
        exit(FAIL(EXIT_FAILED, "out of memory for a batch of events"));
    memcpy(zmq_msg_data(kept), payload, bytes);
    send_batch(publisher, publisher->live, publisher->n_sent++);
}

static void add(struct publisher *publisher, const struct kvshm_event *event)
{
    if (event->type == KVSHM_EVENT_SNAPSHOT || event->type == KVSHM_EVENT_CLEARED)
        publisher->last_clearing_batch = publisher->n_sent;
    wire_batch_add(publisher->batch, event);
}

/* Wait for one event, add those that are ready behind it, and send them as one batch. */
static enum kvshm_status publish_batch(struct publisher *publisher)
{
    const struct kvshm_event *event;
    enum kvshm_status status = KVSHM_OK;

    while (!status && wire_batch_bytes(publisher->batch) < BATCH_BYTES) {
        status = kvshm_events_next(
            publisher->events, wire_batch_bytes(publisher->batch) ? 0 : INTERRUPT_POLL_MS, &event);
        if (!status)
            add(publisher, event);
    }
    flush(publisher);
    return status == KVSHM_TIMED_OUT ? KVSHM_OK : status;
}

struct request {
    char peer[256];
    size_t peer_bytes;
    uint64_t first;
};

/*
 * Read a replay request, if one is waiting. It has three frames: the peer's id, an empty frame, and
 * the number of the first batch wanted. Anything else is dropped.
 */
static bool receive(void *socket, struct request *request)
{
    int peer_bytes = zmq_recv(socket, request->peer, sizeof(request->peer), ZMQ_DONTWAIT);
    int n_frames = 1;
    int bytes = 0;
    int more = 0;

    if (peer_bytes < 0)
        return false;
    for (; zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof(more)}) == 0 && more;
         n_frames++)
        bytes = zmq_recv(socket, &request->first, sizeof(request->first), 0);
    request->peer_bytes = (size_t)peer_bytes;
    request->first = be64toh(request->first);
    return n_frames == 3 && bytes == sizeof(request->first) &&
           request->peer_bytes < sizeof(request->peer);
}

static void answer(struct publisher *publisher, const struct request *request, uint64_t number)
{
    zmq_send(publisher->replays, request->peer, request->peer_bytes, ZMQ_SNDMORE);
    zmq_send(publisher->replays, "", 0, ZMQ_SNDMORE);
    send_batch(publisher, publisher->replays, number);
}

static void serve_replay(struct publisher *publisher)
{
    uint64_t oldest = publisher->n_sent > KEPT_BATCHES ? publisher->n_sent - KEPT_BATCHES : 0;
    struct request request = {0};

    if (!receive(publisher->replays, &request))
        return;
    if (request.first < oldest && publisher->last_clearing_batch < oldest)
        kvshm_events_restart(publisher->events);
    for (uint64_t n = request.first > oldest ? request.first : oldest; n < publisher->n_sent; n++)
        answer(publisher, &request, n);
    answer(publisher, &request, END_OF_REPLAY);
}

static int serve(struct publisher *publisher)
{
    enum kvshm_status status = KVSHM_OK;

    while (!was_interrupted() && !(status = publish_batch(publisher)))
        serve_replay(publisher);

    /* Subscribers get no more updates, so have them forget all keys, even if the cache lives on. */
    add(publisher, &(struct kvshm_event){.type = KVSHM_EVENT_CLEARED});
    flush(publisher);
    return status && status != KVSHM_CLOSED ? fail_with(status) : EXIT_OK;
}

int events_publish(struct kvshm_events *events, const struct publish_opts *opts)
{
    struct publisher *publisher = must_alloc(1, sizeof(*publisher));

    publisher->events = events;
    publisher->opts = opts;
    publisher->batch = wire_batch_create(opts->dp_rank, opts->whole_hashes);
    publisher->context = zmq_ctx_new();
    for (size_t i = 0; i < KEPT_BATCHES; i++)
        zmq_msg_init(&publisher->kept[i]);

    int status = bind_socket(publisher, ZMQ_PUB, opts->endpoint, &publisher->live);
    if (!status)
        status = bind_socket(publisher, ZMQ_ROUTER, opts->replay_endpoint, &publisher->replays);
    if (!status)
        status = serve(publisher);

    zmq_close(publisher->live);
    zmq_close(publisher->replays);
    zmq_ctx_term(publisher->context);
    for (size_t i = 0; i < KEPT_BATCHES; i++)
        zmq_msg_close(&publisher->kept[i]);
    wire_batch_free(publisher->batch);
    free(publisher);
    return status;
}

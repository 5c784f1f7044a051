/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The frames are vLLM's, and like vLLM this sends the latest 10,000 batches again on request. But a
 * subscriber of vLLM that joins late or needs an older batch stays wrong for good. Here both lead
 * to a snapshot.
 */
#include "src/cli/events/channel.h"

#include <endian.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"

enum {
    KEPT_BATCHES = 10000,
    LINGER_MS = 1000,
    REQUEST_BYTES = 4096
};

#define END_OF_REPLAY UINT64_MAX

struct channel {
    const struct channel_opts *opts;
    void *context;
    void *live;
    void *replays;
    uint64_t oldest; /* the kept batches have the numbers from this to next - 1 */
    uint64_t next;
    uint64_t last_clearing; /* the latest with an AllBlocksCleared */
    zmq_msg_t kept[KEPT_BATCHES];
};

static void set_option(void *socket, int option, int value)
{
    zmq_setsockopt(socket, option, &value, sizeof(value));
}

static void *open_socket(void *context, int type)
{
    void *socket = zmq_socket(context, type);

    if (!socket)
        exit(FAIL(EXIT_FAILED, "cannot open a ZeroMQ socket: %s", zmq_strerror(errno)));
    /* A whole replay must fit in a peer's queue, or its end would be dropped. */
    set_option(socket, ZMQ_SNDHWM, 2 * KEPT_BATCHES);
    set_option(socket, ZMQ_LINGER, LINGER_MS);
    zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &(int64_t){REQUEST_BYTES}, sizeof(int64_t));
    return socket;
}

static int refuse(const char *action, const char *address)
{
    int error = errno;

    return FAIL(error == EINVAL || error == EPROTONOSUPPORT ? EXIT_USAGE : EXIT_FAILED,
                "cannot %s \"%s\": %s", action, address, zmq_strerror(error));
}

/*
 * Dynamo drops a batch unless its number is above all that it has seen at that address. No
 * publisher sends a batch every microsecond, so the next one starts above this one's last.
 */
static uint64_t first_number(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

int channel_open(const struct channel_opts *opts, struct channel **channel)
{
    struct channel *made = *channel = must_alloc(1, sizeof(*made));

    made->opts = opts;
    made->oldest = made->next = first_number();
    for (size_t i = 0; i < KEPT_BATCHES; i++)
        zmq_msg_init(&made->kept[i]);
    made->context = zmq_ctx_new();
    made->replays = open_socket(made->context, ZMQ_ROUTER);
    made->live = open_socket(made->context, ZMQ_XPUB);
    set_option(made->live, ZMQ_XPUB_VERBOSE, 1); /* report a topic's second subscriber too */
    set_option(made->live, ZMQ_IMMEDIATE, 1);    /* queue nothing for a subscriber that is down */

    if (opts->endpoint && zmq_bind(made->live, opts->endpoint) != 0)
        return refuse("bind", opts->endpoint);
    if (opts->replay_endpoint && zmq_bind(made->replays, opts->replay_endpoint) != 0)
        return refuse("bind", opts->replay_endpoint);
    if (opts->subscriber && zmq_connect(made->live, opts->subscriber) != 0)
        return refuse("connect to", opts->subscriber);
    return EXIT_OK;
}

void channel_close(struct channel *channel)
{
    zmq_close(channel->live);
    zmq_close(channel->replays);
    zmq_ctx_term(channel->context);
    for (size_t i = 0; i < KEPT_BATCHES; i++)
        zmq_msg_close(&channel->kept[i]);
    free(channel);
}

/* ZeroMQ drops what a peer has no room for, and the peer sees a gap in the batch numbers. */
static void send_batch(struct channel *channel, void *socket, uint64_t number)
{
    const char *topic = number == END_OF_REPLAY ? "" : channel->opts->topic;
    uint64_t big_endian = htobe64(number);
    zmq_msg_t payload;

    zmq_msg_init(&payload);
    if (number != END_OF_REPLAY)
        zmq_msg_copy(&payload, &channel->kept[number % KEPT_BATCHES]);
    zmq_send(socket, topic, strlen(topic), ZMQ_SNDMORE);
    zmq_send(socket, &big_endian, sizeof(big_endian), ZMQ_SNDMORE);
    zmq_msg_send(&payload, socket, 0);
    zmq_msg_close(&payload);
}

void channel_send(struct channel *channel, const char *payload, size_t bytes, bool clears)
{
    zmq_msg_t *kept = &channel->kept[channel->next % KEPT_BATCHES];

    zmq_msg_close(kept);
    if (zmq_msg_init_size(kept, bytes) != 0)
        exit(FAIL(EXIT_FAILED, "out of memory for a batch of events"));
    memcpy(zmq_msg_data(kept), payload, bytes);
    if (clears)
        channel->last_clearing = channel->next;
    channel->oldest += channel->next - channel->oldest == KEPT_BATCHES;
    send_batch(channel, channel->live, channel->next++);
}

/* A subscription is the byte 1 and then the start of the topics that it wants. */
static bool has_new_subscriber(struct channel *channel)
{
    const char *topic = channel->opts->topic;
    char message[REQUEST_BYTES];
    bool has_one = false;

    for (int bytes; (bytes = zmq_recv(channel->live, message, sizeof(message), ZMQ_DONTWAIT)) >= 0;)
        has_one |= bytes > 0 && bytes <= REQUEST_BYTES && message[0] == 1 &&
                   strncmp(topic, message + 1, (size_t)bytes - 1) == 0;
    return has_one;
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

static void answer(struct channel *channel, const struct request *request, uint64_t number)
{
    zmq_send(channel->replays, request->peer, request->peer_bytes, ZMQ_SNDMORE);
    zmq_send(channel->replays, "", 0, ZMQ_SNDMORE);
    send_batch(channel, channel->replays, number);
}

/*
 * True if the answer leaves the peer short. A router that knows nothing asks for batch 0. llm-d
 * rejects an answer that starts later, but after an empty one it follows the live batches.
 */
static bool replay(struct channel *channel, const struct request *request)
{
    bool is_kept = request->first >= channel->oldest;

    for (uint64_t n = is_kept ? request->first : channel->oldest;
         request->first && n < channel->next; n++)
        answer(channel, request, n);
    answer(channel, request, END_OF_REPLAY);
    return !request->first || (!is_kept && channel->last_clearing < channel->oldest);
}

bool channel_serve(struct channel *channel)
{
    struct request request = {0};
    bool is_short = receive(channel->replays, &request) && replay(channel, &request);

    return has_new_subscriber(channel) || is_short;
}

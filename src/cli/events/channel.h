/* SPDX-License-Identifier: Apache-2.0 */
/* The ZeroMQ sockets of a publisher: numbered batches for all subscribers, and replays for one. */
#ifndef KVS_CLI_EVENTS_CHANNEL_H
#define KVS_CLI_EVENTS_CHANNEL_H

#include <stdbool.h>
#include <stddef.h>

struct channel_opts {
    /* Each of these three may be NULL. */
    const char *endpoint;        /* to bind for subscribers */
    const char *subscriber;      /* to connect to */
    const char *replay_endpoint; /* to bind for requests to send batches again */
    const char *topic;
};

struct channel;

/* Returns an exit status. Close the channel even if it fails. `opts` must outlive it. */
int channel_open(const struct channel_opts *opts, struct channel **channel);
void channel_close(struct channel *channel);

/* Never blocks. `clears` says that the batch has an AllBlocksCleared. */
void channel_send(struct channel *channel, const char *payload, size_t bytes, bool clears);

/* Take in new subscribers, and answer a request for a replay. True if someone needs a snapshot. */
bool channel_serve(struct channel *channel);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Publishing KV events over ZeroMQ, in vLLM's format. Built only if there is libzmq. */
#ifndef KVS_CLI_EVENTS_PUBLISH_H
#define KVS_CLI_EVENTS_PUBLISH_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/events/channel.h"

struct publish_opts {
    struct channel_opts channel;
    uint32_t dp_rank;
    bool whole_hashes; /* send a key's 32 bytes, not its last 8 as a number */
};

/* Publish until the worker group ends or a signal comes. Returns an exit status. */
int events_publish(struct kvshm_events *events, const struct publish_opts *opts);

#endif

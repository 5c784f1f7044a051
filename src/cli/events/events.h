/* SPDX-License-Identifier: Apache-2.0 */
/* What the parts of `kvshm events` share. */
#ifndef KVS_CLI_EVENTS_EVENTS_H
#define KVS_CLI_EVENTS_EVENTS_H

#include "src/cli/common/cli.h"

/* How long a wait may put off a signal, or a request for a replay. */
#define EVENTS_SLICE_MS 20U

/* Whether SIGINT or SIGTERM has come. */
bool events_interrupted(void);

struct events_wire_opts {
    const char *endpoint;
    const char *replay_endpoint;
    const char *topic;
    uint32_t dp_rank;
    bool whole_hashes;
};

/* Publish over ZeroMQ until the group ends or a signal comes. Returns the exit status. */
int events_publish(struct kvshm_events *events, const struct events_wire_opts *opts);

#endif

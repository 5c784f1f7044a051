/* SPDX-License-Identifier: Apache-2.0 */
/* vLLM's encoding of a batch of KV events: the msgpack array [time, [events], dp_rank]. */
#ifndef KVS_CLI_EVENTS_WIRE_H
#define KVS_CLI_EVENTS_WIRE_H

#include <msgpack.h>

#include "src/cli/events/events.h"

struct wire_batch {
    const struct events_wire_opts *opts;
    msgpack_sbuffer events;
    msgpack_sbuffer payload;
    uint32_t n_events;
};

/* A snapshot becomes AllBlocksCleared. */
void wire_batch_add(struct wire_batch *batch, const struct kvshm_event *event);

/* Put the events into `payload`, and start the next batch. */
void wire_batch_seal(struct wire_batch *batch);

void wire_batch_free(struct wire_batch *batch);

#endif

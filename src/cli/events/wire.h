/* SPDX-License-Identifier: Apache-2.0 */
/* vLLM's encoding of a batch of KV events: the msgpack array [time, [events], dp_rank]. */
#ifndef KVS_CLI_EVENTS_WIRE_H
#define KVS_CLI_EVENTS_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

struct wire_batch;

/* With whole_hashes a key is sent as 32 bytes, and otherwise as a number made of its last 8. */
struct wire_batch *wire_batch_create(uint32_t dp_rank, bool whole_hashes);
void wire_batch_free(struct wire_batch *batch);

/* Stored blocks that follow each other in a prompt become one BlockStored. */
void wire_batch_add(struct wire_batch *batch, const struct kvshm_event *event);

/* About the encoded size of the events added since the last wire_batch_finish(). */
size_t wire_batch_bytes(const struct wire_batch *batch);

/* Return the encoded batch, which is valid until the next such call, and start an empty one. */
const char *wire_batch_finish(struct wire_batch *batch, size_t *bytes);

#endif

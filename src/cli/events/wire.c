/* SPDX-License-Identifier: Apache-2.0 */
/* Encodes KV events as vLLM's BlockStored, BlockRemoved and AllBlocksCleared, in msgpack. */
#include "src/cli/events/wire.h"

#include <endian.h>
#include <msgpack.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/events/medium.h"

struct wire_batch {
    uint32_t dp_rank;
    bool whole_hashes;
    uint32_t n_events;
    msgpack_sbuffer events;  /* kept apart, because their count has to go in front of them */
    msgpack_sbuffer payload; /* the last finished batch */
};

struct wire_batch *wire_batch_create(uint32_t dp_rank, bool whole_hashes)
{
    struct wire_batch *batch = must_alloc(1, sizeof(*batch));

    batch->dp_rank = dp_rank;
    batch->whole_hashes = whole_hashes;
    return batch;
}

static int append(void *buffer, const char *bytes, size_t n_bytes)
{
    if (n_bytes && msgpack_sbuffer_write(buffer, bytes, n_bytes) != 0)
        exit(FAIL(EXIT_FAILED, "out of memory for a batch of events"));
    return 0;
}

static void pack_text(msgpack_packer *packer, const char *text)
{
    if (!text) {
        msgpack_pack_nil(packer);
        return;
    }
    msgpack_pack_str(packer, strlen(text));
    msgpack_pack_str_body(packer, text, strlen(text));
}

/* Pack a map's key. Returns the packer, so that the call can wrap the packing of the value. */
static msgpack_packer *field(msgpack_packer *packer, const char *name)
{
    pack_text(packer, name);
    return packer;
}

static void pack_hash(msgpack_packer *packer, const uint8_t *key, bool whole)
{
    uint64_t last_bytes;

    if (!key) {
        msgpack_pack_nil(packer);
    } else if (whole) {
        msgpack_pack_bin(packer, KVSHM_KEY_BYTES);
        msgpack_pack_bin_body(packer, key, KVSHM_KEY_BYTES);
    } else {
        memcpy(&last_bytes, key + KVSHM_KEY_BYTES - sizeof(last_bytes), sizeof(last_bytes));
        msgpack_pack_uint64(packer, be64toh(last_bytes));
    }
}

static void pack_tokens(msgpack_packer *packer, const uint32_t *tokens, uint32_t n_tokens)
{
    msgpack_pack_array(packer, n_tokens);
    for (uint32_t i = 0; i < n_tokens; i++)
        msgpack_pack_uint32(packer, tokens[i]);
}

/* Start a map with the four fields that BlockStored and BlockRemoved share. n_more must follow. */
static void pack_block(msgpack_packer *packer, const struct kvshm_event *event, bool whole,
                       size_t n_more)
{
    msgpack_pack_map(packer, 4 + n_more);
    pack_text(field(packer, "type"),
              event->type == KVSHM_EVENT_STORED ? "BlockStored" : "BlockRemoved");
    msgpack_pack_array(field(packer, "block_hashes"), 1);
    pack_hash(packer, event->key, whole);
    pack_text(field(packer, "medium"), event_medium(event));
    msgpack_pack_uint32(field(packer, "group_idx"), event->group);
}

static const char *vllm_kind(const char *kind)
{
    static const char *const names[][2] = {
        {"full", "full_attention"},
        {"compressed", "full_attention"},
        {"window", "sliding_window"},
        {"chunked", "chunked_local_attention"},
    };

    for (size_t i = 0; i < COUNT(names); i++)
        if (strcmp(kind, names[i][0]) == 0)
            return names[i][1];
    return kind;
}

static void pack_stored(msgpack_packer *packer, const struct kvshm_event *event, bool whole)
{
    bool is_window = strcmp(event->kind, "window") == 0;

    pack_block(packer, event, whole, (size_t)6 + is_window + (event->n_peeked > 0));
    pack_hash(field(packer, "parent_block_hash"), event->parent, whole);
    pack_tokens(field(packer, "token_ids"), event->tokens, event->n_tokens);
    msgpack_pack_uint32(field(packer, "block_size"), event->n_tokens);
    msgpack_pack_nil(field(packer, "lora_id"));
    pack_text(field(packer, "lora_name"), event->adapter);
    pack_text(field(packer, "kv_cache_spec_kind"), vllm_kind(event->kind));
    if (is_window)
        msgpack_pack_uint32(field(packer, "kv_cache_spec_sliding_window"), event->span_tokens);
    if (event->n_peeked) {
        msgpack_pack_array(field(packer, "lookahead_token_ids"), 1);
        pack_tokens(packer, event->tokens + event->n_tokens, event->n_peeked);
    }
}

void wire_batch_add(struct wire_batch *batch, const struct kvshm_event *event)
{
    msgpack_packer packer = {&batch->events, append};

    if (event->type == KVSHM_EVENT_STORED) {
        pack_stored(&packer, event, batch->whole_hashes);
    } else if (event->type == KVSHM_EVENT_REMOVED) {
        pack_block(&packer, event, batch->whole_hashes, 0);
    } else {
        msgpack_pack_map(&packer, 1);
        pack_text(field(&packer, "type"), "AllBlocksCleared");
    }
    batch->n_events++;
}

size_t wire_batch_bytes(const struct wire_batch *batch)
{
    return batch->events.size;
}

const char *wire_batch_finish(struct wire_batch *batch, size_t *bytes)
{
    msgpack_packer packer = {&batch->payload, append};
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    msgpack_sbuffer_clear(&batch->payload);
    msgpack_pack_array(&packer, 3);
    msgpack_pack_double(&packer, (double)now.tv_sec + (double)now.tv_nsec * 1e-9);
    msgpack_pack_array(&packer, batch->n_events);
    append(&batch->payload, batch->events.data, batch->events.size);
    msgpack_pack_uint32(&packer, batch->dp_rank);

    msgpack_sbuffer_clear(&batch->events);
    batch->n_events = 0;
    *bytes = batch->payload.size;
    return batch->payload.data;
}

void wire_batch_free(struct wire_batch *batch)
{
    msgpack_sbuffer_destroy(&batch->events);
    msgpack_sbuffer_destroy(&batch->payload);
    free(batch);
}

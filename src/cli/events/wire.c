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

/* A BlockStored that more blocks can join. llm-d skips one that is shorter than its own block. */
struct run {
    uint32_t group;
    uint32_t tier;
    uint32_t block_tokens;
    uint32_t n_blocks;
    uint32_t n_fields;
    bool has_parent;
    uint8_t parent[KVSHM_KEY_BYTES];
    msgpack_sbuffer fields; /* those that its blocks share */
    msgpack_sbuffer keys;   /* not encoded, unlike the others */
    msgpack_sbuffer tokens;
    msgpack_sbuffer peeked;
};

struct wire_batch {
    uint32_t dp_rank;
    bool whole_hashes;
    uint32_t n_events;
    msgpack_sbuffer events;  /* kept apart, because their count has to go in front of them */
    msgpack_sbuffer payload; /* the last finished batch */
    uint32_t n_runs;
    struct run runs[KVSHM_TIER_DISK + 1]; /* one for each tier at most, and so parents first */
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
        /* llm-d refuses a whole batch if a hash has a shorter encoding. */
        msgpack_pack_fix_uint64(packer, be64toh(last_bytes));
    }
}

static void pack_tokens(msgpack_packer *packer, const uint32_t *tokens, uint32_t n_tokens)
{
    for (uint32_t i = 0; i < n_tokens; i++)
        msgpack_pack_uint32(packer, tokens[i]);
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

static void open_run(struct run *run, const struct kvshm_event *event, bool whole)
{
    msgpack_packer packer = {&run->fields, append};
    bool is_window = strcmp(event->kind, "window") == 0;

    run->group = event->group;
    run->tier = event->tier;
    run->block_tokens = event->n_tokens;
    run->n_blocks = 0;
    run->n_fields = is_window ? 8 : 7;
    run->has_parent = event->parent;
    if (event->parent)
        memcpy(run->parent, event->parent, KVSHM_KEY_BYTES);
    run->fields.size = run->keys.size = run->tokens.size = run->peeked.size = 0;

    pack_text(field(&packer, "medium"), event_medium(event));
    msgpack_pack_uint32(field(&packer, "group_idx"), event->group);
    pack_hash(field(&packer, "parent_block_hash"), event->parent, whole);
    msgpack_pack_uint32(field(&packer, "block_size"), event->n_tokens);
    msgpack_pack_nil(field(&packer, "lora_id"));
    pack_text(field(&packer, "lora_name"), event->adapter);
    pack_text(field(&packer, "kv_cache_spec_kind"), vllm_kind(event->kind));
    if (is_window)
        msgpack_pack_uint32(field(&packer, "kv_cache_spec_sliding_window"), event->span_tokens);
}

static void extend_run(struct run *run, const struct kvshm_event *event)
{
    msgpack_packer peeked = {&run->peeked, append};

    append(&run->keys, (const char *)event->key, KVSHM_KEY_BYTES);
    pack_tokens(&(msgpack_packer){&run->tokens, append}, event->tokens, event->n_tokens);
    if (event->n_peeked) {
        msgpack_pack_array(&peeked, event->n_peeked);
        pack_tokens(&peeked, event->tokens + event->n_tokens, event->n_peeked);
    }
    run->n_blocks++;
}

static const uint8_t *key_in(const struct run *run, size_t index)
{
    return (const uint8_t *)run->keys.data + index * KVSHM_KEY_BYTES;
}

static void close_runs(struct wire_batch *batch)
{
    msgpack_packer packer = {&batch->events, append};

    for (const struct run *run = batch->runs; run < batch->runs + batch->n_runs; run++) {
        msgpack_pack_map(&packer, (size_t)3 + run->n_fields + (run->peeked.size > 0));
        pack_text(field(&packer, "type"), "BlockStored");
        msgpack_pack_array(field(&packer, "block_hashes"), run->n_blocks);
        for (uint32_t i = 0; i < run->n_blocks; i++)
            pack_hash(&packer, key_in(run, i), batch->whole_hashes);
        append(&batch->events, run->fields.data, run->fields.size);
        msgpack_pack_array(field(&packer, "token_ids"), (size_t)run->n_blocks * run->block_tokens);
        append(&batch->events, run->tokens.data, run->tokens.size);
        if (run->peeked.size) {
            msgpack_pack_array(field(&packer, "lookahead_token_ids"), run->n_blocks);
            append(&batch->events, run->peeked.data, run->peeked.size);
        }
    }
    batch->n_events += batch->n_runs;
    batch->n_runs = 0;
}

static bool is_same(const uint8_t *key, const uint8_t *other)
{
    return memcmp(key, other, KVSHM_KEY_BYTES) == 0;
}

static void add_stored(struct wire_batch *batch, const struct kvshm_event *event)
{
    for (struct run *run = batch->runs; run < batch->runs + batch->n_runs; run++) {
        if (run->tier != event->tier)
            continue;
        if (run->group == event->group && run->block_tokens == event->n_tokens && event->parent &&
            is_same(event->parent, key_in(run, run->n_blocks - 1))) {
            extend_run(run, event);
            return;
        }
        close_runs(batch);
    }
    open_run(&batch->runs[batch->n_runs], event, batch->whole_hashes);
    extend_run(&batch->runs[batch->n_runs++], event);
}

/* Other removals go ahead of the run, so that a store's evictions do not cut a prompt in pieces. */
static bool must_follow(const struct kvshm_event *removal, const struct run *run)
{
    for (uint32_t i = 0; removal->tier == run->tier && i < run->n_blocks; i++)
        if (is_same(removal->key, key_in(run, i)))
            return true;
    return run->has_parent && is_same(removal->key, run->parent);
}

static void add_removed(struct wire_batch *batch, const struct kvshm_event *event)
{
    msgpack_packer packer = {&batch->events, append};

    for (uint32_t i = 0; i < batch->n_runs; i++)
        if (must_follow(event, &batch->runs[i]))
            close_runs(batch);
    msgpack_pack_map(&packer, 4);
    pack_text(field(&packer, "type"), "BlockRemoved");
    msgpack_pack_array(field(&packer, "block_hashes"), 1);
    pack_hash(&packer, event->key, batch->whole_hashes);
    pack_text(field(&packer, "medium"), event_medium(event));
    msgpack_pack_uint32(field(&packer, "group_idx"), event->group);
    batch->n_events++;
}

void wire_batch_add(struct wire_batch *batch, const struct kvshm_event *event)
{
    msgpack_packer packer = {&batch->events, append};

    if (event->type == KVSHM_EVENT_STORED) {
        add_stored(batch, event);
    } else if (event->type == KVSHM_EVENT_REMOVED) {
        add_removed(batch, event);
    } else {
        close_runs(batch);
        msgpack_pack_map(&packer, 1);
        pack_text(field(&packer, "type"), "AllBlocksCleared");
        batch->n_events++;
    }
}

size_t wire_batch_bytes(const struct wire_batch *batch)
{
    size_t bytes = batch->events.size;

    for (const struct run *run = batch->runs; run < batch->runs + batch->n_runs; run++)
        bytes += run->keys.size + run->tokens.size + run->peeked.size;
    return bytes;
}

const char *wire_batch_finish(struct wire_batch *batch, size_t *bytes)
{
    msgpack_packer packer = {&batch->payload, append};
    struct timespec now;

    close_runs(batch);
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
    for (struct run *run = batch->runs; run < batch->runs + COUNT(batch->runs); run++) {
        msgpack_sbuffer_destroy(&run->fields);
        msgpack_sbuffer_destroy(&run->keys);
        msgpack_sbuffer_destroy(&run->tokens);
        msgpack_sbuffer_destroy(&run->peeked);
    }
    msgpack_sbuffer_destroy(&batch->events);
    msgpack_sbuffer_destroy(&batch->payload);
    free(batch);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Applies the stop tokens and the length limit to each sampled token. */
#include "src/sched/outputs.h"

#include "src/base/arith.h"

static bool may_stop(const struct kvs_request *request, uint32_t token)
{
    return (request->stop_bits >> token % 64 & 1) || token == KVSHM_NO_TOKEN;
}

/* Whether `token` ends the request, when it brings the sequence to n_tokens. */
static enum kvshm_finish finish_of(const struct kvs_request *request, uint32_t n_tokens,
                                   uint32_t token)
{
    if (!request->output_tokens)
        return KVSHM_FINISH_LENGTH;
    if (token == KVSHM_NO_TOKEN)
        return KVSHM_FINISH_STOP;
    for (uint32_t i = 0; may_stop(request, token) && i < request->n_stop_tokens; i++)
        if (token == request->stop_tokens[i])
            return KVSHM_FINISH_STOP;
    return n_tokens > request->compute_tokens ? KVSHM_FINISH_LENGTH : KVSHM_FINISH_NONE;
}

static void write_output(struct kvshm_output *output, const struct kvs_request *request,
                         uint32_t token, uint32_t index)
{
    *output = request->output;
    output->token = token;
    output->index = index;
}

/* How far a batch has been read. */
struct reader {
    const struct kvshm_batch *batch;
    const uint32_t *tokens;
    uint32_t entry;
    uint32_t index;  /* of that entry's first token */
    uint32_t cursor; /* where its request probably is in the running list */
    struct kvshm_output *output;
};

/* Write an output for each token that the entry has appended, up to one that ends the request. */
static void read_entry(struct kvs_request_set *requests, struct kvs_request *request,
                       struct reader *reader)
{
    const struct kvshm_entry *entry = &reader->batch->entries[reader->entry];
    const uint32_t *tokens = request->output_tokens ? reader->tokens : NULL;
    bool samples = entry->flags & KVSHM_ENTRY_SAMPLES;
    uint32_t n_tokens = entry->computed_tokens + entry->n_tokens - entry->n_drafts;
    uint32_t index = reader->index;

    if (!entry->n_tokens || (entry->flags & KVSHM_ENTRY_DROPPED))
        return;
    request->has_committed = true;
    if (request->place == KVS_PLACE_RUNNING)
        requests->running.is_steady[request->index] = samples && request->plans_ahead;
    if (!samples)
        return;
    if (n_tokens == request->output.prompt_tokens)
        kvs_request_set_unpark(requests, request);
    do {
        uint32_t token = tokens ? tokens[index] : KVSHM_NO_TOKEN;
        enum kvshm_finish finish = finish_of(request, ++n_tokens, token);

        write_output(reader->output, request, token, index);
        reader->output++->finish = finish;
        if (finish) {
            kvs_request_set_finish(requests, request);
            return;
        }
    } while (index++ < reader->index + entry->n_drafts && tokens &&
             tokens[index] != KVSHM_NO_TOKEN);
}

/*
 * Do the same for as long as the entries are those of the next steady requests, and each has one
 * token that is not its last. It is not inlined, so that its loop has all the registers.
 */
__attribute__((noinline)) static void read_steady(const struct kvs_list *running,
                                                  struct reader *reader)
{
    const struct kvshm_entry *entries = reader->batch->entries + reader->entry;
    const kvshm_seq *seqs = reader->batch->seqs + reader->entry;
    const kvshm_seq *expected = running->seqs + reader->cursor;
    const bool *is_steady = running->is_steady + reader->cursor;
    struct kvs_request *const *items = running->items + reader->cursor;
    const uint32_t *tokens = reader->tokens + reader->index;
    struct kvshm_output *outputs = reader->output;
    const uint32_t index = reader->index;
    const uint32_t n =
        kvs_min(reader->batch->n_entries - reader->entry, running->n - reader->cursor);
    size_t i = 0;

    for (; i < n && seqs[i] == expected[i] && is_steady[i]; i++) {
        const struct kvs_request *request = items[i];
        const uint32_t token = tokens[i];

        /* An entry of one token has no drafts. */
        if (entries[i].n_tokens != 1 ||
            (entries[i].flags | KVSHM_ENTRY_PENDING) !=
                (KVSHM_ENTRY_SAMPLES | KVSHM_ENTRY_PENDING) ||
            entries[i].computed_tokens + 1 >= request->compute_tokens || may_stop(request, token))
            break;
        write_output(&outputs[i], request, token, index + (uint32_t)i);
    }
    reader->entry += (uint32_t)i;
    reader->index += (uint32_t)i;
    reader->cursor += (uint32_t)i;
    reader->output += i;
}

/* A batch mostly has the order of the running list. NULL if the request has ended meanwhile. */
static struct kvs_request *find_request(const struct kvs_request_set *requests,
                                        struct reader *reader)
{
    const struct kvs_list *running = &requests->running;
    kvshm_seq seq = reader->batch->seqs[reader->entry];
    struct kvs_request *request =
        reader->cursor < running->n && running->seqs[reader->cursor] == seq
            ? running->items[reader->cursor]
            : kvs_request_set_find(requests, seq);

    if (request && request->place == KVS_PLACE_RUNNING)
        reader->cursor = request->index + 1;
    return request;
}

uint32_t kvs_outputs_collect(struct kvs_request_set *requests, const struct kvshm_batch *batch,
                             const uint32_t *tokens, struct kvshm_output *outputs)
{
    struct reader reader = {batch, tokens, .output = outputs};

    while (reader.entry < batch->n_entries) {
        if (tokens && !batch->entries[reader.entry].n_drafts)
            read_steady(&requests->running, &reader);
        if (reader.entry == batch->n_entries)
            break;

        struct kvs_request *request = find_request(requests, &reader);
        if (request)
            read_entry(requests, request, &reader);
        reader.index += 1U + batch->entries[reader.entry++].n_drafts;
    }
    return (uint32_t)(reader.output - outputs);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Stores a trace's requests, and makes up their tokens. */
#include "src/trace/trace.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/trace/error.h"
#include "src/trace/scramble.h"

/*
 * Make room for one more item. An array of n items has a capacity of the next power of two, so it
 * is full when n is a power of two. Returns NULL, and leaves the array alone, if memory runs out.
 */
static void *make_room(void *items, uint64_t n, size_t item_bytes, struct trace_error *error)
{
    if (n & (n - 1))
        return items;

    void *larger = reallocarray(items, n ? 2 * n : 1, item_bytes);
    if (!larger)
        trace_error_set(error, "out of memory for %" PRIu64 " items of %zu bytes", 2 * n,
                        item_bytes);
    return larger;
}

enum kvshm_status trace_add_request(struct trace *trace, uint32_t input_tokens,
                                    uint32_t output_tokens, struct trace_error *error)
{
    struct trace_request *requests =
        make_room(trace->requests, trace->n_requests, sizeof(*requests), error);

    if (!requests)
        return KVSHM_NO_MEMORY;
    trace->requests = requests;
    requests[trace->n_requests++] =
        (struct trace_request){input_tokens, output_tokens, .first_id = trace->n_ids};
    return KVSHM_OK;
}

enum kvshm_status trace_add_id(struct trace *trace, uint64_t id, struct trace_error *error)
{
    uint64_t *ids = make_room(trace->ids, trace->n_ids, sizeof(*ids), error);

    if (!ids)
        return KVSHM_NO_MEMORY;
    trace->ids = ids;
    ids[trace->n_ids++] = id;
    trace->requests[trace->n_requests - 1].n_ids++;
    return KVSHM_OK;
}

void trace_free(struct trace *trace)
{
    free(trace->requests);
    free(trace->ids);
}

/*
 * Token i is the top 31 bits of (2i + 1) * seed. The top bits of a product depend on every bit of
 * the seed, so two ids practically never give the same run of tokens.
 */
static void fill_run(uint32_t *tokens, uint32_t n, uint64_t seed)
{
    uint64_t multiple = seed;

    for (uint32_t i = 0; i < n; i++, multiple += 2 * seed)
        tokens[i] = (uint32_t)(multiple >> 33);
}

void trace_prompt(const struct trace *trace, uint64_t request, uint32_t *tokens)
{
    const struct trace_request *row = &trace->requests[request];
    uint32_t left = row->input_tokens;

    if (!row->n_ids)
        fill_run(tokens, left, scramble(scramble(request + 1)));
    for (uint64_t i = 0; i < row->n_ids; i++) {
        uint32_t n = left < trace->tokens_per_id ? left : trace->tokens_per_id;

        fill_run(tokens, n, scramble(~trace->ids[row->first_id + i]));
        tokens += n;
        left -= n;
    }
}

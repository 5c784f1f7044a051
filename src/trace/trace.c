/* SPDX-License-Identifier: Apache-2.0 */
#include "src/trace/trace.h"

#include <stdlib.h>

/* An array of n items has room up to the next power of two. */
static void *make_room(void *items, uint64_t n, size_t item_bytes)
{
    return n & (n - 1) ? items : must_resize(items, 2 * n, item_bytes);
}

void trace_add_request(struct trace *trace, uint32_t input_tokens, uint32_t output_tokens)
{
    trace->requests = make_room(trace->requests, trace->n_requests, sizeof(*trace->requests));
    trace->requests[trace->n_requests++] =
        (struct trace_request){input_tokens, output_tokens, .first_id = trace->n_ids};
}

void trace_add_id(struct trace *trace, uint64_t id)
{
    trace->ids = make_room(trace->ids, trace->n_ids, sizeof(*trace->ids));
    trace->ids[trace->n_ids++] = id;
    trace->requests[trace->n_requests - 1].n_ids++;
}

void trace_free(struct trace *trace)
{
    free(trace->requests);
    free(trace->ids);
}

/* The top bits of successive odd multiples, so that every bit of the seed shows in a block. */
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

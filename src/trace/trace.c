/* SPDX-License-Identifier: Apache-2.0 */
/* Stores a trace's requests, and makes up their tokens. */
#include "src/trace/trace.h"

#include <stdlib.h>

#include "src/trace/array.h"
#include "src/trace/error.h"
#include "src/trace/scramble.h"

enum kvshm_status trace_add_request(struct trace *trace, uint32_t input_tokens,
                                    uint32_t output_tokens, struct trace_error *error)
{
    struct trace_request *requests =
        make_room(trace->requests, trace->n_requests, sizeof(*requests), error);

    if (!requests)
        return KVSHM_NO_MEMORY;
    trace->requests = requests;
    requests[trace->n_requests] = (struct trace_request){
        input_tokens, output_tokens, .first_id = trace->n_ids, .filler = trace->n_requests};
    trace->n_requests++;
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

int trace_compare_splices(const void *left, const void *right)
{
    uint64_t a = ((const struct trace_splice *)left)->id;
    uint64_t b = ((const struct trace_splice *)right)->id;

    return (a > b) - (a < b);
}

uint32_t trace_longest(const struct trace *trace, bool with_output, uint32_t most)
{
    uint32_t longest = 1;

    for (uint64_t i = 0; i < trace->n_requests; i++) {
        const struct trace_request *request = &trace->requests[i];
        uint64_t length =
            (uint64_t)request->input_tokens + (with_output ? request->output_tokens : 0);

        if (length <= most && length > longest)
            longest = (uint32_t)length;
    }
    return longest;
}

void trace_free(struct trace *trace)
{
    free(trace->requests);
    free(trace->ids);
    free(trace->splices);
    if (trace->recording) {
        free(trace->recording->steps);
        free(trace->recording->results);
    }
    free(trace->recording);
}

/*
 * Store the tokens `first` to `end` - 1 of a run. Token i is the top 31 bits of (2i + 1) * seed.
 * The top bits of a product depend on every bit of the seed, so two ids practically never give the
 * same run of tokens.
 */
static void fill_run(uint32_t *tokens, uint64_t first, uint64_t end, uint64_t seed)
{
    uint64_t multiple = (2 * first + 1) * seed;

    for (uint64_t i = first; i < end; i++, multiple += 2 * seed)
        *tokens++ = (uint32_t)(multiple >> 33);
}

/* The same for an id. Its head can have a shorter head in turn. */
static void fill_id(const struct trace *trace, uint32_t *tokens, uint64_t first, uint64_t end,
                    uint64_t id)
{
    for (uint64_t longer_head = UINT64_MAX; trace->n_splices && first < end;) {
        const struct trace_splice key = {.id = id};
        const struct trace_splice *splice =
            bsearch(&key, trace->splices, trace->n_splices, sizeof(key), trace_compare_splices);

        if (!splice || splice->head_tokens <= first || splice->head_tokens >= longer_head)
            break;
        longer_head = splice->head_tokens;
        if (longer_head < end) {
            fill_run(tokens + (longer_head - first), longer_head, end, scramble(~id));
            end = longer_head;
        }
        id = splice->head_id;
    }
    fill_run(tokens, first, end, scramble(~id));
}

/* The same for what follows a request's history, counted from there. */
static void fill_own(const struct trace *trace, const struct trace_request *request,
                     uint32_t *tokens, uint64_t first, uint64_t end)
{
    uint64_t size = trace->tokens_per_id;
    uint64_t own_prompt = request->input_tokens - request->history_tokens;
    uint64_t ids_end = request->n_ids * size < end ? request->n_ids * size : end;

    if (!request->ids_cover_answer && ids_end > own_prompt)
        ids_end = own_prompt;
    for (uint64_t i = first < ids_end ? first / size : 0; first < ids_end; i++) {
        uint64_t start = i * size;
        uint64_t stop = start + size < ids_end ? start + size : ids_end;

        fill_id(trace, tokens, first - start, stop - start, trace->ids[request->first_id + i]);
        tokens += stop - first;
        first = stop;
    }
    fill_run(tokens, first, end, scramble(scramble(request->filler + 1)));
}

void trace_prompt(const struct trace *trace, uint64_t request, uint32_t *tokens)
{
    const struct trace_request *turn = &trace->requests[request];

    for (uint32_t end = turn->input_tokens; end; turn = &trace->requests[turn->last_turn]) {
        fill_own(trace, turn, tokens + turn->history_tokens, 0, end - turn->history_tokens);
        end = turn->history_tokens;
    }
}

void trace_answer(const struct trace *trace, uint64_t request, uint32_t *tokens)
{
    const struct trace_request *turn = &trace->requests[request];
    uint64_t own_prompt = turn->input_tokens - turn->history_tokens;

    fill_own(trace, turn, tokens, own_prompt, own_prompt + turn->output_tokens);
}

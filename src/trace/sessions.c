/* SPDX-License-Identifier: Apache-2.0 */
/* Links the turns of sessions, tells what their rows hold, and joins their tokens. */
#include "src/trace/sessions.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "src/trace/array.h"
#include "src/trace/error.h"
#include "src/trace/trace.h"

struct named_request {
    uint64_t name;
    uint64_t request;
};

static int by_name(const void *left, const void *right)
{
    uint64_t a = ((const struct named_request *)left)->name;
    uint64_t b = ((const struct named_request *)right)->name;

    return (a > b) - (a < b);
}

static struct named_request *find(const struct sessions *sessions, uint64_t name)
{
    struct named_request **found =
        tfind(&(struct named_request){.name = name}, &sessions->tree, by_name);

    return found ? *found : NULL;
}

void sessions_link(const struct sessions *sessions, struct trace *trace, uint64_t follows)
{
    const struct named_request *last = find(sessions, follows);
    uint64_t request = trace->n_requests - 1;

    if (!last || trace->requests[last->request].next_turn)
        return;
    trace->requests[last->request].next_turn = request;
    trace->requests[request].last_turn = last->request;
    trace->requests[request].is_later_turn = true;
}

enum kvshm_status sessions_name(struct sessions *sessions, const struct trace *trace, uint64_t name,
                                struct trace_error *error)
{
    struct named_request *named = find(sessions, name);

    if (!named) {
        named = malloc(sizeof(*named));
        if (named)
            named->name = name;
        if (!named || !tsearch(named, &sessions->tree, by_name)) {
            free(named);
            return TRACE_FAIL(error, KVSHM_NO_MEMORY, "out of memory");
        }
    }
    named->request = trace->n_requests - 1;
    return KVSHM_OK;
}

void sessions_free(struct sessions *sessions)
{
    tdestroy(sessions->tree, free);
}

static uint64_t total_tokens(const struct trace_request *request)
{
    return (uint64_t)request->input_tokens + request->output_tokens;
}

/*
 * A whole prompt starts with the id that the last turn started with, and new tokens do not. If the
 * ids say nothing, only rows that are too short for a whole prompt do.
 */
static enum trace_turns infer_turns(const struct trace *trace)
{
    uint64_t n_turns = 0;
    uint64_t n_same_start = 0;
    uint64_t n_other_start = 0;
    uint64_t n_too_short = 0;

    for (uint64_t i = 0; i < trace->n_requests; i++) {
        const struct trace_request *turn = &trace->requests[i];
        const struct trace_request *last = &trace->requests[turn->last_turn];

        if (!turn->is_later_turn)
            continue;
        n_turns++;
        n_too_short += turn->input_tokens < last->input_tokens;
        if (!turn->n_ids || !last->n_ids)
            continue;
        if (trace->ids[turn->first_id] == trace->ids[last->first_id])
            n_same_start++;
        else /* a partial block gets another id as it fills */
            n_other_start += last->input_tokens >= trace->tokens_per_id;
    }
    if (!n_turns || n_same_start > n_other_start)
        return TRACE_TURNS_WHOLE;
    if (!n_same_start && (n_other_start || 2 * n_too_short > n_turns))
        return TRACE_TURNS_NEW;
    return TRACE_TURNS_INFERRED;
}

static enum kvshm_status prepend_histories(struct trace *trace, const char *file,
                                           struct trace_error *error)
{
    for (uint64_t i = 0; i < trace->n_requests; i++) {
        struct trace_request *turn = &trace->requests[i];
        uint64_t history = total_tokens(&trace->requests[turn->last_turn]);

        if (!turn->is_later_turn)
            continue;
        if (history + turn->input_tokens > UINT32_MAX)
            return TRACE_FAIL(error, KVSHM_INVALID,
                              "%s: with its session's earlier turns, request %" PRIu64
                              " is longer than the limit, %u tokens",
                              file, i + 1, UINT32_MAX);
        turn->history_tokens = (uint32_t)history;
        turn->input_tokens += turn->history_tokens;
    }
    return KVSHM_OK;
}

static uint64_t count_whole_ids(const struct trace *trace, const struct trace_request *request)
{
    uint64_t n_blocks = request->input_tokens / trace->tokens_per_id;

    return request->ids_cover_answer || request->n_ids < n_blocks ? request->n_ids : n_blocks;
}

/* Whether the next turn's prompt holds this prompt and its answer, as far as the rows tell. */
static bool is_continued(const struct trace *trace, const struct trace_request *turn)
{
    const struct trace_request *next = &trace->requests[turn->next_turn];
    uint64_t n_whole = count_whole_ids(trace, turn);

    return turn->next_turn && next->input_tokens >= total_tokens(turn) &&
           next->n_ids >= turn->n_ids &&
           (!n_whole || memcmp(trace->ids + turn->first_id, trace->ids + next->first_id,
                               n_whole * sizeof(*trace->ids)) == 0);
}

/* Keep the tokens of the prompt's partial block, so that it still matches an equal prompt. */
static enum kvshm_status splice_tail(struct trace *trace, const struct trace_request *turn,
                                     struct trace_error *error)
{
    uint64_t tail = count_whole_ids(trace, turn);

    if (tail == turn->n_ids)
        return KVSHM_OK;

    const struct trace_splice splice = {
        trace->ids[trace->requests[turn->next_turn].first_id + tail],
        trace->ids[turn->first_id + tail], turn->input_tokens % trace->tokens_per_id};
    if (splice.id == splice.head_id)
        return KVSHM_OK;

    struct trace_splice *splices =
        make_room(trace->splices, trace->n_splices, sizeof(splice), error);
    if (!splices)
        return KVSHM_NO_MEMORY;
    trace->splices = splices;
    splices[trace->n_splices++] = splice;
    return KVSHM_OK;
}

/* A turn that is continued takes over the next turn's tokens, of which its own are a prefix. */
static enum kvshm_status share_tokens(struct trace *trace, struct trace_error *error)
{
    bool *continued = calloc(trace->n_requests, sizeof(*continued));
    enum kvshm_status status = KVSHM_OK;

    if (!continued)
        return TRACE_FAIL(error, KVSHM_NO_MEMORY, "out of memory");
    for (uint64_t i = 0; !status && i < trace->n_requests; i++)
        if ((continued[i] = is_continued(trace, &trace->requests[i])))
            status = splice_tail(trace, &trace->requests[i], error);
    for (uint64_t i = trace->n_requests; !status && i--;) {
        struct trace_request *turn = &trace->requests[i];
        const struct trace_request *next = &trace->requests[turn->next_turn];

        if (!continued[i])
            continue;
        turn->first_id = next->first_id;
        turn->n_ids = next->n_ids;
        turn->filler = next->filler;
        turn->ids_cover_answer = true;
    }
    if (trace->n_splices)
        qsort(trace->splices, trace->n_splices, sizeof(*trace->splices), trace_compare_splices);
    free(continued);
    return status;
}

enum kvshm_status sessions_join_turns(struct trace *trace, enum trace_turns turns, const char *file,
                                      struct trace_error *error)
{
    if (turns == TRACE_TURNS_INFERRED)
        turns = infer_turns(trace);
    if (turns == TRACE_TURNS_INFERRED)
        return TRACE_FAIL(error, KVSHM_INVALID,
                          "%s: a session's later rows could hold whole prompts, as for Dynamo, or "
                          "only new tokens, as for AIPerf; say --turns whole or --turns new",
                          file);
    return turns == TRACE_TURNS_NEW ? prepend_histories(trace, file, error)
                                    : share_tokens(trace, error);
}

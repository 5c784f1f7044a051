/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A request trace in memory. As in the Mooncake traces, a prompt is a list of ids, each of which
 * stands for tokens_per_id tokens. Two prompts share a prefix as far as their ids are equal.
 */
#ifndef KVS_TRACE_TRACE_H
#define KVS_TRACE_TRACE_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"
#include "src/trace/recording.h"

struct trace_request {
    uint32_t input_tokens; /* of the whole prompt, with a session's earlier turns */
    uint32_t output_tokens;

    /*
     * Its tokens, prompt and then answer, are in three parts, each of which can be empty: the last
     * turn's prompt and answer, the tokens of its ids, and tokens that are made up from `filler`.
     */
    uint64_t first_id;       /* an index into the trace's `ids` */
    uint64_t n_ids;          /* they can go on beyond its last token */
    uint64_t filler;         /* turns that continue each other have the same, and others do not */
    uint32_t history_tokens; /* the length of the first part */
    bool ids_cover_answer;   /* otherwise they end with the prompt */

    /* The next turn of its session, which is a later request; or zero. */
    uint64_t next_turn;
    uint64_t last_turn; /* the turn before, if is_later_turn */
    bool is_later_turn; /* it arrives no sooner than delay_s after the last turn's answer */
    bool has_arrival;
    double arrival_s; /* since the trace's earliest arrival; requests need not be sorted by it */
    double delay_s;
};

/*
 * Says that the tokens of `id` begin with the first head_tokens of `head_id`. A prompt's last id
 * often stands for a partial block, which has another id once the next turn has filled it.
 */
struct trace_splice {
    uint64_t id;
    uint64_t head_id;
    uint64_t head_tokens;
};

/* A zeroed struct is an empty trace. */
struct trace {
    struct trace_request *requests;
    uint64_t *ids;
    struct trace_splice *splices; /* sorted by trace_compare_splices() */
    uint64_t n_requests;
    uint64_t n_ids;
    uint64_t n_splices;
    uint32_t tokens_per_id;
    struct recording *recording; /* NULL unless kvshm record wrote the trace */
};

/* Append a request that has no ids yet. */
enum kvshm_status trace_add_request(struct trace *trace, uint32_t input_tokens,
                                    uint32_t output_tokens, struct trace_error *error);

/* Append an id to the last request. */
enum kvshm_status trace_add_id(struct trace *trace, uint64_t id, struct trace_error *error);

int trace_compare_splices(const void *left, const void *right);

/* The length of the longest request that has at most `most` tokens, and at least 1. */
uint32_t trace_longest(const struct trace *trace, bool with_output, uint32_t most);

void trace_free(struct trace *trace);

/*
 * Make up the input_tokens tokens of a request's prompt. Equal ids give equal tokens, at any
 * position.
 */
void trace_prompt(const struct trace *trace, uint64_t request, uint32_t *tokens);

/* Make up the output_tokens tokens of its answer, as any later prompt that holds it has them. */
void trace_answer(const struct trace *trace, uint64_t request, uint32_t *tokens);

/* Whether another prompt can hold the request's answer. If not, any tokens will do for it. */
static inline bool trace_answer_matters(const struct trace_request *request)
{
    return request->next_turn || request->ids_cover_answer;
}

#endif

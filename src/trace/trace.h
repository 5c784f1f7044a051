/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A request trace in memory. As in the Mooncake traces, a prompt is a list of ids, each of which
 * stands for tokens_per_id tokens. Two prompts share a prefix as far as their ids are equal.
 */
#ifndef KVS_TRACE_TRACE_H
#define KVS_TRACE_TRACE_H

#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"

struct trace_request {
    uint32_t input_tokens;
    uint32_t output_tokens;
    uint64_t first_id; /* an index into the trace's `ids` */
    uint64_t n_ids;    /* zero for a prompt that shares nothing */
};

/* A zeroed struct is an empty trace. */
struct trace {
    struct trace_request *requests;
    uint64_t *ids;
    uint64_t n_requests;
    uint64_t n_ids;
    uint32_t tokens_per_id;
};

/* Append a request that has no ids yet. */
enum kvshm_status trace_add_request(struct trace *trace, uint32_t input_tokens,
                                    uint32_t output_tokens, struct trace_error *error);

/* Append an id to the last request. */
enum kvshm_status trace_add_id(struct trace *trace, uint64_t id, struct trace_error *error);

void trace_free(struct trace *trace);

/*
 * Make up the input_tokens tokens of a request's prompt. Equal ids give equal tokens, at any
 * position.
 */
void trace_prompt(const struct trace *trace, uint64_t request, uint32_t *tokens);

#endif

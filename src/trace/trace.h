/* SPDX-License-Identifier: Apache-2.0 */
/* A list of requests, whose prompts are given as ids that each stand for a run of tokens. */
#ifndef KVS_TRACE_TRACE_H
#define KVS_TRACE_TRACE_H

#include "src/cli/common/cli.h"

struct trace_request {
    uint32_t input_tokens;
    uint32_t output_tokens;
    uint64_t first_id; /* its place in the trace's ids */
    uint64_t n_ids;    /* zero for a prompt that shares nothing */
};

struct trace {
    struct trace_request *requests;
    uint64_t *ids;
    uint64_t n_requests;
    uint64_t n_ids;
    uint32_t tokens_per_id;
};

/* A bijection that scatters the bits of a number. */
static inline uint64_t scramble(uint64_t x)
{
    for (int round = 0; round < 3; round++)
        x = (x ^ x >> 31) * UINT64_C(0x9e3779b97f4a7c15);
    return x ^ x >> 32;
}

/* Add a request, and then its ids. */
void trace_add_request(struct trace *trace, uint32_t input_tokens, uint32_t output_tokens);
void trace_add_id(struct trace *trace, uint64_t id);

void trace_free(struct trace *trace);

/* Make up a request's prompt. Equal ids give equal tokens, wherever they stand. */
void trace_prompt(const struct trace *trace, uint64_t request, uint32_t *tokens);

/*
 * Read up to `limit` requests from a file, or from standard input for "-". If the trace's
 * tokens_per_id is zero it is inferred. Complains of any flaw, and returns the exit status.
 */
int trace_read(struct trace *trace, const char *path, uint32_t limit);

/* Likewise for a built-in workload. */
int trace_synthesize(struct trace *trace, const char *workload, uint32_t limit);

#endif

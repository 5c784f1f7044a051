/* SPDX-License-Identifier: Apache-2.0 */
/* Generates the chat, agent and decode workloads. */
#include "src/trace/synthetic.h"

#include <string.h>

#include "src/trace/error.h"
#include "src/trace/scramble.h"
#include "src/trace/trace.h"

enum {
    TOKENS_PER_ID = 16,
    MAX_SESSIONS = 64
};

/*
 * A workload of multi-turn sessions, which send requests in a random order. A turn's prompt is the
 * previous turn's prompt, its answer, and some new tokens.
 */
struct dialogue {
    uint32_t n_requests;
    uint32_t n_sessions; /* open at once */
    uint32_t n_system_prompts;
    uint32_t system_ids;
    uint32_t mean_turns;
    uint32_t mean_new_ids;
    uint32_t mean_output_tokens;
};

struct session {
    uint64_t number;
    uint32_t n_own_ids;
    uint32_t turns_left;
};

/* A uniform random number from 1 to 2 * mean - 1. */
static uint32_t draw(uint64_t *state, uint32_t mean)
{
    return 1 + (uint32_t)(scramble(++*state) % (2 * mean - 1));
}

/* Add the session's next request: its system prompt, and then its own history. */
static enum kvshm_status add_turn(struct trace *trace, const struct dialogue *shape,
                                  const struct session *session, uint32_t output_tokens,
                                  struct trace_error *error)
{
    uint64_t system_prompt = session->number % shape->n_system_prompts;
    enum kvshm_status status = trace_add_request(
        trace, (shape->system_ids + session->n_own_ids) * TOKENS_PER_ID, output_tokens, error);

    for (uint32_t i = 0; !status && i < shape->system_ids; i++)
        status = trace_add_id(trace, system_prompt * shape->system_ids + i, error);
    for (uint32_t i = 0; !status && i < session->n_own_ids; i++)
        status = trace_add_id(trace, session->number << 32 | i, error);
    return status;
}

static enum kvshm_status add_dialogues(struct trace *trace, const struct dialogue *shape,
                                       uint32_t limit, struct trace_error *error)
{
    struct session sessions[MAX_SESSIONS] = {0};
    enum kvshm_status status = KVSHM_OK;
    uint64_t n_started = 0;
    uint64_t random = 0;

    while (!status && trace->n_requests < shape->n_requests && trace->n_requests < limit) {
        struct session *session = &sessions[scramble(++random) % shape->n_sessions];

        if (!session->turns_left)
            *session = (struct session){++n_started, 0, draw(&random, shape->mean_turns)};
        session->turns_left--;
        session->n_own_ids += draw(&random, shape->mean_new_ids);

        uint32_t output_tokens = draw(&random, shape->mean_output_tokens);
        status = add_turn(trace, shape, session, output_tokens, error);
        session->n_own_ids += output_tokens / TOKENS_PER_ID;
    }
    return status;
}

/* 256 prompts that share nothing, with 512 output tokens each. */
static enum kvshm_status add_decodes(struct trace *trace, uint32_t limit, struct trace_error *error)
{
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t i = 0; !status && i < 256 && i < limit; i++)
        status = trace_add_request(trace, 2048 + i, 512, error);
    return status;
}

enum kvshm_status trace_synthesize(struct trace *trace, const char *workload, uint32_t limit,
                                   struct trace_error *error)
{
    static const struct dialogue chat = {
        .n_requests = 2000,
        .n_sessions = 64,
        .n_system_prompts = 4,
        .system_ids = 32,
        .mean_turns = 5,
        .mean_new_ids = 12,
        .mean_output_tokens = 200,
    };
    static const struct dialogue agent = {
        .n_requests = 1000,
        .n_sessions = 16,
        .n_system_prompts = 2,
        .system_ids = 512,
        .mean_turns = 25,
        .mean_new_ids = 64,
        .mean_output_tokens = 80,
    };

    trace->tokens_per_id = TOKENS_PER_ID;
    if (strcmp(workload, "chat") == 0)
        return add_dialogues(trace, &chat, limit, error);
    if (strcmp(workload, "agent") == 0)
        return add_dialogues(trace, &agent, limit, error);
    if (strcmp(workload, "decode") == 0)
        return add_decodes(trace, limit, error);
    return TRACE_FAIL(error, KVSHM_INVALID, "--synthetic takes chat, agent or decode, not \"%s\"",
                      workload);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* For scripts/fuzz: the trace reader, and the tokens of what it accepts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/trace/read.h"

enum {
    MAX_TOKENS = 1 << 14
};

static void ignore(const char *message)
{
    (void)message;
}

/* A turn that continues the last one must start with its prompt and answer. */
static void check_tokens(const struct trace *trace, uint64_t request)
{
    static uint32_t tokens[MAX_TOKENS];
    static uint32_t next_prompt[MAX_TOKENS];
    const struct trace_request *turn = &trace->requests[request];
    const struct trace_request *next = &trace->requests[turn->next_turn];
    uint64_t n_tokens = (uint64_t)turn->input_tokens + turn->output_tokens;

    if (n_tokens > MAX_TOKENS)
        return;
    trace_prompt(trace, request, tokens);
    trace_answer(trace, request, tokens + turn->input_tokens);
    if (!turn->next_turn || next->input_tokens > MAX_TOKENS ||
        (!next->history_tokens && next->filler != turn->filler))
        return;
    trace_prompt(trace, turn->next_turn, next_prompt);
    if (memcmp(tokens, next_prompt, n_tokens * sizeof(*tokens)) != 0)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    const struct trace_options options = {UINT32_MAX, .warn = ignore};
    int fd = memfd_create("trace", 0);
    struct trace trace = {0};
    struct trace_error error;
    char path[32];

    if (write(fd, data, bytes) != (ssize_t)bytes)
        abort();
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    if (trace_read(&trace, path, &options, &error) == KVSHM_OK)
        for (uint64_t i = 0; i < trace.n_requests; i++)
            check_tokens(&trace, i);
    trace_free(&trace);
    close(fd);
    return 0;
}

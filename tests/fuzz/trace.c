/* SPDX-License-Identifier: Apache-2.0 */
/* For scripts/fuzz: the trace reader, and the prompts of what it accepts. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/trace/read.h"

enum {
    MAX_TOKENS = 1 << 14
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static uint32_t prompt[MAX_TOKENS];
    int fd = memfd_create("trace", 0);
    struct trace trace = {0};
    struct trace_error error;
    char path[32];

    if (write(fd, data, bytes) != (ssize_t)bytes)
        abort();
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    if (trace_read(&trace, path, UINT32_MAX, &error) == KVSHM_OK)
        for (uint64_t i = 0; i < trace.n_requests; i++)
            if (trace.requests[i].input_tokens <= MAX_TOKENS)
                trace_prompt(&trace, i, prompt);
    trace_free(&trace);
    close(fd);
    return 0;
}

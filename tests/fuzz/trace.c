/* SPDX-License-Identifier: Apache-2.0 */
/* For scripts/fuzz: the trace reader, and the prompts of what it accepts. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/trace/trace.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static uint32_t prompt[1 << 14];
    int fd = memfd_create("trace", 0);
    struct trace trace = {0};
    char path[32];

    if (write(fd, data, bytes) != (ssize_t)bytes)
        abort();
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    if (trace_read(&trace, path, UINT32_MAX) == EXIT_OK)
        for (uint64_t i = 0; i < trace.n_requests; i++)
            if (trace.requests[i].input_tokens <= COUNT(prompt))
                trace_prompt(&trace, i, prompt);
    trace_free(&trace);
    close(fd);
    return 0;
}

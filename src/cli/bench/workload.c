/* SPDX-License-Identifier: Apache-2.0 */
/* Paces the steps of a benchmark, and makes up its prompts. */
#include "src/cli/bench/workload.h"

#include <poll.h>

#include "src/cli/common/clock.h"
#include "src/trace/scramble.h"

void await_readable(int fd)
{
    poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
}

double begin_step(const struct bench *bench)
{
    sleep_ms(bench->pace_ms);
    return now_s();
}

void make_prompt(uint32_t *tokens, uint32_t n_tokens, uint32_t number)
{
    for (uint32_t t = 0; t < n_tokens; t++)
        tokens[t] = (uint32_t)(scramble((uint64_t)(number + 1) << 32 | t) >> 47);
}

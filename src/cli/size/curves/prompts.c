/* SPDX-License-Identifier: Apache-2.0 */
/* Numbers the prompts' blocks, by sorting a 64-bit hash of each prefix. */
#include "src/cli/size/curves/prompts.h"

#include <stdlib.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/trace/scramble.h"
#include "src/trace/trace.h"

#define MAX_USES (UINT64_C(1) << 28)

/* One full block of one prompt: a hash of the prompt up to its end, and its index in `prefixes`. */
struct use {
    uint64_t digest;
    uint64_t index;
};

static int by_digest(const void *left, const void *right)
{
    uint64_t a = ((const struct use *)left)->digest;
    uint64_t b = ((const struct use *)right)->digest;

    return (a > b) - (a < b);
}

static int number_prefixes(struct prompts *prompts)
{
    const struct trace *trace = prompts->trace;

    for (uint64_t r = 0; r < trace->n_requests; r++)
        prompts->n_uses += trace->requests[r].input_tokens / prompts->block_tokens;
    if (prompts->n_uses > MAX_USES)
        return FAIL(
            EXIT_USAGE,
            "the prompts have %s blocks, and the most is %s: raise --block-size or set --limit",
            with_commas(prompts->n_uses).text, with_commas(MAX_USES).text);

    uint32_t *prompt = must_alloc(prompts->longest, sizeof(*prompt));
    struct use *uses = must_alloc(prompts->n_uses + 1, sizeof(*uses));
    for (uint64_t r = 0, n = 0; r < trace->n_requests; r++) {
        const uint32_t *token = prompt;
        uint64_t digest = 0;

        trace_prompt(trace, r, prompt);
        for (uint32_t b = trace->requests[r].input_tokens / prompts->block_tokens; b--; n++) {
            for (const uint32_t *end = token + prompts->block_tokens; token < end; token++)
                digest = (digest ^ *token) * UINT64_C(0x100000001b3);
            digest = scramble(digest + 1);
            uses[n] = (struct use){digest, n};
        }
    }
    qsort(uses, prompts->n_uses, sizeof(*uses), by_digest);
    prompts->prefixes = must_alloc(prompts->n_uses + 1, sizeof(*prompts->prefixes));
    for (uint64_t i = 0; i < prompts->n_uses; i++) {
        prompts->n_prefixes += !i || uses[i].digest != uses[i - 1].digest;
        prompts->prefixes[uses[i].index] = prompts->n_prefixes - 1;
    }
    free(uses);
    free(prompt);
    return EXIT_OK;
}

int prompts_init(struct prompts *prompts, const struct trace *trace, uint32_t block_tokens)
{
    *prompts = (struct prompts){.trace = trace, .block_tokens = block_tokens};
    for (uint64_t r = 0; r < trace->n_requests; r++) {
        uint32_t n_tokens = trace->requests[r].input_tokens;

        if (n_tokens > KVSHM_MAX_TOKENS)
            return FAIL(EXIT_USAGE, "a prompt has %u tokens, and the most is %u", n_tokens,
                        KVSHM_MAX_TOKENS);
        prompts->longest = n_tokens > prompts->longest ? n_tokens : prompts->longest;
        prompts->n_tokens += n_tokens;
    }
    return number_prefixes(prompts);
}

void prompts_free(struct prompts *prompts)
{
    free(prompts->prefixes);
}

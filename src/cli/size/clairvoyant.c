/* SPDX-License-Identifier: Apache-2.0 */
/* What could be hit at best, by Belady's rule. */
#include <stdlib.h>

#include "src/cli/size/size.h"

#define MAX_USES (UINT64_C(1) << 28)
#define NEVER    UINT32_MAX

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

int size_number_prefixes(struct sizing *sizing)
{
    const struct trace *trace = &sizing->trace;

    for (uint64_t r = 0; r < trace->n_requests; r++)
        sizing->n_uses += trace->requests[r].input_tokens / sizing->block_tokens;
    if (sizing->n_uses > MAX_USES)
        return FAIL(
            EXIT_USAGE,
            "the prompts have %s blocks, and the most is %s: raise --block-size or set --limit",
            with_commas(sizing->n_uses).text, with_commas(MAX_USES).text);

    uint32_t *prompt = must_alloc(sizing->longest, sizeof(*prompt));
    struct use *uses = must_alloc(sizing->n_uses + 1, sizeof(*uses));
    for (uint64_t r = 0, n = 0; r < trace->n_requests; r++) {
        const uint32_t *token = prompt;
        uint64_t digest = 0;

        trace_prompt(trace, r, prompt);
        for (uint32_t b = trace->requests[r].input_tokens / sizing->block_tokens; b--; n++) {
            for (const uint32_t *end = token + sizing->block_tokens; token < end; token++)
                digest = (digest ^ *token) * UINT64_C(0x100000001b3);
            digest = scramble(digest + 1);
            uses[n] = (struct use){digest, n};
        }
    }
    qsort(uses, sizing->n_uses, sizeof(*uses), by_digest);
    sizing->prefixes = must_alloc(sizing->n_uses + 1, sizeof(*sizing->prefixes));
    for (uint64_t i = 0; i < sizing->n_uses; i++) {
        sizing->n_prefixes += !i || uses[i].digest != uses[i - 1].digest;
        sizing->prefixes[uses[i].index] = sizing->n_prefixes - 1;
    }
    free(uses);
    free(prompt);
    return EXIT_OK;
}

/* The future uses that cached blocks wait for, as a set of bits with a summary over each word. */
struct use_set {
    uint64_t *levels[5];
    uint32_t n;
};

static bool use_set_has(const struct use_set *set, uint32_t use)
{
    return set->levels[0][use / 64] >> use % 64 & 1;
}

static void use_set_put(struct use_set *set, uint32_t use, bool is_set)
{
    set->n = is_set ? set->n + 1 : set->n - 1;
    for (size_t level = 0; level < COUNT(set->levels); level++, use /= 64) {
        uint64_t *word = &set->levels[level][use / 64];

        *word = is_set ? *word | UINT64_C(1) << use % 64 : *word & ~(UINT64_C(1) << use % 64);
        is_set = *word;
    }
}

static uint32_t use_set_last(const struct use_set *set)
{
    uint32_t use = 0;

    for (size_t level = COUNT(set->levels); level--;)
        use = use * 64 + 63 - (uint32_t)__builtin_clzll(set->levels[level][use]);
    return use;
}

static uint32_t blocks_for(const struct sizing *sizing, uint32_t n_tokens)
{
    return (n_tokens + sizing->block_tokens - 1) / sizing->block_tokens;
}

/* A prompt that is longer than the pool uses nothing. */
static uint32_t *find_next_uses(const struct sizing *sizing, uint32_t n_blocks)
{
    uint32_t *next_uses = must_alloc(sizing->n_uses + 1, sizeof(*next_uses));
    uint32_t *soonest = must_alloc(sizing->n_prefixes + 1, sizeof(*soonest)); /* 1 + that use */
    uint32_t use = (uint32_t)sizing->n_uses;

    for (uint64_t r = sizing->trace.n_requests; r--;) {
        uint32_t n_tokens = sizing->trace.requests[r].input_tokens;

        for (uint32_t b = n_tokens / sizing->block_tokens; b--;) {
            use--;
            next_uses[use] = soonest[sizing->prefixes[use]] - 1;
            if (blocks_for(sizing, n_tokens) < n_blocks)
                soonest[sizing->prefixes[use]] = use + 1;
        }
    }
    free(soonest);
    return next_uses;
}

/* A prefix is always used before its suffixes, so it outlives them. */
uint64_t size_clairvoyant(const struct sizing *sizing, uint32_t n_blocks)
{
    uint32_t *next_uses = find_next_uses(sizing, n_blocks);
    struct use_set cached = {0};
    uint64_t hit_tokens = 0;

    for (size_t level = 0; level < COUNT(cached.levels); level++)
        cached.levels[level] =
            must_alloc((sizing->n_uses >> 6 * (level + 1)) + 1, sizeof(uint64_t));
    for (uint32_t r = 0, first = 0, end; r < sizing->trace.n_requests; r++, first = end) {
        uint32_t n_tokens = sizing->trace.requests[r].input_tokens;
        uint32_t use = first;

        end = first + n_tokens / sizing->block_tokens;
        if (blocks_for(sizing, n_tokens) >= n_blocks)
            continue;
        for (; use < end && use_set_has(&cached, use); use++) {
            use_set_put(&cached, use, false);
            /* The last token is always computed, for its logits. */
            hit_tokens +=
                (use - first + 1) * sizing->block_tokens < n_tokens ? sizing->block_tokens : 0;
        }
        while (cached.n + blocks_for(sizing, n_tokens) >= n_blocks)
            use_set_put(&cached, use_set_last(&cached), false);
        for (use = first; use < end; use++)
            if (next_uses[use] != NEVER)
                use_set_put(&cached, next_uses[use], true);
    }
    for (size_t level = 0; level < COUNT(cached.levels); level++)
        free(cached.levels[level]);
    free(next_uses);
    return hit_tokens;
}

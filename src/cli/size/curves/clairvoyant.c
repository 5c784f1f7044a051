/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Simulates Belady's eviction. A "use" is one full block of one prompt, numbered in the order of
 * the trace. A cached block is represented by the number of its next use, so the block to evict is
 * the largest number in a set.
 */
#include "src/cli/size/curves/clairvoyant.h"

#include <stdbool.h>
#include <stdlib.h>

#include "src/cli/common/memory.h"
#include "src/cli/size/curves/prompts.h"

#define NEVER UINT32_MAX

/*
 * A set of uses. levels[0] is a bitmap, and each further level has one bit for each non-zero word
 * of the level below, so the largest member is found in five reads.
 */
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

static uint32_t blocks_for(const struct prompts *prompts, uint32_t n_tokens)
{
    return (n_tokens + prompts->block_tokens - 1) / prompts->block_tokens;
}

/*
 * For each use, find the next use of the same prefix, or NEVER. Prompts that are longer than the
 * pool are refused, so their uses do not count. The caller frees the result.
 */
static uint32_t *find_next_uses(const struct prompts *prompts, uint32_t n_blocks)
{
    uint32_t *next_uses = must_alloc(prompts->n_uses + 1, sizeof(*next_uses));
    uint32_t *soonest = must_alloc(prompts->n_prefixes + 1, sizeof(*soonest)); /* use + 1, or 0 */
    uint32_t use = (uint32_t)prompts->n_uses;

    for (uint64_t r = prompts->trace->n_requests; r--;) {
        uint32_t n_tokens = prompts->trace->requests[r].input_tokens;

        for (uint32_t b = n_tokens / prompts->block_tokens; b--;) {
            use--;
            next_uses[use] = soonest[prompts->prefixes[use]] - 1;
            if (blocks_for(prompts, n_tokens) < n_blocks)
                soonest[prompts->prefixes[use]] = use + 1;
        }
    }
    free(soonest);
    return next_uses;
}

/*
 * A block's next use is never later than that of a block behind it in a prompt. So prompts are
 * evicted from their end, and a hit stops at the first block that is not cached.
 */
uint64_t clairvoyant_hit_tokens(const struct prompts *prompts, uint32_t n_blocks)
{
    uint32_t *next_uses = find_next_uses(prompts, n_blocks);
    struct use_set cached = {0};
    uint64_t hit_tokens = 0;

    for (size_t level = 0; level < COUNT(cached.levels); level++)
        cached.levels[level] =
            must_alloc((prompts->n_uses >> 6 * (level + 1)) + 1, sizeof(uint64_t));
    for (uint32_t r = 0, first = 0, end; r < prompts->trace->n_requests; r++, first = end) {
        uint32_t n_tokens = prompts->trace->requests[r].input_tokens;
        uint32_t use = first;

        end = first + n_tokens / prompts->block_tokens;
        if (blocks_for(prompts, n_tokens) >= n_blocks)
            continue;
        for (; use < end && use_set_has(&cached, use); use++) {
            use_set_put(&cached, use, false);
            /* The last token is always computed, for its logits. */
            hit_tokens +=
                (use - first + 1) * prompts->block_tokens < n_tokens ? prompts->block_tokens : 0;
        }
        while (cached.n + blocks_for(prompts, n_tokens) >= n_blocks)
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

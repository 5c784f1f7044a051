/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A trace's prompts as lists of block numbers. Two blocks have the same number if their prompts are
 * equal up to the end of the block, so one can be a prefix-cache hit for the other.
 */
#ifndef KVS_CLI_SIZE_CURVES_PROMPTS_H
#define KVS_CLI_SIZE_CURVES_PROMPTS_H

#include <stdint.h>

#include "src/trace/trace.h"

struct prompts {
    const struct trace *trace;
    uint32_t block_tokens;
    uint32_t longest;  /* the tokens of the longest prompt */
    uint64_t n_tokens; /* of all prompts */

    uint32_t *prefixes;  /* the number of each full block, prompt after prompt */
    uint64_t n_uses;     /* the length of `prefixes` */
    uint32_t n_prefixes; /* how many distinct numbers it has */
};

/*
 * Number the blocks. Returns an exit status, which is EXIT_USAGE for a trace that is too large. The
 * trace must outlive *prompts. Call prompts_free() after a failure too.
 */
int prompts_init(struct prompts *prompts, const struct trace *trace, uint32_t block_tokens);

void prompts_free(struct prompts *prompts);

#endif

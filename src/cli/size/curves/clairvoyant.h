/* SPDX-License-Identifier: Apache-2.0 */
/* The most hits that any eviction policy could get, by Belady's rule. */
#ifndef KVS_CLI_SIZE_CURVES_CLAIRVOYANT_H
#define KVS_CLI_SIZE_CURVES_CLAIRVOYANT_H

#include <stdint.h>

#include "src/cli/size/curves/prompts.h"

/*
 * The tokens that hit in a pool of n_blocks, the null block included, which always evicts the block
 * whose next use is farthest away.
 */
uint64_t clairvoyant_hit_tokens(const struct prompts *prompts, uint32_t n_blocks);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The result of kvshm size: for each eviction policy, a curve of hits against the size of the pool.
 */
#ifndef KVS_CLI_SIZE_CURVES_CURVES_H
#define KVS_CLI_SIZE_CURVES_CURVES_H

#include <stdint.h>

#include "src/cli/common/options.h"
#include "src/cli/size/curves/prompts.h"

enum curve {
    CURVE_LRU,
    CURVE_ADAPTIVE,
    CURVE_CLAIRVOYANT,
    N_CURVES
};

/* All but "clairvoyant" are also values of kvshm_pool_opts.eviction. */
extern const char *const curve_names[N_CURVES];

/* What was measured at one pool size. */
struct point {
    uint32_t n_blocks; /* the null block included */
    uint64_t refused;  /* prompts that are longer than the pool; they count as misses */
    uint64_t hit_tokens[N_CURVES];
};

struct curves {
    const struct prompts *prompts;
    uint32_t token_bytes; /* --token-bytes, or zero */
    uint32_t n_points;
    struct point points[MAX_LIST_ITEMS]; /* by rising n_blocks */
};

/* The GiB of KV that a pool of n_blocks holds. */
double curves_gib(const struct curves *curves, uint32_t n_blocks);

void curves_print_table(const struct curves *curves);
void curves_print_json(const struct curves *curves);

#endif

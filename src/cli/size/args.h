/* SPDX-License-Identifier: Apache-2.0 */
/* The options of kvshm size. Zero stands for one that was not given. */
#ifndef KVS_CLI_SIZE_ARGS_H
#define KVS_CLI_SIZE_ARGS_H

#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/model_input.h"
#include "src/cli/common/options.h"
#include "src/cli/common/trace_input.h"
#include "src/cli/simulate/scenario.h"

struct counts {
    uint32_t n;
    uint32_t items[MAX_LIST_ITEMS];
};

struct sizes {
    uint32_t n;
    uint64_t items[MAX_LIST_ITEMS];
};

struct size_args {
    struct trace_args trace;
    struct counts blocks;
    uint32_t block_tokens;
    uint32_t token_bytes;
    const char *plot;
    bool json;

    bool simulates; /* one of the options below was given */
    struct model_args model;
    uint32_t n_ranks;
    uint32_t n_groups;
    const char *groups[KVSHM_MAX_GROUPS];
    struct sizes kv_memory;
    struct sizes store_memory;
    struct sizes store_disk;
    struct counts replicas;
    uint32_t n_rates;
    double rates[MAX_LIST_ITEMS];
    bool round_robin;

    const char *fit;
    const char *step_cost;
    uint64_t memory_bandwidth;
    uint64_t disk_bandwidth;
    struct latency_target target;

    uint32_t max_len;
    uint32_t max_seqs;
    uint32_t batch_tokens;
    uint32_t chunk_tokens;
    uint32_t steps_in_flight;
    uint32_t max_overtakes;
    uint32_t keep_every_tokens;
    const char *eviction;
};

/* The trace's name, for a plot's title. */
static inline const char *size_title(const struct size_args *args)
{
    return args->trace.path ? basename(args->trace.path) : args->trace.synthetic;
}

#endif

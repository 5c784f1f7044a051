/* SPDX-License-Identifier: Apache-2.0 */
/* What one run of the simulation is given, and what it finds. */
#ifndef KVS_CLI_SIMULATE_SCENARIO_H
#define KVS_CLI_SIMULATE_SCENARIO_H

#include <stdbool.h>

#include <kvshm/kvshm.h>

#include "src/cli/simulate/latencies.h"
#include "src/cli/simulate/step_cost.h"
#include "src/trace/trace.h"

#define MAX_REPLICAS 64U

/* The most that the 99th percentiles may be. Zero is no limit. */
struct latency_target {
    double first_token_s;
    double between_tokens_s;
};

struct scenario {
    const struct trace *trace;
    double rate; /* requests a second; zero for the trace's own times */

    /* Each replica is a worker group with a store of its own. */
    uint32_t n_replicas;
    bool takes_turns;            /* route round-robin, not by the caches */
    struct kvshm_pool_opts pool; /* its host_blocks are the store's memory */
    uint64_t disk_blocks;
    struct kvshm_sched_opts sched;
    uint32_t steps_in_flight;

    struct step_cost cost;
    double memory_block_s; /* to copy one block between the store's memory and the pool */
    double disk_block_s;   /* to read one from the disk */

    struct latency_target give_up; /* end the run as soon as it is sure to miss this */
};

struct outcome {
    bool gave_up; /* the rest is then incomplete */
    uint64_t n_requests;
    uint32_t longest_tokens;                  /* that the pool takes */
    uint64_t refused;                         /* longer than the model or the pool allows */
    uint64_t prompt_tokens;                   /* of all requests, so the refused count as misses */
    uint64_t hit_tokens[KVSHM_TIER_DISK + 1]; /* by tier, at each request's first admission */
    uint64_t preemptions;
    uint64_t saved_blocks;
    struct percentiles first_token;
    struct percentiles between_tokens;
    double seconds; /* until the last answer */
    double busy_s;  /* in steps, summed over the replicas */
};

static inline uint64_t outcome_hit_tokens(const struct outcome *outcome)
{
    return outcome->hit_tokens[KVSHM_TIER_POOL] + outcome->hit_tokens[KVSHM_TIER_MEMORY] +
           outcome->hit_tokens[KVSHM_TIER_DISK];
}

#endif

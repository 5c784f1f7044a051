/* SPDX-License-Identifier: Apache-2.0 */
/* What a trace from kvshm record has besides its requests: the engine, its steps and its results.
 */
#ifndef KVS_TRACE_RECORDING_H
#define KVS_TRACE_RECORDING_H

#include <stdint.h>

#include <kvshm/types.h>

struct recorded_engine {
    uint32_t n_ranks;
    uint32_t n_stages;
    uint32_t n_blocks;
    uint32_t host_blocks;
    uint32_t max_seqs;
    uint32_t max_seq_tokens;
    uint32_t max_step_tokens;
    uint32_t steps_in_flight;
    uint32_t draft_tokens;
    uint32_t n_groups;
    char eviction[32];
    char groups[KVSHM_MAX_GROUPS][128]; /* each as a value of --group */
};

struct recorded_step {
    double seconds;
    uint32_t n_seqs;
    uint32_t n_tokens;
    uint64_t context_tokens; /* the sum of the sequences' lengths at the end of the step */
    uint64_t pairs;          /* of a new token and a token that it attends to */
};

/* How the engine served one request. */
struct recorded_result {
    uint32_t input_tokens;
    uint32_t hit_tokens;
    double first_token_s; /* from its arrival; negative if it had no output */
};

struct recording {
    struct recorded_engine engine;
    struct recorded_step *steps;
    struct recorded_result *results; /* in the order of the file */
    uint64_t n_steps;
    uint64_t n_results;
    uint64_t lost_requests;
    uint64_t lost_steps;
};

#endif

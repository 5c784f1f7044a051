/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a replay's leader and ranks send each other.
 *
 * A step's payload is an array of uint32_t: the step's input tokens, and then one token for each
 * entry. That is the token after the entry's chunk, or KVSHM_NO_TOKEN if the entry samples it.
 * Draft tokens are not sent, since the ranks make them up.
 *
 * After the step, the leader sends one message for each row that starts with a prefix-cache hit. It
 * holds the tokens that hit, so that the ranks can check the cached KV against them.
 */
#ifndef KVS_CLI_REPLAY_PROTOCOL_H
#define KVS_CLI_REPLAY_PROTOCOL_H

#include <stdint.h>

#define REPLAY_TIMEOUT_MS 120000U

/* A rank's counters since the start of the replay. They carry over when the rank is restarted. */
struct replay_rank_totals {
    uint64_t verified_tokens;
    uint64_t mismatches;
    uint64_t upload_bytes;
    uint64_t reduced_steps; /* steps whose digest went through an NCCL all-reduce */
};

/* A rank's reply to a step. */
struct replay_reply {
    struct replay_rank_totals totals;
    uint64_t digest; /* of the step's slot mapping; must be equal on all ranks of a stage */
    char device[8];
    uint32_t tokens[]; /* the samples, as kvshm_step_commit() takes them */
};

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the three sorts of process in a replay agree on. The command checks its input and writes a
 * job into a memory file, which the leader and the ranks inherit.
 *
 * A step's payload is its input tokens, and then for each entry the token behind it, if that is
 * known. After it, the leader sends one message for each row that the step starts with a hit: the
 * tokens of that hit, so that the ranks can check it. The ranks make up their own drafts.
 *
 * The file also has the ledger, which outlives every member. It stands for an engine's clients:
 * they know which requests were answered, and send the others again.
 */
#ifndef KVS_CLI_REPLAY_REPLAY_H
#define KVS_CLI_REPLAY_REPLAY_H

#include <stdatomic.h>

#include "src/trace/trace.h"

#define REPLAY_WORD_BYTES 32
#define REPLAY_TIMEOUT_MS 120000U

struct replay_group {
    char kind[REPLAY_WORD_BYTES];
    struct kvshm_group_opts opts; /* but for its size and its kind */
};

/* Complains of a flaw, and returns the exit status. */
int replay_group_parse(struct replay_group *group, const char *text);

struct replay_job {
    uint32_t n_ranks;
    uint32_t restarts;
    uint32_t n_blocks;
    uint32_t block_tokens;
    uint32_t max_len;
    uint32_t max_seqs;
    uint32_t batch_tokens;
    uint32_t hash_tokens;
    uint32_t keep_every_tokens;
    uint32_t event_slots;
    uint32_t host_blocks;
    uint32_t draft_tokens;
    uint32_t encoder_tokens; /* the most that a request has */
    uint32_t n_groups;
    struct replay_group groups[KVSHM_MAX_GROUPS];
    char eviction[REPLAY_WORD_BYTES];
    char device[REPLAY_WORD_BYTES];
    double step_ms;
    bool prompts_only;
    bool no_caching;
    bool json;
    struct trace trace;
    struct replay_progress *progress;
};

/* The library's options for a job. They point into each other, and into the job. */
struct replay_opts {
    struct kvshm_leader_opts leader;
    struct kvshm_pool_opts pool;
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];
};

void replay_job_opts(const struct replay_job *job, struct replay_opts *opts);

/* Both complain of a failure and return the exit status. Both map the ledger, and loading the trace
 * too. */
int replay_job_save(struct replay_job *job, int *fd);
int replay_job_load(struct replay_job *job, int argc, char **argv);

/* Totals so far, of all processes that were one rank. */
struct replay_rank_totals {
    uint64_t verified_tokens;
    uint64_t mismatches;
    uint64_t upload_bytes;
    uint64_t reduced_steps;
};

/* A rank's reply to a step. */
struct replay_reply {
    struct replay_rank_totals totals;
    uint64_t digest; /* of the step as the rank saw it; the same on all */
    char device[8];
    uint32_t tokens[]; /* as the commit takes them */
};

struct replay_result {
    uint64_t completed;
    uint64_t refused;
    uint64_t prompt_tokens;
    uint64_t hit_tokens;
    uint64_t output_tokens;
    uint64_t steps;
    uint64_t preemptions;
    uint64_t restarts;
    uint64_t draft_tokens;
    uint64_t accepted_tokens;
    uint64_t copied_blocks;
    uint64_t loaded_tokens;
    uint64_t saved_blocks;
    uint64_t verified_tokens;
    uint64_t mismatches;
    uint64_t upload_bytes;
    uint64_t reduced_steps;
    uint64_t evictions;
    uint32_t leaked_blocks;
    uint32_t peak_blocks;
    double seconds;
    char device[8];
};

/* One request's line in the ledger. Its state moves last, and only forwards. */
struct replay_record {
    uint32_t hit_tokens;
    uint32_t output_tokens;
    _Atomic enum {
        REPLAY_NEW,
        REPLAY_STARTED,
        REPLAY_COMPLETED,
        REPLAY_REFUSED
    } state;
};

struct replay_progress {
    struct replay_result result; /* but for what the records add up to */
    struct replay_rank_totals rank_totals[KVSHM_MAX_RANKS];
    uint64_t n_disagreements;
    double start_s;
    bool fails_audit;
    _Atomic bool is_final;
    struct replay_record records[];
};

/* The ledger's result, with the records added up. */
struct replay_result replay_progress_sum(const struct replay_job *job);

void replay_print(const struct replay_job *job, const struct replay_result *result);

#endif

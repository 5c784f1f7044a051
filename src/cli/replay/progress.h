/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How far a replay has come. This lies in memory that the command shares with the leader and the
 * ranks, so it survives their restarts. It plays the part of an engine's clients: a new leader
 * learns from it which requests were answered, and submits the others again.
 */
#ifndef KVS_CLI_REPLAY_PROGRESS_H
#define KVS_CLI_REPLAY_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/replay/protocol.h"
#include "src/trace/trace.h"

/* What the summary shows. */
struct replay_result {
    uint64_t completed;
    uint64_t refused;
    uint64_t prompt_tokens;
    uint64_t hit_tokens;
    uint64_t output_tokens;
    uint64_t steps;
    uint64_t preemptions;
    uint64_t wait_steps; /* of all completed requests, and of the one that waited longest */
    uint64_t longest_wait_steps;
    uint64_t restarts;
    uint64_t draft_tokens;
    uint64_t accepted_tokens;
    uint64_t copied_blocks;
    uint64_t checkpoints;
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

/*
 * One request's progress. The leader stores `state` after the fields that it covers, and never
 * moves it back.
 */
struct replay_record {
    uint64_t submitted_step; /* the last that had been published then */
    uint64_t wait_steps;     /* from there until it first computed */
    uint32_t hit_tokens;     /* where the request first computed */
    uint32_t output_tokens;
    _Atomic enum {
        REPLAY_NEW,
        REPLAY_STARTED,
        REPLAY_COMPLETED,
        REPLAY_REFUSED
    } state;
};

/*
 * This is safe without a lock, because each field has one writer at a time. Only rank r writes
 * passed[r] and touches rank_totals[r]; the leader gets a copy in the rank's reply. Only the leader
 * writes the rest. The supervisor starts a member's replacement after the old process is gone, and
 * the command reads after the worker group has ended.
 *
 * A leader can die between any two stores. Its successor submits again every request whose `state`
 * is below REPLAY_COMPLETED and resets its output_tokens, so each request is counted once. The
 * counters in `result` are not rolled back, so they can include work that was repeated.
 */
struct replay_progress {
    struct replay_result result; /* without the sums over `records` */
    struct replay_rank_totals rank_totals[KVSHM_MAX_RANKS];
    _Atomic uint32_t passed[KVSHM_MAX_RANKS]; /* see pipeline.h */
    uint64_t n_disagreements;                 /* replies that differed from another rank's */
    double start_s;
    bool fails_audit;
    _Atomic bool is_final;          /* the whole trace is served, and `result` is complete */
    struct replay_record records[]; /* one for each request of the trace */
};

/* progress->result, with the sums over the records added. */
struct replay_result replay_progress_sum(const struct replay_progress *progress,
                                         const struct trace *trace);

#endif

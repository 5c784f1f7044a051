/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A replay's options and trace, and how they reach its processes. The command checks its input and
 * writes the job into a memfd, which the leader and the ranks inherit.
 */
#ifndef KVS_CLI_REPLAY_JOB_H
#define KVS_CLI_REPLAY_JOB_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/cache_group.h"
#include "src/cli/replay/progress.h"
#include "src/trace/trace.h"

/*
 * The command writes this before any member starts, and nobody changes it in the memfd afterwards.
 * Each member works on its own copy, and sets the pointers in that for its own mapping.
 */
struct replay_job {
    uint32_t n_ranks;
    uint32_t host_ranks; /* of those, on each host */
    uint32_t n_stages;
    uint32_t steps_in_flight;
    uint32_t restarts;
    uint32_t n_blocks;
    uint32_t block_tokens;
    uint32_t max_len;
    uint32_t max_seqs;
    uint32_t max_waiting;
    uint32_t max_overtakes;
    uint32_t batch_tokens;
    uint32_t hash_tokens;
    uint32_t keep_every_tokens;
    uint32_t event_slots;
    uint32_t host_blocks;
    uint32_t token_bytes; /* of a token's KV on each rank */
    uint32_t draft_tokens;
    uint32_t encoder_tokens; /* the longest encoder input of a request */
    uint32_t n_groups;
    struct cache_group groups[KVSHM_MAX_GROUPS];
    char eviction[32];
    char device[32];
    char store[KVSHM_MAX_NAME + 2]; /* with room to show that a name is too long */
    char model_id[KVSHM_MAX_MODEL_ID + 2];
    double step_ms;
    bool prompts_only;
    bool no_caching;
    bool json;
    struct trace trace;
    struct replay_progress *progress; /* set by replay_job_save() and replay_job_load() */
};

/* The library's options for a job. They point into this struct and into the job. */
struct replay_opts {
    struct kvshm_leader_opts leader;
    struct kvshm_pool_opts pool;
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];
};

static inline bool replay_job_has_store(const struct replay_job *job)
{
    return job->host_blocks || *job->store;
}

/* What --step-time adds to a timeout: a step passes all stages, behind one other step. */
static inline uint32_t replay_job_step_ms(const struct replay_job *job)
{
    return (job->n_stages + 1) * (uint32_t)job->step_ms;
}

void replay_job_opts(const struct replay_job *job, struct replay_opts *opts);

/* In the command: write the job into a new memfd that survives exec. Returns an exit status. */
int replay_job_save(struct replay_job *job, int *fd);

/*
 * In a member: read the job from the descriptor that argv[1] names. The trace is then mapped, so do
 * not call trace_free() on it. Returns an exit status.
 */
int replay_job_load(struct replay_job *job, int argc, char **argv);

#endif

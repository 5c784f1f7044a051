/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Record the requests and the steps of a live worker group, from any process of the same user:
 * kvshm_recorder_open(3). The leader never waits for a recorder.
 */
#ifndef KVSHM_RECORD_H
#define KVSHM_RECORD_H

#include <kvshm/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_recorder;

enum kvshm_record_type {
    KVSHM_RECORD_STEP = 1,    /* a step with tokens has run */
    KVSHM_RECORD_REQUEST = 2, /* a sequence that was created during the recording has finished */
};

struct kvshm_record {
    uint32_t type; /* enum kvshm_record_type */

    /* For a step. */
    uint32_t n_entries;
    const struct kvshm_entry *entries;
    /* From the end of the step before; or from its publication, if later and it only prefills. */
    uint64_t step_ns;

    /* For a request. */
    uint64_t arrival_ns;     /* since kvshm_recorder_open() */
    uint64_t first_token_ns; /* since its arrival; zero if it had no output */
    /*
     * One for each complete run of hash_tokens, in the prompt and the output. Equal ids mean equal
     * prefixes, within this recording only. They are below 2^53.
     */
    const uint64_t *ids;
    uint32_t n_ids;
    uint32_t prompt_tokens;
    uint32_t output_tokens;
    uint32_t hit_tokens; /* at its first admission, in any tier */
};

struct kvshm_recorder_info {
    const struct kvshm_pool_info *pool;
    const struct kvshm_group_opts *groups; /* pool->n_groups of them */
    const char *eviction;
    uint32_t pool_flags; /* only KVSHM_POOL_NO_CACHING */
    uint32_t n_ranks;
    uint64_t host_blocks;
    uint64_t lost_requests; /* while the recorder was too far behind */
    uint64_t lost_steps;
    uint64_t open_requests;   /* waiting or running now, and so not yet recorded */
    uint64_t leader_restarts; /* during the recording; each drops the requests that were open */
};

/*
 * Wait until a live worker group of that name has its pool, and start to record it.
 * KVSHM_BUSY: it has a recorder already.
 */
enum kvshm_status kvshm_recorder_open(const char *name, uint32_t timeout_ms,
                                      struct kvshm_recorder **recorder);

/*
 * Wait for the next record, which is valid until the next call.
 * KVSHM_CLOSED or KVSHM_PEER_DEAD: the recording or the group has ended, and all has been read.
 */
enum kvshm_status kvshm_recorder_next(struct kvshm_recorder *recorder, uint32_t timeout_ms,
                                      const struct kvshm_record **record);

/* End the recording. What the leader has written so far can still be read. */
enum kvshm_status kvshm_recorder_stop(struct kvshm_recorder *recorder);

/* A snapshot, which the next call of this function overwrites. */
const struct kvshm_recorder_info *kvshm_recorder_get(struct kvshm_recorder *recorder);

/* Also wipes the secret from which the ids were made. Accepts NULL. */
void kvshm_recorder_close(struct kvshm_recorder *recorder);

#ifdef __cplusplus
}
#endif
#endif

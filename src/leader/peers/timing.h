/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The times of steps and first tokens that inspectors see. A step ends with its commit. But with
 * KVSHM_LEADER_COMMITS_EARLY it ends with kvshm_step_ran(), whenever it was committed.
 */
#ifndef KVS_LEADER_PEERS_TIMING_H
#define KVS_LEADER_PEERS_TIMING_H

#include "shm/format.h"
#include "src/base/arith.h"

struct kvs_first_token {
    uint64_t step;
    uint64_t created_ns; /* a copy, since its sequence may be freed before the step has run */
};

struct kvs_timing {
    struct kvs_header *header;
    uint64_t commit_ns; /* when the last commit began */
    bool commits_early;
    uint64_t ran; /* with commits_early: the newest step that the engine has run */

    /* A ring of the first tokens whose steps have yet to run. It has no room without that flag. */
    struct kvs_first_token *awaited;
    uint64_t room;
    uint64_t head;
    uint64_t tail;
};

void kvs_timing_carve(struct kvs_timing *timing, struct kvs_arena *arena, uint32_t n_rows,
                      uint32_t steps_in_flight);

/* With commits_early: the engine has a step to run. */
void kvs_timing_note_published(struct kvs_timing *timing, uint64_t step);

/* A step that was published at that time is committing. */
void kvs_timing_begin_commit(struct kvs_timing *timing, uint64_t published_ns);

/* The step that is committing gives a sequence its first token. */
void kvs_timing_add_first_token(struct kvs_timing *timing, uint64_t step, uint64_t created_ns);

/* With commits_early: the oldest step that had not run now has. */
void kvs_timing_note_ran(struct kvs_timing *timing, uint64_t published);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An optional continuous-batching scheduler, built on the leader's public calls alone.
 * It plans and commits; the engine publishes and waits. See kvshm_sched_create(3).
 */
#ifndef KVSHM_SCHED_H
#define KVSHM_SCHED_H

#include <kvshm/leader.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_sched;

struct kvshm_sched_opts {
    uint32_t size;
    uint32_t flags;            /* none yet */
    uint32_t chunk_tokens;     /* the most for one request in a step; default: no limit */
    uint32_t lookahead_tokens; /* spare slots for a drafter, beyond each entry's tokens */
};

/*
 * The leader must have its pool, and must outlive the scheduler. The engine may plan sequences of
 * its own into the same steps. Each decoding request gets the pool's draft_tokens, or fewer if its
 * output_tokens or the step leave less room.
 */
enum kvshm_status kvshm_sched_create(struct kvshm_leader *leader,
                                     const struct kvshm_sched_opts *opts,
                                     struct kvshm_sched **sched);

/* Abort all requests, and withdraw them from the open plan. Accepts NULL. */
void kvshm_sched_close(struct kvshm_sched *sched);

struct kvshm_request_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_SEQ_* */
    uint64_t request_id;
    const uint32_t *tokens;      /* the prompt; copied */
    const uint32_t *stop_tokens; /* any of these ends the output; copied */
    uint32_t n_tokens;
    uint32_t n_stop_tokens;
    uint32_t output_tokens; /* the most to generate; with 0 the request ends with its prompt */
    int32_t priority;       /* lower is served first and preempted last; ties go by arrival */
    const struct kvshm_key_opts *keys;
    kvshm_seq parent; /* these three as for kvshm_seq_create() */
    uint32_t parent_tokens;
    uint32_t encoder_tokens;
};

/* Queue a request. seq may be NULL. KVSHM_NEVER_FITS: prompt and output exceed max_seq_tokens. */
enum kvshm_status kvshm_sched_submit(struct kvshm_sched *sched,
                                     const struct kvshm_request_opts *opts, kvshm_seq *seq);

/*
 * End a request, with no further output. It can be refused like kvshm_seq_free(), which also ends a
 * request.
 * KVSHM_STALE: the request has ended, or does not belong to this scheduler.
 */
enum kvshm_status kvshm_sched_abort(struct kvshm_sched *sched, kvshm_seq seq);

/*
 * Fill the leader's open plan, and preempt requests if blocks run out. Publish the plan next. With
 * no request and no step in flight, the plan is empty.
 * KVSHM_WAIT: there is nothing to publish until the oldest step has committed or, with none in
 * flight, until a transfer has ended. A request may have been preempted even so.
 */
enum kvshm_status kvshm_sched_plan(struct kvshm_sched *sched);

enum kvshm_finish {
    KVSHM_FINISH_NONE = 0,
    KVSHM_FINISH_LENGTH = 1,
    KVSHM_FINISH_STOP = 2, /* a stop token, or KVSHM_NO_TOKEN */
};

struct kvshm_output {
    uint64_t request_id;
    uint32_t token;  /* KVSHM_NO_TOKEN if the request ended without one */
    uint32_t finish; /* enum kvshm_finish; a finished request's handle is stale */
    uint32_t prompt_tokens;
    uint32_t hit_tokens; /* at its first admission */
    uint64_t unused;
};

/*
 * Like kvshm_step_commit(), and return the outputs of the scheduler's requests: one for each token,
 * and one for each request that finished without a token. They are valid until the next commit.
 */
enum kvshm_status kvshm_sched_commit(struct kvshm_sched *sched, const uint32_t *tokens,
                                     uint32_t n_tokens, const struct kvshm_output **outputs,
                                     uint32_t *n_outputs);

struct kvshm_sched_stats {
    uint64_t preemptions;
    uint64_t waiting_tokens; /* in the prompts of the waiting requests */
    uint32_t n_waiting;
    uint32_t n_running;
};

/* A snapshot, which the next call of this function overwrites. */
const struct kvshm_sched_stats *kvshm_sched_stats(struct kvshm_sched *sched);

#ifdef __cplusplus
}
#endif
#endif

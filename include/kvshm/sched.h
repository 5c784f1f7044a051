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
    /*
     * For cache-aware admission: of the waiting requests of one priority, admit the one with the
     * longest hit first. No request is overtaken more often than this. Default: by arrival.
     */
    uint64_t max_overtakes;
};

/*
 * The leader must have its pool, and must outlive the scheduler. The engine may plan sequences of
 * its own into the same steps. Each decoding request gets the pool's draft_tokens, or fewer if its
 * output_tokens or the step leave less room. With several pipeline stages, the decoding requests
 * are spread over as many steps, and no token is planned before it is known.
 */
enum kvshm_status kvshm_sched_create(struct kvshm_leader *leader,
                                     const struct kvshm_sched_opts *opts,
                                     struct kvshm_sched **sched);

/* Abort all requests, and withdraw them from the open plan. Accepts NULL. */
void kvshm_sched_close(struct kvshm_sched *sched);

/* Plan each token only once the one before it has committed, as a grammar needs. */
#define KVSHM_REQUEST_NO_AHEAD 0x100U
/*
 * When the request finishes, its sequence keeps its row and blocks, and becomes the engine's own,
 * until kvshm_seq_free(). Implies KVSHM_REQUEST_NO_AHEAD.
 */
#define KVSHM_REQUEST_HOLD 0x200U

#define KVSHM_MAX_SAMPLES 1024U

struct kvshm_request_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_SEQ_* and KVSHM_REQUEST_* */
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
    /*
     * Generate this many outputs from the prompt; default 1. Sample i is a request of its own, with
     * the id request_id + i. The others wait for sample 0 to compute the prompt, and then fork it.
     */
    uint32_t n_samples;
    uint32_t external_tokens; /* as in kvshm_slot_opts, until a step of it has committed */
    const void *data;         /* these two as for kvshm_seq_create(); each sample gets them */
    size_t data_bytes;
    /* For kvshm_seq_retain() when it finishes; copied. A pin that is refused gets its `level`. */
    const struct kvshm_retain_opts *retain;
};

/*
 * Queue a request. seq is NULL, or has room for a handle for each sample.
 * KVSHM_NEVER_FITS: prompt and output exceed max_seq_tokens.
 */
enum kvshm_status kvshm_sched_submit(struct kvshm_sched *sched,
                                     const struct kvshm_request_opts *opts, kvshm_seq *seq);

/*
 * End a request, with no further output. It can be refused like kvshm_seq_free(), which also ends a
 * request.
 * KVSHM_STALE: the request has ended, or does not belong to this scheduler.
 */
enum kvshm_status kvshm_sched_abort(struct kvshm_sched *sched, kvshm_seq seq);

/*
 * Fill the leader's open plan, most urgent request first, and preempt others if rows or blocks run
 * out. Publish the plan next, even if it has no entries.
 * KVSHM_WAIT: there is nothing to publish until a step commits, a transfer ends, a request arrives
 * or the engine frees blocks. A request may have been preempted even so.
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
    uint32_t finish; /* enum kvshm_finish */
    uint32_t prompt_tokens;
    uint32_t hit_tokens; /* at its first admission */
    uint32_t index;  /* of its token among those given to the commit; without drafts, its entry's */
    uint32_t sample; /* from 0 to n_samples - 1 */
};

/*
 * Like kvshm_step_commit(), and return the outputs of the scheduler's requests: one for each token,
 * and one for each request that finished without a token. They are valid until the next commit.
 * So is the handle of a request that has finished: see kvshm_seq_finish().
 */
enum kvshm_status kvshm_sched_commit(struct kvshm_sched *sched, const uint32_t *tokens,
                                     uint32_t n_tokens, const struct kvshm_output **outputs,
                                     uint32_t *n_outputs);

struct kvshm_sched_stats {
    uint64_t preemptions;
    uint64_t waiting_tokens; /* in the prompts of the waiting requests */
    uint32_t n_waiting;
    uint32_t n_running;
    uint64_t overtakes; /* admissions out of the order of arrival, for a longer hit */
};

/* A snapshot, which the next call of this function overwrites. */
const struct kvshm_sched_stats *kvshm_sched_stats(struct kvshm_sched *sched);

#ifdef __cplusplus
}
#endif
#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* An engine without ranks for the scheduler's tests. Its model always samples SAMPLED. */
#ifndef TESTS_SCHED_ENGINE_H
#define TESTS_SCHED_ENGINE_H

#include "tests/support/support.h"

enum {
    MAX_REQUESTS = 256,
    SAMPLED = 7
};

extern struct kvshm_leader *leader;
extern struct kvshm_sched *sched;
extern struct kvshm_output last_output[MAX_REQUESTS]; /* this and the next are by request id */
extern uint32_t n_generated[MAX_REQUESTS];
extern kvshm_seq submitted[MAX_REQUESTS]; /* the samples of the last submit() */

void start(struct kvshm_pool_opts pool, uint32_t in_flight, uint32_t chunk_tokens);

/* By default the prompt is the request's id, and then zeros. */
kvshm_seq submit(struct kvshm_request_opts opts);

#define SUBMIT(id, prompt, output, ...)                                                            \
    submit((struct kvshm_request_opts){                                                            \
        .request_id = (id), .n_tokens = (prompt), .output_tokens = (output), __VA_ARGS__})

/* Plan and publish a step. Gives its batch as "request:tokens" pairs. */
const char *publish(void);

void finish_step(void);
void assert_step(const char *expected);

/* One turn of an engine's loop. False when there is nothing left to do. */
bool turn(void);

/* Run all requests to their end, check that no block is left held, and close the scheduler. */
void drain(void);

#endif

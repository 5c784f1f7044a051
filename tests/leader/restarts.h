/* SPDX-License-Identifier: Apache-2.0 */
/* A group of two ranks that live in the test's process, and whose leaders come and go. */
#ifndef TESTS_LEADER_RESTARTS_H
#define TESTS_LEADER_RESTARTS_H

#include "tests/support/reports.h"

extern const struct kvshm_pool_opts plain;
extern struct kvshm_pool_opts pool; /* of the first leader */
extern const char *model_id;        /* that leaders state */
extern struct kvshm_worker *ranks[2];

/* It loads every request whose id is below 1000, and notes how its transfers end. */
extern const struct kvshm_connector loader;
extern uint32_t n_ended;
extern uint32_t last_valid_tokens;

struct kvshm_leader_opts group_opts(void);

/* Run body as the leader, in a child. The ranks finish its first n_steps, and it dies. */
void run_first_leader(void (*body)(struct kvshm_leader *), int n_steps);

/* A body that commits three steps, publishes a fourth and plans a fifth. */
void leave_steps_in_flight(struct kvshm_leader *leader);

/* Let both ranks wait once, which makes them join a recovery. */
void let_ranks_look(void);
void recover(struct kvshm_leader *leader);

/* Publish the plan, run it on both ranks and commit it. */
const struct kvshm_step *step_on_both(struct kvshm_leader *leader);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One simulated worker group. Its leader and its scheduler are the real ones. It has no ranks: the
 * end of each step and of each transfer is an event on the agenda instead.
 */
#ifndef KVS_CLI_SIMULATE_REPLICA_H
#define KVS_CLI_SIMULATE_REPLICA_H

#include "src/cli/simulate/clients.h"

struct replica {
    const struct scenario *scenario;
    struct clients *clients;
    uint32_t index;

    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    uint32_t n_in_flight;
    bool has_news; /* the engine is awake, and has not planned since */

    uint64_t n_open;    /* requests that it has been sent, and has not finished */
    uint64_t n_in_line; /* those that the scheduler does not have yet */
    uint64_t first_in_line;
    uint64_t last_in_line;
    uint64_t *request_of_row;
    uint32_t *prompt;  /* scratch */
    uint32_t *samples; /* scratch */

    /* When each is next free. Loads and saves go in opposite directions, so they do not compete. */
    double ranks_free_s;
    double loads_free_s;
    double saves_free_s;
    double disk_free_s;
    double busy_s;
};

/* Set the first three fields and zero the rest first. Close it after a failure too. */
enum kvshm_status replica_open(struct replica *replica);

/* Accepts a zeroed one. */
void replica_close(struct replica *replica);

/* How many tokens of a prompt its pool and its store have between them. */
enum kvshm_status replica_lookup(struct replica *replica, const uint32_t *tokens, uint32_t n_tokens,
                                 uint32_t *hit_tokens);

/* Act on an arrival that was routed to it, or on one of its own events. */
enum kvshm_status replica_handle(struct replica *replica, const struct event *event);

/* If it has news, publish as many steps as it can. Call this after all events of one moment. */
enum kvshm_status replica_plan(struct replica *replica);

#endif

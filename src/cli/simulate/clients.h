/* SPDX-License-Identifier: Apache-2.0 */
/* The simulation's clients: they send the trace's requests at their times, and time the answers. */
#ifndef KVS_CLI_SIMULATE_CLIENTS_H
#define KVS_CLI_SIMULATE_CLIENTS_H

#include "src/cli/simulate/agenda.h"
#include "src/cli/simulate/scenario.h"

/* The state of one request of the trace. */
struct client {
    double since_s; /* when it is due; once it has been sent, when it last heard anything */
    bool has_token;

    /* The replica that serves it writes the rest. */
    uint32_t hit_tokens;     /* at its first admission, in all tiers */
    uint32_t loaded_tokens;  /* those of them that came from the store */
    uint32_t memory_tokens;  /* the hit that it gets without a disk */
    uint32_t *answer;        /* from its submission until it has finished */
    kvshm_seq seq;           /* for as long */
    uint64_t admission_step; /* its first, or zero */
    uint64_t next_in_line;   /* of those that the replica has yet to submit */
};

/* One kind of latency, and how many more may be over the target before its 99th percentile is. */
struct timings {
    struct latencies latencies;
    double target_s;
    int64_t allowance;
};

struct clients {
    const struct trace *trace;
    struct agenda *agenda;
    struct client *all; /* by the request's number in the trace */
    uint64_t n_done;
    uint64_t n_refused;
    double last_answer_s;
    struct timings first_token;
    struct timings between_tokens;
};

/* The mean rate of the trace's own arrivals, or zero if they are all at once or have no times. */
double trace_rate(const struct trace *trace);

/* Put the arrival of each session's first turn on the agenda. */
struct clients *clients_create(const struct scenario *scenario, struct agenda *agenda);

void clients_free(struct clients *clients);

/* The request gets a token now, or the news that its prompt is done if it wants no output. */
void clients_hear(struct clients *clients, uint64_t request);

/* The request is over now. This puts its session's next turn on the agenda. */
void clients_finish(struct clients *clients, uint64_t request);

static inline bool clients_miss_target(const struct clients *clients)
{
    return clients->first_token.allowance < 0 || clients->between_tokens.allowance < 0;
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Works out when each request arrives, and collects the latencies. */
#include "src/cli/simulate/clients.h"

#include <math.h>
#include <stdlib.h>

#include "src/cli/common/memory.h"
#include "src/trace/scramble.h"

double trace_rate(const struct trace *trace)
{
    double span_s = 0;

    for (uint64_t r = 0; r < trace->n_requests; r++)
        if (trace->requests[r].has_arrival)
            span_s = fmax(span_s, trace->requests[r].arrival_s);
    return span_s > 0 ? (double)trace->n_requests / span_s : 0;
}

/* A first turn without a time comes with the request before it. */
static void scale_arrivals(struct clients *clients, double factor)
{
    double due_s = 0;

    for (uint64_t r = 0; r < clients->trace->n_requests; r++) {
        const struct trace_request *request = &clients->trace->requests[r];

        due_s = request->has_arrival ? request->arrival_s * factor : due_s;
        clients->all[r].since_s = request->has_arrival || !request->is_later_turn ? due_s : 0;
    }
}

/* Start the sessions as a Poisson process, which is the same in every run apart from its pace. */
static void draw_arrivals(struct clients *clients, double rate)
{
    const struct trace *trace = clients->trace;
    uint64_t n_sessions = 0;
    double due_s = 0;

    for (uint64_t r = 0; r < trace->n_requests; r++)
        n_sessions += !trace->requests[r].is_later_turn;

    double mean_gap_s = (double)trace->n_requests / (double)n_sessions / rate;
    for (uint64_t r = 0; r < trace->n_requests; r++) {
        if (trace->requests[r].is_later_turn)
            continue;
        clients->all[r].since_s = due_s;
        due_s -= mean_gap_s * log((double)((scramble(~r) >> 11) + 1) * 0x1p-53);
    }
}

static void send_request(struct clients *clients, uint64_t request)
{
    agenda_add(clients->agenda,
               (struct event){clients->all[request].since_s, EVENT_ARRIVAL, .request = request});
}

struct clients *clients_create(const struct scenario *scenario, struct agenda *agenda)
{
    const struct trace *trace = scenario->trace;
    struct clients *clients = must_alloc(1, sizeof(*clients));
    double own_rate = trace_rate(trace);
    uint64_t n_outputs = 0;

    clients->trace = trace;
    clients->agenda = agenda;
    clients->all = must_alloc(trace->n_requests, sizeof(*clients->all));
    if (scenario->rate > 0 && own_rate == 0)
        draw_arrivals(clients, scenario->rate);
    else
        scale_arrivals(clients, scenario->rate > 0 ? own_rate / scenario->rate : 1);

    for (uint64_t r = 0; r < trace->n_requests; r++) {
        n_outputs += trace->requests[r].output_tokens;
        if (!trace->requests[r].is_later_turn)
            send_request(clients, r);
    }
    clients->first_token.target_s = scenario->give_up.first_token_s;
    clients->first_token.allowance = (int64_t)(trace->n_requests / 100);
    clients->between_tokens.target_s = scenario->give_up.between_tokens_s;
    clients->between_tokens.allowance = (int64_t)(n_outputs / 100);
    return clients;
}

void clients_free(struct clients *clients)
{
    for (uint64_t r = 0; r < clients->trace->n_requests; r++)
        free(clients->all[r].answer);
    free(clients->all);
    free(clients);
}

void clients_hear(struct clients *clients, uint64_t request)
{
    struct client *client = &clients->all[request];
    struct timings *timings = client->has_token ? &clients->between_tokens : &clients->first_token;
    double waited_s = clients->agenda->now_s - client->since_s;

    latencies_add(&timings->latencies, waited_s);
    timings->allowance -= timings->target_s > 0 && waited_s > timings->target_s;
    client->since_s = clients->agenda->now_s;
    client->has_token = true;
}

void clients_finish(struct clients *clients, uint64_t request)
{
    uint64_t next = clients->trace->requests[request].next_turn;

    clients->n_done++;
    clients->n_refused += !clients->all[request].has_token;
    clients->last_answer_s = clients->agenda->now_s;
    if (!next)
        return;
    clients->all[next].since_s =
        fmax(clients->all[next].since_s,
             clients->agenda->now_s + clients->trace->requests[next].delay_s);
    send_request(clients, next);
}

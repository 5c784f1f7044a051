/* SPDX-License-Identifier: Apache-2.0 */
/* Takes the events off the agenda until all requests are answered, and adds up the outcome. */
#include "src/cli/simulate/simulate.h"

#include <inttypes.h>
#include <stdlib.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/stop_signals.h"
#include "src/cli/simulate/router.h"

enum {
    EVENTS_BETWEEN_CHECKS = 1024
};

struct run {
    const struct scenario *scenario;
    struct agenda agenda;
    struct clients *clients;
    struct router router;
    struct replica replicas[MAX_REPLICAS];
};

static enum kvshm_status handle(struct run *run, const struct event *event)
{
    struct replica *replica = &run->replicas[event->replica];
    enum kvshm_status status = KVSHM_OK;

    if (event->type == EVENT_ARRIVAL) {
        const struct trace_request *request = &run->scenario->trace->requests[event->request];

        if ((uint64_t)request->input_tokens + request->output_tokens >
            kvshm_leader_pool(replica->leader)->max_seq_tokens) {
            clients_finish(run->clients, event->request);
            return KVSHM_OK;
        }
        status = route(&run->router, event->request, &replica);
    }
    return status ? status : replica_handle(replica, event);
}

/* Returns early, and without an error, for a signal or a missed target. */
static enum kvshm_status serve(struct run *run, struct progress_bar *bar)
{
    const struct scenario *scenario = run->scenario;
    enum kvshm_status status = KVSHM_OK;

    for (uint64_t n = 0; !status && run->agenda.n_events; n++) {
        if (n % EVENTS_BETWEEN_CHECKS == 0) {
            if (is_stop_pending() || clients_miss_target(run->clients))
                break;
            progress_bar_show(bar,
                              (double)run->clients->n_done / (double)scenario->trace->n_requests);
        }

        const struct event event = agenda_next(&run->agenda);
        status = handle(run, &event);
        if (agenda_has_event_now(&run->agenda))
            continue;
        for (uint32_t i = 0; !status && i < scenario->n_replicas; i++)
            status = replica_plan(&run->replicas[i]);
    }
    return status;
}

static void add_hit(struct outcome *outcome, const struct client *client)
{
    uint32_t in_pool = client->hit_tokens - client->loaded_tokens;
    uint32_t without_disk = client->memory_tokens > in_pool ? client->memory_tokens : in_pool;
    uint32_t on_disk = client->hit_tokens > without_disk ? client->hit_tokens - without_disk : 0;

    outcome->hit_tokens[KVSHM_TIER_POOL] += in_pool;
    outcome->hit_tokens[KVSHM_TIER_MEMORY] += client->loaded_tokens - on_disk;
    outcome->hit_tokens[KVSHM_TIER_DISK] += on_disk;
}

static struct outcome add_up(struct run *run)
{
    const struct clients *clients = run->clients;
    struct outcome outcome = {
        .gave_up = clients_miss_target(clients),
        .n_requests = clients->trace->n_requests,
        .longest_tokens = kvshm_leader_pool(run->replicas->leader)->max_seq_tokens,
        .refused = clients->n_refused,
        .first_token = latencies_percentiles(&clients->first_token.latencies),
        .between_tokens = latencies_percentiles(&clients->between_tokens.latencies),
        .seconds = clients->last_answer_s,
    };

    for (uint64_t r = 0; r < clients->trace->n_requests; r++) {
        outcome.prompt_tokens += clients->trace->requests[r].input_tokens;
        add_hit(&outcome, &clients->all[r]);
    }
    for (struct replica *r = run->replicas; r < run->replicas + run->scenario->n_replicas; r++) {
        outcome.preemptions += kvshm_sched_stats(r->sched)->preemptions;
        outcome.saved_blocks += kvshm_leader_stats(r->leader)->saved_blocks;
        outcome.busy_s += r->busy_s;
    }
    return outcome;
}

/* `hits` has each request's hit without a disk, and gets its hit in this run. */
static int run_once(const struct scenario *scenario, uint32_t *hits, struct progress_bar *bar,
                    struct outcome *outcome)
{
    const uint64_t n_requests = scenario->trace->n_requests;
    struct run run = {scenario, .router.replicas = run.replicas};
    enum kvshm_status status = KVSHM_OK;

    run.clients = clients_create(scenario, &run.agenda);
    for (uint64_t r = 0; r < n_requests; r++)
        run.clients->all[r].memory_tokens = scenario->disk_blocks ? hits[r] : UINT32_MAX;
    block_stop_signals();
    for (uint32_t i = 0; !status && i < scenario->n_replicas; i++) {
        run.replicas[i] = (struct replica){scenario, run.clients, .index = i};
        status = replica_open(&run.replicas[i]);
    }
    if (!status && !(status = serve(&run, bar)))
        *outcome = add_up(&run);

    progress_bar_clear(bar);
    int exit_status = status ? fail_with(status) : EXIT_OK;
    for (uint32_t i = 0; i < scenario->n_replicas; i++)
        replica_close(&run.replicas[i]);
    unblock_stop_signals();
    if (!status && !outcome->gave_up && run.clients->n_done < n_requests)
        exit_status = FAIL(EXIT_FAILED, "the scheduler has left %" PRIu64 " requests unanswered",
                           n_requests - run.clients->n_done);

    for (uint64_t r = 0; r < n_requests; r++)
        hits[r] = run.clients->all[r].hit_tokens;
    clients_free(run.clients);
    agenda_free(&run.agenda);
    return exit_status;
}

/*
 * A leader without ranks can have only a private store, which has no disk. So a scenario with a
 * disk runs twice: without it, and then with a store of the disk's size. What a request hits only
 * in the second run has come from the disk.
 */
int simulate(const struct scenario *scenario, struct progress_bar *bar, struct outcome *outcome)
{
    uint32_t *hits = must_alloc(scenario->trace->n_requests, sizeof(*hits));
    int exit_status = EXIT_OK;

    if (scenario->disk_blocks) {
        struct scenario without_disk = *scenario;

        without_disk.disk_blocks = 0;
        without_disk.give_up = (struct latency_target){0};
        exit_status = run_once(&without_disk, hits, bar, outcome);
        bar->n_done++;
    }
    if (!exit_status)
        exit_status = run_once(scenario, hits, bar, outcome);
    bar->n_done++;
    free(hits);
    return exit_status;
}

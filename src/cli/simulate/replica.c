/* SPDX-License-Identifier: Apache-2.0 */
/* An engine's main loop, with the agenda in place of its ranks. */
#include "src/cli/simulate/replica.h"

#include <math.h>
#include <stdlib.h>

#include "src/cli/common/memory.h"

/* A step without tokens takes this long, so that an engine that polls cannot stop the clock. */
#define EMPTY_STEP_S 1e-5

/* A prompt's tokens are made up when it is submitted, so this bounds the memory in an overload. */
#define MAX_WAITING_TOKENS (1U << 22)

enum kvshm_status replica_open(struct replica *replica)
{
    const struct scenario *scenario = replica->scenario;
    struct kvshm_pool_opts pool = scenario->pool;
    const struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS,
                                           .steps_in_flight = scenario->steps_in_flight,
                                           .pool = &pool};

    /* The disk has all that the memory has, so the two hit what one tier of its size would. */
    if (scenario->disk_blocks > pool.host_blocks)
        pool.host_blocks = scenario->disk_blocks;

    enum kvshm_status status = kvshm_leader_create(&opts, &replica->leader);
    if (status)
        return status;

    const struct kvshm_pool_info *info = kvshm_leader_pool(replica->leader);
    replica->request_of_row = must_alloc(info->max_seqs, sizeof(*replica->request_of_row));
    replica->samples = must_alloc(info->max_seqs, sizeof(*replica->samples));
    replica->prompt = must_alloc(info->max_seq_tokens, sizeof(*replica->prompt));
    return kvshm_sched_create(replica->leader, &scenario->sched, &replica->sched);
}

void replica_close(struct replica *replica)
{
    kvshm_sched_close(replica->sched);
    kvshm_leader_close(replica->leader);
    free(replica->request_of_row);
    free(replica->samples);
    free(replica->prompt);
}

enum kvshm_status replica_lookup(struct replica *replica, const uint32_t *tokens, uint32_t n_tokens,
                                 uint32_t *hit_tokens)
{
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_tokens};
    kvshm_seq seq;
    enum kvshm_status status = kvshm_seq_create(replica->leader, &opts, &seq);

    if (!status)
        status = kvshm_seq_lookup_tier(replica->leader, seq, KVSHM_TIER_MEMORY, hit_tokens);
    return status ? status : kvshm_seq_free(replica->leader, seq);
}

/* ---- From an arrival to the scheduler ---- */

static void join_line(struct replica *replica, uint64_t request)
{
    if (replica->n_in_line++)
        replica->clients->all[replica->last_in_line].next_in_line = request;
    else
        replica->first_in_line = request;
    replica->last_in_line = request;
    replica->n_open++;
}

static enum kvshm_status submit_next(struct replica *replica)
{
    const struct trace *trace = replica->scenario->trace;
    const uint64_t request = replica->first_in_line;
    struct client *client = &replica->clients->all[request];
    const struct kvshm_request_opts opts = {
        .size = sizeof(opts),
        .request_id = request,
        .tokens = replica->prompt,
        .n_tokens = trace->requests[request].input_tokens,
        .output_tokens = trace->requests[request].output_tokens,
    };

    replica->first_in_line = client->next_in_line;
    replica->n_in_line--;
    client->answer = must_alloc(opts.output_tokens + 1, sizeof(*client->answer));
    trace_prompt(trace, request, replica->prompt);
    trace_answer(trace, request, client->answer);
    return kvshm_sched_submit(replica->sched, &opts, &client->seq);
}

/* The scheduler gets as many as one step could admit, and as a request may overtake. */
static enum kvshm_status submit_line(struct replica *replica)
{
    enum kvshm_status status = KVSHM_OK;

    while (!status && replica->n_in_line) {
        const struct kvshm_sched_stats *queue = kvshm_sched_stats(replica->sched);

        if (queue->n_waiting >= kvshm_leader_pool(replica->leader)->max_seqs +
                                    replica->scenario->sched.max_overtakes ||
            queue->waiting_tokens >= MAX_WAITING_TOKENS)
            break;
        status = submit_next(replica);
    }
    return status;
}

/* ---- Publishing a step ---- */

/* Take `seconds` of a resource that does one thing at a time, and return when that is over. */
static double occupy(double *free_s, double ready_s, double seconds)
{
    return *free_s = fmax(*free_s, ready_s) + seconds;
}

static enum kvshm_status note_admissions(struct replica *replica, const struct kvshm_batch *batch)
{
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_seq_info *info;

        if (!(batch->entries[i].flags & KVSHM_ENTRY_STARTS))
            continue;

        enum kvshm_status status = kvshm_seq_get(replica->leader, batch->seqs[i], &info);
        if (status)
            return status;

        struct client *client = &replica->clients->all[info->request_id];
        replica->request_of_row[info->row] = info->request_id;
        if (!client->admission_step) {
            client->admission_step = batch->step;
            client->hit_tokens = batch->entries[i].computed_tokens;
        }
    }
    return KVSHM_OK;
}

/* The blocks of a first hit that the request would not find without a disk. */
static uint32_t count_disk_blocks(const struct kvshm_batch *batch,
                                  const struct kvshm_transfer *load, const struct client *client)
{
    uint32_t n_blocks = 0;

    for (uint32_t i = 0; i < load->n_moves; i++)
        n_blocks += batch->moves[load->first_move + i].end_tokens > client->memory_tokens;
    return n_blocks;
}

/* The ranks start a transfer with its step, and the leader learns of its end after that step. */
static void start_transfer(struct replica *replica, const struct kvshm_batch *batch,
                           const struct kvshm_transfer *transfer, double start_s)
{
    const struct scenario *scenario = replica->scenario;
    struct event end = {.type = EVENT_TRANSFER_ENDS, replica->index, .ticket = transfer->ticket};
    double *link_free_s = &replica->saves_free_s;
    double read_s = start_s;

    if (transfer->type != KVSHM_TRANSFER_SAVE) {
        const struct client *client = &replica->clients->all[transfer->request_id];

        link_free_s = &replica->loads_free_s;
        if (client->admission_step == batch->step) {
            uint32_t n_on_disk = count_disk_blocks(batch, transfer, client);

            end.type = EVENT_HIT_ARRIVES;
            end.request = transfer->request_id;
            if (n_on_disk)
                read_s = occupy(&replica->disk_free_s, start_s, n_on_disk * scenario->disk_block_s);
        }
    }

    /* Other loads use the link while this one waits for the disk. */
    double copy_s = transfer->n_moves * scenario->memory_block_s;
    end.at_s =
        fmax(fmax(occupy(link_free_s, start_s, copy_s), read_s + copy_s), replica->ranks_free_s);
    agenda_add(replica->clients->agenda, end);
}

static enum kvshm_status publish(struct replica *replica)
{
    struct agenda *agenda = replica->clients->agenda;
    const struct kvshm_batch *batch = kvshm_plan_batch(replica->leader);
    enum kvshm_status status = kvshm_step_publish(replica->leader, NULL, 0);

    if (status)
        return status;

    const struct recorded_step work = count_work(batch->entries, batch->n_entries);
    double seconds = work.n_tokens ? step_seconds(&replica->scenario->cost, &work) : EMPTY_STEP_S;
    double end_s = occupy(&replica->ranks_free_s, agenda->now_s, seconds);
    replica->busy_s += seconds;
    replica->n_in_flight++;
    agenda_add(agenda, (struct event){end_s, EVENT_STEP_ENDS, .replica = replica->index});

    status = note_admissions(replica, batch);
    for (uint32_t i = 0; !status && i < batch->n_transfers; i++)
        start_transfer(replica, batch, &batch->transfers[i], end_s - seconds);
    return status;
}

enum kvshm_status replica_plan(struct replica *replica)
{
    enum kvshm_status status = replica->has_news ? KVSHM_OK : KVSHM_WAIT;

    replica->has_news = false;
    while (!status && replica->n_in_flight < replica->scenario->steps_in_flight)
        if (!(status = submit_line(replica)) && !(status = kvshm_sched_plan(replica->sched)))
            status = publish(replica);
    return status == KVSHM_WAIT ? KVSHM_OK : status;
}

/* ---- The ends of steps and transfers ---- */

/* What the model would sample: the trace's answer. */
static uint32_t sample(const struct replica *replica, const struct kvshm_entry *entry)
{
    uint64_t request = replica->request_of_row[entry->row];
    uint32_t n_prompt = replica->scenario->trace->requests[request].input_tokens;

    if (!(entry->flags & KVSHM_ENTRY_SAMPLES))
        return KVSHM_NO_TOKEN;
    return replica->clients->all[request]
        .answer[entry->computed_tokens + entry->n_tokens - n_prompt];
}

static enum kvshm_status commit(struct replica *replica)
{
    const struct kvshm_batch *batch;
    const struct kvshm_output *outputs;
    uint32_t n_outputs = 0;
    enum kvshm_status status = kvshm_step_wait(replica->leader, 0, &batch);

    for (uint32_t i = 0; !status && i < batch->n_entries; i++)
        replica->samples[i] = sample(replica, &batch->entries[i]);
    if (!status)
        status = kvshm_sched_commit(replica->sched, replica->samples, batch->n_entries, &outputs,
                                    &n_outputs);
    for (uint32_t i = 0; i < n_outputs; i++) {
        struct client *client = &replica->clients->all[outputs[i].request_id];

        clients_hear(replica->clients, outputs[i].request_id);
        if (!outputs[i].finish)
            continue;
        free(client->answer);
        client->answer = NULL;
        replica->n_open--;
        clients_finish(replica->clients, outputs[i].request_id);
    }
    replica->n_in_flight--;
    return status;
}

/* The load comes short if the store has evicted a block meanwhile. */
static enum kvshm_status end_first_load(struct replica *replica, const struct event *event)
{
    struct client *client = &replica->clients->all[event->request];
    uint64_t loaded_before = kvshm_leader_stats(replica->leader)->loaded_tokens;
    enum kvshm_status status = kvshm_transfer_end(replica->leader, event->ticket, KVSHM_ALL_TOKENS);
    const struct kvshm_seq_info *info;

    client->loaded_tokens =
        (uint32_t)(kvshm_leader_stats(replica->leader)->loaded_tokens - loaded_before);
    if (!status && client->answer && !(status = kvshm_seq_get(replica->leader, client->seq, &info)))
        client->hit_tokens = info->committed_tokens;
    return status;
}

/* An engine that waits for a step notices other news only when that step ends. */
enum kvshm_status replica_handle(struct replica *replica, const struct event *event)
{
    replica->has_news |= event->type == EVENT_STEP_ENDS || !replica->n_in_flight;
    switch (event->type) {
    case EVENT_ARRIVAL:
        join_line(replica, event->request);
        return KVSHM_OK;
    case EVENT_STEP_ENDS:
        return commit(replica);
    case EVENT_HIT_ARRIVES:
        return end_first_load(replica, event);
    default:
        return kvshm_transfer_end(replica->leader, event->ticket, KVSHM_ALL_TOKENS);
    }
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The scheduler on every mix of kinds, with a connector that is late, short, failing and wrong
 * about what it has, while requests are aborted and preempted, and plans and steps are dropped. Two
 * ranks carry out the transfers at their leisure, scribbling on a load's blocks until it ends. A
 * third of the runs have host_blocks in its place, and some have both. Every read and every saved
 * block must be right, every transfer must end once, and once the mischief stops, every request
 * must finish.
 *
 * $KVSHM_TEST_SEEDS runs more seeds.
 */
#include <inttypes.h>

#include "src/base/arith.h"
#include "tests/leader/mixes.h"

enum {
    DEFAULT_SEEDS = 300,
    CALLS_PER_SEED = 1500,
    N_REQUESTS = 8,
    N_RANKS = 2,
    N_STEPS = 4,
    MAX_OPEN = 512,
    MAX_MOVES = 96,
    GARBAGE_TOKEN = 99
};

struct request {
    kvshm_seq seq; /* zero once it has ended */
    struct text text;
    uint32_t n_tokens;
};

struct transfer {
    uint64_t ticket; /* zero once it has ended */
    uint32_t type;
    struct text text;
    struct kvshm_move moves[MAX_MOVES];
    uint32_t n_moves;
    uint32_t valid_tokens[N_RANKS];
    bool is_short;
    enum {
        NOT_TAKEN,
        TAKEN,
        REPORTED
    } stage[N_RANKS];
};

static struct {
    uint64_t random;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_group_opts groups[DEVICE_GROUPS];
    struct request requests[N_REQUESTS];
    struct transfer transfers[MAX_OPEN];
    struct work work[N_STEPS][DEVICE_ROWS];
    struct device devices[N_RANKS];
    uint64_t worked[N_RANKS];
    uint64_t epoch;
    bool has_tier;
} run;

/* What the runs must have met, or they show nothing. */
enum {
    WHOLE_LOADS,
    SHORT_LOADS,
    VOID_STEPS,
    ORPHANED_LOADS,
    WITHDRAWN_LOADS,
    SAVES,
    TIER_LOADS,
    TRANSFER_WAITS,
    DISCARDS,
    FINISHED,
    N_EVENTS
};

static uint64_t seed;
static uint64_t events[N_EVENTS];

#define DRAW(below) next_random(&run.random, below)
#define STATS       kvshm_leader_stats(run.leader)

static struct transfer *find(uint64_t ticket)
{
    for (struct transfer *t = run.transfers; t < run.transfers + MAX_OPEN; t++)
        if (t->ticket == ticket)
            return t;
    fail_msg("there is no transfer %" PRIu64, ticket);
    abort();
}

static uint32_t match(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags)
{
    (void)context, (void)local_tokens;
    *flags = (DRAW(2) ? KVSHM_MATCH_ASYNC : 0) | (DRAW(8) ? 0 : KVSHM_MATCH_LATER);
    return DRAW(4) ? DRAW(seq->n_tokens + 8) : UINT32_MAX * DRAW(2);
}

static void begin(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    struct transfer *t = find(0);
    bool saves = transfer->type == KVSHM_TRANSFER_SAVE;

    (void)context;
    *t = (struct transfer){.type = transfer->type, .text = run.requests[seq->request_id].text};
    t->text.epoch = run.epoch;
    /* An aborted request's place in `requests` may have a new tenant. */
    for (uint32_t i = 0; i < kvs_min(seq->n_tokens, COUNT(t->text.tokens)); i++)
        t->text.tokens[i] = (uint8_t)seq->tokens[i];

    assert_in_range(transfer->n_moves, 0, MAX_MOVES);
    for (uint32_t i = 0; i < transfer->n_moves; i++) {
        if (saves && DRAW(4) == 0)
            continue;
        moves[i].place = i;
        t->moves[t->n_moves++] = moves[i];
    }
    for (int rank = 0; rank < N_RANKS; rank++) {
        t->valid_tokens[rank] = DRAW(4) ? KVSHM_ALL_TOKENS : DRAW(2) * DRAW(seq->n_tokens);
        for (uint32_t i = 0; i < t->n_moves; i++)
            t->is_short |= t->moves[i].end_tokens > t->valid_tokens[rank];
    }
    t->ticket = t->n_moves || !saves ? transfer->ticket : 0;
}

static void end(void *context, const struct kvshm_transfer *transfer,
                const struct kvshm_move *moves, uint32_t valid_tokens)
{
    struct transfer *t = find(transfer->ticket);
    bool was_sent = t->stage[0] != NOT_TAKEN || t->stage[1] != NOT_TAKEN;

    (void)context;
    assert_int_equal(transfer->n_moves, t->n_moves);
    assert_memory_equal(moves, t->moves, t->n_moves * sizeof(*moves));
    assert_true(!was_sent || (t->stage[0] == REPORTED && t->stage[1] == REPORTED));
    assert_int_equal(valid_tokens, was_sent ? kvs_min(t->valid_tokens[0], t->valid_tokens[1]) : 0);
    t->ticket = 0;
    if (t->type == KVSHM_TRANSFER_SAVE)
        events[SAVES]++;
    else
        events[!was_sent ? WITHDRAWN_LOADS : t->is_short ? SHORT_LOADS : WHOLE_LOADS]++;
    events[ORPHANED_LOADS] +=
        was_sent && t->type == KVSHM_TRANSFER_LOAD_ASYNC && !run.requests[transfer->request_id].seq;
}

static void touch_blocks(const struct transfer *t, int rank, bool is_last_time)
{
    for (const struct kvshm_move *move = t->moves; move < t->moves + t->n_moves; move++) {
        uint64_t *page = run.devices[rank].pages[0][move->block];
        uint64_t right[DEVICE_PAGE_TOKENS];
        size_t bytes = device_expect(&run.devices[rank], &t->text, move, right) * sizeof(*right);

        if (t->type == KVSHM_TRANSFER_SAVE)
            assert_memory_equal(page, right, bytes);
        else if (is_last_time && move->end_tokens <= t->valid_tokens[rank])
            memcpy(page, right, bytes);
        else if (DRAW(2))
            memset(page, 0x55, bytes);
    }
}

static void complete(struct transfer *t, int rank)
{
    touch_blocks(t, rank, true);
    t->stage[rank] = REPORTED;
    assert_ok(
        kvshm_worker_end_transfer(run.devices[rank].worker, t->ticket, t->valid_tokens[rank]));
}

static void move_some(int rank)
{
    const struct kvshm_step *step;

    if (run.worked[rank] == STATS->published) /* an idle rank reports the host tier's copies */
        assert_status(kvshm_worker_next(run.devices[rank].worker, 0, &step), KVSHM_TIMED_OUT);
    for (struct transfer *t = run.transfers; t < run.transfers + MAX_OPEN; t++) {
        if (!t->ticket || t->stage[rank] != TAKEN)
            continue;
        if (DRAW(3))
            touch_blocks(t, rank, false);
        else
            complete(t, rank);
    }
}

static void work_on_step(int rank)
{
    struct device *device = &run.devices[rank];
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_next(device->worker, 0, &step));
    run.worked[rank]++;
    assert_ok(kvshm_worker_upload(device->worker, NULL));
    for (uint32_t i = 0; i < step->n_transfers; i++) {
        struct transfer *t = find(step->transfers[i].ticket);

        assert_memory_equal(step->moves + step->transfers[i].first_move, t->moves,
                            t->n_moves * sizeof(*t->moves));
        t->stage[rank] = TAKEN;
        if (t->type == KVSHM_TRANSFER_LOAD)
            complete(t, rank);
    }
    device_run(device, step, run.work[step->number % N_STEPS]);
    assert_ok(device->failed ? kvshm_worker_fail(device->worker, "as planned", 0)
                             : kvshm_worker_done(device->worker, NULL, 0, 0));
}

static void submit(struct request *request)
{
    uint32_t prompt[DEVICE_TOKENS];
    struct kvshm_request_opts opts = {sizeof(opts), .request_id = request - run.requests,
                                      .tokens = prompt, .n_tokens = 1 + DRAW(DEVICE_TOKENS - 1)};

    *request = (struct request){.n_tokens = opts.n_tokens};
    for (size_t i = 0; i < COUNT(request->text.tokens); i++)
        request->text.tokens[i] = DRAW(24) == 0;
    for (uint32_t i = 0; i < opts.n_tokens; i++)
        prompt[i] = request->text.tokens[i];
    opts.output_tokens = DRAW(1 + kvs_min(12, DEVICE_TOKENS - opts.n_tokens));
    assert_ok(kvshm_sched_submit(run.sched, &opts, &request->seq));
}

static bool loads_short(const struct kvshm_batch *batch, uint64_t request_id)
{
    for (const struct kvshm_transfer *t = batch->transfers;
         t < batch->transfers + batch->n_transfers; t++)
        if (t->request_id == request_id && t->type == KVSHM_TRANSFER_LOAD &&
            find(t->ticket)->is_short)
            return true;
    return false;
}

static void plan(bool may_cancel)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(run.leader);
    enum kvshm_status status = kvshm_sched_plan(run.sched);

    if (status == KVSHM_WAIT) {
        const struct kvshm_sched_stats *queue = kvshm_sched_stats(run.sched);

        assert_true(STATS->published > STATS->committed || STATS->open_transfers ||
                    !(queue->n_running + queue->n_waiting));
        events[TRANSFER_WAITS] += STATS->published == STATS->committed && STATS->open_transfers;
        return;
    }
    assert_ok(status);
    if (may_cancel && DRAW(10) == 0) {
        assert_ok(kvshm_plan_cancel(run.leader));
        return;
    }

    assert_ok(kvshm_step_publish(run.leader, NULL, 0));
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        uint64_t id = info_of(run.leader, batch->seqs[i])->request_id;

        if (entry->flags & KVSHM_ENTRY_STARTS)
            run.requests[id].text.epoch = run.epoch;
        events[VOID_STEPS] += loads_short(batch, id);
        events[TIER_LOADS] += run.has_tier && !entry->n_tokens;
        run.work[batch->step % N_STEPS][i] =
            (struct work){run.requests[id].text, entry->computed_tokens, DRAW(entry->n_drafts + 1U),
                          !entry->n_tokens || loads_short(batch, id)};
    }
}

static void commit_step(void)
{
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t tokens[DEVICE_ROWS * 4];
    uint32_t n = 0;

    if (kvshm_step_wait(run.leader, 0, &batch))
        return;
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        const struct work *work = &run.work[batch->step % N_STEPS][i];
        const uint8_t *next =
            work->text.tokens + entry->computed_tokens + entry->n_tokens - entry->n_drafts;

        for (uint32_t j = 0; j <= entry->n_drafts; j++)
            tokens[n++] = work->is_void           ? GARBAGE_TOKEN
                          : j <= work->n_accepted ? next[j]
                                                  : KVSHM_NO_TOKEN;
    }
    assert_ok(kvshm_sched_commit(run.sched, tokens, n, &outputs, &n));
    for (const struct kvshm_output *output = outputs; output < outputs + n; output++) {
        struct request *request = &run.requests[output->request_id];

        if (output->token != KVSHM_NO_TOKEN)
            assert_int_equal(output->token, request->text.tokens[request->n_tokens++]);
        request->seq = output->finish ? 0 : request->seq;
        events[FINISHED] += output->finish != KVSHM_FINISH_NONE;
    }
}

static void fail_steps(void)
{
    for (int rank = 0; rank < N_RANKS; rank++) {
        run.devices[rank].failed = DRAW(2);
        while (run.worked[rank] < STATS->published)
            work_on_step(rank);
        run.devices[rank].failed = false;
    }
    assert_ok(kvshm_step_discard(run.leader, 0));
    events[DISCARDS]++;
}

static void make_mischief(void)
{
    struct request *request = &run.requests[DRAW(N_REQUESTS)];
    uint32_t choice = DRAW(100);

    if (!request->seq) {
        submit(request);
    } else if (choice < 8) {
        assert_ok(kvshm_sched_abort(run.sched, request->seq));
        request->seq = 0;
    } else if (choice < 14) {
        assert_ok(kvshm_seq_preempt(run.leader, request->seq));
    } else if (choice < 17 && STATS->published > STATS->committed) {
        fail_steps();
    } else if (choice == 99) {
        assert_ok(kvshm_leader_set_epoch(run.leader, ++run.epoch));
    }
}

static void take_turn(bool with_mischief)
{
    uint32_t choice = DRAW(with_mischief ? 10 : 8);
    int rank = (int)DRAW(N_RANKS);

    if (choice < 2)
        plan(with_mischief);
    else if (choice < 5 && run.worked[rank] < STATS->published)
        work_on_step(rank);
    else if (choice == 5)
        move_some(rank);
    else if (choice < 8)
        commit_step();
    else
        make_mischief();
    assert_ok(kvshm_leader_audit(run.leader));
}

static void open_run(void)
{
    static const struct kvshm_connector connector = {sizeof(connector), .match = match,
                                                     .begin = begin, .end = end};

    memset(&run, 0, sizeof(run));
    run.random = seed * UINT64_C(0x9e3779b97f4a7c15);
    run.has_tier = seed % 3 == 0 || seed % 5 == 0;

    const struct kvshm_leader_opts opts = {.n_ranks = N_RANKS,
                                           .steps_in_flight = 1 + DRAW(N_STEPS - 1)};
    struct kvshm_pool_opts pool = draw_pool(seed % CACHING_MIXES, &run.random, &opts, run.groups);
    pool.connector = seed % 3 == 0 ? NULL : &connector;
    pool.host_blocks = run.has_tier ? 1 + DRAW(4 * pool.n_blocks) : 0;
    run.leader = open_group(opts, pool);

    const struct kvshm_sched_opts sched = {sizeof(sched), .lookahead_tokens = pool.draft_tokens};
    assert_ok(kvshm_sched_create(run.leader, &sched, &run.sched));
    for (int rank = 0; rank < N_RANKS; rank++) {
        struct device *device = &run.devices[rank];
        const struct kvshm_buffer buffer = {device->pages[0], sizeof(device->pages[0][0])};

        device_open(device, run.leader, rank, run.groups);
        if (run.has_tier)
            assert_ok(kvshm_worker_register(device->worker, &buffer, 1));
    }
}

static void drain(void)
{
    const struct kvshm_sched_stats *queue = kvshm_sched_stats(run.sched);

    for (int turns = 0;
         queue->n_running + queue->n_waiting + STATS->open_transfers + STATS->used_rows; turns++) {
        assert_true(turns < 20000);
        take_turn(false);
        queue = kvshm_sched_stats(run.sched);
    }
    assert_int_equal(free_blocks(run.leader), kvshm_leader_pool(run.leader)->n_blocks - 1);
    for (const struct transfer *t = run.transfers; t < run.transfers + MAX_OPEN; t++)
        assert_int_equal(t->ticket, 0);
}

TEST(no_leak_no_stall_and_no_wrong_kv_whatever_the_connector_does)
{
    const char *more = getenv("KVSHM_TEST_SEEDS");
    uint64_t n_seeds = more ? strtoull(more, NULL, 10) : DEFAULT_SEEDS;

    for (seed = 1; seed <= n_seeds; seed++) {
        open_run();
        for (int i = 0; i < CALLS_PER_SEED; i++)
            take_turn(true);
        drain();
        kvshm_sched_close(run.sched);
        close_all(NULL);
    }
    seed = 0;
}

TEST(those_runs_met_every_sort_of_event)
{
    if (seed)
        fail_msg("seed %" PRIu64 " failed", seed);
    for (int event = 0; event < N_EVENTS; event++)
        if (events[event] < 10)
            fail_msg("event %d came about %" PRIu64 " times", event, events[event]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(no_leak_no_stall_and_no_wrong_kv_whatever_the_connector_does),
        CASE(those_runs_met_every_sort_of_event),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Random traffic through the scheduler and a rank: priorities, deferrals, aborts, forks, samples,
 * held requests, cancelled plans and discarded steps. Each plan is checked against the promises of
 * kvshm_sched_create(3), and each request must end with exactly its output.
 */
#include <inttypes.h>

#include "src/base/arith.h"
#include "tests/support/support.h"

enum {
    N_REQUESTS = 96,
    MAX_SAMPLES = 3,
    MAX_TOKENS = 96,
    MAX_ROWS = 8,
    MAX_DRAFTS = 2,
    STOP_TOKEN = 1000
};

struct request {
    kvshm_seq seq;
    int32_t priority;
    uint32_t flags;
    uint32_t first_sample;
    uint32_t prompt_tokens;
    uint32_t end_tokens; /* its length when it finishes, by its limit or by a stop token */
    bool stops;
    uint32_t n_outputs;
    uint32_t n_later;  /* how many more times the connector defers it */
    bool was_deferred; /* in this plan */
    uint32_t n_overtaken;
    uint32_t admission; /* from 1, and only with max_overtakes, which puts it before the others */
    bool was_running;   /* before this plan */
    bool was_parked;    /* likewise */
    uint32_t n_ignored; /* commits for which it has been the most urgent, and got nothing */
    enum {
        LIVE,
        HELD,
        ENDED
    } state;
    bool is_on_rank; /* the rank has started it, and has not heard of its end */
};

static struct run {
    uint64_t seed;
    uint64_t random;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_worker *worker;
    uint32_t in_flight;
    uint32_t max_overtakes;
    uint32_t n_admitted;
    struct request requests[N_REQUESTS + MAX_SAMPLES]; /* by id, which is the order of arrival */
    uint32_t n_requests;
    uint32_t row_owners[MAX_ROWS];
} run;

enum {
    DEFERRALS,
    PREEMPTIONS,
    ABORTS,
    FORKS,
    FORKS_OF_FINISHED,
    HOLDS,
    ENDS_WITHOUT_ROW,
    URGENT_WAITS,
    OVERTAKES,
    N_EVENTS
};
static uint64_t events[N_EVENTS];

#define DRAW(below) next_random(&run.random, below)
#define EACH(r)                                                                                    \
    for (struct request * (r) = run.requests; (r) < run.requests + run.n_requests; (r)++)

static uint32_t match(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags)
{
    struct request *request = &run.requests[seq->request_id];

    (void)context;
    if (request->n_later) {
        request->n_later--;
        request->was_deferred = true;
        events[DEFERRALS]++;
        *flags = KVSHM_MATCH_LATER;
    }
    return local_tokens;
}

/* The token that brings a request to that length. */
static uint32_t token_at(const struct request *request, uint32_t n_tokens)
{
    if (request->stops && n_tokens == request->end_tokens)
        return STOP_TOKEN;
    return ((uint32_t)(request - run.requests) * 31 + n_tokens) % STOP_TOKEN;
}

static bool is_before(const struct request *a, const struct request *b)
{
    return a->priority != b->priority     ? a->priority < b->priority
           : a->admission != b->admission ? a->admission - 1 < b->admission - 1
                                          : a < b;
}

static const struct kvshm_seq_info *info(const struct request *request)
{
    return info_of(run.leader, request->seq);
}

static void submit(const struct request *parent)
{
    uint32_t prompt[MAX_TOKENS];
    kvshm_seq seqs[MAX_SAMPLES];
    uint32_t id = run.n_requests;
    struct kvshm_request_opts opts = {
        sizeof(opts),
        .flags = DRAW(5)   ? 0
                 : DRAW(3) ? KVSHM_REQUEST_NO_AHEAD
                           : KVSHM_REQUEST_HOLD,
        .request_id = id,
        .tokens = prompt,
        .stop_tokens = (const uint32_t[]){STOP_TOKEN + 64, STOP_TOKEN},
        .n_stop_tokens = 2,
        .priority = DRAW(8) ? (int32_t)DRAW(3) : -(int32_t)id,
        .parent = parent ? parent->seq : 0,
        .parent_tokens = parent ? DRAW(kvs_min(parent->prompt_tokens, 32) + 1) : 0,
        .n_samples = DRAW(4) ? 1 : 1 + DRAW(MAX_SAMPLES),
        .data = &id,
        .data_bytes = sizeof(id),
    };

    opts.n_tokens = 1 + DRAW(64 - opts.parent_tokens);
    opts.output_tokens = 1 + DRAW(30);
    for (uint32_t i = 0; i < opts.n_tokens; i++)
        prompt[i] = DRAW(16) == 0;
    assert_ok(kvshm_sched_submit(run.sched, &opts, seqs));
    EACH(r)
    if (r->priority >= opts.priority)
        r->n_ignored = 0;
    for (uint32_t sample = 0; sample < opts.n_samples; sample++) {
        uint32_t prompt_tokens = opts.parent_tokens + opts.n_tokens;
        bool stops = DRAW(2);

        run.requests[run.n_requests++] = (struct request){
            seqs[sample],
            opts.priority,
            opts.flags,
            id,
            prompt_tokens,
            prompt_tokens + (stops ? 1 + DRAW(opts.output_tokens) : opts.output_tokens),
            stops,
            .n_later = DRAW(4) ? 0 : DRAW(20)};
    }
}

/* The rank hears of each start with its data, and of each end exactly once. */
static void run_rank(void)
{
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_next(run.worker, 0, &step));
    for (uint32_t i = 0; i < step->n_finished; i++) {
        struct request *request = &run.requests[step->finished[i].request_id];

        assert_true(request->is_on_rank && request->state == ENDED);
        request->is_on_rank = false;
        if (step->finished[i].row == KVSHM_NO_ROW)
            events[ENDS_WITHOUT_ROW]++;
        else
            assert_int_equal(run.row_owners[step->finished[i].row], step->finished[i].request_id);
    }
    for (uint32_t i = 0; i < step->n_started; i++) {
        struct request *request = &run.requests[step->started[i].request_id];

        assert_int_equal(step->started_data[i].bytes, sizeof(uint32_t));
        assert_int_equal(*(const uint32_t *)step->started_data[i].data, request->first_sample);
        run.row_owners[step->started[i].row] = (uint32_t)step->started[i].request_id;
        request->is_on_rank = true;
    }
    assert_ok(kvshm_worker_done(run.worker, NULL, 0, 0));
}

static bool is_parked(const struct request *request)
{
    const struct request *first = &run.requests[request->first_sample];

    return request != first && first->state == LIVE && !first->n_outputs;
}

/* Nobody is admitted past an earlier request that is ready, but for bounded overtakes. */
static void check_admission(const struct request *admitted)
{
    EACH(r)
    if (r->state == LIVE && is_before(r, admitted) && !r->was_deferred && !r->was_parked &&
        info(r)->state != KVSHM_SEQ_RUNNING && !r->was_running) {
        assert_true(r->priority == admitted->priority && !r->admission &&
                    ++r->n_overtaken <= run.max_overtakes);
        events[OVERTAKES]++;
    }
}

/* All that run on after a victim are more urgent, or have just been admitted, or may be ending. */
static void check_victim(const struct request *victim)
{
    events[PREEMPTIONS]++;
    EACH(r)
    if (r->state == LIVE && is_before(victim, r) && r->was_running &&
        info(r)->state == KVSHM_SEQ_RUNNING)
        assert_true(info(r)->planned_tokens > info(r)->committed_tokens);
}

static bool plan(void)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(run.leader);

    EACH(r)
    {
        r->was_deferred = false;
        r->was_parked = is_parked(r);
        r->was_running = r->state == LIVE && info(r)->state == KVSHM_SEQ_RUNNING;
    }

    enum kvshm_status status = kvshm_sched_plan(run.sched);
    if (status != KVSHM_WAIT)
        assert_ok(status);
    EACH(r)
    {
        if (r->was_running && info(r)->state != KVSHM_SEQ_RUNNING)
            check_victim(r);
        if (r->was_deferred)
            r->n_ignored = 0;
    }
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        struct request *request = &run.requests[info_of(run.leader, batch->seqs[i])->request_id];

        request->n_ignored = 0;
        if (batch->entries[i].flags & KVSHM_ENTRY_STARTS)
            check_admission(request);
        if (run.max_overtakes && !request->admission)
            request->admission = ++run.n_admitted;
        if (request->flags)
            assert_false(batch->entries[i].flags & KVSHM_ENTRY_PENDING);
    }
    if (status)
        return false;
    if (DRAW(40) == 0) {
        assert_ok(kvshm_plan_cancel(run.leader));
    } else {
        assert_ok(kvshm_step_publish(run.leader, NULL, 0));
        run_rank();
    }
    return true;
}

/*
 * A request that is more urgent than all others, and has no step in flight, is planned within
 * steps_in_flight commits.
 */
static void check_urgent_wait(void)
{
    EACH(urgent)
    {
        bool is_alone =
            urgent->state == LIVE && info(urgent)->planned_tokens == info(urgent)->committed_tokens;

        EACH(r)
        if (r != urgent &&
            (r->state == HELD || (r->state == LIVE && r->priority <= urgent->priority)))
            is_alone = false;
        urgent->n_ignored = is_alone ? urgent->n_ignored + 1 : 0;
        events[URGENT_WAITS] += urgent->n_ignored && info(urgent)->state == KVSHM_SEQ_WAITING;
        if (urgent->n_ignored > run.in_flight)
            fail_msg("seed %" PRIu64 ": request %td waits too long", run.seed,
                     urgent - run.requests);
    }
}

static void take_output(const struct kvshm_output *output, const uint32_t *tokens)
{
    struct request *request = &run.requests[output->request_id];
    uint32_t n_tokens = request->prompt_tokens + ++request->n_outputs;

    assert_int_equal(request->state, LIVE);
    assert_int_equal(output->token, token_at(request, n_tokens));
    assert_int_equal(output->token, tokens[output->index]);
    assert_int_equal(output->sample, output->request_id - request->first_sample);
    assert_int_equal(output->finish, n_tokens < request->end_tokens ? KVSHM_FINISH_NONE
                                     : request->stops               ? KVSHM_FINISH_STOP
                                                                    : KVSHM_FINISH_LENGTH);
    if (!output->finish)
        return;
    request->state = request->flags & KVSHM_REQUEST_HOLD ? HELD : ENDED;
    if (request->state == HELD) {
        assert_int_equal(info(request)->state, KVSHM_SEQ_RUNNING);
        events[HOLDS]++;
    } else if (run.n_requests < N_REQUESTS && DRAW(8) == 0) {
        submit(request);
        events[FORKS_OF_FINISHED]++;
    }
}

static bool commit_step(void)
{
    uint32_t tokens[MAX_ROWS * (1 + MAX_DRAFTS)];
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t n = 0;

    if (kvshm_step_wait(run.leader, 0, &batch))
        return false;
    check_urgent_wait();
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        uint32_t end = entry->computed_tokens + entry->n_tokens - entry->n_drafts;
        uint32_t n_accepted = DRAW(entry->n_drafts + 1U);
        const struct request *request = run.requests;

        while (request->seq != batch->seqs[i])
            request++;
        for (uint32_t t = 0; t <= entry->n_drafts; t++)
            tokens[n++] = t <= n_accepted ? token_at(request, end + 1 + t) : KVSHM_NO_TOKEN;
    }
    assert_ok(kvshm_sched_commit(run.sched, tokens, n, &outputs, &n));
    for (uint32_t i = 0; i < n; i++)
        take_output(&outputs[i], tokens);
    assert_ok(kvshm_leader_audit(run.leader));
    return true;
}

/* Returns whether there was one. */
static bool let_go_of_one(void)
{
    EACH(r)
    {
        if (r->state == HELD) {
            assert_ok(kvshm_seq_free(run.leader, r->seq));
            r->state = ENDED;
            return true;
        }
    }
    return false;
}

static void disturb(void)
{
    struct request *any = &run.requests[run.n_requests - 1 - DRAW(kvs_min(run.n_requests, 12))];

    if (run.n_requests < N_REQUESTS && DRAW(8) == 0) {
        bool forks = any->state == LIVE && DRAW(3) == 0;

        submit(forks ? any : NULL);
        events[FORKS] += forks;
    }
    if (any->state == LIVE && DRAW(40) == 0) {
        assert_ok(kvshm_sched_abort(run.sched, any->seq));
        any->state = ENDED;
        events[ABORTS]++;
    }
    if (DRAW(4) == 0)
        let_go_of_one();
    if (DRAW(200) == 0)
        kvshm_step_discard(run.leader, 0);
}

static void open_run(uint64_t seed)
{
    static const struct kvshm_connector connector = {sizeof(connector), .match = match,
                                                     .begin = save_nothing, .end = end_nothing};
    const struct kvshm_group_opts groups[] = {GROUP("full"), GROUP("window", .span_tokens = 12)};

    run = (struct run){.seed = seed, .random = seed};
    run.in_flight = 1 + DRAW(3);

    uint32_t n_groups = 1 + DRAW(2);
    const struct kvshm_pool_opts pool = {.flags = DRAW(3) ? 0 : KVSHM_POOL_OVERCOMMIT,
                                         .n_blocks = (27 + DRAW(40)) * n_groups,
                                         .block_tokens = 4,
                                         .max_seqs = 1 + DRAW(MAX_ROWS),
                                         .max_seq_tokens = MAX_TOKENS,
                                         .max_step_tokens = 4 + DRAW(60),
                                         .n_groups = n_groups,
                                         .groups = groups,
                                         .draft_tokens = DRAW(3) ? 0 : MAX_DRAFTS,
                                         .watermark = DRAW(3) ? 0 : 0.2,
                                         .connector = &connector};
    const struct kvshm_sched_opts opts = {sizeof(opts), .chunk_tokens = DRAW(2) ? 0 : 1 + DRAW(16),
                                          .max_overtakes = run.max_overtakes =
                                              DRAW(3) ? 0 : 1 + DRAW(6)};

    run.leader = open_group(
        (struct kvshm_leader_opts){.steps_in_flight = run.in_flight, .payload_bytes = 32}, pool);
    run.worker = attach(run.leader, 0, NULL);
    assert_ok(kvshm_sched_create(run.leader, &opts, &run.sched));
}

TEST(every_request_ends_and_waits_no_longer_than_promised)
{
    const char *text = getenv("KVSHM_TEST_SEEDS");
    uint64_t n_seeds = text ? strtoull(text, NULL, 10) : 150;

    for (uint64_t seed = 1; seed <= n_seeds; seed++) {
        open_run(seed);
        submit(NULL);
        for (uint32_t turns = 0;; turns++) {
            assert_true(turns < 100000);
            disturb();
            if (!plan() && !commit_step() && !let_go_of_one() && run.n_requests >= N_REQUESTS)
                break;
        }
        EACH(r)
        assert_true(r->state == ENDED && !r->is_on_rank);
        assert_int_equal(kvshm_sched_stats(run.sched)->waiting_tokens, 0);
        assert_int_equal(kvshm_leader_stats(run.leader)->active_blocks, 0);
        kvshm_sched_close(run.sched);
        close_all(NULL);
    }
    for (int event = 0; event < N_EVENTS; event++)
        assert_true(events[event] > 50);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_request_ends_and_waits_no_longer_than_promised),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

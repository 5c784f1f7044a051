/* SPDX-License-Identifier: Apache-2.0 */
/* The queue, the output and the histograms of a report, live and in a dump. */
#include "src/cli/inspect/histogram.h"
#include "src/leader/leader.h"
#include "tests/support/clock.h"
#include "tests/support/reports.h"

static void assert_queue(struct kvshm_leader *leader, uint64_t n_seqs, uint64_t n_tokens)
{
    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));

    assert_int_equal(report->waiting_seqs, n_seqs);
    assert_int_equal(report->waiting_tokens, n_tokens);
    kvshm_report_free(report);
}

static uint64_t count_at(const struct kvshm_histogram *histogram, uint64_t bound_ns)
{
    for (uint32_t i = 0; i < histogram->n_buckets; i++)
        if (histogram->buckets[i].bound_ns == bound_ns)
            return histogram->buckets[i].count;
    return UINT64_MAX;
}

static void step_for(struct kvshm_leader *leader, uint64_t ns)
{
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    advance_clock(ns);
    commit(leader);
}

/* One sequence waits for 100 ms, gets tokens in steps of 20 and 21 ms, and is preempted. */
static struct kvshm_leader *serve_one(void)
{
    struct kvshm_leader *leader = open_pool(20);
    kvshm_seq seq = new_seq(leader, 0, 40);

    advance_clock(100 * KVS_MS);
    admit(leader, seq);
    step_for(leader, 20 * KVS_MS);
    assert_ok(extend_with_drafts(leader, seq, 0));
    step_for(leader, 21 * KVS_MS);
    assert_ok(kvshm_seq_preempt(leader, seq));
    return leader;
}

static void assert_one_was_served(const struct kvshm_report *report)
{
    assert_true(report->generated_tokens == 2 && report->preemptions == 1);
    assert_true(report->waiting_seqs == 1 && report->waiting_tokens == 42);
    assert_int_equal(report->step_time.sum_ns, 41 * KVS_MS);
    assert_int_equal(histogram_count(&report->step_time, NULL), 2);
    assert_int_equal(count_at(&report->step_time, 20 * KVS_MS), 1);
    assert_int_equal(count_at(&report->step_time, 30 * KVS_MS), 1);
    assert_int_equal(report->first_token_time.sum_ns, 120 * KVS_MS);
    assert_int_equal(histogram_count(&report->first_token_time, NULL), 1);
    assert_int_equal(count_at(&report->first_token_time, 150 * KVS_MS), 1);
}

static enum kvshm_status save_and_load(const struct kvshm_report *report,
                                       const struct kvshm_report **read)
{
    char path[128];

    snprintf(path, sizeof(path), "tests/inspect/%s.dump", test_name());
    assert_ok(kvshm_report_save(report, path));

    enum kvshm_status status = kvshm_report_load(path, read);
    unlink(path);
    return status;
}

TEST(a_report_and_its_dump_have_each_token_and_each_time)
{
    const struct kvshm_report *made = report_on(kvshm_leader_name(serve_one()));
    const struct kvshm_report *read;

    assert_one_was_served(made);
    assert_ok(save_and_load(made, &read));
    assert_one_was_served(read);
    kvshm_report_free(made);
    kvshm_report_free(read);
}

TEST(a_sequence_is_in_the_queue_unless_it_runs_or_has_ended)
{
    struct kvshm_leader *leader = open_pool(20);
    kvshm_seq first = new_seq(leader, 0, 40);
    kvshm_seq second = new_seq(leader, 100, 7);

    assert_queue(leader, 2, 47);
    prefill(leader, first);
    assert_queue(leader, 1, 7);
    assert_ok(kvshm_seq_finish(leader, second));
    assert_queue(leader, 0, 0);
    assert_ok(kvshm_seq_preempt(leader, first));
    assert_queue(leader, 1, 41);
    assert_ok(kvshm_seq_free(leader, first));
    assert_queue(leader, 0, 0);
}

TEST(a_new_leader_starts_with_an_empty_queue_and_keeps_the_totals)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 20, .max_seqs = 4,
                                         .max_seq_tokens = 64};
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name(), .n_ranks = 1,
                                           .pool = &pool};
    struct kvshm_leader *leader;

    assert_ok(kvshm_leader_create(&opts, &leader));

    struct kvshm_worker *worker = attach(leader, 0, "host");
    admit(leader, new_seq(leader, 0, 40));
    run_step(leader, worker);
    new_seq(leader, 100, 7);
    assert_queue(leader, 1, 7);
    assert_ok(kvshm_leader_hand_over(leader));

    const struct kvshm_report *report = report_on(kvshm_leader_name(open_group(opts, pool)));
    assert_true(report->leader_restarts == 1 && report->generated_tokens == 1);
    assert_true(report->waiting_seqs == 0 && report->waiting_tokens == 0);
    assert_int_equal(histogram_count(&report->first_token_time, NULL), 1);
    kvshm_report_free(report);
}

TEST(damaged_counts_never_overflow_and_a_dump_with_unsound_buckets_is_refused)
{
    struct kvshm_leader *leader = serve_one();
    struct kvs_histogram *live = &leader->seqs.totals->step_time;
    const struct kvshm_report *read;

    live->counts[0] = live->counts[1] = UINT64_MAX - 5;

    const struct kvshm_report *made = report_on(kvshm_leader_name(leader));
    assert_true(histogram_count(&made->step_time, NULL) == UINT64_MAX);
    assert_ok(save_and_load(made, &read));
    kvshm_report_free(read);

    struct kvshm_bucket *buckets = made->step_time.buckets;
    const struct {
        uint64_t *field;
        uint64_t value;
    } flaws[] = {
        {&buckets[2].count, 1},
        {&buckets[2].bound_ns, buckets[1].bound_ns},
        {&buckets[made->step_time.n_buckets - 1].bound_ns, UINT64_MAX - 1},
    };
    for (size_t i = 0; i < COUNT(flaws); i++) {
        uint64_t sound = *flaws[i].field;

        *flaws[i].field = flaws[i].value;
        assert_status(save_and_load(made, &read), KVSHM_CORRUPT);
        *flaws[i].field = sound;
    }
    kvshm_report_free(made);
}

#define HISTOGRAM(short_ones, long_ones, endless_ones)                                             \
    (&(struct kvshm_histogram){.n_buckets = 3,                                                     \
                               .buckets = (struct kvshm_bucket[]){{1000 * KVS_MS, short_ones},     \
                                                                  {3000 * KVS_MS, long_ones},      \
                                                                  {UINT64_MAX, endless_ones}}})

TEST(a_quantile_is_interpolated_among_the_times_since_the_earlier_report)
{
    assert_true(histogram_quantile(HISTOGRAM(4, 4, 0), NULL, 0.25).seconds == 0.5);
    assert_true(histogram_quantile(HISTOGRAM(4, 4, 0), NULL, 0.75).seconds == 2);
    assert_true(histogram_quantile(HISTOGRAM(900, 4, 0), HISTOGRAM(900, 0, 0), 0.5).seconds == 2);
    assert_int_equal(histogram_count(HISTOGRAM(1, 4, 0), HISTOGRAM(900, 1, 0)), 3);

    const struct quantile endless = histogram_quantile(HISTOGRAM(4, 0, 1), NULL, 0.99);
    assert_true(endless.is_above && endless.seconds == 3);
}

TEST(a_step_that_is_committed_early_is_timed_when_it_has_run)
{
    struct kvshm_leader *early = open_group(
        (struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS | KVSHM_LEADER_COMMITS_EARLY},
        (struct kvshm_pool_opts){.n_blocks = 8, .max_seqs = 1});

    /* Two steps overlap in each round, and the second round reuses the ring of first tokens. */
    for (uint64_t round = 1; round <= 2; round++) {
        advance_clock(KVS_S);
        cache_prompt(early, 100, 5);
        advance_clock(KVS_MS);
        cache_prompt(early, 200, 5);
        advance_clock(10 * KVS_MS);
        assert_ok(kvshm_step_ran(early));
        advance_clock(100 * KVS_MS);
        assert_ok(kvshm_step_ran(early));

        const struct kvshm_report *seen = report_on(kvshm_leader_name(early));
        assert_int_equal(seen->step_time.sum_ns, round * (11 + 100) * KVS_MS);
        assert_int_equal(seen->first_token_time.sum_ns, round * (11 + 110) * KVS_MS);
        kvshm_report_free(seen);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CLOCK_CASE(a_report_and_its_dump_have_each_token_and_each_time),
        CASE(a_sequence_is_in_the_queue_unless_it_runs_or_has_ended),
        CASE(a_new_leader_starts_with_an_empty_queue_and_keeps_the_totals),
        CLOCK_CASE(damaged_counts_never_overflow_and_a_dump_with_unsound_buckets_is_refused),
        CASE(a_quantile_is_interpolated_among_the_times_since_the_earlier_report),
        CLOCK_CASE(a_step_that_is_committed_early_is_timed_when_it_has_run),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Every wait that can hang, and who is blamed. health_test.c has a step that no rank finishes. */
#include <pthread.h>

#include "src/leader/leader.h"
#include "tests/support/clock.h"
#include "tests/support/reports.h"

enum {
    STALL_MS = 20
};

#define STALL_NS (STALL_MS * KVS_MS)

static struct kvshm_leader *leader;
static struct kvshm_worker *ranks[2];

static void start(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    opts.n_ranks = 2;
    opts.stall_ms = STALL_MS;
    opts.name = test_name();
    pool.n_blocks = 8;
    leader = open_group(opts, pool);
    for (int r = 0; r < 2; r++) {
        ranks[r] = attach(leader, r, NULL);
        assert_ok(kvshm_worker_wait_pool(ranks[r], 0, NULL));
    }
}

#define START(...) start((struct kvshm_leader_opts){__VA_ARGS__}, (struct kvshm_pool_opts){0})

/* Advance the clock, and return what an inspector finds then. */
static enum kvshm_status health_after(uint64_t ns, int32_t *culprit)
{
    struct kvshm_inspector *inspector;

    advance_clock(ns);
    assert_ok(kvshm_inspector_open(test_name(), &inspector));

    enum kvshm_status status = kvshm_inspector_health(inspector, culprit);
    kvshm_inspector_close(inspector);
    return status;
}

static void assert_no_stall(void)
{
    assert_ok(health_after(10 * STALL_NS, NULL));
}

/* The stall begins exactly stall_ms from now. */
static void assert_stalls(int32_t expected, const char *text)
{
    int32_t culprit;

    assert_ok(health_after(STALL_NS - 1, NULL));
    assert_status(health_after(1, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, expected);
    assert_error_has(text);
}

static void receive(int r)
{
    assert_ok(kvshm_worker_recv(ranks[r], 0, &(const struct kvshm_message *){0}));
}

static void take(int r)
{
    assert_ok(kvshm_worker_next(ranks[r], 0, &(const struct kvshm_step *){0}));
}

TEST(a_stage_that_waits_for_the_one_before_it_is_not_blamed)
{
    START(.n_stages = 2);
    for (int i = 0; i < 2; i++)
        assert_ok(kvshm_step_publish(leader, NULL, 0));
    take(0);
    take(0);
    take(1);
    assert_stalls(0, "step 1");
}

TEST(a_leader_that_leaves_a_finished_step_uncommitted_is_named)
{
    START();
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[0]);
    work(ranks[1]);
    assert_stalls(KVSHM_THE_LEADER, "has stalled: step 1 has been finished and not committed");
    assert_error_has("the leader of group");
    commit(leader);
    assert_no_stall();
}

TEST(a_rank_that_never_answers_is_named_to_the_leader_and_to_an_inspector)
{
    const void *reply;
    size_t bytes;

    START();
    assert_ok(kvshm_message_send(leader, "?", 1, KVSHM_MESSAGE_WANTS_REPLY, 0));
    receive(0);
    receive(1);
    assert_ok(kvshm_worker_reply(ranks[0], NULL, 0));
    assert_ok(kvshm_worker_declare(ranks[1], "loading", PATIENCE_MS));
    assert_no_stall();
    assert_ok(kvshm_worker_declare(ranks[1], NULL, 0));
    assert_status(kvshm_message_reply(leader, 1, 0, &reply, &bytes), KVSHM_TIMED_OUT);
    assert_stalls(1, "has not replied to a message");
    assert_status(kvshm_message_reply(leader, 1, 0, &reply, &bytes), KVSHM_STALLED);
    assert_error_has("rank 1 of group");
    assert_ok(kvshm_worker_reply(ranks[1], NULL, 0));
    assert_no_stall();
}

TEST(a_rank_that_reads_no_messages_is_named_though_more_keep_coming)
{
    int32_t culprit;

    START();
    assert_ok(kvshm_message_send(leader, "ping", 4, 0, 0));
    receive(0);
    assert_ok(health_after(STALL_NS - 1, NULL));
    assert_ok(kvshm_message_send(leader, "ping", 4, 0, 0));
    receive(0);
    assert_status(health_after(1, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 1);
    assert_error_has("has not read a message");
}

TEST(a_rank_that_is_still_starting_may_leave_a_message_unread)
{
    leader = open_group((struct kvshm_leader_opts){.stall_ms = STALL_MS, .name = test_name()},
                        (struct kvshm_pool_opts){0});
    attach(leader, 0, NULL);
    assert_ok(kvshm_message_send(leader, "config", 6, 0, 0));
    assert_no_stall();
}

TEST(a_rank_owes_no_reply_before_it_has_attached)
{
    leader = open_group((struct kvshm_leader_opts){.stall_ms = STALL_MS, .name = test_name()},
                        (struct kvshm_pool_opts){0});
    assert_ok(kvshm_message_send(leader, "?", 1, KVSHM_MESSAGE_WANTS_REPLY, 0));
    assert_no_stall();
    attach(leader, 0, NULL);
    assert_stalls(0, "has not replied to a message");
}

/* Wait for a message in calls of slice_ms each, as the Python package does. */
static void *listen_on_rank_0(void *slice_ms)
{
    const struct kvshm_message *message;

    while (kvshm_worker_recv(ranks[0], *(uint32_t *)slice_ms, &message) == KVSHM_TIMED_OUT)
        continue;
    return NULL;
}

static pthread_t start_listener(uint32_t *slice_ms)
{
    pthread_t thread;

    take(0);
    assert_int_equal(pthread_create(&thread, NULL, listen_on_rank_0, slice_ms), 0);
    assert_eventually(atomic_load(&kvs_segment_rank(&leader->segment, 0)->phase) ==
                      KVS_PHASE_LISTENING);
    return thread;
}

/* Needs a running clock. The thread is gone before any assertion can end the test. */
static enum kvshm_status wait_beside_listener(uint32_t slice_ms)
{
    pthread_t listener = start_listener(&slice_ms);
    enum kvshm_status status = kvshm_step_wait(leader, PATIENCE_MS, NULL);

    assert_ok(kvshm_message_send(leader, "mask", 4, 0, 0));
    pthread_join(listener, NULL);
    return status;
}

TEST(a_rank_that_hangs_in_a_step_is_named_while_another_waits_for_a_message)
{
    START();
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    take(1);
    assert_status(wait_beside_listener(PATIENCE_MS), KVSHM_STALLED);
    assert_error_has("with rank 0 waiting for a message, step 1 has not moved");
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 1);
}

TEST(a_wait_for_a_message_that_is_cut_into_slices_is_no_progress)
{
    START();
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(wait_beside_listener(1), KVSHM_STALLED);
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 1);
}

TEST(a_leader_that_withholds_a_message_is_named)
{
    uint32_t slice_ms = PATIENCE_MS;
    int32_t culprit;

    START();
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[1]);

    pthread_t listener = start_listener(&slice_ms);
    enum kvshm_status early = health_after(STALL_NS - 1, NULL);
    enum kvshm_status status = health_after(1, &culprit);
    assert_ok(kvshm_message_send(leader, "mask", 4, 0, 0));
    pthread_join(listener, NULL);
    assert_ok(early);
    assert_true(status == KVSHM_STALLED && culprit == KVSHM_THE_LEADER);
    assert_error_has("rank 0 has waited for a message");
}

TEST(a_leader_that_stops_in_the_middle_of_a_message_is_named)
{
    static const char text[1000];
    const struct kvshm_message *message;

    START(.message_bytes = 256);
    assert_status(kvshm_message_send(leader, text, sizeof(text), 0, 0), KVSHM_TIMED_OUT);
    for (int r = 0; r < 2; r++)
        assert_status(kvshm_worker_recv(ranks[r], 0, &message), KVSHM_TIMED_OUT);
    assert_stalls(KVSHM_THE_LEADER, "a message has been half sent");
}

static void let_ranks_join(void)
{
    for (int r = 0; r < 2; r++)
        assert_status(kvshm_worker_next(ranks[r], 0, &(const struct kvshm_step *){0}),
                      KVSHM_TIMED_OUT);
}

TEST(a_leader_that_leaves_a_restart_unfinished_is_named)
{
    START(.recovery_ms = PATIENCE_MS);
    detach(ranks[1]);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    ranks[1] = attach(leader, 1, NULL);
    let_ranks_join();
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_OK);

    /* As if the leader had hung just before the end of that call. */
    atomic_fetch_add(&leader->segment.header->recovery_generation, 1);
    let_ranks_join();
    assert_stalls(KVSHM_THE_LEADER, "kvshm_leader_wait_ranks");
}

TEST(a_successor_may_start_as_slowly_as_the_first_leader)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 8, .max_seq_tokens = 64};
    struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 2, .stall_ms = STALL_MS,
                                     .name = test_name(), .pool = &pool};

    assert_ok(kvshm_leader_create(&opts, &leader));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (int r = 0; r < 2; r++)
        work(ranks[r] = attach(leader, r, NULL));
    assert_ok(kvshm_leader_hand_over(leader));

    opts.pool = NULL;
    assert_ok(kvshm_leader_create(&opts, &leader));
    let_ranks_join();
    assert_no_stall();
    assert_ok(kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    assert_no_stall();
    assert_ok(kvshm_leader_reserve(leader, &pool));

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (int r = 0; r < 2; r++)
        work(ranks[r]);
    assert_stalls(KVSHM_THE_LEADER, "step 2 has been finished and not committed");
    kvshm_leader_close(leader);
}

TEST(an_open_transfer_is_a_stall_only_once_the_leader_waits_for_it)
{
    const struct kvshm_connector saver = {sizeof(saver), .begin = save_all, .end = end_nothing};
    const struct kvshm_step *step = NULL;
    int32_t culprit;

    start((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){.connector = &saver});
    admit(leader, new_seq(leader, 0, 17));
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        work(ranks[1]);
        step = work(ranks[0]);
        commit(leader);
    }

    uint64_t ticket = step->transfers->ticket;
    assert_ok(kvshm_worker_end_transfer(ranks[0], ticket, KVSHM_ALL_TOKENS));
    assert_no_stall();
    for (int i = 0; i < 2; i++) {
        assert_status(kvshm_transfer_wait(leader, 0), KVSHM_TIMED_OUT);
        assert_no_stall();
    }
    run_clock();
    assert_status(kvshm_transfer_wait(leader, PATIENCE_MS), KVSHM_STALLED);
    assert_status(health_after(0, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 1);
    assert_error_has("has not ended a transfer");

    const struct kvshm_request_opts request = {sizeof(request), .tokens = (uint32_t[]){9},
                                               .n_tokens = 1};
    struct kvshm_sched *sched;
    assert_ok(kvshm_sched_create(leader, NULL, &sched));
    assert_ok(kvshm_sched_submit(sched, &request, NULL));
    assert_ok(kvshm_sched_plan(sched));
    assert_int_equal(kvshm_plan_batch(leader)->n_entries, 1);
    kvshm_sched_close(sched);

    assert_ok(kvshm_worker_end_transfer(ranks[1], ticket, KVSHM_ALL_TOKENS));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_no_stall();
}

static void assert_awaits(const char *text)
{
    const struct kvshm_report *report = report_on(test_name());

    assert_string_equal(report->awaited, text);
    assert_int_equal(report->is_ready, !*text);
    kvshm_report_free(report);
}

TEST(a_group_is_ready_once_it_could_run_a_step)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .max_seq_tokens = 64};

    leader = open_group((struct kvshm_leader_opts){.name = test_name()}, pool);
    assert_awaits("rank 0 has not attached");
    ranks[0] = attach(leader, 0, NULL);
    assert_awaits("rank 0 is still starting");
    assert_ok(kvshm_worker_report(ranks[0], 8));
    assert_awaits("its leader has not reserved the pool");
    assert_ok(kvshm_leader_reserve(leader, &pool));
    assert_awaits("");
}

static struct kvshm_beacon *beacons[3];

static void start_with_beacons(uint32_t n_beacons)
{
    leader = open_group(
        (struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS | KVSHM_LEADER_COMMITS_EARLY,
                                   .stall_ms = STALL_MS,
                                   .name = test_name(),
                                   .n_beacons = n_beacons},
        (struct kvshm_pool_opts){.n_blocks = 8});
    for (uint32_t r = 0; r < n_beacons; r++)
        assert_ok(kvshm_beacon_open(test_name(), r, &beacons[r]));
}

static int close_beacons(void **state)
{
    for (size_t r = 0; r < COUNT(beacons); r++) {
        kvshm_beacon_close(beacons[r]);
        beacons[r] = NULL;
    }
    return tear_down_clock(state);
}

#define BEACON_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_clock, close_beacons)

static void enter(uint32_t first, uint32_t end, uint64_t step)
{
    for (uint32_t r = first; r < end; r++)
        assert_ok(kvshm_beacon_enter(beacons[r], step, "forward"));
}

/* Let stall_ms pass, while the first n_beats beacons beat like this. Returns the health then. */
static enum kvshm_status beat_on(const enum kvshm_beat *beats, uint32_t n_beats, int32_t *culprit)
{
    for (int i = 0; i < 4; i++) {
        advance_clock(STALL_NS / 4);
        for (uint32_t r = 0; r < n_beats; r++)
            assert_ok(kvshm_beacon_beat(beacons[r], beats[r]));
    }
    return health_after(0, culprit);
}

TEST(a_step_that_was_committed_early_stalls_until_it_has_run)
{
    start_with_beacons(0);
    assert_no_stall();
    run_step(leader, NULL);
    advance_clock(STALL_NS / 2);
    run_step(leader, NULL);
    assert_status(health_after(STALL_NS / 2, NULL), KVSHM_STALLED);
    assert_ok(kvshm_leader_poll(leader));
    assert_ok(kvshm_step_ran(leader));
    assert_stalls(KVSHM_THE_LEADER, "the output of step 2 has not arrived");
    assert_ok(kvshm_step_publish(leader, NULL, 0)); /* this one is committed only once it has run */
    assert_ok(kvshm_step_ran(leader));
    assert_stalls(KVSHM_THE_LEADER, "the output of step 3 has not arrived");
    commit(leader);
    assert_ok(kvshm_step_ran(leader));
    assert_no_stall();
}

TEST(the_beacon_that_is_furthest_behind_is_named_and_the_leader_once_all_are_done)
{
    start_with_beacons(2);
    assert_no_stall();
    run_step(leader, NULL);
    enter(0, 1, 1);
    assert_stalls(1, "step 0, idle for 0.2 s) has stalled: step 1 has not moved");
    enter(1, 2, 1);
    assert_stalls(0, "one of 2 ranks that are equally far");
    assert_ok(kvshm_beacon_leave(beacons[0], 1));
    assert_stalls(1, "step 1, forward for");
    assert_ok(kvshm_beacon_leave(beacons[1], 1));
    assert_stalls(KVSHM_THE_LEADER, "the output of step 1 has not arrived");
    assert_ok(kvshm_step_ran(leader));
    assert_no_stall();
    enter(1, 2, 1);
    enter(0, 1, 1);
    assert_ok(kvshm_beacon_leave(beacons[0], 1));
    assert_stalls(1, "forward for");
}

TEST(beacons_that_wait_for_another_in_the_same_phase_are_not_blamed)
{
    const enum kvshm_beat beats[] = {KVSHM_BEAT_WAITS, KVSHM_BEAT_PLAIN, KVSHM_BEAT_WAITS};
    int32_t culprit;

    start_with_beacons(3);
    run_step(leader, NULL);
    enter(0, 3, 1);
    assert_status(beat_on(beats, 3, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 1);

    const struct kvshm_report *report = report_on(test_name());
    assert_true(report->n_ranks == 3 && report->ranks[2].is_alive && !report->n_findings);
    assert_int_equal(report->ranks[1].pid, getpid());
    assert_string_equal(report->ranks[0].phase, "waiting in forward");
    kvshm_report_free(report);
}

TEST(a_beacon_that_stops_beating_is_named_wherever_it_stopped)
{
    const enum kvshm_beat beats[] = {KVSHM_BEAT_PLAIN, KVSHM_BEAT_PLAIN};
    int32_t culprit;

    start_with_beacons(2);
    assert_ok(beat_on(beats, 2, NULL));
    assert_status(beat_on(beats, 1, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 1);
    run_step(leader, NULL);
    assert_status(health_after(0, NULL), KVSHM_STALLED);
    assert_error_has("its process has not responded");

    enter(0, 2, 1);
    advance_clock(1);
    assert_ok(kvshm_beacon_beat(beacons[0], KVSHM_BEAT_PLAIN));
    assert_ok(kvshm_beacon_beat(beacons[1], KVSHM_BEAT_WAITS));
    advance_clock(STALL_NS - 1);
    assert_ok(kvshm_beacon_beat(beacons[0], KVSHM_BEAT_PLAIN));
    assert_status(health_after(0, &culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 1);
    assert_error_has("its process does not respond, and step 1 has not moved");
}

TEST(work_outside_the_steps_may_take_any_time)
{
    start_with_beacons(1);
    assert_ok(kvshm_beacon_beat(beacons[0], KVSHM_BEAT_BUSY));
    assert_no_stall();
    run_step(leader, NULL);
    assert_ok(beat_on(&(enum kvshm_beat){KVSHM_BEAT_BUSY}, 1, NULL));
    assert_status(beat_on(&(enum kvshm_beat){KVSHM_BEAT_PLAIN}, 1, NULL), KVSHM_STALLED);
}

static void open_beacon_and_die(const void *name)
{
    REQUIRE(kvshm_beacon_open(name, 0, &beacons[0]) == KVSHM_OK);
    _exit(0);
}

TEST(a_beacon_is_awaited_is_opened_once_and_is_found_dead)
{
    struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS, .name = test_name(),
                                     .n_beacons = 1};
    int32_t culprit;

    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    opts.flags |= KVSHM_LEADER_COMMITS_EARLY;
    leader = open_group(opts, (struct kvshm_pool_opts){.n_blocks = 8});
    assert_awaits("rank 0 has not attached");
    assert_status(kvshm_beacon_open(test_name(), 1, &beacons[0]), KVSHM_INVALID);
    assert_status(
        kvshm_worker_attach(test_name(), 0,
                            &(struct kvshm_worker_opts){.size = sizeof(struct kvshm_worker_opts)},
                            0, ranks),
        KVSHM_INVALID);
    assert_error_has("it has 0 ranks");
    assert_int_equal(join(spawn(open_beacon_and_die, test_name())), 0);
    assert_status(health_after(0, &culprit), KVSHM_PEER_DEAD);
    assert_int_equal(culprit, 0);
    assert_status(kvshm_beacon_open(test_name(), 0, &beacons[0]), KVSHM_BUSY);
    close_group(leader);
    assert_false(object_exists(test_name(), ""));
}

TEST(the_environment_gives_stall_ms_unless_the_leader_does)
{
    setenv("KVSHM_STALL_MS", "1234", 1);
    start_with_beacons(0);

    const struct kvshm_leader *other = open_pool(8);
    unsetenv("KVSHM_STALL_MS");
    assert_int_equal(other->segment.params.stall_ms, 1234);
    assert_int_equal(leader->segment.params.stall_ms, STALL_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CLOCK_CASE(a_stage_that_waits_for_the_one_before_it_is_not_blamed),
        CLOCK_CASE(a_leader_that_leaves_a_finished_step_uncommitted_is_named),
        CLOCK_CASE(a_rank_that_never_answers_is_named_to_the_leader_and_to_an_inspector),
        CLOCK_CASE(a_rank_that_reads_no_messages_is_named_though_more_keep_coming),
        CLOCK_CASE(a_rank_that_is_still_starting_may_leave_a_message_unread),
        CLOCK_CASE(a_rank_owes_no_reply_before_it_has_attached),
        CASE(a_rank_that_hangs_in_a_step_is_named_while_another_waits_for_a_message),
        CASE(a_wait_for_a_message_that_is_cut_into_slices_is_no_progress),
        CLOCK_CASE(a_leader_that_withholds_a_message_is_named),
        CLOCK_CASE(a_leader_that_stops_in_the_middle_of_a_message_is_named),
        CLOCK_CASE(a_leader_that_leaves_a_restart_unfinished_is_named),
        CLOCK_CASE(a_successor_may_start_as_slowly_as_the_first_leader),
        CLOCK_CASE(an_open_transfer_is_a_stall_only_once_the_leader_waits_for_it),
        CASE(a_group_is_ready_once_it_could_run_a_step),
        BEACON_CASE(a_step_that_was_committed_early_stalls_until_it_has_run),
        BEACON_CASE(the_beacon_that_is_furthest_behind_is_named_and_the_leader_once_all_are_done),
        BEACON_CASE(beacons_that_wait_for_another_in_the_same_phase_are_not_blamed),
        BEACON_CASE(a_beacon_that_stops_beating_is_named_wherever_it_stopped),
        BEACON_CASE(work_outside_the_steps_may_take_any_time),
        BEACON_CASE(a_beacon_is_awaited_is_opened_once_and_is_found_dead),
        CASE(the_environment_gives_stall_ms_unless_the_leader_does),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

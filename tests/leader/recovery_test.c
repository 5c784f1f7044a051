/* SPDX-License-Identifier: Apache-2.0 */
/* Restarts, case by case. The test's process has the ranks that survive, and then the new leader.
 */
#include <signal.h>
#include <sys/wait.h>

#include "src/leader/leader.h"
#include "tests/support/reports.h"

static const struct kvshm_pool_opts plain = {sizeof(plain), .n_blocks = 9, .max_seqs = 16,
                                             .max_seq_tokens = 1024, .event_slots = 64};
static struct kvshm_pool_opts pool;
static struct kvshm_worker *ranks[2];
static const char *model_id; /* that leaders state */

static struct kvshm_leader_opts group_opts(void)
{
    return (struct kvshm_leader_opts){
        sizeof(struct kvshm_leader_opts), .n_ranks = 2,        .message_bytes = 256,
        .recovery_ms = PATIENCE_MS,       .name = test_name(), .model_id = model_id};
}

/* It runs in a child, where a failed assertion aborts. */
static void first_leader(const void *body)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    (*(void (*const *)(struct kvshm_leader *))body)(open_group(group_opts(), pool));
    raise(SIGKILL);
}

static void leave_steps_in_flight(struct kvshm_leader *leader)
{
    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 17);

    kvshm_seq running = new_seq(leader, 300, 48);
    compute_to(leader, running, 16);
    assert_ok(kvshm_seq_extend(leader, running, 16, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, running, 16, NULL));
}

/* The ranks finish its first n_steps, and it dies. */
static void run_first_leader(void (*body)(struct kvshm_leader *), int n_steps)
{
    pid_t pid = spawn(first_leader, &body);

    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    for (int r = 0; pool.n_blocks && r < 2; r++)
        assert_ok(kvshm_worker_wait_pool(ranks[r], PATIENCE_MS, NULL));
    for (int i = 0; i < 2 * n_steps; i++)
        work(ranks[i % 2]);
    assert_int_equal(join(pid), 128 + SIGKILL);
}

static void let_ranks_look(void)
{
    const struct kvshm_step *step;

    for (int r = 0; r < 2; r++)
        assert_status(kvshm_worker_next(ranks[r], 0, &step), KVSHM_TIMED_OUT);
}

static void recover(struct kvshm_leader *leader)
{
    kvshm_leader_wait_ranks(leader, 0);
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_ok(kvshm_leader_audit(leader));
}

static const struct kvshm_step *step_on_both(struct kvshm_leader *leader)
{
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[1]);

    const struct kvshm_step *step = work(ranks[0]);
    commit(leader);
    return step;
}

static void replace_rank(int r)
{
    detach(ranks[r]);
    ranks[r] = attach(NULL, r, "host");
}

TEST(a_new_leader_keeps_what_was_committed_and_waits_for_what_was_published)
{
    const struct kvshm_step *step;
    const struct kvshm_view *view;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    assert_status(kvshm_worker_next(ranks[0], 1, &step), KVSHM_TIMED_OUT);
    assert_error_has("which is gone and may yet be replaced");
    assert_status(kvshm_group_remove(test_name()), KVSHM_BUSY);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_int_equal(kvshm_leader_stats(leader)->leader_restarts, 1);
    assert_status(kvshm_step_publish(leader, NULL, 0), KVSHM_PEER_DEAD);
    assert_error_has("call kvshm_leader_wait_ranks");
    assert_status(kvshm_worker_next(ranks[0], 0, &step), KVSHM_TIMED_OUT);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("rank 1 of group");
    work(ranks[1]);
    recover(leader);

    assert_int_equal(free_blocks(leader), 8);
    assert_int_equal(probe(leader, 100, 33), 32);
    assert_int_equal(probe(leader, 200, 17), 16);
    assert_int_equal(admit(leader, new_seq(leader, 300, 17)), 16);
    assert_int_equal(probe(leader, 300, 49), 16);

    step = step_on_both(leader);
    assert_int_equal(step->number, 5);
    assert_true(step->is_fresh && step->n_released == 1 && step->released->request_id == 300);
    assert_ok(kvshm_worker_view(ranks[0], 0, &view));
    assert_memory_equal(view->table, leader->cache.tables[0].cells,
                        sizeof(int32_t) * 16 * view->row_width);
    assert_false(step_on_both(leader)->is_fresh);
}

TEST(the_order_of_eviction_survives_and_what_ran_goes_last)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    admit(leader, new_seq(leader, 1000, 5 * 16));
    assert_int_equal(probe(leader, 100, 33), 16);
    admit(leader, new_seq(leader, 2000, 2 * 16));
    assert_int_equal(probe(leader, 100, 33) + probe(leader, 200, 17), 0);
    assert_int_equal(probe(leader, 300, 17), 16);
}

static void leave_a_pin(struct kvshm_leader *leader)
{
    const struct kvshm_retain_opts pin = {sizeof(pin), .flags = KVSHM_RETAIN_PIN};

    cache_prompt(leader, 100, 33);
    assert_ok(kvshm_seq_retain(leader, new_seq(leader, 100, 33), &pin, NULL));
}

TEST(a_pin_ends_with_its_leader_and_its_blocks_stay_cached)
{
    pool = plain;
    pool.max_pinned_blocks = 2;
    run_first_leader(leave_a_pin, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(free_blocks(leader), pool.n_blocks - 1);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(with_a_rank_dead_too_the_start_is_cold)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    detach(ranks[1]);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_status(kvshm_worker_next(ranks[0], 0, &(const struct kvshm_step *){0}), KVSHM_TIMED_OUT);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("no process has taken its place");
    ranks[1] = attach(NULL, 1, "host");
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
    assert_int_equal(step_on_both(leader)->number, 5);
}

static void assert_refused(struct kvshm_leader_opts opts, struct kvshm_pool_opts other,
                           const char *text)
{
    struct kvshm_leader *leader;

    opts.pool = &other;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has(text);
}

#define ASSERT_POOL_REFUSED(change, text)                                                          \
    do {                                                                                           \
        struct kvshm_pool_opts other = plain;                                                      \
        other.change;                                                                              \
        assert_refused(group_opts(), other, text);                                                 \
    } while (0)

TEST(a_successor_with_another_option_is_refused_by_its_name_and_the_group_stays)
{
    struct kvshm_leader_opts opts = group_opts();

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);
    ASSERT_POOL_REFUSED(max_step_tokens = 512, "its max_step_tokens is 8192, not 512 (");
    ASSERT_POOL_REFUSED(max_seq_tokens = 1000, "its max_seq_tokens is 1024, not 1000 (");
    ASSERT_POOL_REFUSED(block_tokens = 32, "cache group 0's block_tokens is 16, not 32");
    ASSERT_POOL_REFUSED(eviction = "lru", "eviction is adaptive, not lru");
    ASSERT_POOL_REFUSED(max_pinned_blocks = 2, "max_pinned_blocks");
    opts.recovery_ms = 0;
    opts.n_ranks = 3;
    assert_refused(opts, plain, "its n_ranks is 2, not 3; recovery_ms is 60000, not 0");

    pool.watermark = 0.1; /* which only the leader uses */

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(a_successor_with_another_model_is_refused_with_both_and_the_group_stays)
{
    struct kvshm_leader_opts opts = group_opts();

    pool = plain;
    model_id = "llama@1";
    run_first_leader(leave_steps_in_flight, 3);
    model_id = NULL;
    work(ranks[0]);
    work(ranks[1]);
    opts.model_id = "llama@2";
    assert_refused(opts, plain, "its model is \"llama@1\", not \"llama@2\"");

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_string_equal(kvshm_leader_stats(leader)->model_id, "llama@1");
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(a_successor_is_held_to_the_model_that_only_the_ranks_have_stated)
{
    struct kvshm_leader_opts opts = group_opts();

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);
    assert_ok(kvshm_worker_set_model(ranks[1], "a"));
    opts.model_id = "b";
    assert_refused(opts, plain, "its model is \"a\", not \"b\"");

    opts.model_id = "a";

    struct kvshm_leader *leader = open_group(opts, pool);
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8); /* nothing named their weights */
}

static void serve_in_epoch_1(struct kvshm_leader *leader)
{
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    cache_prompt(leader, 100, 33);
}

TEST(a_successor_that_repeats_an_epoch_hits_nothing_of_its_predecessors)
{
    uint8_t old_key[KVSHM_KEY_BYTES];

    pool = plain;
    run_first_leader(serve_in_epoch_1, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(probe(leader, 100, 33), 32);
    memcpy(old_key, info_of(leader, new_seq(leader, 100, 17))->keys, sizeof(old_key));
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(probe(leader, 100, 33), 0);
    /* Nor in a connector's store. */
    assert_memory_not_equal(info_of(leader, new_seq(leader, 100, 17))->keys, old_key,
                            sizeof(old_key));

    admit(leader, new_seq(leader, 100, 33));
    step_on_both(leader);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(an_epoch_that_is_set_before_the_pool_is_adopted_empties_it_too)
{
    pool = plain;
    run_first_leader(serve_in_epoch_1, 1);

    struct kvshm_leader *leader = open_group(group_opts(), (struct kvshm_pool_opts){0});
    assert_ok(kvshm_leader_set_epoch(leader, 0));
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_ok(kvshm_leader_reserve(leader, &plain));
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
}

TEST(a_leader_that_chooses_to_replace_a_group_starts_anew_and_the_old_ranks_are_told)
{
    struct kvshm_leader_opts opts = group_opts();
    const struct kvshm_step *step;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    pool.n_blocks++;
    opts.flags = KVSHM_LEADER_REPLACE;
    assert_int_equal(kvshm_leader_stats(open_group(opts, pool))->leader_restarts, 0);
    assert_status(kvshm_worker_next(ranks[0], PATIENCE_MS, &step), KVSHM_PEER_DEAD);
    assert_error_has("no other has adopted the group");
}

TEST(a_leader_that_starts_in_two_phases_adopts_the_pool_when_it_reserves)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);

    struct kvshm_leader *leader = open_group(group_opts(), (struct kvshm_pool_opts){0});
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    pool.max_seqs++;
    assert_status(kvshm_leader_reserve(leader, &pool), KVSHM_INVALID);
    assert_error_has("a pool of other options: its max_seqs is 16, not 17");
    pool = plain;
    pool.n_blocks = 0;
    assert_ok(kvshm_leader_reserve(leader, &pool));
    assert_int_equal(probe(leader, 300, 49), 16);
    step_on_both(leader);
}

static void ask_and_leave_half_a_message(struct kvshm_leader *leader)
{
    static const char text[1000];

    assert_ok(kvshm_message_send(leader, "?", 1, KVSHM_MESSAGE_WANTS_REPLY, 0));
    assert_status(kvshm_message_send(leader, text, sizeof(text), 0, 0), KVSHM_TIMED_OUT);
    for (uint32_t r = 0; r < 2; r++)
        while (!atomic_load(&kvs_segment_rank(&leader->segment, r)->phase))
            usleep(1000);
}

TEST(before_the_pool_whole_messages_arrive_and_half_ones_are_dropped)
{
    const struct kvshm_message *message;
    const void *reply;
    size_t bytes;

    pool = (struct kvshm_pool_opts){0};
    run_first_leader(ask_and_leave_half_a_message, 0);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    for (int r = 0; r < 2; r++) {
        assert_ok(kvshm_worker_recv(ranks[r], 0, &message));
        assert_status(kvshm_worker_recv(ranks[r], PATIENCE_MS, &message), KVSHM_STEP_FAILED);
        assert_error_has("cut the message short");
        assert_ok(kvshm_worker_reply(ranks[r], "stale", 5));
    }
    assert_ok(kvshm_message_send(leader, "new", 3, KVSHM_MESSAGE_WANTS_REPLY, 0));
    assert_status(kvshm_message_reply(leader, 0, 0, &reply, &bytes), KVSHM_TIMED_OUT);
    assert_ok(kvshm_worker_recv(ranks[0], 0, &message));
    assert_memory_equal(message->data, "new", 3);
    assert_ok(kvshm_worker_reply(ranks[0], "ok", 2));
    assert_ok(kvshm_message_reply(leader, 0, 0, &reply, &bytes));
    assert_int_equal(bytes, 2);
    assert_ok(kvshm_leader_reserve(leader, &plain));
}

static uint32_t n_ended;
static uint32_t last_valid_tokens;

static uint32_t match_all(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                          uint32_t *flags)
{
    (void)context, (void)local_tokens;
    *flags = KVSHM_MATCH_ASYNC;
    return seq->request_id < 1000 ? seq->n_tokens : 0;
}

static void place_nothing(void *context, const struct kvshm_transfer *transfer,
                          const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context, (void)transfer, (void)seq, (void)moves;
}

static void note_end(void *context, const struct kvshm_transfer *transfer,
                     const struct kvshm_move *moves, uint32_t valid_tokens)
{
    (void)context, (void)transfer, (void)moves;
    n_ended++;
    last_valid_tokens = valid_tokens;
}

static const struct kvshm_connector loader = {sizeof(loader), .match = match_all,
                                              .begin = place_nothing, .end = note_end};

static void leave_a_load_open(struct kvshm_leader *leader)
{
    admit(leader, new_seq(leader, 0, 81));
    run_step(leader, NULL);
}

TEST(blocks_under_a_dead_leaders_transfer_stay_fenced_while_the_rest_serve)
{
    pool = plain;
    pool.connector = &loader;
    run_first_leader(leave_a_load_open, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    uint64_t orphan = leader->segment.frames[1].transfers->ticket;
    recover(leader);
    assert_int_equal(free_blocks(leader), 3);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 1000, 64), 64, NULL, NULL), KVSHM_WAIT);

    n_ended = 0;
    admit(leader, new_seq(leader, 100, 17));
    uint64_t ticket = step_on_both(leader)->transfers->ticket;
    assert_ok(kvshm_worker_end_transfer(ranks[0], orphan, KVSHM_ALL_TOKENS));
    for (int r = 0; r < 2; r++)
        assert_ok(kvshm_worker_end_transfer(ranks[r], ticket, KVSHM_ALL_TOKENS));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_status(kvshm_transfer_wait(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("has not ended an earlier leader's transfers");
    assert_int_equal(free_blocks(leader), 2);

    assert_ok(kvshm_worker_end_transfer(ranks[1], orphan, 0));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_int_equal(free_blocks(leader), 7);
    assert_int_equal(n_ended, 1);
}

/* Without recovery_ms, which a hand-over does not need. */
static struct kvshm_leader *lead_unrestartable(void)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 2, .name = test_name(),
                                           .pool = &pool};
    struct kvshm_leader *leader;

    assert_ok(kvshm_leader_create(&opts, &leader));
    return leader;
}

TEST(a_hand_over_keeps_the_ranks_the_cache_and_the_fence_around_open_transfers)
{
    pool = plain;
    pool.connector = &loader;
    n_ended = 0;

    struct kvshm_leader *leader = lead_unrestartable();
    assert_status(kvshm_leader_hand_over(leader), KVSHM_WAIT);
    assert_error_has("rank 0 has not attached");
    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    admit(leader, new_seq(leader, 1000, 33));
    admit(leader, new_seq(leader, 0, 49));
    step_on_both(leader);
    assert_ok(kvshm_leader_hand_over(leader));
    assert_true(n_ended == 1 && last_valid_tokens == 0);
    let_ranks_look();

    const struct kvshm_report *report = report_on(test_name());
    assert_true(report->health == KVSHM_OK && !report->is_ready && !report->leader_is_alive);
    kvshm_report_free(report);

    leader = lead_unrestartable();
    recover(leader);
    assert_int_equal(probe(leader, 1000, 33), 32);
    assert_int_equal(free_blocks(leader), 8 - 3);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 0);
    assert_true(step_on_both(leader)->is_fresh);

    /* That was for one successor. */
    kvshm_leader_abandon(leader);
    assert_status(kvshm_worker_next(ranks[0], 0, &(const struct kvshm_step *){0}), KVSHM_CLOSED);
}

TEST(a_rank_that_dies_in_a_hand_over_ends_a_group_without_recovery_ms)
{
    pool = plain;

    struct kvshm_leader *leader = lead_unrestartable();
    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    assert_ok(kvshm_leader_hand_over(leader));
    detach(ranks[0]);
    leader = lead_unrestartable();
    assert_status(kvshm_leader_wait_ranks(leader, PATIENCE_MS), KVSHM_PEER_DEAD);
    assert_error_has("rank 0 of group");
    kvshm_leader_close(leader);
    assert_status(kvshm_leader_hand_over(open_pool(8)), KVSHM_INVALID);
}

TEST(a_reader_of_events_gets_a_snapshot_of_what_was_kept)
{
    const struct kvshm_event *event;
    struct kvshm_events *events;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_ok(kvshm_events_open(test_name(), 0, &events));
    assert_ok(kvshm_events_next(events, 0, &event));
    for (int i = 0; i < 4; i++) {
        assert_ok(kvshm_events_next(events, 0, &event));
        assert_int_equal(event->type, KVSHM_EVENT_STORED);
        assert_int_equal(
            probe(leader, event->tokens[0] - event->first_token, event->first_token + 17),
            event->first_token + 16);
    }
    assert_status(kvshm_events_next(events, 0, &event), KVSHM_TIMED_OUT);
    admit(leader, new_seq(leader, 1000, 5 * 16));
    assert_ok(kvshm_events_next(events, 0, &event));
    assert_int_equal(event->type, KVSHM_EVENT_REMOVED);
    kvshm_events_close(events);
}

static struct kvshm_leader *open_with_ranks(void)
{
    struct kvshm_leader *leader = open_group(group_opts(), pool);

    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    return leader;
}

TEST(a_new_rank_voids_the_cache_and_gets_whole_tables)
{
    const struct kvshm_view *view;

    pool = plain;

    struct kvshm_leader *leader = open_with_ranks();
    kvshm_seq seq = new_seq(leader, 0, 40);
    admit(leader, seq);
    step_on_both(leader);
    replace_rank(1);

    /* The leader has not noticed, and the newcomer must not pass for its predecessor. */
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[0]);
    let_ranks_look();
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
    assert_error_has("replaces a process that died");

    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 1);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
    assert_int_equal(info_of(leader, seq)->n_tokens, 41);
    assert_int_equal(admit(leader, seq), 0);
    assert_int_equal(step_on_both(leader)->n_released, 1);
    assert_ok(kvshm_worker_view(ranks[1], 0, &view));
    assert_memory_equal(view->table, leader->cache.tables[0].cells,
                        sizeof(int32_t) * 16 * view->row_width);
}

TEST(a_rank_that_dies_in_a_recovery_is_waited_for_again)
{
    pool = plain;

    struct kvshm_leader *leader = open_with_ranks();
    replace_rank(1);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    let_ranks_look();
    detach(ranks[0]);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 0);
    ranks[0] = attach(NULL, 0, "host");
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 2);
    step_on_both(leader);
}

TEST(a_transfer_fails_with_a_dead_rank_but_ends_only_when_the_others_let_go)
{
    pool = plain;
    pool.connector = &loader;
    n_ended = 0;

    struct kvshm_leader *leader = open_with_ranks();
    admit(leader, new_seq(leader, 0, 81));

    uint64_t ticket = step_on_both(leader)->transfers->ticket;
    replace_rank(1);
    recover(leader);
    assert_int_equal(free_blocks(leader), 3);
    assert_int_equal(n_ended, 0);
    assert_ok(kvshm_worker_end_transfer(ranks[0], ticket, KVSHM_ALL_TOKENS));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_true(n_ended == 1 && last_valid_tokens == 0);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
}

static void lead_briefly(const void *argument)
{
    struct kvshm_leader_opts opts = group_opts();
    struct kvshm_leader *leader;

    (void)argument;
    opts.n_ranks = 1;
    opts.recovery_ms = 20;
    REQUIRE(!kvshm_leader_create(&opts, &leader) && !kvshm_leader_wait_ranks(leader, PATIENCE_MS));
}

TEST(a_rank_gives_up_on_a_successor_after_recovery_ms)
{
    spawn(lead_briefly, NULL);
    assert_status(kvshm_worker_wait_pool(attach(NULL, 0, NULL), PATIENCE_MS, NULL),
                  KVSHM_PEER_DEAD);
}

TEST(a_new_rank_on_its_leaders_thread_has_joined_once_it_is_attached)
{
    struct kvshm_leader_opts opts = group_opts();

    opts.n_ranks = 1;

    struct kvshm_leader *leader = open_group(opts, plain);
    detach(attach(leader, 0, NULL));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    attach(leader, 0, NULL);
    assert_ok(kvshm_message_send(leader, "hello", 5, 0, 0));
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_new_leader_keeps_what_was_committed_and_waits_for_what_was_published),
        CASE(the_order_of_eviction_survives_and_what_ran_goes_last),
        CASE(a_pin_ends_with_its_leader_and_its_blocks_stay_cached),
        CASE(with_a_rank_dead_too_the_start_is_cold),
        CASE(a_successor_with_another_option_is_refused_by_its_name_and_the_group_stays),
        CASE(a_successor_with_another_model_is_refused_with_both_and_the_group_stays),
        CASE(a_successor_is_held_to_the_model_that_only_the_ranks_have_stated),
        CASE(a_successor_that_repeats_an_epoch_hits_nothing_of_its_predecessors),
        CASE(an_epoch_that_is_set_before_the_pool_is_adopted_empties_it_too),
        CASE(a_leader_that_chooses_to_replace_a_group_starts_anew_and_the_old_ranks_are_told),
        CASE(a_leader_that_starts_in_two_phases_adopts_the_pool_when_it_reserves),
        CASE(before_the_pool_whole_messages_arrive_and_half_ones_are_dropped),
        CASE(blocks_under_a_dead_leaders_transfer_stay_fenced_while_the_rest_serve),
        CASE(a_hand_over_keeps_the_ranks_the_cache_and_the_fence_around_open_transfers),
        CASE(a_rank_that_dies_in_a_hand_over_ends_a_group_without_recovery_ms),
        CASE(a_reader_of_events_gets_a_snapshot_of_what_was_kept),
        CASE(a_new_rank_voids_the_cache_and_gets_whole_tables),
        CASE(a_rank_that_dies_in_a_recovery_is_waited_for_again),
        CASE(a_transfer_fails_with_a_dead_rank_but_ends_only_when_the_others_let_go),
        CASE(a_rank_gives_up_on_a_successor_after_recovery_ms),
        CASE(a_new_rank_on_its_leaders_thread_has_joined_once_it_is_attached),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* What a recorder learns from a leader, and that it never holds one up. */
#include <signal.h>

#include "shm/tape.h"
#include "src/leader/leader.h"
#include "tests/support/clock.h"

static struct kvshm_recorder *recorder;

static struct kvshm_leader *open_recorded(uint32_t flags, struct kvshm_pool_opts pool)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS | flags}, pool);

    assert_ok(kvshm_recorder_open(kvshm_leader_name(leader), 0, &recorder));
    return leader;
}

#define RECORDED(flags)                                                                            \
    open_recorded(flags, (struct kvshm_pool_opts){.n_blocks = 64, .max_seq_tokens = 512})

static const struct kvshm_record *next_of(enum kvshm_record_type type)
{
    const struct kvshm_record *record;

    do
        assert_ok(kvshm_recorder_next(recorder, 0, &record));
    while (record->type != type);
    return record;
}

static void assert_no_more_and_close(enum kvshm_status status)
{
    const struct kvshm_record *record;

    assert_status(kvshm_recorder_next(recorder, 0, &record), status);
    kvshm_recorder_close(recorder);
}

static void run_for(struct kvshm_leader *leader, uint64_t ms)
{
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    advance_clock(ms * KVS_MS);
    commit(leader);
}

TEST(a_request_has_its_times_its_lengths_and_its_hit)
{
    struct kvshm_leader *leader = RECORDED(0);

    cache_prompt(leader, 0, 20);
    advance_clock(3 * KVS_MS);

    kvshm_seq seq = new_seq(leader, 0, 47);
    advance_clock(5 * KVS_MS);
    admit(leader, seq);
    run_for(leader, 7);
    advance_clock(2 * KVS_MS);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    run_for(leader, 11);
    assert_ok(kvshm_seq_finish(leader, seq));
    assert_ok(kvshm_seq_free(leader, seq));

    uint64_t first_id = next_of(KVSHM_RECORD_REQUEST)->ids[0];
    const struct kvshm_record *record = next_of(KVSHM_RECORD_STEP);
    assert_int_equal(record->step_ns, 7 * KVS_MS); /* without the idle time before it */
    assert_int_equal(record->n_entries, 1);
    assert_int_equal(record->entries->computed_tokens, 16);
    assert_int_equal(record->entries->n_tokens, 31);
    assert_int_equal(next_of(KVSHM_RECORD_STEP)->step_ns, 13 * KVS_MS); /* with the engine's own */

    record = next_of(KVSHM_RECORD_REQUEST);
    assert_int_equal(record->arrival_ns, 3 * KVS_MS);
    assert_int_equal(record->first_token_ns, 12 * KVS_MS);
    assert_int_equal(record->prompt_tokens, 47);
    assert_int_equal(record->output_tokens, 2);
    assert_int_equal(record->hit_tokens, 16);
    assert_int_equal(record->n_ids, 3);
    assert_int_equal(record->ids[0], first_id);
    assert_int_not_equal(record->ids[1], first_id);
    assert_no_more_and_close(KVSHM_TIMED_OUT);
}

TEST(a_step_that_commits_early_lasts_until_it_has_run)
{
    struct kvshm_leader *leader = RECORDED(KVSHM_LEADER_COMMITS_EARLY);
    kvshm_seq seq = new_seq(leader, 0, 20);

    assert_status(kvshm_step_ran(leader), KVSHM_INVALID);
    admit(leader, seq);
    run_for(leader, 0);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    run_for(leader, 0);
    for (uint64_t ms = 30; ms; ms -= 15) {
        advance_clock(ms * KVS_MS);
        assert_ok(kvshm_step_ran(leader));
        assert_int_equal(next_of(KVSHM_RECORD_STEP)->step_ns, ms * KVS_MS);
    }
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(next_of(KVSHM_RECORD_REQUEST)->first_token_ns, 30 * KVS_MS);
    assert_no_more_and_close(KVSHM_TIMED_OUT);
    close_group(leader);
    assert_status(kvshm_step_ran(open_pool(8)), KVSHM_INVALID);
    assert_error_has("without KVSHM_LEADER_COMMITS_EARLY");
}

TEST(ids_tell_nothing_of_the_keys_or_of_another_recording)
{
    struct kvshm_leader *leader = RECORDED(0);
    kvshm_seq seq = new_seq(leader, 0, 16);
    uint64_t key;

    memcpy(&key, info_of(leader, seq)->keys, sizeof(key));
    cache_prompt(leader, 0, 16);

    uint64_t id = next_of(KVSHM_RECORD_REQUEST)->ids[0];
    assert_true(id != key >> 11 && id != key % (UINT64_C(1) << 53) && id < UINT64_C(1) << 53);
    kvshm_recorder_close(recorder);
    assert_ok(kvshm_recorder_open(kvshm_leader_name(leader), 0, &recorder));
    cache_prompt(leader, 0, 16);
    assert_int_not_equal(next_of(KVSHM_RECORD_REQUEST)->ids[0], id);
    kvshm_recorder_close(recorder);
}

TEST(older_requests_and_those_that_never_ran_are_left_out)
{
    struct kvshm_leader *leader = open_pool(64);
    kvshm_seq older = new_seq(leader, 0, 20);

    advance_clock(1);
    assert_ok(kvshm_recorder_open(kvshm_leader_name(leader), 0, &recorder));
    compute_to(leader, older, 20);
    assert_ok(kvshm_seq_preempt(leader, older));
    assert_int_equal(kvshm_recorder_get(recorder)->open_requests, 1);
    assert_ok(kvshm_seq_free(leader, older));
    assert_int_equal(probe(leader, 0, 20), 16);
    next_of(KVSHM_RECORD_STEP);
    assert_no_more_and_close(KVSHM_TIMED_OUT);
}

TEST(a_request_is_open_once_until_it_ends_though_its_step_is_in_flight)
{
    struct kvshm_leader *leader = RECORDED(0);
    kvshm_seq finished = new_seq(leader, 0, 20);
    kvshm_seq preempted = new_seq(leader, 100, 20);

    admit(leader, finished);
    admit(leader, preempted);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(kvshm_recorder_get(recorder)->open_requests, 2);
    assert_ok(kvshm_seq_preempt(leader, preempted));
    assert_int_equal(kvshm_recorder_get(recorder)->open_requests, 2);
    assert_ok(kvshm_seq_finish(leader, finished));
    assert_int_equal(kvshm_recorder_get(recorder)->open_requests, 1);
    commit(leader);
    assert_int_equal(kvshm_recorder_get(recorder)->open_requests, 1);
    kvshm_recorder_close(recorder);
}

enum {
    LONG_TOKENS = 50001, /* with a key for each token, so that items straddle the ring's end */
    N_OVERFLOWING = KVS_TAPE_BYTES / (8 * LONG_TOKENS) + 5
};

#define FOR_LONG_PROMPTS                                                                           \
    (struct kvshm_pool_opts)                                                                       \
    {                                                                                              \
        .n_blocks = 65536, .block_tokens = 1, .max_seqs = 1, .max_seq_tokens = 65536,              \
        .max_step_tokens = 65536                                                                   \
    }

static void overflow_tape(struct kvshm_leader *leader)
{
    for (int i = 0; i < N_OVERFLOWING; i++)
        cache_prompt(leader, 0, LONG_TOKENS);
}

TEST(a_full_tape_loses_whole_requests_and_says_how_many)
{
    static uint64_t first_ids[LONG_TOKENS];
    struct kvshm_leader *leader = open_recorded(0, FOR_LONG_PROMPTS);

    overflow_tape(leader);

    uint64_t n_kept = N_OVERFLOWING - kvshm_recorder_get(recorder)->lost_requests;
    assert_in_range(n_kept, N_OVERFLOWING - 6, N_OVERFLOWING - 4);
    memcpy(first_ids, next_of(KVSHM_RECORD_REQUEST)->ids, sizeof(first_ids));
    cache_prompt(leader, 0, LONG_TOKENS);
    while (n_kept--)
        assert_memory_equal(next_of(KVSHM_RECORD_REQUEST)->ids, first_ids, sizeof(first_ids));
    assert_no_more_and_close(KVSHM_TIMED_OUT);
}

static void record_and_die(const void *name)
{
    REQUIRE(kvshm_recorder_open(name, 0, &recorder) == KVSHM_OK);
    raise(SIGSTOP);
}

TEST(a_killed_recorder_is_let_go_and_can_be_replaced)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS}, FOR_LONG_PROMPTS);
    const char *name = kvshm_leader_name(leader);
    pid_t pid = spawn(record_and_die, name);

    assert_eventually(kvs_tape_writer_is_on(&leader->tape_writer));
    assert_status(kvshm_recorder_open(name, 0, &recorder), KVSHM_BUSY);
    kill(pid, SIGKILL);
    join(pid);
    overflow_tape(leader);
    assert_false(kvs_tape_writer_is_on(&leader->tape_writer));

    assert_ok(kvshm_recorder_open(name, 0, &recorder));
    cache_prompt(leader, 0, 20);
    assert_int_equal(next_of(KVSHM_RECORD_REQUEST)->prompt_tokens, 20);
    kvshm_recorder_close(recorder);
}

TEST(what_was_written_before_the_end_is_still_read)
{
    struct kvshm_leader *leader = RECORDED(0);

    cache_prompt(leader, 0, 20);
    assert_ok(kvshm_recorder_stop(recorder));
    cache_prompt(leader, 0, 30);
    assert_int_equal(next_of(KVSHM_RECORD_REQUEST)->prompt_tokens, 20);
    assert_no_more_and_close(KVSHM_CLOSED);

    assert_ok(kvshm_recorder_open(kvshm_leader_name(leader), 0, &recorder));
    cache_prompt(leader, 0, 40);
    close_group(leader);
    assert_int_equal(next_of(KVSHM_RECORD_REQUEST)->prompt_tokens, 40);
    assert_no_more_and_close(KVSHM_CLOSED);
    assert_status(kvshm_recorder_open(test_name(), 0, &recorder), KVSHM_TIMED_OUT);
    assert_error_has("no such group");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CLOCK_CASE(a_request_has_its_times_its_lengths_and_its_hit),
        CLOCK_CASE(a_step_that_commits_early_lasts_until_it_has_run),
        CASE(ids_tell_nothing_of_the_keys_or_of_another_recording),
        CLOCK_CASE(older_requests_and_those_that_never_ran_are_left_out),
        CASE(a_request_is_open_once_until_it_ends_though_its_step_is_in_flight),
        CASE(a_full_tape_loses_whole_requests_and_says_how_many),
        CASE(a_killed_recorder_is_let_go_and_can_be_replaced),
        CASE(what_was_written_before_the_end_is_still_read),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

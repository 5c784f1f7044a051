/* SPDX-License-Identifier: Apache-2.0 */
/* Steps, with the leader and its ranks on one thread, which makes every order of events exact. */
#include "tests/support/support.h"

static struct kvshm_leader *open_ranks(uint32_t n_ranks, uint32_t usable)
{
    return open_group(
        (struct kvshm_leader_opts){.n_ranks = n_ranks, .payload_bytes = 64, .reply_bytes = 16},
        (struct kvshm_pool_opts){.n_blocks = usable + 1});
}

TEST(leader_and_rank_0_can_share_a_thread)
{
    struct kvshm_leader *leader = open_ranks(1, 8);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq seq = new_seq(leader, 40, 3);
    const struct kvshm_step *step;
    const uint32_t sampled = 99;
    uint32_t inputs[3];
    const void *reply;
    size_t bytes;

    admit(leader, seq);
    assert_status(kvshm_plan_tokens(leader, inputs, 2), KVSHM_TOO_LARGE);
    assert_ok(kvshm_plan_tokens(leader, inputs, 3));
    assert_ok(kvshm_step_publish(leader, inputs, sizeof(inputs)));
    assert_status(kvshm_step_commit(leader, &sampled, 1), KVSHM_WAIT);
    assert_status(kvshm_step_reply(leader, 0, &reply, &bytes), KVSHM_WAIT);

    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_int_equal(step->payload_bytes, sizeof(inputs));
    assert_memory_equal(step->payload, ((uint32_t[]){40, 41, 42}), sizeof(inputs));
    assert_int_equal(step->started[0].request_id, 40);
    assert_int_equal(step->entries[0].flags, KVSHM_ENTRY_STARTS | KVSHM_ENTRY_SAMPLES);
    assert_ok(kvshm_worker_done(worker, &sampled, sizeof(sampled), 0));

    assert_ok(kvshm_step_wait(leader, 0, NULL));
    assert_ok(kvshm_step_reply(leader, 0, &reply, &bytes));
    assert_status(kvshm_step_commit(leader, reply, 2), KVSHM_INVALID);
    assert_ok(kvshm_step_commit(leader, reply, bytes / sizeof(sampled)));
    assert_int_equal(info_of(leader, seq)->tokens[3], 99);
}

TEST(a_payload_or_reply_that_is_too_large_loses_nothing)
{
    struct kvshm_leader *leader = open_ranks(1, 8);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_step *step;
    static const char bytes[65];

    admit(leader, new_seq(leader, 0, 20));
    assert_status(kvshm_step_publish(leader, bytes, 65), KVSHM_TOO_LARGE);
    assert_error_has("65 bytes and payload_bytes is 64");
    assert_ok(kvshm_step_publish(leader, bytes, 64));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_int_equal(step->n_tokens, 20);
    assert_status(kvshm_worker_done(worker, bytes, 17, 0), KVSHM_TOO_LARGE);
    assert_ok(kvshm_worker_done(worker, bytes, 16, 0));
    commit(leader);
}

TEST(a_cancelled_plan_leaves_no_hit_and_a_committed_one_does)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = new_seq(leader, 0, 64);

    admit(leader, seq);
    assert_ok(kvshm_plan_cancel(leader));
    assert_int_equal(probe(leader, 0, 65), 0);
    assert_int_equal(free_blocks(leader), 8);

    admit(leader, seq);
    run_step(leader, NULL);
    assert_int_equal(probe(leader, 0, 65), 64);
}

TEST(an_abort_or_preemption_takes_back_the_keys_of_its_plan)
{
    enum kvshm_status (*const stops[])(struct kvshm_leader *, kvshm_seq) = {kvshm_seq_free,
                                                                            kvshm_seq_preempt};

    for (size_t i = 0; i < COUNT(stops); i++) {
        struct kvshm_leader *leader = open_pool(8);
        kvshm_seq seq = new_seq(leader, 0, 64);

        assert_ok(kvshm_seq_admit(leader, seq, 32, NULL, NULL));
        run_step(leader, NULL);
        assert_ok(kvshm_seq_extend(leader, seq, 32, NULL));
        assert_ok(stops[i](leader, seq));
        assert_int_equal(kvshm_plan_batch(leader)->n_entries, 0);
        assert_int_equal(probe(leader, 0, 65), 32);
    }
}

TEST(a_writer_cannot_leave_a_plan_that_has_hit_its_blocks)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq writer = new_seq(leader, 0, 64);
    kvshm_seq reader = new_seq(leader, 0, 65);

    admit(leader, writer);
    assert_int_equal(admit(leader, reader), 64);
    assert_status(kvshm_seq_withdraw(leader, writer), KVSHM_BUSY);
    assert_status(kvshm_seq_free(leader, writer), KVSHM_BUSY);
    assert_ok(kvshm_seq_withdraw(leader, reader));
    assert_ok(kvshm_seq_withdraw(leader, writer));
    assert_int_equal(probe(leader, 0, 65), 0);
}

TEST(a_block_gets_its_key_only_when_its_pending_token_is_known)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = new_seq(leader, 0, 15);
    uint32_t input;

    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_seq_extend(leader, seq, 2, NULL), KVSHM_INVALID);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_int_equal(kvshm_plan_batch(leader)->entries[0].flags,
                     KVSHM_ENTRY_PENDING | KVSHM_ENTRY_SAMPLES);
    assert_ok(kvshm_plan_tokens(leader, &input, 1));
    assert_int_equal(input, KVSHM_NO_TOKEN);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(probe(leader, 0, 17), 0);
    commit(leader);
    commit(leader);
    assert_int_equal(probe(leader, 0, 17), 16);
}

TEST(a_block_committed_under_an_open_plan_keeps_its_key_through_a_withdrawal)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = new_seq(leader, 0, 15);

    admit(leader, seq);
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    }
    commit(leader);
    commit(leader);
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(probe(leader, 0, 17), 16);
}

TEST(a_discard_ends_a_ranks_wait_for_a_message_in_mid_step)
{
    struct kvshm_leader *leader = open_ranks(1, 8);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_message *mask;
    const struct kvshm_step *step;

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_status(kvshm_step_discard(leader, 0), KVSHM_TIMED_OUT);
    assert_status(kvshm_worker_recv(worker, PATIENCE_MS, &mask), KVSHM_STEP_FAILED);
    assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
    assert_status(kvshm_worker_recv(worker, 0, &mask), KVSHM_TIMED_OUT);
    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_STEP_FAILED);
    assert_ok(kvshm_step_discard(leader, 0));
    run_step(leader, worker);
}

TEST(output_after_a_stop_is_dropped)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = new_seq(leader, 0, 15);

    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_step_commit(leader, NULL, 0));
    assert_ok(kvshm_step_commit(leader, &(uint32_t){15}, 1));
    assert_int_equal(info_of(leader, seq)->n_tokens, 15);
    assert_int_equal(probe(leader, 0, 17), 0);
    assert_status(kvshm_seq_extend(leader, seq, 1, NULL), KVSHM_INVALID);
}

TEST(blocks_wait_for_the_slowest_rank_of_the_last_step_that_names_them)
{
    struct kvshm_leader *leader = open_ranks(2, 4);
    struct kvshm_worker *fast = attach(leader, 0, NULL);
    struct kvshm_worker *slow = attach(leader, 1, NULL);
    kvshm_seq a = new_seq(leader, 0, 60);
    kvshm_seq b = new_seq(leader, 500, 1);

    admit(leader, a);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, a, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(fast);
    work(fast);
    work(slow);
    commit(leader);
    assert_ok(kvshm_seq_free(leader, a));

    assert_status(kvshm_seq_admit(leader, b, 1, NULL, NULL), KVSHM_WAIT);
    assert_error_has("wait for step 2");
    assert_int_equal(kvshm_leader_stats(leader)->wait_step, 2);
    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_WAIT);
    assert_int_equal(free_blocks(leader), 0);
    work(slow);
    commit(leader);
    assert_int_equal(free_blocks(leader), 4);
}

TEST(a_late_upload_gets_its_own_steps_table_though_the_row_is_reused)
{
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){.n_blocks = 9, .max_seqs = 1});
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq first = new_seq(leader, 0, 48);
    kvshm_seq second = new_seq(leader, 500, 16);
    const struct kvshm_view *view;

    admit(leader, first);
    run_step(leader, worker);
    assert_ok(kvshm_step_publish(leader, NULL, 0)); /* step 2 still shows the first sequence */
    assert_ok(kvshm_seq_free(leader, first));
    admit(leader, second);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_step_publish(leader, NULL, 0), KVSHM_WAIT);

    const struct kvshm_step *step = work(worker);
    assert_ok(kvshm_worker_view(worker, 0, &view));
    assert_memory_equal(step->tables[0], ((int32_t[]){1, 2, 3, 0}), 16);
    assert_memory_equal(view->table, ((int32_t[]){1, 2, 3, 0}), 16);

    step = work(worker);
    assert_int_equal(step->n_released, 1);
    assert_int_equal(step->released[0].request_id, 0);
    assert_int_equal(step->released[0].computed_tokens, 48);
    assert_int_equal(step->started[0].request_id, 500);
    assert_memory_equal(step->tables[0], ((int32_t[]){4, 0, 0, 0}), 16);
    assert_memory_equal(view->table, ((int32_t[]){4, 0, 0, 0}), 16);
}

TEST(a_failed_step_fails_the_later_ones_and_takes_their_keys_back)
{
    struct kvshm_leader *leader = open_ranks(2, 16);
    struct kvshm_worker *sound = attach(leader, 0, NULL);
    struct kvshm_worker *failing = attach(leader, 1, NULL);
    kvshm_seq seq = new_seq(leader, 0, 64);
    kvshm_seq sharer = new_seq(leader, 0, 100);
    const struct kvshm_step *step;

    assert_ok(kvshm_seq_admit(leader, seq, 32, NULL, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(sound);
    work(failing);
    commit(leader);
    assert_ok(kvshm_seq_extend(leader, seq, 32, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(admit(leader, sharer), 64);
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    /* The failure shows while rank 0, as if in a collective, has not finished. */
    assert_ok(kvshm_worker_next(failing, 0, &step));
    assert_ok(kvshm_worker_fail(failing, "out of memory\033[0m", 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_STEP_FAILED);
    assert_error_has("failed step 2: out of memory?[0m");
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 1);
    assert_status(kvshm_step_discard(leader, 0), KVSHM_TIMED_OUT);

    work(sound);
    work(sound);
    work(failing);
    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_STEP_FAILED);
    assert_ok(kvshm_step_discard(leader, 0));
    assert_int_equal(free_blocks(leader), 16);
    assert_int_equal(info_of(leader, sharer)->state, KVSHM_SEQ_WAITING);

    assert_int_equal(admit(leader, sharer), 32);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(work(sound)->n_released, 2);
    work(failing);
    commit(leader);
}

TEST(extend_many_stops_at_the_first_refusal)
{
    struct kvshm_leader *leader = open_pool(4);
    kvshm_seq seqs[3];
    uint32_t n_done;

    for (uint32_t i = 0; i < 3; i++) {
        seqs[i] = new_seq(leader, 100 * i, 16);
        admit(leader, seqs[i]);
    }
    run_step(leader, NULL);
    assert_status(kvshm_seq_extend_many(leader, seqs, NULL, 3, NULL, &n_done), KVSHM_NO_ROOM);
    assert_error_has("request 100");
    assert_int_equal(n_done, 1);
    assert_int_equal(kvshm_plan_batch(leader)->n_entries, 1);
}

TEST(calls_out_of_order_are_refused)
{
    struct kvshm_leader *leader = open_ranks(1, 8);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_step *step;
    const void *data;
    size_t bytes;

    assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_INVALID);
    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_step_discard(leader, 0), KVSHM_INVALID);
    assert_status(kvshm_step_publish(NULL, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_upload(worker, NULL), KVSHM_INVALID);
    assert_status(kvshm_worker_done(worker, NULL, 0, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_reply(worker, NULL, 0), KVSHM_INVALID);

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_ok(kvshm_worker_upload(worker, NULL));
    assert_status(kvshm_worker_upload(worker, NULL), KVSHM_INVALID);
    assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
    assert_status(kvshm_step_reply(leader, 1, &data, &bytes), KVSHM_INVALID);
    commit(leader);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(leader_and_rank_0_can_share_a_thread),
        CASE(a_payload_or_reply_that_is_too_large_loses_nothing),
        CASE(a_cancelled_plan_leaves_no_hit_and_a_committed_one_does),
        CASE(an_abort_or_preemption_takes_back_the_keys_of_its_plan),
        CASE(a_writer_cannot_leave_a_plan_that_has_hit_its_blocks),
        CASE(a_block_gets_its_key_only_when_its_pending_token_is_known),
        CASE(a_block_committed_under_an_open_plan_keeps_its_key_through_a_withdrawal),
        CASE(a_discard_ends_a_ranks_wait_for_a_message_in_mid_step),
        CASE(output_after_a_stop_is_dropped),
        CASE(blocks_wait_for_the_slowest_rank_of_the_last_step_that_names_them),
        CASE(a_late_upload_gets_its_own_steps_table_though_the_row_is_reused),
        CASE(a_failed_step_fails_the_later_ones_and_takes_their_keys_back),
        CASE(extend_many_stops_at_the_first_refusal),
        CASE(calls_out_of_order_are_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

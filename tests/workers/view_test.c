/* SPDX-License-Identifier: Apache-2.0 */
/* What a rank's arrays hold for each kind of cache group. */
#include "src/leader/leader.h"
#include "tests/support/support.h"

#define NONE KVSHM_NO_SLOT

#define assert_array(type, array, ...)                                                             \
    assert_memory_equal(array, ((const type[]){__VA_ARGS__}), sizeof((const type[]){__VA_ARGS__}))

#define OPEN_RANKS(ranks, ...)                                                                     \
    open_group((struct kvshm_leader_opts){.n_ranks = (ranks)},                                     \
               (struct kvshm_pool_opts){.n_blocks = 64, __VA_ARGS__})

static const struct kvshm_view *view_of(struct kvshm_worker *worker, uint32_t group)
{
    const struct kvshm_view *view;

    assert_ok(kvshm_worker_view(worker, group, &view));
    return view;
}

TEST(a_split_block_is_a_run_of_kernel_blocks_and_null_stays_null)
{
    struct kvshm_leader *leader =
        OPEN_RANKS(1, .block_tokens = 4, .eviction = "lru",
                   GROUPS(GROUP("window", .span_tokens = 4, .kernel_block_tokens = 2)));
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq seq = new_seq(leader, 0, 7);

    admit(leader, seq);
    run_step(leader, worker);

    const struct kvshm_view *view = view_of(worker, 0);
    assert_int_equal(view->row_width, 1024 / 2);
    assert_int_equal(view->block_tokens, 2);
    assert_array(int32_t, view->table, 2, 3, 4, 5, 0, 0);
    assert_array(int64_t, view->slots, 4, 5, 6, 7, 8, 9, 10);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    run_step(leader, worker);
    assert_array(int32_t, view->table, 0, 0, 4, 5, 0, 0);
    assert_ok(kvshm_seq_free(leader, seq));
    run_step(leader, worker);
    assert_array(int32_t, view->table, 0, 0, 0, 0, 0, 0);
}

TEST(context_parallel_ranks_take_runs_of_tokens_in_turn)
{
    struct kvshm_leader *leader =
        OPEN_RANKS(4, .block_tokens = 4,
                   GROUPS(GROUP("full", .cp_ranks = 2, .cp_interleave = 2), GROUP("full")));
    kvshm_seq seq = new_seq(leader, 0, 10);

    admit(leader, seq);
    assert_row(leader, seq, 0, 1, 2);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (int rank = 0; rank < 4; rank++) {
        struct kvshm_worker *worker = attach(leader, rank, NULL);

        work(worker);
        if (rank % 2)
            assert_array(int64_t, view_of(worker, 0)->slots, NONE, NONE, 4, 5, NONE, NONE, 6, 7,
                         NONE, NONE);
        else
            assert_array(int64_t, view_of(worker, 0)->slots, 4, 5, NONE, NONE, 6, 7, NONE, NONE, 8,
                         9);
        assert_array(int64_t, view_of(worker, 1)->slots, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21);
    }
}

TEST(a_states_slot_is_the_block_that_takes_it)
{
    struct kvshm_leader *leader =
        OPEN_RANKS(1, .block_tokens = 4, .draft_tokens = 2, GROUPS(GROUP("mamba")));
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq seq = new_seq(leader, 0, 3);

    admit(leader, seq);
    run_step(leader, worker);
    assert_array(int64_t, view_of(worker, 0)->slots, NONE, NONE, 1);
    assert_ok(extend_with_drafts(leader, seq, 2));
    run_step(leader, worker);
    assert_array(int64_t, view_of(worker, 0)->slots, 2, 3, 4);
}

TEST(a_moving_window_uploads_its_two_ends_and_not_what_lies_between)
{
    struct kvshm_leader *leader = OPEN_RANKS(1, .block_tokens = 1, .max_step_tokens = 8,
                                             GROUPS(GROUP("window", .span_tokens = 40)));
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq seq = new_seq(leader, 0, 1);
    uint64_t bytes[60];

    admit(leader, seq);
    for (size_t step = 0; step < COUNT(bytes); step++) {
        run_step(leader, worker);
        bytes[step] = kvshm_worker_get(worker)->upload_bytes;
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    }
    assert_int_equal(bytes[59] - bytes[58], bytes[9] - bytes[8] + 24);
}

TEST(a_list_or_a_draft_out_of_bounds_is_refused_before_it_is_used)
{
    for (int fault = 0; fault < 5; fault++) {
        struct kvshm_leader *leader =
            OPEN_RANKS(1, .flags = KVSHM_POOL_CLEAR_BLOCKS, .draft_tokens = 2);
        const struct kvs_frame *frame = &leader->segment.frames[1];
        const struct kvshm_step *step;

        admit(leader, new_seq(leader, 0, 2));
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        frame->copies[0] = (struct kvshm_copy){.from = 1, .to = 64};
        frame->head->n_copies = fault == 0;
        frame->head->n_clears = fault == 1 ? 64 : 1;
        frame->clears[0] = fault == 2 ? -1 : 1;
        frame->entries[0].n_drafts = fault == 3 ? 2 : 0;
        frame->started[0].parent_row = fault == 4 ? 16 : KVSHM_NO_ROW;
        assert_status(kvshm_worker_next(attach(leader, 0, NULL), 0, &step), KVSHM_CORRUPT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_split_block_is_a_run_of_kernel_blocks_and_null_stays_null),
        CASE(context_parallel_ranks_take_runs_of_tokens_in_turn),
        CASE(a_states_slot_is_the_block_that_takes_it),
        CASE(a_moving_window_uploads_its_two_ends_and_not_what_lies_between),
        CASE(a_list_or_a_draft_out_of_bounds_is_refused_before_it_is_used),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

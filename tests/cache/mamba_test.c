/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/support.h"

#define FULL_AND_MAMBA GROUPS(GROUP("full"), GROUP("mamba"))

static void assert_copy(const struct kvshm_copy *copy, uint32_t group, int32_t from, int32_t to)
{
    assert_int_equal(copy->group, group);
    assert_int_equal(copy->from, from);
    assert_int_equal(copy->to, to);
}

TEST(spare_blocks_move_along_with_the_running_state_and_back_on_a_withdrawal)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 2, GROUPS(GROUP("mamba")));
    kvshm_seq seq = new_seq(leader, 0, 100);

    compute_to(leader, seq, 48);
    assert_row(leader, seq, 0, 0, 0, 1, 2, 3);
    assert_ok(kvshm_seq_extend(leader, seq, 48, NULL));
    assert_row(leader, seq, 0, 0, 0, 1, 0, 0, 2, 3, 4);
    assert_ok(kvshm_seq_withdraw(leader, seq));
    assert_row(leader, seq, 0, 0, 0, 1, 2, 3);
    compute_to(leader, seq, 96);
    assert_row(leader, seq, 0, 0, 0, 0, 0, 0, 2, 3, 4);
}

static uint32_t hit_after_chunks(const uint32_t *ends)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 1600, .max_seq_tokens = 4096, FULL_AND_MAMBA);
    kvshm_seq seq = new_seq(leader, 0, 2000);

    while (*ends)
        compute_to(leader, seq, *ends++);
    return probe(leader, 0, 1700);
}

TEST(a_state_is_filed_only_under_the_position_where_its_step_ended)
{
    assert_int_equal(hit_after_chunks((const uint32_t[]){364, 2000, 0}), 0);
    assert_int_equal(hit_after_chunks((const uint32_t[]){364, 1600, 2000, 0}), 1600);
}

TEST(aligned_chunks_stop_at_the_states_that_a_later_prompt_can_use)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 64, .hash_tokens = 16, FULL_AND_MAMBA);
    const struct kvshm_slot_opts opts = {sizeof(opts), .flags = KVSHM_SLOT_ALIGN};
    kvshm_seq seq = new_seq(leader, 0, 300);
    const struct kvshm_seq_info *info = info_of(leader, seq);
    const uint32_t ends[] = {64, 192, 256, 288, 300};

    assert_ok(kvshm_seq_admit(leader, seq, 10, &opts, NULL));
    for (size_t i = 0; i < COUNT(ends); i++) {
        run_step(leader, NULL);
        assert_ok(kvshm_seq_extend(leader, seq, 300 - info->planned_tokens, &opts));
        assert_int_equal(info->planned_tokens, ends[i]);
    }
}

TEST(a_thousand_refusals_take_no_state_block)
{
    struct kvshm_leader *leader = OPEN(.n_blocks = 7, FULL_AND_MAMBA);
    kvshm_seq seq = new_seq(leader, 0, 48);

    cache_prompt(leader, 0, 17);
    admit(leader, new_seq(leader, 100, 32));
    assert_int_equal(free_blocks(leader), 3);

    uint64_t before = cache_digest(leader);
    for (int i = 0; i < 1000; i++)
        assert_status(kvshm_seq_admit(leader, seq, UINT32_MAX, NULL, NULL), KVSHM_NO_ROOM);
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(cache_digest(leader), before);
}

TEST(a_state_cannot_be_hit_in_the_step_that_writes_it)
{
    struct kvshm_leader *leader = OPEN(FULL_AND_MAMBA);
    kvshm_seq second = new_seq(leader, 0, 40);

    assert_ok(kvshm_seq_admit(leader, new_seq(leader, 0, 40), 32, NULL, NULL));
    assert_status(kvshm_seq_admit(leader, second, 8, NULL, NULL), KVSHM_WAIT);
    assert_error_has("its hit of 32 tokens in group 1 is not written yet; publish step 1");
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(admit(leader, second), 32);
}

TEST(a_hit_inside_a_block_copies_it_and_holds_the_source_until_the_commit)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 64, .hash_tokens = 16, FULL_AND_MAMBA);
    kvshm_seq first = new_seq(leader, 0, 40);
    kvshm_seq second = new_seq(leader, 0, 50);

    /* The running state keeps its block, and a copy takes over its key. */
    compute_to(leader, first, 32);
    assert_ok(kvshm_seq_extend(leader, first, 8, NULL));
    assert_copy(kvshm_plan_batch(leader)->copies, 1, 2, 3);
    assert_row(leader, first, 1, 2);
    run_step(leader, NULL);
    assert_ok(kvshm_seq_free(leader, first));

    const struct kvshm_batch *plan = kvshm_plan_batch(leader);
    assert_int_equal(admit(leader, second), 32);
    assert_int_equal(plan->n_copies, 2);
    assert_copy(&plan->copies[0], 0, 1, 2);
    assert_copy(&plan->copies[1], 1, 3, 4);
    assert_int_equal(plan->n_clears, 0);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(free_blocks(leader), 251);
    commit(leader);
    assert_int_equal(free_blocks(leader), 253);
}

TEST(a_prompts_end_stays_hittable_when_its_output_fills_the_block)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 64, .hash_tokens = 16, FULL_AND_MAMBA);
    kvshm_seq seq = new_seq(leader, 0, 40);

    prefill(leader, seq);
    for (uint32_t end = 41; end < 70; end++)
        compute_to(leader, seq, end);
    assert_int_equal(probe(leader, 0, 33), 32);
}

TEST(a_copy_that_never_ran_leaves_no_key_on_its_target)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 64, .hash_tokens = 16, FULL_AND_MAMBA);
    kvshm_seq seq = new_seq(leader, 0, 40);

    compute_to(leader, seq, 32);
    assert_ok(kvshm_seq_extend(leader, seq, 8, NULL));
    assert_ok(kvshm_seq_withdraw(leader, seq));
    assert_int_equal(kvshm_plan_batch(leader)->n_copies, 0);
    assert_int_equal(probe(leader, 0, 40), 32);

    assert_ok(kvshm_seq_extend(leader, seq, 8, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_step_discard(leader, 0));
    assert_int_equal(probe(leader, 0, 40), 0);
    assert_int_equal(free_blocks(leader), 255);
}

TEST(a_state_block_that_goes_to_attention_is_cleared_once_and_a_hit_never)
{
    struct kvshm_leader *leader = OPEN(FULL_AND_MAMBA);
    kvshm_seq first = new_seq(leader, 0, 17);
    kvshm_seq second = new_seq(leader, 0, 40);

    prefill(leader, first);
    assert_row(leader, first, 0, 1, 3);
    assert_row(leader, first, 1, 0, 4);
    assert_ok(kvshm_seq_free(leader, first));

    const struct kvshm_batch *plan = kvshm_plan_batch(leader);
    assert_int_equal(admit(leader, second), 16);
    assert_row(leader, second, 0, 1, 4, 3);
    assert_int_equal(plan->n_clears, 2);
    assert_memory_equal(plan->clears, ((const int32_t[]){4, 3}), 2 * sizeof(int32_t));
    assert_ok(kvshm_plan_cancel(leader));
    assert_int_equal(plan->n_clears, 0);
}

TEST(blocks_are_cleared_without_states_only_on_request)
{
    for (uint32_t flags = 0; flags <= KVSHM_POOL_CLEAR_BLOCKS; flags += KVSHM_POOL_CLEAR_BLOCKS) {
        struct kvshm_leader *leader = OPEN(.flags = flags);

        admit(leader, new_seq(leader, 0, 40));
        assert_int_equal(kvshm_plan_batch(leader)->n_clears, flags ? 3 : 0);
    }
}

TEST(without_caching_a_sequence_holds_one_state_and_its_spares)
{
    struct kvshm_leader *leader =
        OPEN(.flags = KVSHM_POOL_NO_CACHING, .n_blocks = 4, .draft_tokens = 2,
             .max_step_tokens = 100, GROUPS(GROUP("mamba")));
    kvshm_seq seq = new_seq(leader, 0, 1024);

    prefill(leader, seq);
    assert_row(leader, seq, 0, 1, 2, 3);
}

TEST(compact_states_take_nothing_from_the_pool)
{
    struct kvshm_leader *leader =
        OPEN(.flags = KVSHM_POOL_NO_CACHING, .n_blocks = 3, .max_seqs = 2, .draft_tokens = 1,
             GROUPS(GROUP("full"), GROUP("mamba", .flags = KVSHM_GROUP_COMPACT)));
    kvshm_seq seqs[] = {new_seq(leader, 0, 16), new_seq(leader, 0, 16)};

    admit(leader, seqs[0]);
    admit(leader, seqs[1]);
    assert_row(leader, seqs[1], 0, 2);
    assert_row(leader, seqs[1], 1, 3, 4);
    assert_int_equal(kvshm_plan_batch(leader)->n_clears, 0);
}

TEST(a_sequence_waits_for_its_own_old_state_and_is_not_told_to_preempt)
{
    struct kvshm_leader *leader = OPEN(.n_blocks = 3, GROUPS(GROUP("mamba")));
    kvshm_seq seq = new_seq(leader, 0, 100);

    compute_to(leader, seq, 16);
    assert_ok(kvshm_seq_extend(leader, seq, 16, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_seq_extend(leader, seq, 16, NULL), KVSHM_WAIT);
    commit(leader);
    assert_ok(kvshm_seq_extend(leader, seq, 16, NULL));
}

TEST(a_state_is_loaded_at_admission_or_not_at_all)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("mamba")));
    struct kvshm_slot_opts load = {sizeof(load), .external_tokens = 32};
    kvshm_seq seq = new_seq(leader, 0, 100);

    assert_ok(kvshm_seq_admit(leader, seq, 1, &load, NULL));
    assert_row(leader, seq, 0, 0, 1, 2);
    run_step(leader, NULL);
    load.external_tokens = 64;
    assert_status(kvshm_seq_extend(leader, seq, 1, &load), KVSHM_INVALID);
    assert_error_has("its state is at 33 tokens");
}

TEST(the_advertised_maximum_allows_for_the_copies_of_a_hit)
{
    struct kvshm_leader *leader =
        OPEN(.n_blocks = 7, .block_tokens = 64, .hash_tokens = 16, FULL_AND_MAMBA);

    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 128);
    cache_prompt(leader, 0, 40);
    assert_int_equal(admit(leader, new_seq(leader, 0, 128)), 32);
    assert_int_equal(free_blocks(leader), 0);
}

#define CHECKPOINTS                                                                                \
    GROUP("full", .block_tokens = 128), GROUP("mamba", .block_tokens = 128, .checkpoint_align = 1)

static uint32_t loaded_tokens;
static uint32_t offered_state;

static uint32_t match(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags)
{
    (void)context, (void)seq, (void)local_tokens;
    *flags = 0;
    return loaded_tokens;
}

static void note_offers(void *context, const struct kvshm_transfer *transfer,
                        const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context, (void)seq;
    for (uint32_t i = 0; i < transfer->n_moves; i++)
        if (transfer->type != KVSHM_TRANSFER_SAVE)
            moves[i].place = i;
        else if (moves[i].group == 1)
            offered_state = moves[i].end_tokens;
}

TEST(checkpoints_cost_a_connector_no_state_and_a_prompt_none_after_a_load)
{
    const struct kvshm_connector connector = {sizeof(connector), .match = match,
                                              .begin = note_offers, .end = end_nothing};
    const struct kvshm_slot_opts align = {sizeof(align), .flags = KVSHM_SLOT_ALIGN};
    struct kvshm_entry entry;

    for (uint32_t hash_tokens = 16; hash_tokens <= 128; hash_tokens *= 8) {
        struct kvshm_leader *leader = OPEN(.hash_tokens = hash_tokens, .eviction = "lru",
                                           .connector = &connector, GROUPS(CHECKPOINTS));

        loaded_tokens = offered_state = 0;
        prefill(leader, new_seq(leader, 0, 1000));
        assert_int_equal(offered_state, 896);

        loaded_tokens = 128;
        assert_ok(kvshm_seq_admit(leader, new_seq(leader, 5000, 1000), 1000, &align, &entry));
        assert_int_equal(entry.computed_tokens + entry.n_tokens, 896);
    }
}

TEST(withdrawing_a_sequence_with_a_compact_buffer_leaves_anothers_partial_keys)
{
    struct kvshm_leader *leader =
        OPEN(.hash_tokens = 16,
             GROUPS(CHECKPOINTS, GROUP("circular", .span_tokens = 4, .block_tokens = 8,
                                       .flags = KVSHM_GROUP_COMPACT)));
    kvshm_seq second = new_seq(leader, 1000, 200);

    admit(leader, new_seq(leader, 0, 200));
    admit(leader, second);
    assert_ok(kvshm_seq_withdraw(leader, second));
    run_step(leader, NULL);
    assert_int_equal(probe(leader, 0, 200), 192);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(spare_blocks_move_along_with_the_running_state_and_back_on_a_withdrawal),
        CASE(a_state_is_filed_only_under_the_position_where_its_step_ended),
        CASE(aligned_chunks_stop_at_the_states_that_a_later_prompt_can_use),
        CASE(a_thousand_refusals_take_no_state_block),
        CASE(a_state_cannot_be_hit_in_the_step_that_writes_it),
        CASE(a_hit_inside_a_block_copies_it_and_holds_the_source_until_the_commit),
        CASE(a_prompts_end_stays_hittable_when_its_output_fills_the_block),
        CASE(a_copy_that_never_ran_leaves_no_key_on_its_target),
        CASE(a_state_block_that_goes_to_attention_is_cleared_once_and_a_hit_never),
        CASE(blocks_are_cleared_without_states_only_on_request),
        CASE(without_caching_a_sequence_holds_one_state_and_its_spares),
        CASE(compact_states_take_nothing_from_the_pool),
        CASE(a_sequence_waits_for_its_own_old_state_and_is_not_told_to_preempt),
        CASE(a_state_is_loaded_at_admission_or_not_at_all),
        CASE(the_advertised_maximum_allows_for_the_copies_of_a_hit),
        CASE(checkpoints_cost_a_connector_no_state_and_a_prompt_none_after_a_load),
        CASE(withdrawing_a_sequence_with_a_compact_buffer_leaves_anothers_partial_keys),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The kinds that read only part of a sequence: windows and chunks, and cross-attention. */
#include "src/leader/leader.h"
#include "tests/support/support.h"

static int32_t block_at(struct kvshm_leader *leader, kvshm_seq seq, uint32_t cell)
{
    const int32_t *ids;
    uint32_t n_ids;

    assert_ok(kvshm_seq_blocks(leader, seq, 0, &ids, &n_ids));
    assert_true(cell < n_ids);
    return ids[cell];
}

/* Evict all of a cached prompt's blocks in one group but those whose bit is set. */
static void keep_only(struct kvshm_leader *leader, kvshm_seq seq, uint32_t group, uint32_t cells)
{
    const struct kvs_seq *record = kvs_seq_record(&leader->seqs, seq);
    struct kvs_pool *pool = &leader->cache.pool;

    for (uint32_t cell = 0; cell < record->info.n_keys; cell++)
        if (!(cells >> cell & 1))
            kvs_pool_drop_keys(pool, kvs_pool_find(pool, &record->keys[cell], group), 0);
}

TEST(a_window_keeps_a_block_until_the_step_that_passes_it_commits)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 32, .eviction = "lru", GROUPS(GROUP("window", .span_tokens = 128)));
    kvshm_seq seq = new_seq(leader, 0, 158);

    compute_to(leader, seq, 158);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_int_equal(block_at(leader, seq, 0), 1);
    commit(leader);
    assert_row(leader, seq, 0, 0, 2, 3, 4, 5);
    assert_int_equal(free_blocks(leader), 251);
}

TEST(rejected_drafts_do_not_move_a_window)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 32, .draft_tokens = 3, GROUPS(GROUP("window", .span_tokens = 128)));
    kvshm_seq seq = new_seq(leader, 0, 156);

    compute_to(leader, seq, 156);
    assert_ok(extend_with_drafts(leader, seq, 3));
    run_step(leader, NULL);
    assert_int_equal(info_of(leader, seq)->committed_tokens, 157);
    assert_int_equal(block_at(leader, seq, 0), 1);
}

TEST(a_window_hits_the_last_run_that_is_long_enough)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 4, .keep_every_tokens = KVSHM_KEEP_ALL,
                                       GROUPS(GROUP("window", .span_tokens = 8)));
    kvshm_seq seq = new_seq(leader, 0, 24);

    cache_prompt(leader, 0, 24);
    keep_only(leader, seq, 0, 1 << 0 | 1 << 3 | 1 << 4);
    assert_int_equal(probe(leader, 0, 20), 4);
    assert_int_equal(admit(leader, seq), 20);
    assert_row(leader, seq, 0, 0, 0, 0, 4, 5, 7);
}

TEST(the_common_hit_is_not_the_least_of_the_groups_own)
{
    struct kvshm_leader *leader =
        OPEN(.keep_every_tokens = KVSHM_KEEP_ALL, .max_step_tokens = 16,
             GROUPS(GROUP("full"), GROUP("window", .span_tokens = 32), GROUP("mamba")));
    kvshm_seq seq = new_seq(leader, 0, 176);

    cache_prompt(leader, 0, 161);
    keep_only(leader, seq, 1, 1 << 3 | 1 << 4 | 1 << 7 | 1 << 8);
    keep_only(leader, seq, 2, 1 << 4 | 1 << 7);
    assert_int_equal(admit(leader, seq), 80);
    assert_int_equal(kvs_seq_record(&leader->seqs, seq)->junction_tokens, 160);
}

TEST(a_prefix_that_two_prompts_shared_is_kept_for_the_third)
{
    struct kvshm_leader *leader =
        OPEN(.eviction = "lru", GROUPS(GROUP("full"), GROUP("window", .span_tokens = 32)));
    uint32_t tokens[200] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 200};
    const uint32_t hits[] = {0, 0, 96};

    for (uint32_t turn = 0; turn < 3; turn++) {
        kvshm_seq seq;

        tokens[100] = turn;
        assert_ok(kvshm_seq_create(leader, &opts, &seq));
        assert_int_equal(prefill(leader, seq), hits[turn]);
        assert_ok(kvshm_seq_free(leader, seq));
    }
}

TEST(a_window_can_be_kept_at_each_multiple)
{
    struct kvshm_leader *leader = OPEN(.keep_every_tokens = 128, .eviction = "lru",
                                       GROUPS(GROUP("window", .span_tokens = 33)));

    cache_prompt(leader, 0, 300);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 6);
    assert_int_equal(probe(leader, 0, 250), 128);
    assert_int_equal(probe(leader, 0, 270), 256);
    assert_int_equal(probe(leader, 0, 300), 288);
}

static struct kvshm_leader *open_full_and_window(uint32_t usable)
{
    return open_group(
        (struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS, .steps_in_flight = 1},
        (struct kvshm_pool_opts){.n_blocks = usable + 1,
                                 .max_seq_tokens = 2048,
                                 .max_step_tokens = 64,
                                 GROUPS(GROUP("full"), GROUP("window", .span_tokens = 64))});
}

TEST(a_long_prompt_is_charged_for_its_window_and_not_its_length)
{
    struct kvshm_leader *leader = open_full_and_window(73);

    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 1024);
    cache_prompt(leader, 0, 1024);
    assert_int_equal(free_blocks(leader), 73);
}

TEST(the_windows_that_resume_conversations_outlive_the_rest)
{
    struct kvshm_leader *leader = open_full_and_window(320);

    for (uint32_t turn = 0; turn < 8; turn++) {
        kvshm_seq seq = new_seq(leader, 10000 * (turn % 4), 1025);

        assert_int_equal(prefill(leader, seq), turn < 4 ? 0 : 1024);
        assert_ok(kvshm_seq_free(leader, seq));
    }
    assert_int_equal(kvshm_leader_stats(leader)->evictions, 0); /* spare blocks do not count */
}

TEST(earlier_chunks_count_as_a_hit_in_an_empty_cache)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 4, GROUPS(GROUP("chunked", .span_tokens = 8)));
    kvshm_seq seq = new_seq(leader, 0, 16);

    assert_int_equal(admit(leader, seq), 8);
    assert_row(leader, seq, 0, 0, 0, 1, 2);
    run_step(leader, NULL);
    assert_row(leader, seq, 0, 0, 0, 0, 0);
}

TEST(a_sequence_between_two_chunks_holds_up_no_reset)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 4, GROUPS(GROUP("chunked", .span_tokens = 8)));
    kvshm_seq seq = new_seq(leader, 0, 21);

    assert_ok(kvshm_seq_admit(leader, seq, 0, NULL, NULL));
    run_step(leader, NULL);
    assert_int_equal(info_of(leader, seq)->committed_tokens, 16);
    cache_prompt(leader, 100, 5);
    assert_int_equal(probe(leader, 100, 5), 4);
    assert_ok(kvshm_leader_reset(leader));
    assert_int_equal(probe(leader, 100, 5), 0);

    compute_to(leader, seq, 21);
    assert_status(kvshm_leader_reset(leader), KVSHM_BUSY);
    assert_int_equal(probe(leader, 0, 21), 20);
}

TEST(a_chunk_that_starts_inside_a_block_is_no_hit_without_that_block)
{
    struct kvshm_leader *leader =
        OPEN(.block_tokens = 4, GROUPS(GROUP("chunked", .span_tokens = 10)));

    assert_int_equal(probe(leader, 0, 16), 0);
    assert_int_equal(probe(leader, 0, 26), 20);
    cache_prompt(leader, 0, 13);
    assert_int_equal(probe(leader, 0, 16), 12);
}

TEST(a_block_that_a_load_leaves_unfinished_gets_no_key)
{
    struct kvshm_leader *leader =
        OPEN(.keep_every_tokens = KVSHM_KEEP_ALL, GROUPS(GROUP("window", .span_tokens = 17)));
    const struct kvshm_slot_opts load = {sizeof(load), .external_tokens = 64};
    kvshm_seq seq = new_seq(leader, 0, 80);

    compute_to(leader, seq, 20);
    assert_ok(kvshm_seq_extend(leader, seq, 1, &load));
    assert_row(leader, seq, 0, 1, 2, 0, 3, 4);
    run_step(leader, NULL);
    assert_int_equal(probe(leader, 0, 40), 16);
    assert_int_equal(probe(leader, 0, 70), 64);
}

TEST(cross_attention_takes_its_blocks_once_and_keeps_them)
{
    struct kvshm_leader *leader = OPEN(.flags = KVSHM_POOL_NO_CACHING,
                                       GROUPS(GROUP("cross", .span_tokens = 1500), GROUP("full")));
    const uint32_t tokens[16] = {0};
    struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 16,
                                  .encoder_tokens = 1501};
    kvshm_seq seq;

    assert_status(kvshm_seq_create(leader, &opts, &seq), KVSHM_NEVER_FITS);
    assert_error_has("1501 encoder_tokens, but cross-attention groups hold 1500");
    opts.encoder_tokens = 33;
    assert_status(kvshm_seq_create(open_pool(4), &opts, &seq), KVSHM_INVALID);
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    compute_to(leader, seq, 16);
    compute_to(leader, seq, 17);
    assert_row(leader, seq, 0, 1, 2, 3);
    assert_row(leader, seq, 1, 4, 5);
}

TEST(nobody_is_told_to_preempt_for_blocks_that_anothers_window_is_about_to_pass)
{
    struct kvshm_leader *leader =
        OPEN(.n_blocks = 7, .max_step_tokens = 64, GROUPS(GROUP("window", .span_tokens = 16)));
    kvshm_seq seq = new_seq(leader, 0, 32);

    compute_to(leader, seq, 32);
    admit(leader, new_seq(leader, 100, 64));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    admit(leader, new_seq(leader, 200, 1));
    assert_status(kvshm_seq_extend(leader, seq, 1, NULL), KVSHM_WAIT);
    commit(leader);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
}

TEST(a_lookahead_that_the_empty_pool_cannot_hold_never_fits)
{
    struct kvshm_leader *leader =
        OPEN(.n_blocks = 12, .max_step_tokens = 16, GROUPS(GROUP("window", .span_tokens = 16)));
    const struct kvshm_slot_opts far = {sizeof(far), .lookahead_tokens = 200};

    assert_status(kvshm_seq_admit(leader, new_seq(leader, 0, 8), 8, &far, NULL), KVSHM_NEVER_FITS);
    assert_error_has("with a lookahead of 200 it needs 13 blocks, 11 are free");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_window_keeps_a_block_until_the_step_that_passes_it_commits),
        CASE(rejected_drafts_do_not_move_a_window),
        CASE(a_window_hits_the_last_run_that_is_long_enough),
        CASE(the_common_hit_is_not_the_least_of_the_groups_own),
        CASE(a_prefix_that_two_prompts_shared_is_kept_for_the_third),
        CASE(a_window_can_be_kept_at_each_multiple),
        CASE(a_long_prompt_is_charged_for_its_window_and_not_its_length),
        CASE(the_windows_that_resume_conversations_outlive_the_rest),
        CASE(earlier_chunks_count_as_a_hit_in_an_empty_cache),
        CASE(a_sequence_between_two_chunks_holds_up_no_reset),
        CASE(a_chunk_that_starts_inside_a_block_is_no_hit_without_that_block),
        CASE(a_block_that_a_load_leaves_unfinished_gets_no_key),
        CASE(cross_attention_takes_its_blocks_once_and_keeps_them),
        CASE(nobody_is_told_to_preempt_for_blocks_that_anothers_window_is_about_to_pass),
        CASE(a_lookahead_that_the_empty_pool_cannot_hold_never_fits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Forks and truncation. */
#include "tests/support/support.h"

/* Its prompt is the parent's first n_kept tokens, and then one of its own. */
static kvshm_seq fork_seq(struct kvshm_leader *leader, kvshm_seq parent, uint32_t n_kept)
{
    const uint32_t own = 9999;
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = &own, .n_tokens = 1,
                                        .parent = parent, .parent_tokens = n_kept};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    return seq;
}

static kvshm_seq start(struct kvshm_leader *leader, uint32_t n_tokens)
{
    kvshm_seq seq = new_seq(leader, 0, n_tokens);

    prefill(leader, seq);
    return seq;
}

TEST(a_fork_shares_whole_blocks_and_copies_the_last_even_without_caching)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){.flags = KVSHM_POOL_NO_CACHING, .n_blocks = 16});
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq parent = new_seq(leader, 0, 40);
    const struct kvshm_step *step;

    admit(leader, parent);
    run_step(leader, worker);

    kvshm_seq child = fork_seq(leader, parent, 40);
    assert_ok(kvshm_seq_extend(leader, parent, 1, NULL));
    assert_int_equal(admit(leader, child), 40);
    assert_row(leader, parent, 0, 1, 2, 3);
    assert_row(leader, child, 0, 1, 2, 4);
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_int_equal(step->started[0].parent_row, info_of(leader, parent)->row);
    assert_int_equal(step->n_copies, 1);
    assert_memory_equal(step->copies, (&(struct kvshm_copy){0, 1, 3, 4}), sizeof(*step->copies));
}

TEST(a_beam_that_is_dropped_keeps_its_block_until_its_forks_have_copied_it)
{
    struct kvshm_leader *leader = open_pool(5);
    kvshm_seq parent = start(leader, 40);
    kvshm_seq beams[] = {fork_seq(leader, parent, 40), fork_seq(leader, parent, 40)};

    assert_int_equal(admit(leader, beams[0]), 40);
    assert_int_equal(admit(leader, beams[1]), 40);
    assert_ok(kvshm_seq_free(leader, parent));
    assert_int_equal(free_blocks(leader), 0);
    run_step(leader, NULL);
    assert_int_equal(free_blocks(leader), 1);
}

TEST(a_fork_falls_back_on_the_cache_when_its_parent_has_stopped)
{
    struct kvshm_leader *leader = open_pool(32);
    kvshm_seq parent = start(leader, 40);
    kvshm_seq children[] = {fork_seq(leader, parent, 40), fork_seq(leader, parent, 40),
                            fork_seq(leader, parent, 40)};

    assert_ok(kvshm_seq_preempt(leader, parent));
    assert_int_equal(admit(leader, children[0]), 32);
    assert_ok(kvshm_seq_free(leader, parent));
    assert_int_equal(admit(leader, children[1]), 32);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(admit(leader, children[2]), 0);
}

TEST(a_fork_inherits_its_parents_salt)
{
    struct kvshm_leader *leader = open_pool(32);
    const struct kvshm_key_opts keys = {sizeof(keys), .salt = "tenant"};
    const uint32_t tokens[40] = {0};
    struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 40, .keys = &keys};
    kvshm_seq seqs[2];

    assert_ok(kvshm_seq_create(leader, &opts, &seqs[0]));
    opts.parent = seqs[0];
    assert_status(kvshm_seq_create(leader, &opts, &seqs[1]), KVSHM_INVALID);
    opts.keys = NULL;
    opts.parent_tokens = 41;
    assert_status(kvshm_seq_create(leader, &opts, &seqs[1]), KVSHM_INVALID);
    assert_error_has("parent_tokens is 41, but its parent has 40");
    opts.parent_tokens = 3;
    assert_ok(kvshm_seq_create(leader, &opts, &seqs[1]));
    assert_memory_equal(info_of(leader, seqs[0])->keys, info_of(leader, seqs[1])->keys,
                        (size_t)2 * KVSHM_KEY_BYTES);
    assert_ok(kvshm_seq_free(leader, seqs[0]));
    assert_status(kvshm_seq_create(leader, &opts, &seqs[1]), KVSHM_STALE);
}

TEST(a_state_is_shared_only_at_its_own_length_and_while_it_stands_still)
{
    struct kvshm_leader *leader =
        OPEN(.flags = KVSHM_POOL_NO_CACHING, GROUPS(GROUP("full"), GROUP("mamba")));
    kvshm_seq parent = start(leader, 40);

    assert_int_equal(admit(leader, fork_seq(leader, parent, 39)), 0);
    assert_ok(kvshm_seq_extend(leader, parent, 1, NULL));
    assert_int_equal(admit(leader, fork_seq(leader, parent, 40)), 40);
    assert_int_equal(kvshm_plan_batch(leader)->n_copies, 2);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(admit(leader, fork_seq(leader, parent, 40)), 0);
}

TEST(a_fork_computes_again_what_the_drafter_peeked_from)
{
    struct kvshm_leader *leader = OPEN(.peek_tokens = 1);

    assert_int_equal(admit(leader, fork_seq(leader, start(leader, 40), 40)), 39);
}

TEST(truncation_goes_on_in_a_block_that_nobody_else_can_see)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = start(leader, 44);

    assert_ok(kvshm_seq_truncate(leader, seq, 40, (const uint32_t[]){7}, 1));
    assert_int_equal(info_of(leader, seq)->planned_tokens, 40);
    assert_int_equal(info_of(leader, seq)->n_tokens, 41);
    assert_ok(kvshm_seq_truncate(leader, seq, 36, NULL, 0));
    assert_int_equal(info_of(leader, seq)->planned_tokens, 35);
    assert_row(leader, seq, 0, 1, 2, 3);
}

TEST(truncation_leaves_a_cached_block_intact)
{
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq = start(leader, 44);

    assert_ok(kvshm_seq_truncate(leader, seq, 20, (const uint32_t[]){7}, 1));
    assert_int_equal(info_of(leader, seq)->planned_tokens, 16);
    assert_row(leader, seq, 0, 1);
    compute_to(leader, seq, 21);
    assert_row(leader, seq, 0, 1, 3);
    assert_int_equal(probe(leader, 0, 33), 32);
}

TEST(truncation_behind_a_window_or_a_state_preempts)
{
    struct kvshm_leader *leaders[] = {OPEN(GROUPS(GROUP("window", .span_tokens = 16))),
                                      OPEN(GROUPS(GROUP("mamba")))};

    for (size_t i = 0; i < COUNT(leaders); i++) {
        kvshm_seq seq = start(leaders[i], 100);

        assert_ok(kvshm_seq_truncate(leaders[i], seq, 100, (const uint32_t[]){7, 8}, 2));
        assert_int_equal(info_of(leaders[i], seq)->planned_tokens, 100);
        assert_ok(kvshm_seq_truncate(leaders[i], seq, 50, NULL, 0));
        assert_int_equal(info_of(leaders[i], seq)->state, KVSHM_SEQ_WAITING);
        assert_int_equal(free_blocks(leaders[i]), 255);
    }
}

TEST(a_bad_truncation_changes_nothing)
{
    struct kvshm_leader *leader = OPEN(.max_seq_tokens = 41);
    const struct kvshm_media image = {10, 10, "image"};
    const struct kvshm_key_opts keys = {sizeof(keys), .n_media = 1, .media = &image};
    const uint32_t tokens[40] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 40,
                                        .keys = &keys};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    admit(leader, seq);
    assert_status(kvshm_seq_truncate(leader, seq, 30, NULL, 0), KVSHM_WAIT);
    run_step(leader, NULL);

    uint64_t before = cache_digest(leader);
    assert_status(kvshm_seq_truncate(leader, seq, 15, NULL, 0), KVSHM_INVALID);
    assert_error_has("a cut after 15 tokens would split media item 0");
    assert_status(kvshm_seq_truncate(leader, seq, 0, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_seq_truncate(leader, seq, 42, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_seq_truncate(leader, seq, 30, NULL, 1), KVSHM_INVALID);
    assert_status(kvshm_seq_truncate(leader, seq, 30, (const uint32_t[]){KVSHM_NO_TOKEN}, 1),
                  KVSHM_INVALID);
    assert_status(kvshm_seq_truncate(leader, seq, 30, tokens, (uint32_t)-1), KVSHM_TOO_LARGE);
    assert_int_equal(info_of(leader, seq)->n_tokens, 41);
    assert_int_equal(cache_digest(leader), before);
}

TEST(a_fork_shares_up_to_a_cut_in_its_parent_even_if_the_same_tokens_return)
{
    struct kvshm_leader *leader = OPEN(.flags = KVSHM_POOL_NO_CACHING);
    kvshm_seq parent = start(leader, 40);
    kvshm_seq children[] = {fork_seq(leader, parent, 40), fork_seq(leader, parent, 40),
                            fork_seq(leader, parent, 40)};

    assert_ok(kvshm_seq_truncate(leader, parent, 41, (const uint32_t[]){41}, 1));
    assert_int_equal(admit(leader, children[0]), 40);
    for (uint32_t cuts = 1; cuts <= 2; cuts++) {
        assert_ok(kvshm_seq_truncate(leader, parent, 32 + cuts,
                                     info_of(leader, parent)->tokens + 32 + cuts, 8));
        compute_to(leader, parent, 40 + cuts);
        assert_int_equal(admit(leader, children[cuts]), cuts == 1 ? 33 : 0);
    }
}

TEST(truncation_leaves_a_forks_block_intact)
{
    struct kvshm_leader *leader = OPEN(.flags = KVSHM_POOL_NO_CACHING);
    kvshm_seq parent = start(leader, 40);

    prefill(leader, fork_seq(leader, parent, 40));
    assert_ok(kvshm_seq_truncate(leader, parent, 20, (const uint32_t[]){7}, 1));
    assert_int_equal(info_of(leader, parent)->planned_tokens, 16);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_fork_shares_whole_blocks_and_copies_the_last_even_without_caching),
        CASE(a_beam_that_is_dropped_keeps_its_block_until_its_forks_have_copied_it),
        CASE(a_fork_falls_back_on_the_cache_when_its_parent_has_stopped),
        CASE(a_fork_inherits_its_parents_salt),
        CASE(a_state_is_shared_only_at_its_own_length_and_while_it_stands_still),
        CASE(a_fork_computes_again_what_the_drafter_peeked_from),
        CASE(truncation_goes_on_in_a_block_that_nobody_else_can_see),
        CASE(truncation_leaves_a_cached_block_intact),
        CASE(truncation_behind_a_window_or_a_state_preempts),
        CASE(a_bad_truncation_changes_nothing),
        CASE(a_fork_shares_up_to_a_cut_in_its_parent_even_if_the_same_tokens_return),
        CASE(truncation_leaves_a_forks_block_intact),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/support.h"

static const struct kvshm_leader_opts alone = {.flags = KVSHM_LEADER_NO_RANKS};

static struct kvshm_leader *open_two_groups(uint32_t usable, uint32_t second_block_tokens)
{
    const struct kvshm_group_opts groups[] = {
        {sizeof(*groups), .block_tokens = 16},
        {sizeof(*groups), .kind = "full", .block_tokens = second_block_tokens}};

    return open_group(
        alone, (struct kvshm_pool_opts){.n_blocks = usable + 1, .n_groups = 2, .groups = groups});
}

TEST(the_last_token_is_never_a_hit)
{
    struct kvshm_leader *leader = open_pool(8);

    cache_prompt(leader, 0, 64);
    assert_int_equal(probe(leader, 0, 64), 48);
    assert_int_equal(probe(leader, 0, 65), 64);
}

TEST(idle_hit_blocks_count_towards_the_demand)
{
    for (uint32_t n_free = 5; n_free <= 6; n_free++) {
        struct kvshm_leader *leader = open_pool(n_free + 2);
        kvshm_seq seq = new_seq(leader, 0, 100);

        /* Of the 3 hit blocks another sequence holds one, so 7 - 3 + 2 must be free. */
        cache_prompt(leader, 0, 48);
        assert_int_equal(admit(leader, new_seq(leader, 0, 17)), 16);
        assert_int_equal(free_blocks(leader), n_free);
        assert_status(kvshm_seq_admit(leader, seq, 100, NULL, NULL),
                      n_free == 6 ? KVSHM_OK : KVSHM_NO_ROOM);
    }
}

TEST(a_thousand_refusals_and_an_abort_change_nothing)
{
    struct kvshm_leader *leader = open_two_groups(5, 64);

    cache_prompt(leader, 0, 64);
    admit(leader, new_seq(leader, 500, 1));
    assert_int_equal(free_blocks(leader), 3);

    kvshm_seq seq = new_seq(leader, 0, 48); /* 3 blocks of one group and 1 of the other */
    uint64_t before = cache_digest(leader);
    for (int i = 0; i < 1000; i++)
        assert_status(kvshm_seq_admit(leader, seq, 48, NULL, NULL), KVSHM_NO_ROOM);
    assert_error_has("request 0: needs 4 blocks, 3 are free");
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(cache_digest(leader), before);
}

TEST(one_groups_allocation_does_not_evict_anothers_hit)
{
    const struct kvshm_slot_opts external = {.size = sizeof(external), .external_tokens = 64};
    struct kvshm_leader *leader = open_two_groups(8, 16);
    kvshm_seq seq = new_seq(leader, 0, 64);

    cache_prompt(leader, 0, 32); /* the oldest of 8 idle, cached blocks */
    cache_prompt(leader, 500, 32);
    assert_ok(kvshm_seq_admit(leader, seq, 1, &external, NULL));
    assert_row(leader, seq, 0, 1, 2, 6, 5);
    assert_row(leader, seq, 1, 3, 4, 8, 7);
    assert_int_equal(free_blocks(leader), 0);
}

TEST(a_hybrid_admission_one_block_short_changes_nothing)
{
    const struct kvshm_slot_opts external = {.size = sizeof(external), .external_tokens = 64};
    struct kvshm_leader *leader = open_two_groups(9, 16);
    kvshm_seq seq = new_seq(leader, 0, 64);

    cache_prompt(leader, 0, 32);
    admit(leader, new_seq(leader, 500, 1));
    assert_int_equal(free_blocks(leader), 7);

    uint64_t before = cache_digest(leader);
    assert_status(kvshm_seq_admit(leader, seq, 1, &external, NULL), KVSHM_NO_ROOM);
    assert_int_equal(cache_digest(leader), before);
}

TEST(a_hit_ends_where_every_group_has_a_block_boundary)
{
    struct kvshm_leader *leader = open_two_groups(32, 24);

    cache_prompt(leader, 0, 130);
    assert_int_equal(probe(leader, 0, 130), 96);
    assert_int_equal(probe(leader, 0, 96), 48);
}

TEST(the_advertised_maximum_completes_and_one_more_never_fits)
{
    struct kvshm_leader *leader = open_group(
        alone, (struct kvshm_pool_opts){.n_blocks = 8, .block_tokens = 128, .watermark = 0.5});
    static const uint32_t tokens[897];
    const struct kvshm_seq_opts opts = {.size = sizeof(opts), .tokens = tokens, .n_tokens = 897};
    kvshm_seq seq;

    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 896);
    assert_status(kvshm_seq_create(leader, &opts, &seq), KVSHM_NEVER_FITS);
    assert_error_has("897 tokens need 8 blocks, and the pool has 7");

    seq = new_seq(leader, 0, 896);
    admit(leader, seq);
    run_step(leader, NULL);
    assert_int_equal(info_of(leader, seq)->n_tokens, 897);
    assert_status(kvshm_seq_extend(leader, seq, 1, NULL), KVSHM_NEVER_FITS);
}

TEST(admission_wants_room_for_the_whole_sequence_unless_told_otherwise)
{
    for (uint32_t flags = 0; flags <= KVSHM_POOL_OVERCOMMIT; flags += KVSHM_POOL_OVERCOMMIT) {
        struct kvshm_leader *leader =
            open_group(alone, (struct kvshm_pool_opts){.flags = flags, .n_blocks = 9});

        assert_ok(kvshm_seq_admit(leader, new_seq(leader, 0, 128), 16, NULL, NULL));
        assert_int_equal(free_blocks(leader), 7); /* the check reserves nothing */
        assert_status(kvshm_seq_admit(leader, new_seq(leader, 500, 128), 16, NULL, NULL),
                      flags ? KVSHM_OK : KVSHM_NO_ROOM);
    }
}

TEST(the_watermark_stops_admissions_but_not_running_sequences)
{
    struct kvshm_leader *leader =
        open_group(alone, (struct kvshm_pool_opts){.n_blocks = 10, .watermark = 0.25});
    kvshm_seq running = new_seq(leader, 0, 96);

    admit(leader, running);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 500, 17), 17, NULL, NULL), KVSHM_NO_ROOM);
    assert_error_has("needs 4 blocks with the watermark and what others have reserved, 3 are free");
    admit(leader, new_seq(leader, 600, 16));
    run_step(leader, NULL);
    assert_ok(kvshm_seq_extend(leader, running, 1, NULL));
    assert_int_equal(free_blocks(leader), 1);
}

TEST(caching_can_be_off_for_a_pool_or_for_one_lookup)
{
    struct kvshm_leader *off =
        open_group(alone, (struct kvshm_pool_opts){.flags = KVSHM_POOL_NO_CACHING, .n_blocks = 9});
    struct kvshm_leader *on = open_pool(8);
    static const uint32_t tokens[33];
    struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_NO_LOOKUP, .tokens = tokens, 33};
    kvshm_seq seq;

    cache_prompt(off, 0, 64);
    assert_int_equal(probe(off, 0, 65), 0);
    assert_int_equal(kvshm_leader_stats(off)->empty_blocks, 8);

    for (int i = 0; i < 3; i++) {
        opts.flags = i < 2 ? KVSHM_SEQ_NO_LOOKUP : 0;
        assert_ok(kvshm_seq_create(on, &opts, &seq));
        assert_int_equal(admit(on, seq), i < 2 ? 0 : 32);
    }
}

TEST(a_handle_is_stale_once_freed_and_in_any_other_group)
{
    struct kvshm_leader *leader = open_pool(8);
    struct kvshm_leader *other = open_pool(8);
    kvshm_seq old = new_seq(leader, 0, 16);

    assert_ok(kvshm_seq_free(leader, old));
    new_seq(other, 0, 16);

    kvshm_seq reused = new_seq(leader, 0, 16);
    assert_int_equal((uint32_t)reused, (uint32_t)old);
    assert_status(kvshm_seq_free(leader, old), KVSHM_STALE);
    assert_status(kvshm_seq_free(leader, 0), KVSHM_STALE);
    assert_status(kvshm_seq_free(other, old), KVSHM_STALE);
    admit(leader, reused);
}

TEST(an_impossible_configuration_is_refused_with_its_numbers)
{
    const struct kvshm_group_opts two[] = {{sizeof(*two), .block_tokens = 0},
                                           {sizeof(*two), .block_tokens = 0}};
    const struct kvshm_group_opts odd[] = {{sizeof(*odd), .block_tokens = 0},
                                           {sizeof(*odd), .kind = "ring"}};
    const struct {
        struct kvshm_pool_opts pool;
        const char *error;
    } cases[] = {
        {{.n_blocks = 1, .max_seq_tokens = 9}, "n_blocks is 1, but must be from 2"},
        {{.n_blocks = (uint32_t)-1, .max_seq_tokens = 9}, "n_blocks is 4294967295"},
        {{.n_blocks = 9}, "max_seq_tokens is 0"},
        {{.n_blocks = 9, .max_seq_tokens = 9, .watermark = 1}, "watermark is 1"},
        {{.n_blocks = 9, .max_seq_tokens = 9, .flags = 64}, "unknown flags 0x40"},
        {{.n_blocks = 9, .max_seq_tokens = 9, .eviction = "mru"},
         "\"mru\"; choose from: adaptive lru"},
        {{.n_blocks = 9, .max_seq_tokens = 9, .n_groups = 2}, "both n_groups and groups"},
        {{.n_blocks = 2, .max_seq_tokens = 9, .n_groups = 2, .groups = two}, "one token needs 2"},
        {{.n_blocks = 9, .max_seq_tokens = 9, .n_groups = 2, .groups = odd},
         "cache group 1: there is no cache kind \"ring\""},
        {{.n_blocks = 9, .max_seq_tokens = 1 << 26, .max_seqs = 1024}, "4294967296 cells"},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        struct kvshm_pool_opts pool = cases[i].pool;
        const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name(), .pool = &pool};
        struct kvshm_leader *leader;

        pool.size = sizeof(pool);
        assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
        assert_error_has(cases[i].error);
        assert_false(object_exists(test_name(), ""));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_last_token_is_never_a_hit),
        CASE(idle_hit_blocks_count_towards_the_demand),
        CASE(a_thousand_refusals_and_an_abort_change_nothing),
        CASE(one_groups_allocation_does_not_evict_anothers_hit),
        CASE(a_hybrid_admission_one_block_short_changes_nothing),
        CASE(a_hit_ends_where_every_group_has_a_block_boundary),
        CASE(the_advertised_maximum_completes_and_one_more_never_fits),
        CASE(admission_wants_room_for_the_whole_sequence_unless_told_otherwise),
        CASE(the_watermark_stops_admissions_but_not_running_sequences),
        CASE(caching_can_be_off_for_a_pool_or_for_one_lookup),
        CASE(a_handle_is_stale_once_freed_and_in_any_other_group),
        CASE(an_impossible_configuration_is_refused_with_its_numbers),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

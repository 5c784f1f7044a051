/* SPDX-License-Identifier: Apache-2.0 */
/* Retaining, pinning and forgetting cached blocks, under each eviction policy. */
#include "tests/support/clock.h"
#include "tests/support/reports.h"

#define RETAIN(leader, first, length, ...)                                                         \
    retain(leader, first, length,                                                                  \
           (struct kvshm_retain_opts){sizeof(struct kvshm_retain_opts), __VA_ARGS__})

static const char *eviction;

static struct kvshm_leader *open_ten(uint32_t max_pinned)
{
    return OPEN(.n_blocks = 11, .max_seq_tokens = 160, .eviction = eviction,
                .max_pinned_blocks = max_pinned);
}

static uint32_t retain(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens,
                       struct kvshm_retain_opts opts)
{
    kvshm_seq seq = new_seq(leader, first, n_tokens);
    uint32_t n_blocks;

    assert_ok(kvshm_seq_retain(leader, seq, &opts, &n_blocks));
    assert_ok(kvshm_seq_free(leader, seq));
    assert_ok(kvshm_leader_audit(leader));
    return n_blocks;
}

static void flood(struct kvshm_leader *leader, uint32_t n_blocks)
{
    static uint32_t first = 10000;

    for (int i = 0; i < 5; i++)
        cache_prompt(leader, first += 1000, n_blocks * 16);
}

TEST(a_retained_range_outlasts_all_else_but_never_causes_a_refusal)
{
    struct kvshm_leader *leader = open_ten(0);

    cache_prompt(leader, 100, 65);
    assert_int_equal(RETAIN(leader, 100, 65, .n_tokens = 47), 2);
    assert_int_equal(free_blocks(leader), 10);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 65), 32);
    flood(leader, 9);
    assert_int_equal(probe(leader, 100, 65), 16);
    flood(leader, 10);
    assert_int_equal(probe(leader, 100, 65), 0);
}

TEST(the_lower_level_goes_first_and_a_claim_outlives_a_hit)
{
    struct kvshm_leader *leader = open_ten(0);

    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 33);
    RETAIN(leader, 100, 33, .level = KVSHM_MAX_LEVEL);
    RETAIN(leader, 200, 33, .level = 2);
    RETAIN(leader, 100, 33, .level = 1);
    cache_prompt(leader, 100, 33);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 33), 32);
    assert_int_equal(probe(leader, 200, 33), 0);
}

TEST(a_pin_takes_its_blocks_out_of_the_pool_up_to_the_cap)
{
    const struct kvshm_retain_opts pin = {sizeof(pin), .flags = KVSHM_RETAIN_PIN};
    struct kvshm_leader *leader = open_ten(3);

    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 7 * 16);
    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 33);
    RETAIN(leader, 100, 33, .flags = KVSHM_RETAIN_PIN);
    RETAIN(leader, 100, 33, .flags = KVSHM_RETAIN_PIN);
    assert_int_equal(free_blocks(leader), 8);

    kvshm_seq other = new_seq(leader, 200, 33);
    uint64_t before = cache_digest(leader);
    assert_status(kvshm_seq_retain(leader, other, &pin, NULL), KVSHM_TOO_LARGE);
    assert_error_has("would pin 4 blocks, and the pool's max_pinned_blocks is 3");
    assert_int_equal(cache_digest(leader), before);

    admit(leader, new_seq(leader, 300, 7 * 16));
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 900, 32), 32, NULL, NULL), KVSHM_NO_ROOM);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(a_claim_ends_when_its_time_has_come_and_not_before)
{
    struct kvshm_leader *leader = open_ten(4);

    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 33);
    RETAIN(leader, 200, 33, .flags = KVSHM_RETAIN_PIN, .expiry_ms = 4096001);
    RETAIN(leader, 100, 33, .flags = KVSHM_RETAIN_PIN, .expiry_ms = 1);
    advance_clock(200 * KVS_MS);
    flood(leader, 6);
    assert_int_equal(free_blocks(leader), 8);
    assert_int_equal(probe(leader, 100, 33), 0);
    assert_int_equal(probe(leader, 200, 33), 32);
}

TEST(a_short_pin_ends_on_time_and_the_longer_claim_under_it_stays)
{
    struct kvshm_leader *leader = open_ten(2);

    cache_prompt(leader, 100, 33);
    advance_clock(30 * KVS_MS); /* so the pin's end, at 130 ms, is rounded up to 200 ms */
    RETAIN(leader, 100, 33, .expiry_ms = 300000);
    RETAIN(leader, 100, 33, .flags = KVSHM_RETAIN_PIN, .expiry_ms = 100);
    advance_clock(170 * KVS_MS - 1);
    assert_int_equal(kvshm_leader_stats(leader)->pinned_blocks, 2);
    advance_clock(1);
    assert_int_equal(kvshm_leader_stats(leader)->pinned_blocks, 0);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(retention_lasts_five_minutes_by_default)
{
    struct kvshm_leader *leader = open_ten(0);

    cache_prompt(leader, 100, 33);
    RETAIN(leader, 100, 33, .level = 1);
    advance_clock(300 * KVS_S - 1);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 33), 32);
    advance_clock(100 * KVS_MS + 1);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 33), 0);
}

TEST(each_level_of_a_block_ends_at_its_own_time)
{
    struct kvshm_leader *leader = open_ten(0);

    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 33);
    RETAIN(leader, 100, 33, .level = 8, .expiry_ms = 1000000);
    RETAIN(leader, 100, 33, .level = 1, .expiry_ms = 3000000);
    RETAIN(leader, 200, 33, .level = 2, .expiry_ms = 3000000);
    advance_clock(2000 * KVS_S);
    flood(leader, 6);
    assert_int_equal(probe(leader, 100, 33), 32);
    flood(leader, 8);
    assert_int_equal(probe(leader, 100, 33), 0);
    assert_int_equal(probe(leader, 200, 33), 32);
}

TEST(a_prefix_that_was_claimed_again_outlives_its_suffix_once_the_claims_end)
{
    struct kvshm_leader *leader = open_ten(0);

    cache_prompt(leader, 100, 97);
    RETAIN(leader, 100, 33, .expiry_ms = 1);
    RETAIN(leader, 100, 97, .expiry_ms = 1);
    advance_clock(200 * KVS_MS);
    cache_prompt(leader, 900, 6 * 16);
    assert_int_equal(probe(leader, 100, 97), 64);
}

TEST(a_pin_is_counted_and_can_be_ended_with_its_blocks_still_cached)
{
    struct kvshm_leader *leader = open_ten(4);

    cache_prompt(leader, 100, 65);
    RETAIN(leader, 100, 65, .flags = KVSHM_RETAIN_PIN);
    advance_clock(KVS_S * 3600 * 24 * 365);
    assert_int_equal(kvshm_leader_stats(leader)->pinned_blocks, 4);

    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));
    assert_int_equal(report->pinned_blocks, 4);
    kvshm_report_free(report);
    RETAIN(leader, 100, 65, .flags = KVSHM_RETAIN_END, .first_token = 16);
    assert_int_equal(kvshm_leader_stats(leader)->pinned_blocks, 1);
    assert_int_equal(free_blocks(leader), 9);
    assert_int_equal(probe(leader, 100, 65), 64);
}

TEST(a_sequence_of_an_old_epoch_pins_nothing)
{
    const struct kvshm_retain_opts pin = {sizeof(pin), .flags = KVSHM_RETAIN_PIN};
    struct kvshm_leader *leader = open_ten(4);
    kvshm_seq seq = new_seq(leader, 100, 65);

    prefill(leader, seq);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_ok(kvshm_seq_retain(leader, seq, &pin, NULL));
    assert_int_equal(kvshm_leader_stats(leader)->pinned_blocks, 0);
}

TEST(forgetting_waits_for_a_step_and_passes_over_a_held_copy)
{
    struct kvshm_leader *leader = open_ten(0);
    kvshm_seq seq = new_seq(leader, 100, 16);
    uint32_t n_blocks;

    prefill(leader, new_seq(leader, 100, 16));
    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_preempt(leader, seq));
    assert_status(kvshm_seq_forget(leader, seq, 0, NULL), KVSHM_WAIT);
    commit(leader);
    assert_ok(kvshm_seq_forget(leader, seq, 0, &n_blocks));
    assert_int_equal(n_blocks, 1);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 0);
}

TEST(only_what_is_written_can_be_retained)
{
    struct kvshm_leader *leader = open_ten(4);
    kvshm_seq seq = new_seq(leader, 100, 65);

    compute_to(leader, seq, 32);
    assert_ok(kvshm_seq_extend(leader, seq, 32, NULL));
    assert_int_equal(RETAIN(leader, 100, 65, .flags = KVSHM_RETAIN_PIN), 2);
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(free_blocks(leader), 8);
}

TEST(forgetting_empties_a_conversations_blocks_but_not_those_that_others_hold)
{
    struct kvshm_leader *leader = open_ten(4);
    kvshm_seq seq = new_seq(leader, 100, 81);
    uint32_t n_blocks;

    prefill(leader, seq);
    RETAIN(leader, 100, 81, .flags = KVSHM_RETAIN_PIN, .first_token = 48);
    assert_status(kvshm_seq_forget(leader, seq, 0, NULL), KVSHM_BUSY);
    assert_ok(kvshm_seq_preempt(leader, seq));
    assert_ok(kvshm_seq_forget(leader, seq, 48, &n_blocks));
    assert_int_equal(n_blocks, 2);
    assert_int_equal(probe(leader, 100, 81), 48);
    assert_int_equal(free_blocks(leader), 10);

    prefill(leader, new_seq(leader, 100, 17));
    assert_ok(kvshm_seq_forget(leader, seq, 0, &n_blocks));
    assert_int_equal(n_blocks, 2);
    assert_int_equal(probe(leader, 100, 81), 16);
}

TEST(bad_options_are_refused_by_name)
{
    struct kvshm_leader *leader = open_ten(0);
    kvshm_seq seq = new_seq(leader, 100, 33);
    struct kvshm_retain_opts opts = {sizeof(opts), .level = KVSHM_MAX_LEVEL + 1};

    assert_status(kvshm_seq_retain(leader, seq, &opts, NULL), KVSHM_INVALID);
    assert_error_has("level");
    opts = (struct kvshm_retain_opts){sizeof(opts), .flags = 4};
    assert_status(kvshm_seq_retain(leader, seq, &opts, NULL), KVSHM_INVALID);
    assert_status(kvshm_seq_retain(leader, seq + 1, NULL, NULL), KVSHM_STALE);
    assert_status(kvshm_seq_forget(NULL, seq, 0, NULL), KVSHM_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_retained_range_outlasts_all_else_but_never_causes_a_refusal),
        CASE(the_lower_level_goes_first_and_a_claim_outlives_a_hit),
        CASE(a_pin_takes_its_blocks_out_of_the_pool_up_to_the_cap),
        CLOCK_CASE(a_claim_ends_when_its_time_has_come_and_not_before),
        CLOCK_CASE(a_short_pin_ends_on_time_and_the_longer_claim_under_it_stays),
        CLOCK_CASE(retention_lasts_five_minutes_by_default),
        CLOCK_CASE(each_level_of_a_block_ends_at_its_own_time),
        CLOCK_CASE(a_prefix_that_was_claimed_again_outlives_its_suffix_once_the_claims_end),
        CLOCK_CASE(a_pin_is_counted_and_can_be_ended_with_its_blocks_still_cached),
        CASE(a_sequence_of_an_old_epoch_pins_nothing),
        CASE(forgetting_waits_for_a_step_and_passes_over_a_held_copy),
        CASE(only_what_is_written_can_be_retained),
        CASE(forgetting_empties_a_conversations_blocks_but_not_those_that_others_hold),
        CASE(bad_options_are_refused_by_name),
    };

    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    eviction = "lru";
    return n_failed + cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The expected digests come from Python's hashlib, over the encoding in docs/architecture.md. */
#include "tests/support/support.h"

static void assert_key(const struct kvshm_seq_info *info, size_t index, const char *expected)
{
    char hex[2 * KVSHM_KEY_BYTES + 1];

    for (size_t i = 0; i < KVSHM_KEY_BYTES; i++)
        snprintf(hex + 2 * i, 3, "%02x", info->keys[index * KVSHM_KEY_BYTES + i]);
    assert_string_equal(hex, expected);
}

TEST(keys_are_the_same_in_every_process_and_on_every_host)
{
    static const char *const expected[] = {
        "734ca2e115ef4a9eadb0a574f1a21b5242f533af32a8a994faf9449bcd555e92",
        "6ca20953d7fede76c2ead581f16f81219bd87f3719e6a6381353b06aa57ee167",
        "24ddb1940ca738d37835a9e2c9db6d856069bcda338fa1a0fd1b523a50d60b6d",
        "55dff6bab702a1a4dc8891da813847b4718d40ad7cfc5e20d6845b0274381f01",
    };
    struct kvshm_leader *leader = open_pool(8);
    const struct kvshm_seq_info *info = info_of(leader, new_seq(leader, 0, 79));

    assert_int_equal(info->n_keys, 4);
    for (size_t i = 0; i < 4; i++)
        assert_key(info, i, expected[i]);
}

TEST(a_block_longer_than_the_hash_buffer_is_one_message)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){.n_blocks = 8, .block_tokens = 300});

    assert_key(info_of(leader, new_seq(leader, 0, 600)), 1,
               "3c1a6161a7782babad02b9ba64b92aed8d239ab6778617abaeba29a705198f1b");
}

/* The tokens 0, 1, 2 and so on. */
static enum kvshm_status create(struct kvshm_leader *leader, uint32_t n_tokens,
                                struct kvshm_key_opts keys, kvshm_seq *seq)
{
    uint32_t tokens[65];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_tokens,
                                        .keys = &keys};

    keys.size = sizeof(keys);
    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = i;
    return kvshm_seq_create(leader, &opts, seq);
}

/* Serve 65 tokens, and return their hit. */
static uint32_t serve(struct kvshm_leader *leader, struct kvshm_key_opts keys)
{
    kvshm_seq seq;

    assert_ok(create(leader, 65, keys, &seq));

    uint32_t hit = admit(leader, seq);
    run_step(leader, NULL);
    assert_ok(kvshm_seq_free(leader, seq));
    return hit;
}

TEST(every_field_is_encoded_as_documented)
{
    const struct kvshm_media cat = {20, 4, "cat"};
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq;

    /* The second unit is completed by output, long after the options are gone. */
    assert_ok(kvshm_leader_set_epoch(leader, 7));
    assert_ok(
        create(leader, 31, (struct kvshm_key_opts){0, 1, &cat, "tenant", "lora", 3, NULL}, &seq));
    admit(leader, seq);
    run_step(leader, NULL);
    assert_key(info_of(leader, seq), 1,
               "c3eb52741440f0e08182fd27000b104c0267871b8d8009c94e4e48f6feadad66");
}

TEST(salts_and_adapters_hit_only_their_own_blocks)
{
    static const struct kvshm_key_opts scopes[] = {
        {0},
        {.adapter = "x"},
        {.adapter = "x", .adapter_version = 1},
        {.salt = "x"},
        {.salt = "y"},
        {.salt = ""},
        {.adapter = "ab", .salt = "c"},
        {.adapter = "a", .salt = "bc"},
        {.adapter = "b", .salt = "ca"},
    };
    struct kvshm_leader *leader = open_pool(64);

    for (int round = 0; round < 2; round++)
        for (size_t i = 0; i < COUNT(scopes); i++)
            assert_int_equal(serve(leader, scopes[i]), round ? 64 : 0);
}

TEST(another_image_hits_only_the_blocks_before_it)
{
    static const struct kvshm_media images[] = {
        {20, 32, "0f3a"}, {20, 32, "1f3a"}, {21, 32, "0f3a"}, {20, 31, "0f3a"}};
    static const struct kvshm_media two[] = {{20, 32, "0f3a"}, {52, 1, "0f3a"}};
    struct kvshm_leader *leader = open_pool(64);

    assert_int_equal(serve(leader, (struct kvshm_key_opts){0}), 0);
    for (int round = 0; round < 2; round++)
        for (size_t i = 0; i < COUNT(images); i++)
            assert_int_equal(serve(leader, (struct kvshm_key_opts){.n_media = 1, &images[i]}),
                             round ? 64 : 16);
    assert_int_equal(serve(leader, (struct kvshm_key_opts){.n_media = 2, two}), 48);
}

TEST(media_outside_the_prompt_or_out_of_order_is_refused)
{
    static const struct kvshm_media lists[][2] = {
        {{0, 8, "a"}, {7, 8, "b"}},          {{0, 8, "a"}, {60, 6, "b"}},
        {{0, 8, "a"}, {9, UINT32_MAX, "b"}}, {{0, 8, "a"}, {9, 0, "b"}},
        {{0, 8, "a"}, {9, 1, ""}},           {{0, 8, "a"}, {9, 1, NULL}},
    };
    struct kvshm_leader *leader = open_pool(8);
    kvshm_seq seq;

    for (size_t i = 0; i < COUNT(lists); i++) {
        assert_status(create(leader, 65, (struct kvshm_key_opts){.n_media = 2, lists[i]}, &seq),
                      KVSHM_INVALID);
        assert_error_has("media item 1");
    }
    assert_status(create(leader, 65, (struct kvshm_key_opts){.n_media = 1}, &seq), KVSHM_INVALID);
    assert_status(create(leader, 65, (struct kvshm_key_opts){.adapter_version = 1}, &seq),
                  KVSHM_INVALID);
}

TEST(a_new_epoch_hits_nothing_old_while_a_request_runs_on)
{
    struct kvshm_leader *leader = open_pool(32);
    kvshm_seq running = new_seq(leader, 0, 96);
    kvshm_seq queued = new_seq(leader, 0, 97);

    cache_prompt(leader, 0, 64);
    cache_prompt(leader, 500, 64);
    assert_ok(kvshm_seq_admit(leader, running, 16, NULL, NULL));
    run_step(leader, NULL);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_status(kvshm_leader_set_epoch(leader, 0), KVSHM_INVALID);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 0);

    assert_ok(kvshm_seq_extend(leader, running, 16, NULL));
    run_step(leader, NULL);
    assert_int_equal(info_of(leader, running)->n_tokens, 97);
    assert_int_equal(probe(leader, 0, 97), 0);

    /* Neither a sequence from before the change nor a preempted one gets the old blocks. */
    assert_ok(kvshm_seq_preempt(leader, running));
    assert_int_equal(admit(leader, running), 0);
    assert_ok(kvshm_plan_cancel(leader));
    assert_int_equal(admit(leader, queued), 0);
    run_step(leader, NULL);
    assert_int_equal(probe(leader, 0, 97), 96);
}

TEST(equal_tokens_behind_another_prefix_do_not_hit)
{
    struct kvshm_leader *leader = open_pool(8);

    cache_prompt(leader, 0, 48);
    assert_int_equal(probe(leader, 0, 33), 32);
    assert_int_equal(probe(leader, 16, 33), 0);
}

TEST(a_key_covers_the_tokens_and_the_media_that_a_drafter_peeks_at)
{
    const struct kvshm_media images[] = {{17, 1, "cat"}, {17, 1, "dog"}};
    struct kvshm_leader *leader = OPEN(.peek_tokens = 2);

    assert_int_equal(info_of(leader, new_seq(leader, 0, 17))->n_keys, 0);
    assert_key(info_of(leader, new_seq(leader, 0, 18)), 0,
               "1d56addd8c9887526efe6dac6f15f7e2718a1b58de36d3ff91ab2df8403b1dae");
    assert_int_equal(serve(leader, (struct kvshm_key_opts){.n_media = 1, .media = &images[0]}), 0);
    assert_int_equal(serve(leader, (struct kvshm_key_opts){.n_media = 1, .media = &images[1]}), 0);
    assert_int_equal(serve(leader, (struct kvshm_key_opts){.n_media = 1, .media = &images[0]}), 48);
}

static const uint8_t digests[3][KVSHM_KEY_BYTES] = {"first", "second", "third"};

/* 47 tokens from `first` on, with the digests of two blocks. */
static kvshm_seq with_digests(struct kvshm_leader *leader, uint32_t first, const char *salt)
{
    const uint32_t tokens[47] = {first};
    const struct kvshm_key_opts keys = {sizeof(keys), .salt = salt};
    const struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_OWN_KEYS, .tokens = tokens,
                                        .n_tokens = 47, .keys = &keys};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    assert_ok(kvshm_seq_add_keys(leader, seq, *digests, 2));
    return seq;
}

TEST(a_callers_digests_stand_for_the_tokens_but_not_for_the_salt_or_the_epoch)
{
    struct kvshm_leader *leader = open_pool(32);
    kvshm_seq waiting = with_digests(leader, 3, NULL);

    assert_memory_equal(info_of(leader, waiting)->keys, digests, (size_t)2 * KVSHM_KEY_BYTES);
    assert_int_equal(prefill(leader, with_digests(leader, 1, NULL)), 0);
    assert_int_equal(prefill(leader, with_digests(leader, 2, NULL)), 32);
    assert_int_equal(prefill(leader, with_digests(leader, 1, "tenant")), 0);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(prefill(leader, waiting), 0);
    assert_int_equal(prefill(leader, with_digests(leader, 4, NULL)), 32);
}

TEST(a_digest_may_run_ahead_of_a_commit_but_not_outlive_its_step)
{
    struct kvshm_leader *leader = open_pool(32);
    kvshm_seq seq = with_digests(leader, 0, NULL);

    assert_status(kvshm_seq_add_keys(leader, new_seq(leader, 0, 47), *digests, 1), KVSHM_INVALID);
    assert_status(kvshm_seq_add_keys(leader, seq, digests[2], 1), KVSHM_INVALID);
    assert_error_has("its 47 tokens take 2 keys, not 2 and 1 more");
    for (int commits = 0; commits < 2; commits++) {
        admit(leader, seq);
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_ok(kvshm_seq_add_keys(leader, seq, digests[2], 1));
        if (commits)
            commit(leader);
        else
            assert_ok(kvshm_step_discard(leader, 0));
        assert_int_equal(info_of(leader, seq)->n_keys, 2 + commits);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(keys_are_the_same_in_every_process_and_on_every_host),
        CASE(a_block_longer_than_the_hash_buffer_is_one_message),
        CASE(every_field_is_encoded_as_documented),
        CASE(salts_and_adapters_hit_only_their_own_blocks),
        CASE(another_image_hits_only_the_blocks_before_it),
        CASE(media_outside_the_prompt_or_out_of_order_is_refused),
        CASE(a_new_epoch_hits_nothing_old_while_a_request_runs_on),
        CASE(equal_tokens_behind_another_prefix_do_not_hit),
        CASE(a_key_covers_the_tokens_and_the_media_that_a_drafter_peeks_at),
        CASE(a_callers_digests_stand_for_the_tokens_but_not_for_the_salt_or_the_epoch),
        CASE(a_digest_may_run_ahead_of_a_commit_but_not_outlive_its_step),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

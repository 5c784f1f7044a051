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

TEST(equal_tokens_behind_another_prefix_do_not_hit)
{
    struct kvshm_leader *leader = open_pool(8);

    cache_prompt(leader, 0, 48);
    assert_int_equal(probe(leader, 0, 33), 32);
    assert_int_equal(probe(leader, 16, 33), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(keys_are_the_same_in_every_process_and_on_every_host),
        CASE(a_block_longer_than_the_hash_buffer_is_one_message),
        CASE(equal_tokens_behind_another_prefix_do_not_hit),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

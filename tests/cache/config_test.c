/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/leader.h"
#include "tests/support/support.h"

#define assert_refused(text, ...)                                                                  \
    do {                                                                                           \
        assert_status(try_pool((struct kvshm_pool_opts){__VA_ARGS__}), KVSHM_INVALID);             \
        assert_error_has(text);                                                                    \
    } while (0)

static enum kvshm_status try_pool(struct kvshm_pool_opts pool)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 4, .pool = &pool};
    uint64_t bytes;

    pool.size = sizeof(pool);
    pool.n_blocks = pool.n_blocks ? pool.n_blocks : 256;
    pool.max_seq_tokens = 1024;
    return kvshm_leader_shm_bytes(&opts, &bytes);
}

TEST(a_group_that_breaks_its_kinds_rules_is_refused_by_number)
{
    assert_refused("cache group 1: span_tokens must give the window",
                   GROUPS(GROUP("full"), GROUP("window")));
    assert_refused("cache group 0: a window of 1 token", GROUPS(GROUP("window", .span_tokens = 1)));
    assert_refused("span_tokens is 8, but mamba takes none",
                   GROUPS(GROUP("mamba", .span_tokens = 8)));
    assert_refused("cross cannot be cached, and there is no cache group that can",
                   GROUPS(GROUP("cross", .span_tokens = 8)));
    assert_refused("cache group 1: a buffer of 4 tokens cannot hold a run of 4 and 1 drafts",
                   .draft_tokens = 1,
                   GROUPS(GROUP("full"), GROUP("circular", .span_tokens = 4, .block_tokens = 4)));
    assert_refused("a block of 16 tokens is no whole number of slots of 128",
                   GROUPS(GROUP("compressed", .span_tokens = 128)));
    assert_refused(
        "cache group 1: it has checkpoints, so it needs the block_tokens and checkpoint_align of "
        "cache group 0",
        GROUPS(GROUP("mamba", .checkpoint_align = 1), GROUP("mamba", .checkpoint_align = 64)));
    assert_refused("cache group 0: 16 drafts need states more than 16 tokens apart",
                   .draft_tokens = 16, GROUPS(GROUP("mamba")));
    assert_refused("only without caching", GROUPS(GROUP("mamba", .flags = KVSHM_GROUP_COMPACT)));
    assert_refused("circular buffers can be compact, and states", .flags = KVSHM_POOL_NO_CACHING,
                   GROUPS(GROUP("full", .flags = KVSHM_GROUP_COMPACT)));
    assert_refused("one token needs 7 besides the null block, 6 of them in cache group 1 (mamba)",
                   .n_blocks = 7, .draft_tokens = 4, GROUPS(GROUP("full"), GROUP("mamba")));
}

TEST(sizes_that_do_not_divide_are_refused_with_both_numbers)
{
    assert_refused("cache group 1: hash_tokens is 16, which does not divide a block of 24",
                   .hash_tokens = 16, GROUPS(GROUP("full"), GROUP("mamba", .block_tokens = 24)));
    assert_refused("hash_tokens is 8, but a lone group has a key for each 16", .hash_tokens = 8);
    assert_refused(
        "keep_every_tokens is 32, but the groups' blocks end together only at multiples of 48",
        .keep_every_tokens = 32, GROUPS(GROUP("full"), GROUP("mamba", .block_tokens = 24)));
    assert_refused("kernel_block_tokens is 6, which does not divide a block of 16",
                   GROUPS(GROUP("full", .kernel_block_tokens = 6)));
    assert_refused("a state cannot be split", GROUPS(GROUP("mamba", .kernel_block_tokens = 8)));
    assert_refused("cp_interleave is 32, which does not divide",
                   GROUPS(GROUP("full", .cp_ranks = 2, .cp_interleave = 32)));
    assert_refused("cache group 0: cp_ranks is 3, which does not divide 4 ranks",
                   GROUPS(GROUP("full", .cp_ranks = 3)));
    assert_refused("window cannot be shared out",
                   GROUPS(GROUP("window", .span_tokens = 8, .cp_ranks = 2)));
}

TEST(a_drop_that_cannot_work_is_refused)
{
    assert_refused("set peek_tokens", .flags = KVSHM_POOL_DROP_LAST);
    assert_refused("dropping 16 tokens of a hit does not cover a peek of 17",
                   .flags = KVSHM_POOL_DROP_LAST, .peek_tokens = 17);
    assert_refused("cache group 1: a hit in a chunk", .flags = KVSHM_POOL_DROP_LAST,
                   .peek_tokens = 1, GROUPS(GROUP("full"), GROUP("chunked", .span_tokens = 64)));
    assert_ok(try_pool((struct kvshm_pool_opts){
        .flags = KVSHM_POOL_DROP_LAST,
        .peek_tokens = 1,
        GROUPS(GROUP("full", .flags = KVSHM_GROUP_DRAFTER), GROUP("chunked", .span_tokens = 64))}));
}

TEST(a_pool_that_a_32_bit_kernel_cannot_address_is_refused)
{
    assert_refused("cache group 0: 64000 blocks of 65536 elements each overflow 32 bits, which "
                   "reach 32768 blocks",
                   .n_blocks = 64000, GROUPS(GROUP("full", .int32_stride = 65536)));
    assert_ok(try_pool(
        (struct kvshm_pool_opts){.n_blocks = 32768, GROUPS(GROUP("full", .int32_stride = 65536))}));
    assert_refused("blocks of 16 elements each overflow", .n_blocks = (1 << 27) + 1,
                   GROUPS(GROUP("full", .int32_stride = 16)));
    assert_refused("blocks of 16 kernel blocks each overflow", .n_blocks = (1 << 27) + 1,
                   GROUPS(GROUP("full", .kernel_block_tokens = 1)));
}

TEST(each_kind_states_its_own_row_width)
{
    const struct kvs_group *groups =
        OPEN(.max_seq_tokens = 1000, .draft_tokens = 8,
             GROUPS(GROUP("full"), GROUP("window", .span_tokens = 64, .block_tokens = 48),
                    GROUP("mamba"), GROUP("full", .cp_ranks = 2)))
            ->cache.config.groups;

    assert_int_equal(groups[0].row_width, 64);
    assert_int_equal(groups[1].row_width, 24);
    assert_int_equal(groups[2].row_width, 63 + 8);
    assert_int_equal(groups[3].row_width, 32);

    groups = OPEN(.flags = KVSHM_POOL_NO_CACHING, .draft_tokens = 8,
                  GROUPS(GROUP("mamba"), GROUP("cross", .span_tokens = 1500)))
                 ->cache.config.groups;
    assert_int_equal(groups[0].row_width, 1 + 8);
    assert_int_equal(groups[1].row_width, 96);
}

TEST(a_compressed_run_that_the_circular_buffers_do_not_keep_is_refused)
{
    const struct kvshm_pool_opts pool = {
        sizeof(pool), .n_blocks = 8, .max_seq_tokens = 64,
        GROUPS(GROUP("compressed", .span_tokens = 4), GROUP("circular", .span_tokens = 2))};
    const struct kvshm_leader_opts opts = {sizeof(opts), .pool = &pool};

    assert_status(kvshm_leader_shm_bytes(&opts, &(uint64_t){0}), KVSHM_INVALID);
    assert_error_has("cache group 0: no circular buffer or window keeps its runs of 4 tokens");
}

TEST(a_drafter_that_marks_only_an_uncached_group_makes_all_others_drop)
{
    struct kvshm_leader *leader = OPEN(.flags = KVSHM_POOL_DROP_LAST, .peek_tokens = 1,
                                       GROUPS(GROUP("full"), GROUP("circular", .span_tokens = 4,
                                                                   .flags = KVSHM_GROUP_DRAFTER)));

    cache_prompt(leader, 0, 100);
    assert_int_equal(probe(leader, 0, 100), 80);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_group_that_breaks_its_kinds_rules_is_refused_by_number),
        CASE(sizes_that_do_not_divide_are_refused_with_both_numbers),
        CASE(a_drop_that_cannot_work_is_refused),
        CASE(a_pool_that_a_32_bit_kernel_cannot_address_is_refused),
        CASE(each_kind_states_its_own_row_width),
        CASE(a_compressed_run_that_the_circular_buffers_do_not_keep_is_refused),
        CASE(a_drafter_that_marks_only_an_uncached_group_makes_all_others_drop),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

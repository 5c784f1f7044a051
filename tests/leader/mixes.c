/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/leader/mixes.h"

#include "src/cache/config/options.h"

#define DRAW(below) next_random(random, below)

static const struct mix {
    struct kvshm_group_opts groups[DEVICE_GROUPS];
    uint32_t hash_tokens;
    uint32_t flags;
} mixes[] = {
    {.groups = {GROUP("full", .block_tokens = 4, .kernel_block_tokens = 2)}},
    {.groups = {GROUP("window", .span_tokens = 7, .block_tokens = 3)}},
    {.groups = {GROUP("chunked", .span_tokens = 10, .block_tokens = 4)}},
    {.groups = {GROUP("mamba", .block_tokens = 4)}},
    {.groups = {GROUP("full", .block_tokens = 4),
                GROUP("window", .span_tokens = 5, .block_tokens = 2),
                GROUP("window", .span_tokens = 9, .block_tokens = 4)}},
    {.groups = {GROUP("full", .block_tokens = 6),
                GROUP("chunked", .span_tokens = 8, .block_tokens = 2)}},
    {.groups = {GROUP("window", .span_tokens = 6, .block_tokens = 4),
                GROUP("mamba", .block_tokens = 6)}},
    {.groups = {GROUP("full", .block_tokens = 8, .kernel_block_tokens = 4),
                GROUP("mamba", .block_tokens = 8)},
     .hash_tokens = 2},
    {.groups = {GROUP("full", .block_tokens = 12), GROUP("mamba", .block_tokens = 6),
                GROUP("mamba", .block_tokens = 6)},
     .hash_tokens = 3},
    {.groups = {GROUP("full", .block_tokens = 4),
                GROUP("window", .span_tokens = 6, .block_tokens = 2),
                GROUP("chunked", .span_tokens = 8, .block_tokens = 2),
                GROUP("mamba", .block_tokens = 8)}},
    {.groups = {GROUP("mamba", .block_tokens = 4, .checkpoint_align = 1)}},
    {.groups = {GROUP("full", .block_tokens = 8),
                GROUP("mamba", .block_tokens = 8, .checkpoint_align = 1),
                GROUP("mamba", .block_tokens = 8, .checkpoint_align = 1)},
     .hash_tokens = 2},
    {.groups = {GROUP("full", .block_tokens = 4),
                GROUP("mamba", .block_tokens = 4, .checkpoint_align = 8),
                GROUP("mamba", .block_tokens = 4)}},
    {.groups = {GROUP("compressed", .span_tokens = 2, .block_tokens = 8, .kernel_block_tokens = 4),
                GROUP("window", .span_tokens = 4, .block_tokens = 2)}},
    {.groups = {GROUP("compressed", .span_tokens = 3, .block_tokens = 6),
                GROUP("circular", .span_tokens = 3, .block_tokens = 6),
                GROUP("circular", .span_tokens = 2, .block_tokens = 6,
                      .flags = KVSHM_GROUP_COMPACT)}},
    {.groups = {GROUP("compressed", .span_tokens = 2, .block_tokens = 8),
                GROUP("mamba", .block_tokens = 8, .checkpoint_align = 2),
                GROUP("circular", .span_tokens = 2, .block_tokens = 8)},
     .hash_tokens = 2},
    {.groups = {GROUP("full", .block_tokens = 4),
                GROUP("cross", .span_tokens = 9, .block_tokens = 3)}},
    {.groups = {GROUP("full", .block_tokens = 8),
                GROUP("mamba", .block_tokens = 8, .checkpoint_align = 1),
                GROUP("circular", .span_tokens = 2, .block_tokens = 8,
                      .flags = KVSHM_GROUP_COMPACT)},
     .hash_tokens = 2},
    {.groups = {GROUP("circular", .span_tokens = 2, .block_tokens = 6,
                      .flags = KVSHM_GROUP_COMPACT),
                GROUP("window", .span_tokens = 5, .block_tokens = 2)}},
    {.groups = {GROUP("full", .block_tokens = 4),
                GROUP("cross", .span_tokens = 9, .block_tokens = 4),
                GROUP("window", .span_tokens = 9, .block_tokens = 4)},
     .flags = KVSHM_POOL_NO_CACHING},
    {.groups = {GROUP("full", .block_tokens = 4), GROUP("mamba", .block_tokens = 4),
                GROUP("mamba", .flags = KVSHM_GROUP_COMPACT)},
     .flags = KVSHM_POOL_NO_CACHING},
};

/* A third of the pools are as small as the footprints allow. */
struct kvshm_pool_opts draw_pool(uint64_t mix_number, uint64_t *random,
                                 const struct kvshm_leader_opts *opts,
                                 struct kvshm_group_opts groups[DEVICE_GROUPS])
{
    const struct mix *mix = &mixes[mix_number % COUNT(mixes)];
    struct kvshm_pool_opts pool = {
        .size = sizeof(pool),
        .flags = mix->flags | (DRAW(2) ? KVSHM_POOL_OVERCOMMIT : 0),
        .max_seqs = 2 + DRAW(DEVICE_ROWS - 1),
        .max_seq_tokens = DEVICE_TOKENS,
        .max_step_tokens = 4 + DRAW(DRAW(2) ? 8 : 48),
        .groups = memcpy(groups, mix->groups, sizeof(mix->groups)),
        .hash_tokens = mix->hash_tokens,
        .keep_every_tokens = DRAW(2) ? KVSHM_KEEP_ALL : 24 * DRAW(2),
        .draft_tokens = DRAW(4),
        .peek_tokens = DRAW(2) ? 0 : 1 + (DRAW(4) == 0),
    };
    struct kvs_config config;

    while (pool.n_groups < DEVICE_GROUPS && mix->groups[pool.n_groups].size)
        pool.n_groups++;
    if (pool.peek_tokens && DRAW(3) == 0 && strcmp(groups[0].kind, "chunked") != 0) {
        pool.flags |= KVSHM_POOL_DROP_LAST;
        groups[0].flags |= KVSHM_GROUP_DRAFTER;
    }
    assert_ok(kvs_config_read_rules(&config, &pool, 2, opts->steps_in_flight));
    pool.n_blocks = 1 + (uint32_t)kvs_config_footprint(&config, DEVICE_TOKENS);
    pool.n_blocks = kvs_min(pool.n_blocks + (DRAW(3) ? DRAW(2 * pool.n_blocks) : 0), DEVICE_BLOCKS);
    return pool;
}

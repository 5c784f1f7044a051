/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/pool_audit.h"
#include "src/leader/leader.h"
#include "tests/support/support.h"

static struct kvs_pool *pool_of(uint32_t usable)
{
    return &open_pool(usable)->cache.pool;
}

/* With a zero first word, all keys start probing at the same slot. */
static struct kvs_key crowded_key(uint8_t number)
{
    return (struct kvs_key){.bytes[31] = number};
}

static void give_key(struct kvs_pool *pool, uint32_t block, uint8_t number)
{
    struct kvs_key key = crowded_key(number);

    kvs_pool_give_key(pool, block, &(struct kvs_grant){&key, .step = 1});
}

static uint32_t find(const struct kvs_pool *pool, uint8_t number)
{
    struct kvs_key key = crowded_key(number);

    assert_ok(kvs_pool_audit(pool, NULL));
    return kvs_index_find(&pool->index, &key, 0);
}

TEST(an_impossible_count_is_refused_before_any_change)
{
    struct kvshm_leader *leader = open_pool(6);
    uint64_t before = cache_digest(leader);
    int32_t ids[6];

    assert_status(kvs_pool_take(&leader->cache.pool, (uint32_t)-2, ids), KVSHM_NO_ROOM);
    assert_status(kvs_pool_take(&leader->cache.pool, 7, ids), KVSHM_NO_ROOM);
    assert_int_equal(cache_digest(leader), before);
    assert_ok(kvs_pool_take(&leader->cache.pool, 6, ids));
    assert_memory_equal(ids, ((int32_t[]){1, 2, 3, 4, 5, 6}), sizeof(ids));
}

TEST(unkeyed_blocks_are_reused_first_and_a_prefix_last)
{
    struct kvs_pool *pool = pool_of(5);
    int32_t ids[5];

    assert_ok(kvs_pool_take(pool, 4, ids));
    give_key(pool, 1, 1);
    give_key(pool, 2, 2);
    assert_ok(kvs_pool_release(pool, ids, 4));
    assert_ok(kvs_pool_take(pool, 5, ids));
    assert_memory_equal(ids, ((int32_t[]){4, 3, 5, 2, 1}), sizeof(ids));
    assert_int_equal(pool->counters->evictions, 2);
    assert_int_equal(find(pool, 1), KVSHM_NULL_BLOCK);
}

TEST(two_holds_released_in_one_call_free_one_block)
{
    struct kvs_pool *pool = pool_of(8);
    const int32_t twice[] = {5, 5};
    int32_t ids[8];
    unsigned seen = 0;

    assert_ok(kvs_pool_take(pool, 5, ids));
    assert_ok(kvs_pool_release(pool, ids, 4));
    kvs_pool_hold(pool, twice, 1);
    assert_int_equal(kvs_pool_free_blocks(pool), 7);
    assert_ok(kvs_pool_release(pool, twice, 2));
    assert_int_equal(kvs_pool_free_blocks(pool), 8);
    assert_status(kvs_pool_release(pool, twice, 1), KVSHM_INVALID);
    assert_ok(kvs_pool_audit(pool, NULL));

    assert_ok(kvs_pool_take(pool, 8, ids));
    for (size_t i = 0; i < 8; i++)
        seen |= 1U << ids[i];
    assert_int_equal(seen, 0x1fe);
}

TEST(a_release_with_one_bad_id_releases_nothing)
{
    static const int32_t lists[][4] = {{1, 0, 2, 1}, {1, 2, 0, -1}, {1, 2, 0, 9}, {1, 2, 0, 3}};
    struct kvshm_leader *leader = open_pool(8);
    int32_t ids[2];

    assert_ok(kvs_pool_take(&leader->cache.pool, 2, ids));

    uint64_t before = cache_digest(leader);
    for (size_t i = 0; i < COUNT(lists); i++) {
        assert_status(kvs_pool_release(&leader->cache.pool, lists[i], 4), KVSHM_INVALID);
        assert_int_equal(cache_digest(leader), before);
    }
}

TEST(lookup_finds_the_earliest_surviving_copy)
{
    struct kvs_pool *pool = pool_of(4);
    int32_t ids[4];

    assert_ok(kvs_pool_take(pool, 4, ids));
    give_key(pool, 3, 7);
    give_key(pool, 4, 7);
    give_key(pool, 2, 7);
    give_key(pool, 1, 7);
    assert_int_equal(find(pool, 7), 3);
    kvs_pool_drop_keys(pool, 4, 0);
    assert_int_equal(find(pool, 7), 3);
    kvs_pool_drop_keys(pool, 3, 0);
    assert_int_equal(find(pool, 7), 2);
    kvs_pool_drop_keys(pool, 2, 0);
    assert_int_equal(find(pool, 7), 1);
    kvs_pool_drop_keys(pool, 1, 0);
    assert_int_equal(find(pool, 7), KVSHM_NULL_BLOCK);
}

TEST(colliding_keys_stay_findable_in_any_order_of_removal)
{
    struct kvs_pool *pool = pool_of(31);
    uint64_t random = 1;
    int32_t ids[31];

    assert_ok(kvs_pool_take(pool, 31, ids));
    for (int i = 0; i < 2000; i++) {
        uint8_t block = 1 + next_random(&random, 31);
        bool had_key = find(pool, block) == block;

        if (had_key)
            kvs_pool_drop_keys(pool, block, 0);
        else
            give_key(pool, block, block);
        assert_int_equal(find(pool, block), had_key ? KVSHM_NULL_BLOCK : block);
    }
}

TEST(reset_needs_an_idle_pool_and_keeps_the_order)
{
    struct kvshm_leader *leader = open_pool(4);
    kvshm_seq seq = new_seq(leader, 0, 32);

    admit(leader, seq);
    run_step(leader, NULL);
    assert_status(kvshm_leader_reset(leader), KVSHM_BUSY);
    assert_int_equal(probe(leader, 0, 33), 32);

    assert_ok(kvshm_seq_free(leader, seq));
    assert_ok(kvshm_leader_reset(leader));
    seq = new_seq(leader, 0, 64);
    assert_int_equal(admit(leader, seq), 0);
    assert_row(leader, seq, 0, 3, 4, 2, 1);
}

/* Blocks 1 and 2 are cached, 3 to 5 are in row 0, and 6 to 8 are empty. */
static const char *plant(struct kvs_cache *cache, int fault)
{
    struct kvs_block *blocks = cache->pool.blocks;

    switch (fault) {
    case 0:
        cache->pool.counters->in_state[KVS_BLOCK_EMPTY] += 2;
        return "the counter says 5";
    case 1:
        blocks[3].refs++;
        return "block 3 counts 2 holds";
    case 2:
        blocks[8].next = 6;
        return "free queue is broken";
    case 3:
        cache->tables[0].rows[0].length = 1000;
        return "row 0 of group 0 has 1000 blocks";
    case 4:
        kvs_table_row(&cache->tables[0], 1)[0] = 7;
        return "row 1 of group 0, of length 0, has 7";
    case 5:
        kvs_table_row(&cache->tables[0], 0)[1] = -1;
        return "has -1 in cell 1";
    case 6:
        blocks[1].key.bytes[7] ^= 0x55;
        return "block 1's key";
    case 7:
        kvs_index_remove(&cache->pool.index, 2);
        return "4 blocks have a key, but 3 are indexed";
    case 8:
        cache->pool.index.duplicates[1].next = 2;
        return "badly linked";
    case 9:
        kvs_pool_drop_keys(&cache->pool, 4, 0);
        return "block 4, cell 1 of group 0, has the wrong key";
    default:
        return NULL;
    }
}

TEST(the_audit_names_each_planted_fault)
{
    for (int fault = 0;; fault++) {
        struct kvshm_leader *leader = open_pool(8);

        cache_prompt(leader, 0, 32);
        admit(leader, new_seq(leader, 100, 40));

        const char *finding = plant(&leader->cache, fault);
        if (!finding)
            break;
        assert_status(kvshm_leader_audit(leader), KVSHM_CORRUPT);
        assert_error_has(finding);
        close_group(leader);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(an_impossible_count_is_refused_before_any_change),
        CASE(unkeyed_blocks_are_reused_first_and_a_prefix_last),
        CASE(two_holds_released_in_one_call_free_one_block),
        CASE(a_release_with_one_bad_id_releases_nothing),
        CASE(lookup_finds_the_earliest_surviving_copy),
        CASE(colliding_keys_stay_findable_in_any_order_of_removal),
        CASE(reset_needs_an_idle_pool_and_keeps_the_order),
        CASE(the_audit_names_each_planted_fault),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

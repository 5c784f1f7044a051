/* SPDX-License-Identifier: Apache-2.0 */
/* Adaptive eviction against LRU, on workloads whose best policy is known. */
#include "src/cache/eviction/history.h"
#include "src/cache/rebuild.h"
#include "src/leader/leader.h"
#include "tests/support/support.h"

enum {
    BLOCK = 16,
    N_BLOCKS = 256,
    SPACING = 1024 /* of the first tokens of different texts */
};

struct traffic {
    struct kvshm_leader *leader;
    uint64_t random;
    uint32_t n_texts;
};

static struct traffic open_traffic(const char *eviction, uint32_t n_blocks)
{
    return (struct traffic){
        OPEN(.n_blocks = n_blocks, .max_seq_tokens = SPACING, .eviction = eviction), 1,
        .n_texts = 1000};
}

static uint32_t serve(struct traffic *traffic, uint32_t text, uint32_t n_blocks)
{
    kvshm_seq seq = new_seq(traffic->leader, text * SPACING, n_blocks * BLOCK + 1);
    uint32_t hit = prefill(traffic->leader, seq);

    assert_ok(kvshm_seq_free(traffic->leader, seq));
    return hit / BLOCK;
}

/* Twelve documents would fit, but long prompts that never come back pass between their uses. */
static uint32_t documents_among_scans(struct traffic *traffic)
{
    uint32_t hits = serve(traffic, next_random(&traffic->random, 12), 16);

    return hits + serve(traffic, traffic->n_texts++, 60);
}

/* Each long prompt comes back once, and soon. Nothing is better than LRU here. */
static uint32_t quick_returns(struct traffic *traffic)
{
    uint32_t hits = serve(traffic, traffic->n_texts - 1, 60);

    return hits + serve(traffic, traffic->n_texts++, 60);
}

/* A quarter more than fits, over and over, on which LRU hits next to nothing. */
static uint32_t loop(struct traffic *traffic)
{
    return serve(traffic, traffic->n_texts++ % 20, 16);
}

static uint32_t hits_of(struct traffic *traffic, uint32_t (*round)(struct traffic *), int n_rounds)
{
    uint32_t hits = 0;

    while (n_rounds--)
        hits += round(traffic);
    assert_ok(kvshm_leader_audit(traffic->leader));
    return hits;
}

TEST(it_is_the_default_and_learns_to_keep_what_comes_back)
{
    struct traffic lru = open_traffic("lru", N_BLOCKS);
    struct traffic adaptive = open_traffic(NULL, N_BLOCKS);

    hits_of(&lru, documents_among_scans, 300);
    hits_of(&adaptive, documents_among_scans, 300);
    assert_in_range(hits_of(&lru, documents_among_scans, 200), 1, 200 * 16 * 35 / 100);
    assert_in_range(hits_of(&adaptive, documents_among_scans, 200), 200 * 16 * 90 / 100, 200 * 16);
}

TEST(it_keeps_a_part_of_a_loop_that_is_too_long)
{
    struct traffic lru = open_traffic("lru", N_BLOCKS);
    struct traffic adaptive = open_traffic("adaptive", N_BLOCKS);

    hits_of(&adaptive, loop, 1000);
    assert_int_equal(hits_of(&lru, loop, 200), 0);
    assert_in_range(hits_of(&adaptive, loop, 200), 200 * 16 / 2, 200 * 16);
}

/* A conversation is retained during a tool call, comes back once, and is then over. */
static uint32_t loop_beside_a_retained_prompt(struct traffic *traffic)
{
    uint32_t text = 10000 + traffic->n_texts;
    kvshm_seq seq = new_seq(traffic->leader, text * SPACING, 16 * BLOCK + 1);

    serve(traffic, text, 16);
    assert_ok(kvshm_seq_retain(traffic->leader, seq, NULL, NULL));
    assert_int_equal(serve(traffic, text, 16), 16);
    assert_ok(kvshm_seq_forget(traffic->leader, seq, 0, NULL));
    assert_ok(kvshm_seq_free(traffic->leader, seq));
    return loop(traffic);
}

TEST(hits_on_retained_blocks_do_not_count_as_lost_to_lru)
{
    struct traffic adaptive = open_traffic("adaptive", N_BLOCKS);

    hits_of(&adaptive, loop_beside_a_retained_prompt, 1000);
    assert_in_range(hits_of(&adaptive, loop_beside_a_retained_prompt, 200), 200 * 16 / 2, 200 * 16);
}

/* What it has learnt to give up first is now all that comes back. */
TEST(after_a_sudden_change_it_gets_back_to_lrus_hits)
{
    struct traffic lru = open_traffic("lru", N_BLOCKS);
    struct traffic adaptive = open_traffic("adaptive", N_BLOCKS);

    hits_of(&adaptive, documents_among_scans, 2000);
    hits_of(&lru, quick_returns, 50);
    hits_of(&adaptive, quick_returns, 50);
    assert_int_equal(hits_of(&lru, quick_returns, 200), 200 * 60);
    assert_int_equal(hits_of(&adaptive, quick_returns, 200), 200 * 60);
}

/* The larger pool samples its keys. Each leader seeds its index differently. */
TEST(the_same_calls_give_the_same_hits_and_cached_blocks_keep_their_prefixes)
{
    for (uint32_t n_blocks = N_BLOCKS; n_blocks <= 64 * N_BLOCKS; n_blocks *= 64) {
        struct traffic both[] = {open_traffic("adaptive", n_blocks),
                                 open_traffic("adaptive", n_blocks)};
        uint32_t n_texts = n_blocks / 8;
        uint64_t random = 1;
        uint32_t n_reachable = 0;

        for (int i = 0; i < 3000; i++) {
            uint32_t text = next_random(&random, 1 + next_random(&random, n_texts));
            uint32_t length = 1 + next_random(&random, 60);

            assert_int_equal(serve(&both[0], text, length), serve(&both[1], text, length));
        }
        for (uint32_t text = 0; text < n_texts; text++)
            n_reachable += probe(both[0].leader, text * SPACING, 60 * BLOCK + 1) / BLOCK;
        assert_true(kvshm_leader_stats(both[0].leader)->evictions > n_blocks);
        assert_in_range(n_reachable, n_blocks * 95 / 100, n_blocks);
    }
}

/* Derive all private state again from the shared memory, as a new leader does. */
static void restart(struct kvshm_leader *leader)
{
    struct kvs_pool *pool = &leader->cache.pool;

    kvs_pool_close(pool);
    memset(pool->lanes, 0, sizeof(pool->lanes));
    assert_ok(kvs_pool_open(pool));
    assert_ok(kvs_cache_rebuild(&leader->cache, leader->steps.timeline.committed));
    for (uint32_t g = 0; g < leader->cache.config.n_groups; g++)
        leader->cache.tables[g].n_dirty = 0;
}

static struct kvs_history history_of(const struct kvshm_leader *leader, struct kvs_forecast **then)
{
    struct kvs_arena arena = {.base = leader->cache.pool.learned};
    struct kvs_history history;

    kvs_history_carve(&history, &arena, leader->cache.pool.n_blocks);
    *then = kvs_arena_take(&arena, 1, sizeof(**then));
    return history;
}

/* A text is the likelier to come back, the more recently it was new. */
static uint32_t recent_texts(struct traffic *traffic)
{
    uint32_t back = next_random(&traffic->random, 1 + next_random(&traffic->random, 24));
    uint32_t hits = serve(traffic, traffic->n_texts++, 12);

    return hits + serve(traffic, traffic->n_texts - 1 - back, 12);
}

/* The forecast is made to say, again and again, that only the old ones will come back. */
TEST(a_forecast_that_stays_wrong_is_overruled_by_lru)
{
    struct traffic lru = open_traffic("lru", N_BLOCKS);
    struct traffic adaptive = open_traffic("adaptive", N_BLOCKS);
    struct kvs_forecast *forecast;
    uint32_t hits = 0;

    history_of(adaptive.leader, &forecast);
    for (int round = 0; round < 4000; round++) {
        kvs_forecast_reset(forecast);
        for (uint32_t age = 0; age < 8; age++)
            for (int i = 0; i < 40; i++)
                for (struct kvs_traits traits = {0}; ++traits.part < KVS_PARTS;)
                    kvs_forecast_learn(forecast, &traits, age, 1, (float)(age == 7));
        hits += recent_texts(&adaptive);
    }
    assert_in_range(hits, hits_of(&lru, recent_texts, 4000) * 97 / 100, UINT32_MAX);
}

TEST(its_clock_may_wrap_around)
{
    struct traffic traffic = open_traffic("adaptive", N_BLOCKS);

    *history_of(traffic.leader, &(struct kvs_forecast *){0}).now = UINT32_MAX - 1000;
    restart(traffic.leader);
    hits_of(&traffic, documents_among_scans, 300);
    assert_in_range(hits_of(&traffic, documents_among_scans, 600), 600 * 16 * 90 / 100, 600 * 16);
}

/* Some sequences outlive the history's ring, and a crash may have left anything in its memory. */
TEST(no_block_is_lost_or_handed_out_twice_whatever_it_has_learned)
{
    const struct kvshm_pool_opts pool = {.n_blocks = 64,
                                         .block_tokens = 4,
                                         .max_seq_tokens = 32,
                                         GROUPS(GROUP("full"), GROUP("window", .span_tokens = 6))};
    struct kvshm_leader *leader = open_alone(pool);
    uint64_t n_words = kvs_eviction_adaptive.learned_bytes(pool.n_blocks) / sizeof(uint32_t);
    kvshm_seq seqs[4] = {0};
    uint64_t random = 1;

    for (int i = 1; i < 30000; i++) {
        kvshm_seq *seq = &seqs[i % 2500 ? next_random(&random, 3) : 3];

        if (*seq)
            assert_ok(kvshm_seq_free(leader, *seq));
        *seq = new_seq(leader, 100 * next_random(&random, 24), 1 + next_random(&random, 30));
        prefill(leader, *seq);
        if (i % 5000)
            continue;
        for (seq = seqs; seq < seqs + COUNT(seqs); *seq++ = 0)
            assert_ok(kvshm_seq_free(leader, *seq));
        for (uint64_t word = 0; word < n_words; word++)
            if (next_random(&random, 8) == 0)
                ((uint32_t *)leader->cache.pool.learned)[word] =
                    ~next_random(&random, UINT32_MAX) >> i % 3 * 8;
        restart(leader);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(it_is_the_default_and_learns_to_keep_what_comes_back),
        CASE(it_keeps_a_part_of_a_loop_that_is_too_long),
        CASE(hits_on_retained_blocks_do_not_count_as_lost_to_lru),
        CASE(after_a_sudden_change_it_gets_back_to_lrus_hits),
        CASE(the_same_calls_give_the_same_hits_and_cached_blocks_keep_their_prefixes),
        CASE(a_forecast_that_stays_wrong_is_overruled_by_lru),
        CASE(its_clock_may_wrap_around),
        CASE(no_block_is_lost_or_handed_out_twice_whatever_it_has_learned),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

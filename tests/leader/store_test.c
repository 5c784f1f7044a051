/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A worker group on a store, private or shared. The ranks live in the test's process, and each page
 * holds a number that follows from the model, the rank, the cache group and the prefix. Every step
 * checks the pages that its entries resume from.
 */
#include <poll.h>
#include <signal.h>
#include <sys/shm.h>

#include "src/leader/leader.h"
#include "tests/store/stores.h"

enum {
    MAX_RANKS = 2,
    MAX_BLOCKS = 400,
    PAGE_WORDS = 4
};

struct group {
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_leader_opts opts;
    struct kvshm_pool_opts pool;
    struct kvshm_worker *ranks[MAX_RANKS];
    uint64_t pages[MAX_RANKS][MAX_BLOCKS][PAGE_WORDS];
    uint32_t weights;
    bool is_replicated;
    uint32_t n_open;
    uint32_t last_hit; /* of the last request that has finished */
    kvshm_seq last_seq;
    uint32_t most_active; /* blocks */
};

static struct group groups[3];
static uint32_t n_groups;

static void attach_rank(struct group *group, uint32_t r)
{
    const struct kvshm_buffer buffer = {group->pages[r], sizeof(group->pages[r][0])};

    memset(group->pages[r], 0, sizeof(group->pages[r]));
    group->ranks[r] = attach(group->leader, (int)r, "host");
    kvshm_worker_wait_pool(group->ranks[r], 0, NULL);
    kvshm_leader_wait_ranks(group->leader, 0);
    assert_ok(kvshm_worker_wait_pool(group->ranks[r], 0, NULL));
    assert_ok(kvshm_worker_register(group->ranks[r], &buffer, 1));
}

static struct group *open_engine(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    struct group *group = &groups[n_groups++ % COUNT(groups)];

    opts.n_ranks = opts.n_ranks ? opts.n_ranks : MAX_RANKS;
    opts.model_id = opts.model_id || !pool.store ? opts.model_id : "model";
    pool.kv_format = pool.kv_format ? pool.kv_format : "u64";
    pool.n_blocks = pool.n_blocks ? pool.n_blocks : 71;
    pool.max_seq_tokens = 1100;
    pool.max_step_tokens = 256;
    pool.store_timeout_ms = pool.store_timeout_ms ? pool.store_timeout_ms : PATIENCE_MS;
    *group = (struct group){.leader = open_group(opts, pool), .opts = opts, .pool = pool};
    group->is_replicated = pool.n_groups && (pool.groups[0].flags & KVSHM_GROUP_REPLICATED);
    for (uint32_t r = 0; r < opts.n_ranks; r++)
        attach_rank(group, r);
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    return group;
}

#define PRIVATE(...)                                                                               \
    open_engine((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){__VA_ARGS__})
#define SHARED(...)                                                                                \
    open_engine((struct kvshm_leader_opts){0},                                                     \
                (struct kvshm_pool_opts){.store = test_name(), __VA_ARGS__})
#define STATS(group) kvshm_leader_stats((group)->leader)
#define USE(group)   (&(group)->leader->segment.header->store)
#define HYBRID       GROUPS(GROUP("full"), GROUP("mamba", .block_tokens = 512))

static void close_sched(struct group *group)
{
    kvshm_sched_close(group->sched);
    group->sched = NULL;
}

static void close_engine(struct group *group)
{
    close_sched(group);
    for (uint32_t r = 0; r < group->opts.n_ranks; r++)
        detach(group->ranks[r]);
    close_group(group->leader);
}

static int tear_down(void **state)
{
    for (size_t i = 0; i < COUNT(groups); i++)
        close_sched(&groups[i]);
    return tear_down_stores(state);
}

#define GROUP_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down)

static uint64_t content(const struct group *group, uint32_t r, uint32_t g, uint32_t first_token,
                        uint32_t n_tokens)
{
    return (uint64_t)group->weights << 56 | (uint64_t)(group->is_replicated ? 0 : r) << 52 |
           (uint64_t)g << 48 | (uint64_t)first_token << 16 | n_tokens;
}

static void run_entry(struct group *group, uint32_t r, const struct kvshm_entry *entry,
                      uint32_t first_token)
{
    const struct kvshm_view *view;
    uint32_t start = entry->computed_tokens;
    uint32_t end = start + entry->n_tokens;

    for (uint32_t g = 0; entry->n_tokens && !kvshm_worker_view(group->ranks[r], g, &view); g++) {
        const int32_t *row = view->table + (size_t)entry->row * view->row_width;
        uint32_t span = group->pool.n_groups ? group->pool.groups[g].span_tokens : 0;
        uint32_t size = view->block_tokens;

        if (view->content == KVSHM_CONTENT_STATE) {
            if (start)
                assert_int_equal(group->pages[r][row[(start - 1) / size]][0],
                                 content(group, r, g, first_token, start));
            group->pages[r][row[(end - 1) / size]][0] = content(group, r, g, first_token, end);
            continue;
        }
        uint32_t first = !span                                ? 0
                         : *group->pool.groups[g].kind == 'c' ? start - start % span
                                                              : kvs_excess(start + 1, span);
        for (uint32_t cell = first / size; cell * size < end; cell++) {
            if (cell * size < start)
                assert_int_equal(group->pages[r][row[cell]][0],
                                 content(group, r, g, first_token, cell));
            group->pages[r][row[cell]][0] = content(group, r, g, first_token, cell);
        }
    }
}

static void run_on_ranks(struct group *group, const struct kvshm_batch *batch)
{
    for (uint32_t r = 0; r < group->opts.n_ranks; r++) {
        const struct kvshm_step *step;

        assert_ok(kvshm_worker_next(group->ranks[r], 0, &step));
        assert_int_equal(step->n_transfers, 0);
        assert_ok(kvshm_worker_upload(group->ranks[r], NULL));
        for (const struct kvshm_copy *c = step->copies; c < step->copies + step->n_copies; c++)
            memcpy(group->pages[r][c->to], group->pages[r][c->from], sizeof(group->pages[r][0]));
        for (uint32_t i = 0; i < step->n_entries; i++)
            run_entry(group, r, &step->entries[i],
                      info_of(group->leader, batch->seqs[i])->tokens[0]);
        assert_ok(kvshm_worker_done(group->ranks[r], NULL, 0, 0));
    }
}

/* Run a step if there is one to run. */
static bool try_step(struct group *group)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(group->leader);
    const struct kvshm_output *outputs;
    uint32_t tokens[16] = {0};
    uint32_t n;
    enum kvshm_status status = kvshm_sched_plan(group->sched);

    if (status == KVSHM_WAIT)
        return false;
    assert_ok(status);
    group->most_active = kvs_max(group->most_active, STATS(group)->active_blocks);
    assert_ok(kvshm_step_publish(group->leader, NULL, 0));
    run_on_ranks(group, batch);
    assert_ok(kvshm_sched_commit(group->sched, tokens, batch->n_samples, &outputs, &n));
    for (const struct kvshm_output *output = outputs; output < outputs + n; output++) {
        group->n_open -= output->finish != KVSHM_FINISH_NONE;
        group->last_hit = output->hit_tokens;
    }
    assert_ok(kvshm_leader_audit(group->leader));
    return true;
}

static void run_until_idle(struct group *group)
{
    for (;;) {
        if (try_step(group))
            continue;
        if (!STATS(group)->open_transfers)
            break;
        assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    }
    assert_int_equal(group->n_open, 0);
}

static void submit(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t flags)
{
    uint32_t tokens[1100];
    const struct kvshm_request_opts opts = {sizeof(opts),         flags,
                                            .request_id = first,  .tokens = tokens,
                                            .n_tokens = n_tokens, .output_tokens = 1};

    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = first + i;
    assert_ok(kvshm_sched_submit(group->sched, &opts, &group->last_seq));
    group->n_open++;
}

/* Serve a prompt, and return its hit. */
static uint32_t ask(struct group *group, uint32_t first, uint32_t n_tokens)
{
    submit(group, first, n_tokens, 0);
    run_until_idle(group);
    return group->last_hit;
}

/* Serve a prompt as a prefill group does. Returns how much of it is then in that tier. */
static uint32_t hand_over(struct group *group, uint32_t first, uint32_t n_tokens,
                          enum kvshm_tier tier)
{
    enum kvshm_status status;
    uint32_t n_stored;

    submit(group, first, n_tokens, KVSHM_REQUEST_HOLD);
    while (group->n_open)
        if (!try_step(group))
            assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    assert_ok(kvshm_seq_finish(group->leader, group->last_seq));
    while ((status = kvshm_seq_wait_stored(group->leader, group->last_seq, tier, PATIENCE_MS,
                                           &n_stored)) == KVSHM_WAIT)
        assert_true(try_step(group));
    assert_ok(status);
    assert_ok(kvshm_seq_free(group->leader, group->last_seq));
    return n_stored;
}

static uint32_t look_up(struct group *group, uint32_t first, uint32_t n_tokens,
                        enum kvshm_tier tier)
{
    uint32_t tokens[1100];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_tokens};
    uint32_t hit;
    kvshm_seq seq;

    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = first + i;
    assert_ok(kvshm_seq_create(group->leader, &opts, &seq));
    assert_ok(kvshm_seq_lookup_tier(group->leader, seq, tier, &hit));
    assert_ok(kvshm_seq_free(group->leader, seq));
    return hit;
}

/* Fill the pool with another prompt. */
static void flush_pool(struct group *group)
{
    static uint32_t first = 1000000;

    for (uint32_t n_blocks = 0; n_blocks < group->pool.n_blocks; n_blocks += 64)
        ask(group, first += 2000, 1025);
}

static pid_t serve_memory(void)
{
    return serve(SERVER(.memory_bytes = 8 * MIB));
}

static pid_t serve_disk(void)
{
    return serve(SERVER(.memory_bytes = 8 * MIB, .disk_dir = test_folder(), .disk_bytes = 8 * MIB));
}

/* ---- A private store ---- */

TEST(four_requests_on_one_offloaded_prefix_share_one_load)
{
    struct group *group = PRIVATE(.n_blocks = 300, .host_blocks = 1000);

    ask(group, 0, 1025);
    flush_pool(group);
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_MEMORY), 1024);
    group->most_active = 0;
    for (int i = 0; i < 4; i++)
        submit(group, 0, 1025, 0);
    run_until_idle(group);
    assert_int_equal(STATS(group)->loaded_tokens, 1024);
    assert_int_equal(group->most_active, 68);
    assert_int_equal(group->last_hit, 1024);
}

TEST(a_prefix_that_came_in_chunks_is_evicted_from_its_end)
{
    struct group *group = PRIVATE(.n_blocks = 70, .host_blocks = 120, .eviction = "lru");

    ask(group, 0, 1025);
    ask(group, 5000, 1025);
    assert_int_equal(ask(group, 0, 1025), (120 - 64) * 16);
}

TEST(a_state_inside_a_block_is_hit_from_the_store_as_from_the_pool)
{
    struct group *group = PRIVATE(.host_blocks = 500, .eviction = "lru", HYBRID);

    ask(group, 0, 500);
    assert_int_equal(ask(group, 0, 500), 496);
    assert_int_equal(STATS(group)->loaded_tokens, 0);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 500), 496);
    assert_int_equal(STATS(group)->loaded_tokens, 496);
}

static void replace_rank(struct group *group, uint32_t r)
{
    detach(group->ranks[r]);
    assert_status(kvshm_leader_wait_ranks(group->leader, 0), KVSHM_TIMED_OUT);
    for (uint32_t other = 0; other < MAX_RANKS; other++)
        if (other != r)
            kvshm_worker_next(group->ranks[other], 0, &(const struct kvshm_step *){0});
    attach_rank(group, r);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
}

TEST(host_blocks_outlive_each_rank)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .model_id = "model"},
                    (struct kvshm_pool_opts){.host_blocks = 200});

    ask(group, 0, 1025);
    for (uint32_t r = 0; r < MAX_RANKS; r++) {
        replace_rank(group, r);
        assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
        assert_int_equal(ask(group, 0, 1025), 1024);
    }
}

TEST(host_blocks_of_unnamed_weights_end_with_the_last_rank_that_had_those)
{
    for (uint32_t has_epoch = 0; has_epoch < 2; has_epoch++) {
        struct group *group =
            open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS,
                                                   .model_id = has_epoch ? "model" : NULL},
                        (struct kvshm_pool_opts){.host_blocks = 200});

        assert_ok(kvshm_leader_set_epoch(group->leader, has_epoch));
        for (; group->weights < 2; group->weights++) {
            assert_int_equal(ask(group, 0, 1025), 0);
            for (int i = 0; i < 2; i++) {
                replace_rank(group, 0);
                assert_int_equal(ask(group, 0, 1025), 1024);
            }
            replace_rank(group, 1);
        }
        close_engine(group);
    }
}

TEST(host_blocks_outlive_the_leader)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .name = test_name()},
                    (struct kvshm_pool_opts){.host_blocks = 500, .eviction = "lru"});

    ask(group, 0, 1025);
    flush_pool(group);
    close_sched(group);
    hand_over_group(group->leader);
    group->leader = open_group(group->opts, group->pool);
    for (uint32_t r = 0; r < MAX_RANKS; r++)
        kvshm_worker_next(group->ranks[r], 0, &(const struct kvshm_step *){0});
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
    assert_int_equal(ask(group, 0, 1025), 1024);
}

TEST(host_blocks_that_are_lost_with_a_rank_and_its_leader_are_not_hit)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .name = test_name()},
                    (struct kvshm_pool_opts){.host_blocks = 500});

    ask(group, 0, 1025);
    close_sched(group);
    hand_over_group(group->leader);
    detach(group->ranks[1]);
    group->leader = open_group(group->opts, group->pool);
    kvshm_worker_next(group->ranks[0], 0, &(const struct kvshm_step *){0});
    attach_rank(group, 1);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    assert_int_equal(ask(group, 0, 1025), 0);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 1025), 1024);
}

TEST(host_blocks_go_on_after_loads_have_filled_the_ring_of_commands)
{
    struct group *group = PRIVATE(.host_blocks = 500, .eviction = "lru");

    ask(group, 0, 1025);
    flush_pool(group);
    submit(group, 0, 1025, 0);
    while (!group->leader->store.backlog.n_waiting) {
        assert_ok(kvshm_seq_admit(group->leader, group->last_seq, 1, NULL, NULL));
        assert_ok(kvshm_plan_cancel(group->leader));
    }
    run_until_idle(group);
    assert_int_equal(group->last_hit, 1024);
}

TEST(a_block_is_not_saved_while_a_drafter_has_yet_to_write_its_end_again)
{
    struct group *group = PRIVATE(.host_blocks = 500, .peek_tokens = 3);
    const struct kvshm_batch *batch = kvshm_plan_batch(group->leader);

    submit(group, 0, 100, 0);
    assert_ok(kvshm_seq_admit(group->leader, group->last_seq, 32, NULL, NULL));
    assert_ok(kvshm_step_publish(group->leader, NULL, 0));
    run_on_ranks(group, batch);
    assert_ok(kvshm_seq_extend(group->leader, group->last_seq, 8, NULL));
    assert_ok(kvshm_step_commit(group->leader, NULL, 0));
    for (int i = 0; i < 2; i++) { /* the first block goes with this step, and the second after it */
        batch = kvshm_plan_batch(group->leader);
        assert_ok(kvshm_step_publish(group->leader, NULL, 0));
        assert_int_equal(batch->n_moves, 1);
        run_on_ranks(group, batch);
        assert_ok(kvshm_step_commit(group->leader, NULL, 0));
    }
}

TEST(host_blocks_take_no_room_in_dev_shm_and_end_with_their_group)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 71, .max_seq_tokens = 1100,
                                   .host_blocks = 1};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .pool = &pool};
    uint64_t bytes[2];

    assert_ok(kvshm_leader_shm_bytes(&opts, &bytes[0]));
    pool.host_blocks = 1 << 24;
    assert_ok(kvshm_leader_shm_bytes(&opts, &bytes[1]));
    assert_int_equal(bytes[0], bytes[1]);

    struct group *group = PRIVATE(.host_blocks = 1 << 24);
    ask(group, 0, 100);

    const uint64_t ids[] = {USE(group)->index.id, group->leader->store.arenas[1].id.id};
    for (size_t i = 0; i < COUNT(ids); i++)
        assert_int_equal(shmctl((int)ids[i], IPC_STAT, &(struct shmid_ds){0}), 0);
    close_sched(group);
    close_all(NULL);
    for (size_t i = 0; i < COUNT(ids); i++)
        assert_int_equal(shmctl((int)ids[i], IPC_STAT, &(struct shmid_ds){0}), -1);
}

TEST(a_reset_or_an_epoch_leaves_nothing_to_hit_in_host_blocks_which_go_on_working)
{
    struct group *group = PRIVATE(.host_blocks = 1000, .eviction = "lru");

    ask(group, 0, 1025);
    for (group->weights = 1; group->weights <= 2; group->weights++) {
        assert_ok(group->weights == 1 ? kvshm_leader_reset(group->leader)
                                      : kvshm_leader_set_epoch(group->leader, 1));
        assert_int_equal(ask(group, 0, 1025), 0);
        flush_pool(group);
        assert_int_equal(ask(group, 0, 1025), 1024);
    }
}

/* ---- A shared store ---- */

TEST(a_decode_group_computes_only_the_last_block_in_every_kind)
{
    const struct kvshm_pool_opts pools[] = {
        {.n_groups = 0},
        {GROUPS(GROUP("full"), GROUP("window", .span_tokens = 100))},
        {GROUPS(GROUP("full"), GROUP("chunked", .span_tokens = 128))},
        {HYBRID},
        {GROUPS(GROUP("full", .block_tokens = 512), GROUP("mamba", .block_tokens = 512)),
         .hash_tokens = 16},
    };

    serve_memory();
    for (size_t i = 0; i < COUNT(pools); i++) {
        struct kvshm_pool_opts pool = pools[i];

        pool.store = test_name();
        pool.n_blocks = 200;

        struct group *prefill = open_engine((struct kvshm_leader_opts){0}, pool);
        struct group *decode = open_engine((struct kvshm_leader_opts){0}, pool);
        assert_int_equal(hand_over(prefill, 0, 1000, KVSHM_TIER_MEMORY), 992);
        assert_int_equal(ask(decode, 0, 1000), 992);
        assert_int_equal(STATS(decode)->loaded_tokens, 992);
        close_engine(prefill);
        close_engine(decode);
    }
}

TEST(another_model_format_layout_or_number_of_ranks_hits_nothing)
{
    const struct {
        struct kvshm_leader_opts opts;
        struct kvshm_pool_opts pool;
        uint32_t hit;
    } others[] = {
        {.opts = {.model_id = "other"}},
        {.opts = {.n_ranks = 1}},
        {.pool = {.kv_format = "i64"}},
        {.pool = {GROUPS(GROUP("full", .kernel_block_tokens = 8))}},
        {.pool = {GROUPS(GROUP("window", .span_tokens = 2000))}},
        {.pool = {GROUPS(GROUP("full", .flags = KVSHM_GROUP_REPLICATED))}},
        {.pool = {.n_blocks = 99, .max_seqs = 3, .eviction = "lru"}, .hit = 96},
    };

    serve_memory();

    struct group *group = SHARED();
    assert_int_equal(hand_over(group, 0, 100, KVSHM_TIER_MEMORY), 96);
    close_engine(group);
    for (size_t i = 0; i < COUNT(others); i++) {
        struct kvshm_pool_opts pool = others[i].pool;

        pool.store = test_name();

        struct group *other = open_engine(others[i].opts, pool);
        assert_int_equal(look_up(other, 0, 100, KVSHM_TIER_DISK), others[i].hit);
        close_engine(other);
    }
}

TEST(a_pool_that_cannot_name_its_kv_is_refused)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 9, .max_seq_tokens = 64,
                                   .store = test_name(), .kv_format = "u64"};
    struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .name = test_name(),
                                     .pool = &pool};
    struct kvshm_leader *leader;

    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("a shared store needs a model_id");
    assert_false(object_exists(test_name(), ""));
    opts.model_id = "model";
    pool.kv_format = NULL;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("a shared store needs a kv_format");
    pool.host_blocks = 8;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("either a shared store or host_blocks");
}

TEST(after_a_bare_epoch_or_a_reset_a_group_shares_nothing_until_it_names_its_weights)
{
    serve_memory();

    struct group *group = SHARED();
    hand_over(group, 0, 100, KVSHM_TIER_MEMORY);
    group->weights = 1;
    assert_ok(kvshm_leader_reset(group->leader));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 0);
    assert_int_equal(group->last_hit, 0);
    check_text(STATS(group)->store_trouble, "may have changed at a reset", __FILE__, __LINE__);

    group->weights = 2;
    assert_ok(kvshm_leader_set_epoch(group->leader, 7));
    assert_ok(kvshm_leader_set_model(group->leader, "model"));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 0);
    assert_int_equal(report_of(test_name())->memory.writes, 6);

    assert_ok(kvshm_leader_set_model(group->leader, "tuned"));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 192);
    assert_string_equal(STATS(group)->store_trouble, "");

    struct group *fresh = open_engine((struct kvshm_leader_opts){.model_id = "tuned"}, group->pool);
    fresh->weights = 2;
    assert_int_equal(ask(fresh, 0, 200), 192);
}

TEST(replicated_kv_is_kept_once)
{
    serve_memory();

    struct group *group = SHARED(GROUPS(GROUP("full", .flags = KVSHM_GROUP_REPLICATED)));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 192);
    assert_int_equal(group->leader->store.channel.store.memory.records[1].name.bytes,
                     sizeof(group->pages[0][0]));
    assert_int_equal(ask(open_engine(group->opts, group->pool), 0, 200), 192);
}

TEST(a_store_is_picked_up_when_it_comes_and_after_it_was_replaced)
{
    struct group *group = SHARED();
    uint32_t first = 0;

    assert_int_equal(hand_over(group, first, 100, KVSHM_TIER_MEMORY), 0);
    check_text(STATS(group)->store_trouble, "does not exist", __FILE__, __LINE__);
    for (int round = 0; round < 2; round++) {
        pid_t server = serve_memory();

        assert_eventually(hand_over(group, first += 1000, 100, KVSHM_TIER_MEMORY) == 96);
        assert_true(report_of(test_name())->memory.objects >= 6);
        kill_child(server);
        assert_ok(kvshm_store_remove(test_name()));
    }
}

TEST(a_stopped_server_costs_saves_but_neither_hits_nor_blocks)
{
    pid_t server = serve_memory();
    struct group *group = SHARED(.eviction = "lru");

    hand_over(group, 0, 1025, KVSHM_TIER_MEMORY);
    stop_child(server);
    flush_pool(group);
    assert_true(USE(group)->dropped_saves >= 128);
    assert_int_equal(ask(group, 0, 1025), 1024);
    assert_int_equal(free_blocks(group->leader), 70);
    check_text(STATS(group)->store_trouble, "server is not running", __FILE__, __LINE__);

    kill(server, SIGCONT);
    for (uint32_t first = 5000; hand_over(group, first, 100, KVSHM_TIER_MEMORY) != 96;)
        first += 1000;
    assert_int_equal(report_of(test_name())->reserved_objects, 0);
}

TEST(a_wait_for_the_store_ends_in_transfer_wait_even_if_a_lookup_finds_the_server_gone)
{
    pid_t server = serve_memory();
    struct group *group = SHARED();

    hand_over(group, 0, 100, KVSHM_TIER_MEMORY);
    stop_child(server);

    _Atomic uint64_t *heartbeat_ns = &group->leader->store.channel.store.header->heartbeat_ns;
    atomic_store(heartbeat_ns, INT64_MAX);
    submit(group, 5000, 1025, 0);
    submit(group, 9000, 1025, 0);
    while (try_step(group))
        continue;
    assert_int_equal(group->n_open, 1); /* it needs the blocks that wait to be saved */
    atomic_store(heartbeat_ns, 0);
    assert_int_equal(look_up(group, 0, 100, KVSHM_TIER_MEMORY), 96);
    assert_true(STATS(group)->open_transfers);
    assert_ok(kvshm_transfer_wait(group->leader, 0));
    run_until_idle(group);
}

static struct group *restart_from_disk(struct kvshm_pool_opts pool, pid_t *server)
{
    pool.store = test_name();
    *server = serve_disk();
    assert_int_equal(
        hand_over(open_engine((struct kvshm_leader_opts){0}, pool), 0, 1000, KVSHM_TIER_DISK), 992);
    kill_child(*server);
    assert_ok(kvshm_store_remove(test_name()));
    *server = serve_disk();
    return open_engine((struct kvshm_leader_opts){0}, pool);
}

TEST(the_disk_is_read_ahead_while_a_request_queues_and_defers_only_that_request)
{
    pid_t server;
    struct group *group =
        restart_from_disk((struct kvshm_pool_opts){.n_blocks = 200, HYBRID}, &server);

    submit(group, 0, 1000, 0);
    assert_eventually(report_of(test_name())->disk.reads == 62 + 1);
    submit(group, 5000, 10, 0);
    assert_true(try_step(group));
    run_until_idle(group);
    assert_int_equal(group->last_hit, 992);
    assert_int_equal(USE(group)->fetches, 1);
    assert_int_equal(report_of(test_name())->disk.reads, 62 + 1);
}

TEST(a_fetch_that_is_late_is_given_up_and_its_tokens_are_computed)
{
    pid_t server;
    struct group *group =
        restart_from_disk((struct kvshm_pool_opts){.store_timeout_ms = 20}, &server);

    stop_child(server);
    atomic_store(&group->leader->store.channel.store.header->heartbeat_ns, INT64_MAX);
    submit(group, 0, 1000, 0);
    submit(group, 5000, 10, 0);
    assert_true(try_step(group));
    assert_int_equal(group->n_open, 1);
    while (group->n_open)
        if (!try_step(group))
            assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    assert_int_equal(group->last_hit, 0);
    assert_int_equal(USE(group)->late_fetches, 1);
}

TEST(an_event_loop_learns_that_a_fetch_is_over)
{
    pid_t server;
    struct group *group = restart_from_disk((struct kvshm_pool_opts){0}, &server);
    struct pollfd readable = {.events = POLLIN};
    uint64_t n_steps = STATS(group)->published;

    assert_ok(kvshm_leader_fd(group->leader, &readable.fd));
    submit(group, 0, 1000, 0);
    while (group->n_open) {
        if (try_step(group))
            continue;
        assert_int_equal(poll(&readable, 1, PATIENCE_MS), 1);
        assert_ok(kvshm_leader_poll(group->leader));
    }
    assert_int_equal(group->last_hit, 992);
    assert_true(STATS(group)->published <= n_steps + 3); /* it has not spun on empty steps */
}

TEST(a_load_whose_objects_are_evicted_under_it_comes_short)
{
    serve(SERVER(.memory_bytes = MIB));

    struct group *group = SHARED();
    struct group *reader = SHARED();
    const struct kvshm_batch *batch = kvshm_plan_batch(reader->leader);
    const struct kvshm_output *outputs;
    uint32_t n;

    hand_over(group, 0, 1025, KVSHM_TIER_MEMORY);
    submit(reader, 0, 1025, 0);
    assert_ok(kvshm_sched_plan(reader->sched));
    assert_int_equal(batch->entries[0].computed_tokens, 1024);
    assert_ok(kvshm_step_publish(reader->leader, NULL, 0));
    assert_eventually(kvs_channel_has_answer(&reader->leader->store.channel)); /* to its touches */
    for (uint32_t i = 1; i <= 7; i++) /* 224 objects, so 32 of the first 64 must go */
        hand_over(group, 5000 * i, 513, KVSHM_TIER_MEMORY);
    run_on_ranks(reader, batch);
    assert_ok(kvshm_sched_commit(reader->sched, &(uint32_t){0}, 1, &outputs, &n));
    run_until_idle(reader);
    assert_int_equal(reader->last_hit, 512);
}

TEST(what_a_closed_leader_had_reserved_stays_its_ranks_until_they_are_gone)
{
    serve_memory();

    struct group *group = SHARED();
    submit(group, 0, 100, 0);
    while (group->n_open)
        try_step(group);
    while (!kvshm_plan_batch(group->leader)->n_transfers)
        assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    close_sched(group);
    close_group(group->leader);
    assert_int_equal(report_of(test_name())->n_clients, 1);
    assert_int_equal(report_of(test_name())->reserved_objects, 6);
    for (uint32_t r = 0; r < MAX_RANKS; r++)
        detach(group->ranks[r]);
    assert_eventually(report_of(test_name())->reserved_objects == 0);
    assert_int_equal(report_of(test_name())->memory.objects, 0);
}

TEST(a_rank_that_is_replaced_saves_nothing_that_its_predecessor_computed)
{
    serve_memory();

    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS},
                    (struct kvshm_pool_opts){.store = test_name(), .kv_format = "u64"});
    submit(group, 0, 100, 0);
    while (group->n_open)
        try_step(group);
    assert_true(STATS(group)->open_transfers);
    replace_rank(group, 1);
    assert_int_equal(hand_over(group, 5000, 100, KVSHM_TIER_MEMORY), 96);
    assert_int_equal(ask(group, 0, 100), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GROUP_CASE(four_requests_on_one_offloaded_prefix_share_one_load),
        GROUP_CASE(a_prefix_that_came_in_chunks_is_evicted_from_its_end),
        GROUP_CASE(a_state_inside_a_block_is_hit_from_the_store_as_from_the_pool),
        GROUP_CASE(host_blocks_outlive_each_rank),
        GROUP_CASE(host_blocks_of_unnamed_weights_end_with_the_last_rank_that_had_those),
        GROUP_CASE(host_blocks_outlive_the_leader),
        GROUP_CASE(host_blocks_that_are_lost_with_a_rank_and_its_leader_are_not_hit),
        GROUP_CASE(host_blocks_go_on_after_loads_have_filled_the_ring_of_commands),
        GROUP_CASE(a_block_is_not_saved_while_a_drafter_has_yet_to_write_its_end_again),
        GROUP_CASE(host_blocks_take_no_room_in_dev_shm_and_end_with_their_group),
        GROUP_CASE(a_reset_or_an_epoch_leaves_nothing_to_hit_in_host_blocks_which_go_on_working),
        GROUP_CASE(a_decode_group_computes_only_the_last_block_in_every_kind),
        GROUP_CASE(another_model_format_layout_or_number_of_ranks_hits_nothing),
        GROUP_CASE(a_pool_that_cannot_name_its_kv_is_refused),
        GROUP_CASE(after_a_bare_epoch_or_a_reset_a_group_shares_nothing_until_it_names_its_weights),
        GROUP_CASE(replicated_kv_is_kept_once),
        GROUP_CASE(a_store_is_picked_up_when_it_comes_and_after_it_was_replaced),
        GROUP_CASE(a_stopped_server_costs_saves_but_neither_hits_nor_blocks),
        GROUP_CASE(
            a_wait_for_the_store_ends_in_transfer_wait_even_if_a_lookup_finds_the_server_gone),
        GROUP_CASE(the_disk_is_read_ahead_while_a_request_queues_and_defers_only_that_request),
        GROUP_CASE(a_fetch_that_is_late_is_given_up_and_its_tokens_are_computed),
        GROUP_CASE(an_event_loop_learns_that_a_fetch_is_over),
        GROUP_CASE(a_load_whose_objects_are_evicted_under_it_comes_short),
        GROUP_CASE(what_a_closed_leader_had_reserved_stays_its_ranks_until_they_are_gone),
        GROUP_CASE(a_rank_that_is_replaced_saves_nothing_that_its_predecessor_computed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A leader is killed before each single store to its segment, one run for each: through the calls
 * that allocate, evict, publish and commit, and through an adoption. The segment is write-protected
 * and each store is stepped over, so these are the boundaries that the compiler really made.
 *
 * After each death a new leader adopts the group. It must pass its audit and have every key that
 * was committed, and the rank's device must find the right KV behind every hit.
 *
 * $KVSHM_TEST_STRIDE=1 tries every store; by default it is every seventh.
 */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "src/cache/config/options.h"
#include "src/leader/leader.h"
#include "tests/leader/device.h"
#include "tests/support/traps.h"

enum {
    DEFAULT_STRIDE = 7,
    N_TEXTS = 6,
    N_WARM_REQUESTS = 4,
    SURVIVED = 42
};

static const struct kvshm_group_opts full[] = {GROUP("full", .block_tokens = 4)};
static const struct kvshm_group_opts hybrid[] = {GROUP("full", .block_tokens = 8),
                                                 GROUP("mamba", .block_tokens = 8)};
static const struct kvshm_group_opts windowed[] = {
    GROUP("full", .block_tokens = 4), GROUP("window", .span_tokens = 6, .block_tokens = 4)};

static struct kvshm_pool_opts pool;
static struct device device;
static long stores_left;
static struct kvs_mapping guarded[2];

/* With -Wl,--wrap: an adoption maps the segment and writes to it within one call. */
static bool guards_next_pool;
enum kvshm_status __real_kvs_segment_adopt_pool(struct kvs_segment *segment,
                                                const struct kvs_shape *shape,
                                                uint64_t cache_bytes);

static void guard(const struct kvs_segment *segment)
{
    guarded[0] = segment->control;
    guarded[1] = segment->pool;
    die_after_stores(stores_left, guarded, COUNT(guarded));
}

enum kvshm_status __wrap_kvs_segment_adopt_pool(struct kvs_segment *segment,
                                                const struct kvs_shape *shape, uint64_t cache_bytes)
{
    enum kvshm_status status = __real_kvs_segment_adopt_pool(segment, shape, cache_bytes);

    if (guards_next_pool)
        guard(segment);
    return status;
}

/* Texts 0 and 3 share their first 10 tokens, and so on. */
static struct text text_of(uint64_t id)
{
    struct text text = {0};

    for (size_t i = 0; i < COUNT(text.tokens); i++)
        text.tokens[i] = (uint8_t)(i < 10 ? id % 3 : id);
    return text;
}

static void submit(struct kvshm_sched *sched, uint32_t id)
{
    const struct text text = text_of(id);
    uint32_t prompt[19];
    const struct kvshm_request_opts opts = {sizeof(opts), .request_id = id, .tokens = prompt,
                                            .n_tokens = COUNT(prompt), .output_tokens = 3};

    for (size_t i = 0; i < COUNT(prompt); i++)
        prompt[i] = text.tokens[i];
    assert_ok(kvshm_sched_submit(sched, &opts, NULL));
}

/* The payload tells the rank each entry's request. False if no step came. */
static bool run_on_device(uint32_t timeout_ms)
{
    struct work work[DEVICE_ROWS];
    const struct kvshm_step *step;
    enum kvshm_status status = kvshm_worker_next(device.worker, timeout_ms, &step);

    if (status == KVSHM_TIMED_OUT)
        return false;
    assert_ok(status);
    for (uint32_t i = 0; i < step->n_entries; i++)
        work[i] =
            (struct work){text_of(((const uint64_t *)step->payload)[i]),
                          step->entries[i].computed_tokens, .is_void = !step->entries[i].n_tokens};
    assert_ok(kvshm_worker_upload(device.worker, NULL));
    device_run(&device, step, work);
    assert_ok(kvshm_worker_done(device.worker, NULL, 0, 0));
    return true;
}

static void serve(struct kvshm_leader *leader, struct kvshm_sched *sched, bool has_rank)
{
    const struct kvshm_sched_stats *queue = kvshm_sched_stats(sched);
    uint64_t ids[2][DEVICE_ROWS] = {0};

    for (; queue->n_running + queue->n_waiting; kvshm_sched_stats(sched)) {
        const struct kvshm_batch *batch = kvshm_plan_batch(leader);
        const struct kvshm_output *outputs;
        uint32_t tokens[DEVICE_ROWS];
        uint32_t n;

        if (kvshm_sched_plan(sched) == KVSHM_OK) {
            for (uint32_t i = 0; i < batch->n_entries; i++)
                ids[batch->step % 2][i] = info_of(leader, batch->seqs[i])->request_id;
            assert_ok(kvshm_step_publish(leader, ids[batch->step % 2], sizeof(*ids)));
            if (has_rank)
                run_on_device(0);
        } else if (kvshm_step_wait(leader, PATIENCE_MS, &batch) == KVSHM_OK) {
            for (uint32_t i = 0; i < batch->n_entries; i++)
                tokens[i] = (uint32_t)ids[batch->step % 2][i];
            assert_ok(kvshm_sched_commit(sched, tokens, batch->n_entries, &outputs, &n));
        }
    }
}

static struct kvshm_leader *lead(void)
{
    return open_group((struct kvshm_leader_opts){.n_ranks = 1,
                                                 .payload_bytes = 64,
                                                 .reply_bytes = 8,
                                                 .message_bytes = 256,
                                                 .spin_us = KVSHM_NO_SPIN,
                                                 .recovery_ms = PATIENCE_MS,
                                                 .name = test_name()},
                      pool);
}

/* The leader then changes its model while it has sequences that hold blocks. */
static bool changes_model;

/* The pool is full of cached blocks by the time that the stores count. */
static void serve_and_die(const void *argument)
{
    struct kvshm_leader *leader = lead();
    struct kvshm_sched *sched;

    (void)argument;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    assert_ok(kvshm_sched_create(leader, NULL, &sched));
    for (uint32_t id = 0; id < N_TEXTS; id++) {
        submit(sched, id);
        if (id == N_WARM_REQUESTS - 1) {
            serve(leader, sched, false);
            guard(&leader->segment);
        }
    }
    if (changes_model) {
        assert_ok(kvshm_sched_plan(sched));
        assert_ok(kvshm_leader_set_model(leader, "next"));
        assert_ok(kvshm_plan_cancel(leader));
    }
    serve(leader, sched, false);
    _exit(kvshm_leader_stats(leader)->evictions || changes_model ? SURVIVED : 1);
}

static void adopt_and_die(const void *argument)
{
    (void)argument;
    guards_next_pool = true;
    _exit(kvshm_leader_wait_ranks(lead(), PATIENCE_MS) ? 1 : SURVIVED);
}

/* Be the rank of a leader that dies before its store number `store`. False if it has fewer. */
static bool outlive(void (*body)(const void *), long store)
{
    siginfo_t info = {0};

    stores_left = store;

    pid_t pid = spawn(body, NULL);
    if (!device.worker)
        device =
            (struct device){attach(NULL, 0, "host"), pool.groups, pool.n_groups, .failed = false};
    assert_ok(kvshm_worker_wait_pool(device.worker, PATIENCE_MS, NULL));
    while (run_on_device(1) ||
           (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && !info.si_pid))
        continue;
    while (run_on_device(0))
        continue;

    int status = join(pid);
    assert_true(status == SURVIVED || status == 128 + SIGKILL);
    return status != SURVIVED;
}

static bool is_stale[2 * DEVICE_BLOCKS]; /* for each record that is listed */

/* From the remains, before anyone has touched them. */
static uint32_t list_committed(struct kvs_block *records)
{
    struct kvs_segment leftovers = {.fd = -1, .sync_fd = -1};
    struct kvs_config config;
    struct kvs_cache *cache = malloc(sizeof(*cache));
    uint32_t n = 0;

    assert_ok(kvs_name_choose(test_name(), &leftovers.name));
    assert_ok(kvs_config_read(&config, &pool, 0, 2));
    assert_ok(kvs_segment_open(&leftovers, false));
    assert_ok(kvs_segment_read_shape(&leftovers));
    assert_ok(kvs_segment_map_pool(&leftovers, kvs_cache_bytes(&config), PROT_READ));
    kvs_cache_view(cache, &config, leftovers.cache);
    for (uint32_t id = 1; id < cache->pool.n_blocks + cache->pool.n_partial_keys; id++) {
        if (!(cache->pool.blocks[id].state & KVS_BLOCK_KEYED) ||
            cache->pool.blocks[id].written_step > leftovers.header->committed)
            continue;
        records[n] = cache->pool.blocks[id];
        is_stale[n++] = kvs_pool_is_stale(&cache->pool, id);
    }
    kvs_segment_close(&leftovers);
    free(cache);
    return n;
}

static void adopt_and_verify(const struct kvs_block *committed, uint32_t n_committed)
{
    struct kvshm_leader *leader = lead();
    struct kvshm_sched *sched;

    run_on_device(0);
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_int_equal(free_blocks(leader), pool.n_blocks - 1);
    assert_true(n_committed > 0);
    for (uint32_t i = 0; i < n_committed; i++)
        assert_int_equal(!kvs_pool_find(&leader->cache.pool, &committed[i].key, committed[i].group),
                         is_stale[i]);

    /* The latest first, before the others can evict what they hit. */
    assert_ok(kvshm_sched_create(leader, NULL, &sched));
    for (uint32_t id = N_TEXTS; id--;)
        submit(sched, id);
    serve(leader, sched, true);
    assert_ok(kvshm_leader_audit(leader));
    kvshm_sched_close(sched);
    close_all(NULL);
    device.worker = NULL;
}

static void try_each_store(struct kvshm_pool_opts opts, bool of_adoption)
{
    const char *given = getenv("KVSHM_TEST_STRIDE");
    long stride = given ? strtol(given, NULL, 10) : DEFAULT_STRIDE;
    long store = 0;

#ifndef __x86_64__
    skip();
#endif
    pool = opts;
    pool.size = sizeof(pool);
    pool.max_seqs = 2;
    pool.max_seq_tokens = 24;
    pool.max_step_tokens = 24;
    device.worker = NULL;
    for (bool has_died = true; has_died; store += stride) {
        struct kvs_block committed[2 * DEVICE_BLOCKS];

        has_died = outlive(serve_and_die, of_adoption ? 300 : store);

        uint32_t n_committed = list_committed(committed);
        if (of_adoption)
            has_died = outlive(adopt_and_die, store);
        adopt_and_verify(committed, n_committed);
    }
    print_message("%ld stores\n", store - stride);
    assert_true(store - stride > 200); /* or else they were not being counted */
}

TEST(full_attention_with_events_survives_a_death_at_every_store)
{
    try_each_store(
        (struct kvshm_pool_opts){.n_blocks = 16, .n_groups = 1, .groups = full, .event_slots = 8},
        false);
}

TEST(so_do_states_with_partial_keys_and_copies)
{
    try_each_store(
        (struct kvshm_pool_opts){.n_blocks = 16, .n_groups = 2, .groups = hybrid, .hash_tokens = 2},
        false);
}

TEST(so_does_a_window)
{
    try_each_store((struct kvshm_pool_opts){.n_blocks = 24, .n_groups = 2, .groups = windowed},
                   false);
}

TEST(so_does_a_change_of_the_model)
{
    changes_model = true;
    try_each_store(
        (struct kvshm_pool_opts){
            .n_blocks = 16, .n_groups = 2, .groups = hybrid, .hash_tokens = 2, .event_slots = 8},
        false);
    changes_model = false;
}

TEST(so_does_an_adoption)
{
    try_each_store(
        (struct kvshm_pool_opts){
            .n_blocks = 16, .n_groups = 2, .groups = hybrid, .hash_tokens = 2, .event_slots = 8},
        true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(full_attention_with_events_survives_a_death_at_every_store),
        CASE(so_do_states_with_partial_keys_and_copies),
        CASE(so_does_a_window),
        CASE(so_does_a_change_of_the_model),
        CASE(so_does_an_adoption),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

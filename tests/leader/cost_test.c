/* SPDX-License-Identifier: Apache-2.0 */
/* Cost follows change: counted in bytes, allocations and system calls, never in time. */
#include <sys/syscall.h>

#include "shm/wakeup.h"
#include "tests/support/support.h"
#include "tests/support/traps.h"

enum {
    N_SEQS = 256,
    N_STEPS = 64
};

/* The linker's --wrap sends the library's allocations through here. */
static uint64_t n_allocations;

#define WRAP(name, parameters, ...)                                                                \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters                                                                 \
    {                                                                                              \
        n_allocations++;                                                                           \
        return __real_##name(__VA_ARGS__);                                                         \
    }
WRAP(malloc, (size_t bytes), bytes)
WRAP(calloc, (size_t n, size_t bytes), n, bytes)
WRAP(realloc, (void *old, size_t bytes), old, bytes)
WRAP(reallocarray, (void *old, size_t n, size_t bytes), old, n, bytes)
WRAP(aligned_alloc, (size_t alignment, size_t bytes), alignment, bytes)

static uint64_t n_whole_batches;

__typeof__(kvshm_seq_extend_many) __real_kvshm_seq_extend_many;

enum kvshm_status __wrap_kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                               const uint32_t *n_tokens, uint32_t n_seqs,
                                               const struct kvshm_slot_opts *opts, uint32_t *n_done)
{
    n_whole_batches += n_seqs == N_SEQS;
    return __real_kvshm_seq_extend_many(leader, seqs, n_tokens, n_seqs, opts, n_done);
}

struct engine {
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_worker *worker;
};

static void run_steps(const struct engine *engine, int n_steps, bool decoding)
{
    static uint32_t tokens[N_SEQS];
    const struct kvshm_output *outputs;
    const struct kvshm_step *step;
    uint32_t n_outputs;

    while (n_steps--) {
        REQUIRE(!kvshm_sched_plan(engine->sched));
        REQUIRE(!kvshm_step_publish(engine->leader, tokens, sizeof(tokens)));
        REQUIRE(!kvshm_worker_next(engine->worker, 0, &step));
        REQUIRE(!decoding || step->n_tokens == N_SEQS);
        REQUIRE(!kvshm_worker_upload(engine->worker, NULL));
        REQUIRE(!kvshm_worker_done(engine->worker, tokens, sizeof(tokens), 0));
        REQUIRE(!kvshm_step_wait(engine->leader, 0, NULL));
        REQUIRE(!kvshm_sched_commit(engine->sched, tokens, step->n_entries, &outputs, &n_outputs));
    }
}

/* 256 requests that have just started to decode. */
static struct engine start(uint32_t max_seq_tokens)
{
    const struct kvshm_pool_opts pool = {
        sizeof(pool), .n_blocks = 8192, .max_seq_tokens = max_seq_tokens, .max_step_tokens = 65536};
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name(), .pool = &pool};
    struct engine engine;

    REQUIRE(!kvshm_leader_create(&opts, &engine.leader));
    REQUIRE(!kvshm_sched_create(engine.leader, NULL, &engine.sched));
    REQUIRE(!kvshm_worker_attach(test_name(), 0, NULL, 0, &engine.worker));
    for (uint32_t i = 0; i < N_SEQS; i++) {
        const uint32_t prompt[32] = {i};
        const struct kvshm_request_opts request = {sizeof(request), .tokens = prompt,
                                                   .n_tokens = 16 + i % 16,
                                                   .output_tokens = i % 2 ? 100 : 4000};

        REQUIRE(!kvshm_sched_submit(engine.sched, &request, NULL));
    }
    run_steps(&engine, 1, false);
    return engine;
}

static uint64_t decode_bytes(uint32_t max_seq_tokens)
{
    struct engine engine = start(max_seq_tokens);
    uint64_t bytes = kvshm_worker_get(engine.worker)->upload_bytes;
    uint64_t allocations = n_allocations;

    run_steps(&engine, N_STEPS, true);
    allocations = n_allocations - allocations;
    bytes = kvshm_worker_get(engine.worker)->upload_bytes - bytes;
    kvshm_worker_detach(engine.worker);
    kvshm_sched_close(engine.sched);
    kvshm_leader_close(engine.leader);
    assert_true(n_allocations > 0); /* the wrappers are in place */
    assert_int_equal(allocations, 0);
    return bytes / N_STEPS;
}

TEST(a_decode_step_allocates_nothing_and_uploads_only_its_changes)
{
    uint64_t bytes = decode_bytes(4096);

    assert_in_range(bytes, 1, 16384);
    assert_int_equal(decode_bytes(131072), bytes);
}

TEST(the_scheduler_plans_a_decode_step_in_one_batch)
{
    n_whole_batches = 0;
    decode_bytes(4096);
    assert_int_equal(n_whole_batches, N_STEPS - 1); /* the first has just left its prefill */
}

static void decode_without_the_kernel(const void *argument)
{
    struct engine engine = start(4096);

    (void)argument;
    forbid_system_calls();
    run_steps(&engine, N_STEPS, true);
    syscall(SYS_exit_group, 0);
}

TEST(a_decode_step_makes_no_system_call_when_nobody_sleeps)
{
    int status = join(spawn(decode_without_the_kernel, NULL));

    if (status == 77)
        skip();
    assert_int_equal(status, 0);
}

TEST(members_do_not_spin_when_they_outnumber_the_cpus)
{
    assert_int_equal(kvs_spin_ns(0, sysconf(_SC_NPROCESSORS_CONF)), 0);
    assert_int_equal(kvs_spin_ns(0, 0), 50000);
    assert_int_equal(kvs_spin_ns(7, KVSHM_MAX_RANKS), 7000);
    assert_int_equal(kvs_spin_ns(KVSHM_NO_SPIN, 0), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_decode_step_allocates_nothing_and_uploads_only_its_changes),
        CASE(the_scheduler_plans_a_decode_step_in_one_batch),
        CASE(a_decode_step_makes_no_system_call_when_nobody_sleeps),
        CASE(members_do_not_spin_when_they_outnumber_the_cpus),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The host tier's copies, on the host back end and on the stand-in CUDA driver. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "tests/support/support.h"
#include "tests/workers/fake_cuda.h"
#include "workers/worker.h"

enum {
    N_BLOCKS = 8,
    MAX_MOVES = 5,
    REGION_BYTES = 1 << 20,
    PIECE_BYTES = 1 << 16,
    N_LAYERS = 80,
    POOL_BLOCKS = 257
};

static const char *const backends[] = {"host", "cuda"};
static struct fake_cuda *fake;
static struct kvs_cuda_driver driver;
static struct kvs_device device;
static struct kvs_offload offload;
static char *region;

/* Pages that are aligned, odd, aligned with a tail, and longer than a team copies in one pass. */
static _Alignas(16) char kv[4][N_BLOCKS * 20000];
static const struct kvshm_buffer buffers[] = {
    {kv[0], 16384}, {kv[1], 40}, {kv[2] + 1, 7}, {kv[3], 19985}};
#define PART_BYTES (UINT64_C(16384) + 40 + 7 + 19985)

static int set_up(void **state)
{
    void *library = dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW);

    (void)state;
    region = mmap(NULL, REGION_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    fake = library ? dlsym(library, "fake_cuda") : NULL;
    return region == MAP_FAILED || !fake || kvs_cuda_load(&driver);
}

static enum kvshm_status register_buffers(void)
{
    return kvs_offload_register(&offload, &device, buffers, COUNT(buffers), N_BLOCKS, MAX_MOVES);
}

static void open_device(const char *backend)
{
    assert_ok(kvs_device_open(&device, &(struct kvshm_worker_opts){.device = backend}, 0));
    kvs_offload_set_region(&offload, region, REGION_BYTES);
}

static void pin_all(void)
{
    while (!kvs_offload_is_ready(&offload))
        assert_ok(kvs_offload_pin(&offload, &device, PIECE_BYTES));
}

static void open_ready(const char *backend)
{
    open_device(backend);
    assert_ok(register_buffers());
    pin_all();
}

static void close_device(void)
{
    assert_eventually(!device.backend->may_be_busy(device.state));
    assert_true(kvs_offload_close(&offload, &device));
    kvs_device_close(&device);
    assert_int_equal(fake->n_resources, 0);
    assert_int_equal(fake->context_depth, 0);
}

/* Launch one transfer of 16 tokens. */
static void launch(const struct kvs_move *moves, size_t n_moves)
{
    for (size_t i = 0; i < n_moves; i++)
        kvs_offload_add_move(&offload, moves[i]);
    kvs_offload_add_transfer(&offload, 7, 16);
    kvs_offload_launch(&offload, &device);
}

static uint32_t collect(void)
{
    struct kvs_offload_result result;
    enum kvshm_status status;

    assert_true(kvs_offload_is_busy(&offload));
    assert_eventually((status = kvs_offload_collect(&offload, &device, &result)) != KVSHM_WAIT);
    assert_ok(status);
    assert_int_equal(result.ticket, 7);
    return result.valid_tokens;
}

static uint32_t save_at(uint64_t offset)
{
    launch(&(struct kvs_move){offset, 1, true}, 1);
    return collect();
}

static void scramble(char *memory, size_t bytes, uint64_t *random)
{
    for (size_t i = 0; i < bytes; i++)
        memory[i] = (char)next_random(random, 256);
}

/* Make a move in copies of `kv` and of the region. */
static void predict(struct kvs_move move, char *expected_kv, char *expected_region)
{
    char *part = expected_region + move.offset;

    for (const struct kvshm_buffer *b = buffers; b < buffers + COUNT(buffers); b++) {
        char *page =
            expected_kv + ((char *)b->address - (char *)kv) + (size_t)move.block * b->page_bytes;

        memcpy(move.is_save ? part : page, move.is_save ? page : part, b->page_bytes);
        part += b->page_bytes;
    }
}

TEST(a_blocks_pages_lie_together_at_any_offset_and_nothing_else_changes)
{
    static char expected_kv[sizeof(kv)];
    static char expected_region[REGION_BYTES];
    uint64_t random = 1;

    for (size_t b = 0; b < COUNT(backends); b++) {
        open_ready(backends[b]);
        assert_int_equal(offload.part_bytes, PART_BYTES);
        scramble((char *)kv, sizeof(kv), &random);
        scramble(region, REGION_BYTES, &random);
        memcpy(expected_kv, kv, sizeof(kv));
        memcpy(expected_region, region, REGION_BYTES);
        for (uint32_t turn = 0; turn < 34; turn++) { /* the ring wraps in the middle of a launch */
            const struct kvs_move moves[] = {
                {turn, (int32_t)(turn % N_BLOCKS), turn / 17},
                {3 * PIECE_BYTES - 16 * turn, (int32_t)((turn + 3) % N_BLOCKS), turn % 2},
                {REGION_BYTES - PART_BYTES, (int32_t)((turn + 5) % N_BLOCKS), turn % 3 == 0}};

            for (size_t i = 0; i < COUNT(moves); i++)
                predict(moves[i], expected_kv, expected_region);
            launch(moves, COUNT(moves));
            assert_int_equal(collect(), 16);
            assert_true(memcmp(kv, expected_kv, sizeof(kv)) == 0);
            assert_true(memcmp(region, expected_region, REGION_BYTES) == 0);
        }
        close_device();
    }
}

TEST(a_launch_with_a_move_that_cannot_be_made_reports_nothing_and_harms_no_other)
{
    const struct kvs_move loads[] = {{0, 1, false}, {0, 2, false}, {0, 3, false}};

    for (size_t b = 0; b < COUNT(backends); b++) {
        open_device(backends[b]);
        assert_int_equal(save_at(0), 0);
        assert_ok(register_buffers());
        assert_int_equal(save_at(0), 0);
        pin_all();
        assert_int_equal(save_at(REGION_BYTES - PART_BYTES + 1), 0);
        assert_int_equal(save_at(UINT64_MAX), 0);

        launch(loads, 3);
        launch(loads, 3); /* more than MAX_MOVES together */
        launch(loads, 2);
        launch(NULL, 0);
        assert_int_equal(collect(), 16);
        assert_int_equal(collect(), 0);
        assert_int_equal(collect(), 16);
        assert_int_equal(collect(), 16);
        close_device();
    }
}

TEST(the_region_is_pinned_in_pieces_by_a_gpu_and_at_once_by_the_host)
{
    for (size_t b = 0; b < COUNT(backends); b++) {
        int n_pieces = 0;

        open_device(backends[b]);
        assert_ok(register_buffers());
        kvs_offload_set_region(&offload, region + 100, REGION_BYTES - 200);
        for (; !kvs_offload_is_ready(&offload); n_pieces++)
            assert_ok(kvs_offload_pin(&offload, &device, PIECE_BYTES + 1));
        assert_int_equal(n_pieces, b ? REGION_BYTES / PIECE_BYTES : 1);
        assert_int_equal(save_at(PIECE_BYTES - 200), 16);
        close_device();
    }
}

TEST(pieces_that_the_gpu_sees_apart_are_refused)
{
    open_device("cuda");
    fake->scatters_pins = true;
    assert_ok(kvs_offload_pin(&offload, &device, PIECE_BYTES));
    assert_status(kvs_offload_pin(&offload, &device, PIECE_BYTES), KVSHM_DEVICE);
    assert_error_has("not contiguous");
    fake->scatters_pins = false;
    close_device();
}

TEST(memory_that_is_pinned_already_is_refused)
{
    static struct kvs_offload other;

    open_ready("cuda");
    kvs_offload_set_region(&other, region + 8192, 8192);
    assert_status(kvs_offload_pin(&other, &device, SIZE_MAX), KVSHM_DEVICE);
    assert_error_has("cuMemHostRegister failed");
    assert_ok(kvs_offload_drop_region(&other, &device));
    assert_int_equal(save_at(0), 16);
    close_device();
}

TEST(a_region_is_dropped_only_after_its_copies_and_can_be_set_again)
{
    open_ready("cuda");
    region[0] = 0;
    kv[0][0] = 1;
    launch(&(struct kvs_move){0, 0, true}, 1);
    assert_status(kvs_offload_drop_region(&offload, &device), KVSHM_INVALID);
    assert_int_equal(region[0], 0);
    assert_int_equal(collect(), 16);
    assert_int_equal(region[0], 1);

    assert_ok(kvs_offload_drop_region(&offload, &device));
    assert_int_equal(save_at(0), 0);
    kvs_offload_set_region(&offload, region, REGION_BYTES);
    pin_all();
    assert_int_equal(save_at(0), 16);
    close_device();
}

TEST(the_region_is_unpinned_at_close_though_the_arrays_are_still_held)
{
    struct kvshm_arrays *arrays;

    open_ready("cuda");
    assert_int_equal(save_at(0), 16);
    assert_ok(kvs_device_hold(&device, &arrays));
    assert_true(kvs_offload_close(&offload, &device));
    kvs_device_close(&device);
    open_ready("cuda"); /* which pins the same memory */
    kvshm_arrays_release(arrays);
    close_device();
}

static void close_in_mid_copy(const void *unused)
{
    (void)unused;
    fake->stalled = true;
    launch(&(struct kvs_move){0, 1, true}, 1);
    REQUIRE(!kvs_offload_close(&offload, &device));
    kvs_device_close(&device);
}

TEST(closing_says_that_a_copy_may_be_running_and_does_not_wait_for_it)
{
    open_ready("cuda");
    assert_int_equal(join(spawn(close_in_mid_copy, NULL)), 0);
    close_device();
}

TEST(a_fault_while_registering_or_pinning_is_reported_and_loses_nothing)
{
    int call = 0;

    for (bool has_failed = true; has_failed;) {
        open_device("cuda");
        fake->calls_to_fault = ++call;
        if ((has_failed = register_buffers() != KVSHM_OK))
            assert_ok(register_buffers());
        while (!kvs_offload_is_ready(&offload))
            has_failed |= kvs_offload_pin(&offload, &device, REGION_BYTES / 2) != KVSHM_OK;
        assert_int_equal(has_failed, fake->calls_to_fault == 0);
        if (has_failed)
            assert_error_has(" failed with CUDA_ERROR_UNKNOWN");
        fake->calls_to_fault = 0;
        assert_int_equal(save_at(0), 16);
        close_device();
    }
    assert_true(call > 20);
}

/* Register N_LAYERS buffers in the GPU's memory. The caller frees it. */
static kvs_cu_address register_layers(struct kvshm_worker *worker, size_t n_blocks)
{
    struct kvshm_buffer layers[N_LAYERS];
    kvs_cu_address memory;

    assert_ok(KVS_CU(&driver, MemAlloc, &memory, N_LAYERS * n_blocks * 16));
    for (size_t i = 0; i < N_LAYERS; i++)
        layers[i] = (struct kvshm_buffer){kvs_gpu_pointer(memory + i * n_blocks * 16), 16};
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, layers, N_LAYERS));
    return memory;
}

/* Take every block, and give them back in an order in which no two neighbours follow each other. */
static void scatter_free_blocks(struct kvshm_leader *leader, struct kvshm_worker *worker)
{
    kvshm_seq seqs[POOL_BLOCKS - 1];

    for (uint32_t i = 0; i < COUNT(seqs); i++)
        admit(leader, seqs[i] = new_seq(leader, 100000 + i, 1));
    run_step(leader, worker);
    for (size_t i = 0; i < COUNT(seqs); i++)
        assert_ok(kvshm_seq_free(leader, seqs[i * 5 % COUNT(seqs)]));
    run_step(leader, worker);
}

/* The driver calls from the upload of a step that saves n_moves blocks, until they are saved. */
static int count_calls(uint32_t n_moves)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){.n_blocks = POOL_BLOCKS,
                                            .host_blocks = POOL_BLOCKS,
                                            .max_seqs = POOL_BLOCKS,
                                            .max_seq_tokens = 16 * POOL_BLOCKS,
                                            .max_step_tokens = 16 * POOL_BLOCKS});
    struct kvshm_worker *worker = attach(leader, 0, "cuda");
    kvs_cu_address memory = register_layers(worker, POOL_BLOCKS);
    kvshm_seq seq = new_seq(leader, 0, 16 * n_moves + 1);
    const struct kvshm_step *step;

    scatter_free_blocks(leader, worker);
    admit(leader, seq);
    run_step(leader, worker);
    assert_ok(kvshm_seq_free(leader, seq));

    const struct kvshm_batch *batch = kvshm_plan_batch(leader);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_int_equal(batch->n_moves, n_moves);
    for (uint32_t i = 1; i < n_moves; i++)
        assert_true(abs(batch->moves[i].block - batch->moves[i - 1].block) > 1);

    fake->log[0] = '\0';
    fake->n_calls = 0;
    assert_ok(kvshm_worker_upload(worker, NULL));
    assert_string_equal(fake->log,
                        "cuStreamIsCapturing cuMemcpyHtoDAsync_v2 cuLaunchKernel cuLaunchKernel ");
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    commit(leader);
    while (kvshm_transfer_wait(leader, 0) == KVSHM_TIMED_OUT)
        assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_TIMED_OUT);
    assert_int_equal(kvshm_leader_stats(leader)->saved_blocks, n_moves);

    int n_calls = fake->n_calls;
    driver.MemFree(memory);
    close_all(NULL);
    return n_calls;
}

TEST(one_move_and_hundreds_take_the_same_driver_calls_after_the_upload)
{
    kvs_cu_context context;

    driver.CtxPushCurrent((kvs_cu_context)&context);
    assert_int_equal(count_calls(1), count_calls(250));
    driver.CtxPopCurrent(&context);
    assert_int_equal(fake->n_resources, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_blocks_pages_lie_together_at_any_offset_and_nothing_else_changes),
        CASE(a_launch_with_a_move_that_cannot_be_made_reports_nothing_and_harms_no_other),
        CASE(the_region_is_pinned_in_pieces_by_a_gpu_and_at_once_by_the_host),
        CASE(pieces_that_the_gpu_sees_apart_are_refused),
        CASE(memory_that_is_pinned_already_is_refused),
        CASE(a_region_is_dropped_only_after_its_copies_and_can_be_set_again),
        CASE(the_region_is_unpinned_at_close_though_the_arrays_are_still_held),
        CASE(closing_says_that_a_copy_may_be_running_and_does_not_wait_for_it),
        CASE(a_fault_while_registering_or_pinning_is_reported_and_loses_nothing),
        CASE(one_move_and_hundreds_take_the_same_driver_calls_after_the_upload),
    };

    return cmocka_run_group_tests(tests, set_up, NULL);
}

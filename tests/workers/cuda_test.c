/* SPDX-License-Identifier: Apache-2.0 */
/* The CUDA back end against the stand-in driver. This shows its calls and their order, no more. */
#include <dlfcn.h>
#include <pthread.h>

#include "tests/support/support.h"
#include "tests/workers/cuda_graphs.h"
#include "tests/workers/fake_cuda.h"
#include "workers/worker.h"

static struct fake_cuda *fake;
static struct kvs_cuda_driver driver;
static kvs_cu_result (*begin_capture)(kvs_cu_stream, unsigned);
static kvs_cu_result (*end_capture)(kvs_cu_stream, cu_graph *);

/* Once the fake driver is loaded, the library's dlopen() finds it by its soname. */
static void load_fake(void)
{
    void *library = dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW);

    assert_non_null(library);
    fake = dlsym(library, "fake_cuda");
    begin_capture = dlsym(library, "cuStreamBeginCapture_v2");
    end_capture = dlsym(library, "cuStreamEndCapture");
    fake->init_result = 0;
    fake->stalled = false;
    fake->halted = false;
    fake->foreign_stream = NULL;
    fake->calls_to_fault = 0;
    assert_ok(kvs_cuda_load(&driver));
}

/* Step 1 prefills 16 tokens into block 1, and step 2 adds block 2. */
static struct kvshm_leader *publish_two_steps(void)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){.n_blocks = 8});
    kvshm_seq seq = new_seq(leader, 0, 16);

    load_fake();
    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    return leader;
}

static const struct kvshm_view *upload_next(struct kvshm_worker *worker, void *stream)
{
    const struct kvshm_step *step;
    const struct kvshm_view *view;

    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_ok(kvshm_worker_upload(worker, stream));
    assert_ok(kvshm_worker_view(worker, 0, &view));
    return view;
}

TEST(a_step_is_one_copy_one_launch_and_one_event)
{
    struct kvshm_worker *worker = attach(publish_two_steps(), 0, "cuda");

    work(worker);
    fake->log[0] = '\0';
    upload_next(worker, NULL);
    assert_string_equal(fake->log, "cuStreamIsCapturing cuMemcpyHtoDAsync_v2 cuLaunchKernel ");
    fake->log[0] = '\0';
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    assert_string_equal(
        fake->log, "cuStreamIsCapturing cuEventRecord cuEventQuery cuEventQuery cuEventQuery ");
    assert_int_equal(fake->context_depth, 0);
    detach(worker);
    assert_int_equal(fake->n_resources, 0);
}

struct sighting {
    const struct kvshm_view *view;
    int32_t second_block;
    int64_t first_slot;
};

static void look_at_device(void *argument)
{
    struct sighting *sighting = argument;

    sighting->second_block = ((int32_t *)fake->host_address(sighting->view->table))[1];
    sighting->first_slot = *(int64_t *)fake->host_address(sighting->view->slots);
}

TEST(each_steps_kernels_see_that_steps_tables_on_one_stream_or_two)
{
    for (int n_streams = 1; n_streams <= 2; n_streams++) {
        struct kvshm_leader *leader = publish_two_steps();
        struct kvshm_worker *worker = attach(leader, 0, "cuda");
        struct sighting seen[2] = {0};
        kvs_cu_stream stream = NULL;

        for (int i = 0; i < 2; i++) {
            if (i < n_streams)
                driver.StreamCreate(&stream, KVS_CU_STREAM_NON_BLOCKING);
            seen[i].view = upload_next(worker, stream);
            fake->enqueue(stream, look_at_device, &seen[i]);
        }
        if (n_streams == 2) { /* let the later stream go first, if it can */
            int64_t slot;

            assert_ok(kvshm_worker_download(worker, &slot, seen[1].view->slots, 8, PATIENCE_MS));
        }
        assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
        assert_int_equal(seen[0].second_block, KVSHM_NULL_BLOCK);
        assert_int_equal(seen[0].first_slot, 16);
        if (n_streams == 1) /* finishing a step does not wait for the next */
            assert_int_equal(seen[1].first_slot, 0);
        assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
        assert_int_equal(seen[1].second_block, 2);
        assert_int_equal(seen[1].first_slot, 32);
    }
}

TEST(a_step_is_not_done_while_its_work_is_only_queued)
{
    struct kvshm_leader *leader = publish_two_steps();
    struct kvshm_worker *worker = attach(leader, 0, "cuda");

    fake->stalled = true;
    upload_next(worker, NULL);
    assert_status(kvshm_worker_done(worker, NULL, 0, 2), KVSHM_TIMED_OUT);
    assert_error_has("(step 1, running): its device is still busy");

    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_WAIT);
    fake->stalled = false;
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    commit(leader);
}

TEST(an_event_loop_is_woken_to_look_at_a_busy_device_again)
{
    struct kvshm_leader *leader = publish_two_steps();
    struct kvshm_worker *worker = attach(leader, 0, "cuda");

    fake->stalled = true;
    upload_next(worker, NULL);
    assert_ok(kvshm_worker_poll(worker));
    assert_status(kvshm_worker_done(worker, NULL, 0, 0), KVSHM_TIMED_OUT);
    assert_true(worker->alarm.due_ns <= kvs_deadline_ns(5));
    fake->stalled = false;
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
}

TEST(an_inert_upload_that_timed_out_goes_on_when_it_is_repeated)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), .flags = KVSHM_TABLES_DENSE};
    struct kvshm_worker *worker = attach_with(
        publish_two_steps(), 0, (struct kvshm_worker_opts){.device = "cuda", .tables = &tables});

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    fake->stalled = true;
    assert_status(kvshm_worker_upload_inert(worker, 1, 1, 1, NULL, 0), KVSHM_TIMED_OUT);
    fake->stalled = false;
    assert_eventually(kvshm_worker_upload_inert(worker, 1, 1, 1, NULL, 0) == KVSHM_OK);
}

TEST(a_failure_is_heard_at_once_but_its_blocks_wait_for_the_device)
{
    struct kvshm_leader *leader = publish_two_steps();
    struct kvshm_worker *worker = attach(leader, 0, "cuda");

    fake->stalled = true;
    upload_next(worker, NULL);
    fake->calls_to_fault = 2; /* a fault that stops nothing */
    assert_status(kvshm_worker_fail(worker, "NCCL hangs", 2), KVSHM_DEVICE);
    assert_status(kvshm_worker_fail(worker, "again", 2), KVSHM_TIMED_OUT);
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_STEP_FAILED);
    assert_error_has("NCCL hangs");
    assert_status(kvshm_step_discard(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("(pid");

    fake->stalled = false;
    assert_status(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS), KVSHM_INVALID);
    assert_ok(kvshm_worker_fail(worker, "again", PATIENCE_MS));
    work(worker);
    assert_ok(kvshm_step_discard(leader, 0));
}

TEST(a_halted_device_can_still_fail_its_step)
{
    struct kvshm_leader *leader = publish_two_steps();
    struct kvshm_worker *worker = attach(leader, 0, "cuda");

    upload_next(worker, NULL);
    fake->halted = true;
    assert_status(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS), KVSHM_DEVICE);
    assert_ok(kvshm_worker_fail(worker, kvshm_last_error(), PATIENCE_MS));
    assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_STEP_FAILED);
    assert_error_has(" failed with an unknown error (700)");

    fake->halted = false;
    work(worker);
}

TEST(a_stream_of_another_context_is_refused_and_forgotten)
{
    struct kvshm_worker *worker = attach(publish_two_steps(), 0, "cuda");
    const struct kvshm_step *step;

    driver.StreamCreate(&fake->foreign_stream, KVS_CU_STREAM_NON_BLOCKING);
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_status(kvshm_worker_upload(worker, fake->foreign_stream), KVSHM_DEVICE);
    assert_ok(kvshm_worker_upload(worker, NULL));
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
}

static void start_capture(kvs_cu_stream stream)
{
    kvs_cu_context popped;

    driver.CtxPushCurrent((kvs_cu_context)&popped);
    assert_int_equal(begin_capture(stream, 0), 0);
    driver.CtxPopCurrent(&popped);
}

static void finish_intact_capture(kvs_cu_stream stream)
{
    cu_graph graph;

    assert_int_equal(end_capture(stream, &graph), 0);
}

TEST(a_stream_that_is_being_captured_is_refused_and_the_capture_goes_on)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), .flags = KVSHM_TABLES_DENSE};
    struct kvshm_worker *worker = attach_with(
        publish_two_steps(), 0, (struct kvshm_worker_opts){.device = "cuda", .tables = &tables});
    struct sighting seen = {0};
    struct kvshm_arrays *arrays;
    const struct kvshm_step *step;
    kvs_cu_stream stream;

    driver.StreamCreate(&stream, KVS_CU_STREAM_NON_BLOCKING);
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_view(worker, 0, &seen.view));
    assert_ok(kvshm_worker_upload_inert(worker, 1, 1, 1, stream, PATIENCE_MS));
    start_capture(stream);
    fake->log[0] = '\0';
    assert_status(kvshm_worker_upload_inert(worker, 1, 1, 2, stream, 0), KVSHM_INVALID);
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_status(kvshm_worker_upload(worker, stream), KVSHM_INVALID);
    assert_error_has("being captured into a CUDA graph");
    assert_string_equal(fake->log, "cuStreamIsCapturing cuStreamIsCapturing ");
    finish_intact_capture(stream);

    /* An engine may capture on a real step, between its upload and its end. */
    assert_ok(kvshm_worker_upload(worker, stream));
    start_capture(stream);
    assert_status(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS), KVSHM_INVALID);
    assert_status(kvshm_worker_download(worker, &seen.first_slot, seen.view->slots, 8, 0),
                  KVSHM_INVALID);
    assert_ok(kvshm_arrays_hold(worker, &arrays));
    assert_ok(kvshm_arrays_wait(arrays, NULL));
    kvshm_arrays_release(arrays);
    finish_intact_capture(stream);
    fake->enqueue(stream, look_at_device, &seen);
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    assert_int_equal(seen.first_slot, 16);

    /* The legacy stream would wait for this one. */
    assert_ok(kvshm_worker_next(worker, 0, &step));
    start_capture(KVS_CU_STREAM_PER_THREAD);
    assert_status(kvshm_worker_upload(worker, NULL), KVSHM_INVALID);
    finish_intact_capture(KVS_CU_STREAM_PER_THREAD);
}

struct threads_step {
    struct kvshm_worker *worker;
    struct sighting seen;
};

static void *queue_on_own_stream(void *argument)
{
    struct threads_step *own = argument;

    own->seen.view = upload_next(own->worker, KVS_CU_STREAM_PER_THREAD);
    fake->enqueue(KVS_CU_STREAM_PER_THREAD, look_at_device, &own->seen);
    return NULL;
}

TEST(a_step_on_a_per_thread_stream_can_be_finished_or_followed_by_another_thread)
{
    for (int n_steps = 1; n_steps <= 2; n_steps++) {
        struct kvshm_worker *worker = attach(publish_two_steps(), 0, "cuda");
        struct threads_step steps[] = {{.worker = worker}, {.worker = worker}};
        pthread_t thread;
        int64_t slot;

        assert_int_equal(pthread_create(&thread, NULL, queue_on_own_stream, &steps[0]), 0);
        pthread_join(thread, NULL);
        if (n_steps == 2) { /* let the later stream go first, if it can */
            queue_on_own_stream(&steps[1]);
            assert_ok(
                kvshm_worker_download(worker, &slot, steps[1].seen.view->slots, 8, PATIENCE_MS));
        }
        for (int i = 0; i < n_steps; i++) {
            assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
            assert_int_equal(steps[i].seen.first_slot, 16 * (i + 1));
            assert_int_equal(steps[i].seen.second_block, 2 * i);
        }
    }
}

static void drain(kvs_cu_stream stream)
{
    kvs_cu_context popped;

    driver.CtxPushCurrent((kvs_cu_context)&popped);
    assert_eventually(driver.StreamQuery(stream) == 0);
    driver.CtxPopCurrent(&popped);
}

TEST(another_stream_can_wait_for_an_upload_and_the_step_stays_open)
{
    struct kvshm_worker *worker = attach(publish_two_steps(), 0, "cuda");
    struct sighting seen[2] = {0};
    struct kvshm_arrays *arrays;
    kvs_cu_stream other;

    driver.StreamCreate(&other, KVS_CU_STREAM_NON_BLOCKING);
    assert_ok(kvshm_arrays_hold(worker, &arrays));
    assert_ok(kvshm_arrays_wait(arrays, other));
    seen[0].view = seen[1].view = upload_next(worker, NULL);
    assert_ok(kvshm_arrays_wait(arrays, other));
    fake->enqueue(other, look_at_device, &seen[0]);
    drain(other);
    assert_int_equal(seen[0].first_slot, 16);

    start_capture(other);
    assert_ok(kvshm_arrays_wait(arrays, other));
    finish_intact_capture(other);

    fake->enqueue(NULL, look_at_device, &seen[1]);
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    assert_int_equal(seen[1].first_slot, 16);
    detach(worker);
    assert_ok(kvshm_arrays_wait(arrays, other));
    kvshm_arrays_release(arrays);
}

/* As FlashInfer's plan() does, each batch copies its lengths to the device without waiting. */
TEST(host_tables_need_no_driver_call_and_outlast_the_copies_that_read_them)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), .flags = KVSHM_TABLES_COMPRESSED};
    struct kvshm_worker *worker = attach_with(
        publish_two_steps(), 0, (struct kvshm_worker_opts){.device = "cuda", .tables = &tables});
    const struct kvshm_host_tables *host;
    kvs_cu_context context;
    kvs_cu_address planned;

    driver.CtxPushCurrent((kvs_cu_context)&context);
    driver.MemAlloc(&planned, 3 * sizeof(int32_t));
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_status(kvshm_worker_host_tables(worker, 0, &host), KVSHM_INVALID);
    assert_ok(kvshm_worker_upload_inert(worker, 1, 1, 5, NULL, PATIENCE_MS));
    fake->stalled = true;
    for (size_t i = 0; i < 3; i++) {
        if (i > 0)
            upload_next(worker, NULL);

        int n_calls = fake->n_calls;
        assert_ok(kvshm_worker_host_tables(worker, 0, &host));
        assert_int_equal(fake->n_calls, n_calls);
        assert_int_equal(driver.MemcpyHtoDAsync(planned + 4 * i, host->lengths, 4, NULL), 0);
    }
    fake->stalled = false;
    for (int i = 0; i < 2; i++)
        assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    assert_memory_equal(fake->host_address(kvs_gpu_pointer(planned)), ((int32_t[]){5, 16, 17}), 12);
    driver.MemFree(planned);
    driver.CtxPopCurrent(&context);
}

static void detach_in_mid_step(const void *name)
{
    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = "cuda"};
    struct kvshm_worker *worker;
    const struct kvshm_step *step;

    fake->stalled = true;
    REQUIRE(!kvshm_worker_attach(name, 0, &opts, 0, &worker));
    REQUIRE(!kvshm_worker_next(worker, 0, &step) && !kvshm_worker_upload(worker, NULL));
    REQUIRE(kvshm_worker_done(worker, NULL, 0, 0) == KVSHM_TIMED_OUT);
    kvshm_worker_detach(worker);
}

TEST(detaching_does_not_wait_for_a_stuck_device)
{
    char name[KVSHM_MAX_NAME + 1];

    snprintf(name, sizeof(name), "%s", kvshm_leader_name(publish_two_steps()));
    assert_int_equal(join(spawn(detach_in_mid_step, name)), 0);
}

TEST(the_context_is_the_given_one_or_the_current_one)
{
    static char given;
    static char current;
    kvs_cu_context popped;

    for (int give = 0; give < 2; give++) {
        const struct kvshm_worker_opts opts = {sizeof(opts), 0, "cuda",
                                               .cuda_context = give ? &given : NULL};
        struct kvshm_leader *leader = publish_two_steps();
        struct kvshm_worker *worker;

        driver.CtxPushCurrent((kvs_cu_context)&current);
        fake->log[0] = '\0';
        assert_ok(kvshm_worker_attach(kvshm_leader_name(leader), 0, &opts, 0, &worker));
        driver.CtxPopCurrent(&popped);
        work(worker);
        kvshm_worker_detach(worker);
        assert_ptr_equal(popped, &current);
        assert_ptr_equal(fake->used_context, give ? &given : &current);
        assert_null(strstr(fake->log, "PrimaryCtx"));
    }
}

TEST(auto_takes_the_host_only_if_there_is_no_gpu)
{
    struct kvshm_leader *leader = publish_two_steps();

    assert_string_equal(kvshm_worker_get(attach(leader, 0, "auto"))->device, "cuda");
    for (int is_stub = 0; is_stub < 2; is_stub++) {
        leader = publish_two_steps();
        fake->init_result = is_stub ? KVS_CU_STUB_LIBRARY : KVS_CU_NO_DEVICE;
        assert_string_equal(kvshm_worker_get(attach(leader, 0, "auto"))->device, "host");
    }

    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = "auto"};
    struct kvshm_worker *worker;
    leader = publish_two_steps();
    fake->init_result = 803; /* as after an upgrade of the driver, until the next boot */
    assert_status(kvshm_worker_attach(kvshm_leader_name(leader), 0, &opts, 0, &worker),
                  KVSHM_DEVICE);
    assert_error_has("cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)");

    fake->init_result = 0;
    fake->calls_to_fault = 6; /* past the calls that find the GPU */
    assert_status(kvshm_worker_attach(kvshm_leader_name(leader), 0, &opts, 0, &worker),
                  KVSHM_DEVICE);
}

/* The one fault is reported with the driver's call, and a second try then succeeds. */
#define RETRY(call)                                                                                \
    if ((call) != KVSHM_OK) {                                                                      \
        assert_error_has(" failed with CUDA_ERROR_UNKNOWN");                                       \
        assert_ok(call);                                                                           \
        n_faults++;                                                                                \
    }

TEST(a_fault_in_any_driver_call_is_reported_and_loses_nothing)
{
    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = "cuda"};
    int n_faults = 1;
    int call = 0;

    while (n_faults) {
        struct kvshm_leader *leader = publish_two_steps();
        struct kvshm_worker *worker;
        const struct kvshm_step *step;
        const struct kvshm_view *view;
        int32_t row[3];

        n_faults = 0;
        fake->calls_to_fault = ++call;
        RETRY(kvshm_worker_attach(kvshm_leader_name(leader), 0, &opts, 0, &worker))
        for (int i = 0; i < 2; i++) {
            RETRY(kvshm_worker_next(worker, 0, &step))
            RETRY(kvshm_worker_upload(worker, NULL))
        }
        for (int i = 0; i < 2; i++)
            RETRY(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS))
        assert_ok(kvshm_worker_view(worker, 0, &view));
        RETRY(kvshm_worker_download(worker, row, view->table, sizeof(row), PATIENCE_MS))
        assert_memory_equal(row, ((int32_t[]){1, 2, 0}), sizeof(row));
        assert_int_equal(n_faults, fake->calls_to_fault == 0);

        fake->calls_to_fault = 0;
        kvshm_worker_detach(worker);
        close_group(leader);
        assert_int_equal(fake->n_resources, 0);
        assert_int_equal(fake->context_depth, 0);
    }
    assert_true(call > 30);
}

/* The tier has just saved a prompt's four blocks, or has tried to. */
static struct kvshm_leader *start_saving(struct kvshm_worker **worker, kvs_cu_address *memory)
{
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){.n_blocks = 6, .host_blocks = 8});
    kvshm_seq seq = new_seq(leader, 0, 65);
    kvs_cu_context popped;

    load_fake();
    *worker = attach(leader, 0, "cuda");
    driver.CtxPushCurrent((kvs_cu_context)&popped);
    driver.MemAlloc(memory, 6 * (size_t)(8 + 2));
    driver.CtxPopCurrent(&popped);

    char *kv = (char *)(uintptr_t)*memory; /* NOLINT(performance-no-int-to-ptr) */
    const struct kvshm_buffer buffers[] = {{kv, 8}, {kv + 48, 2}};
    assert_ok(kvshm_worker_wait_pool(*worker, 0, NULL));
    assert_ok(kvshm_worker_register(*worker, buffers, 2));
    admit(leader, seq);
    run_step(leader, *worker);
    assert_ok(kvshm_seq_free(leader, seq));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    return leader;
}

static void free_memory(kvs_cu_address memory)
{
    kvs_cu_context popped;

    driver.CtxPushCurrent((kvs_cu_context)&popped);
    driver.MemFree(memory);
    driver.CtxPopCurrent(&popped);
}

TEST(blocks_go_to_the_host_in_one_launch_and_hold_up_no_step)
{
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    kvs_cu_address memory;
    struct kvshm_leader *leader = start_saving(&worker, &memory);

    fake->log[0] = '\0';
    upload_next(worker, NULL);
    assert_string_equal(fake->log,
                        "cuStreamIsCapturing cuMemcpyHtoDAsync_v2 cuLaunchKernel cuLaunchKernel ");
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    commit(leader);
    assert_int_equal(free_blocks(leader), 1);

    while (kvshm_transfer_wait(leader, 0) == KVSHM_TIMED_OUT)
        assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_TIMED_OUT);
    assert_int_equal(kvshm_leader_stats(leader)->saved_blocks, 4);
    assert_int_equal(free_blocks(leader), 5);
    free_memory(memory);
    detach(worker);
    assert_int_equal(fake->n_resources, 0);
}

TEST(a_save_that_the_driver_refuses_counts_for_nothing)
{
    struct kvshm_worker *worker;
    kvs_cu_address memory;
    struct kvshm_leader *leader = start_saving(&worker, &memory);

    fake->calls_to_fault =
        6; /* the second launch; the context is pushed before each kernel's calls */
    work(worker);
    commit(leader);
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 0);
    assert_int_equal(kvshm_leader_stats(leader)->saved_blocks, 0);
    assert_int_equal(free_blocks(leader), 5);
    free_memory(memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_step_is_one_copy_one_launch_and_one_event),
        CASE(each_steps_kernels_see_that_steps_tables_on_one_stream_or_two),
        CASE(a_step_is_not_done_while_its_work_is_only_queued),
        CASE(an_event_loop_is_woken_to_look_at_a_busy_device_again),
        CASE(an_inert_upload_that_timed_out_goes_on_when_it_is_repeated),
        CASE(a_failure_is_heard_at_once_but_its_blocks_wait_for_the_device),
        CASE(a_halted_device_can_still_fail_its_step),
        CASE(a_stream_of_another_context_is_refused_and_forgotten),
        CASE(a_stream_that_is_being_captured_is_refused_and_the_capture_goes_on),
        CASE(a_step_on_a_per_thread_stream_can_be_finished_or_followed_by_another_thread),
        CASE(another_stream_can_wait_for_an_upload_and_the_step_stays_open),
        CASE(host_tables_need_no_driver_call_and_outlast_the_copies_that_read_them),
        CASE(detaching_does_not_wait_for_a_stuck_device),
        CASE(the_context_is_the_given_one_or_the_current_one),
        CASE(auto_takes_the_host_only_if_there_is_no_gpu),
        CASE(a_fault_in_any_driver_call_is_reported_and_loses_nothing),
        CASE(blocks_go_to_the_host_in_one_launch_and_hold_up_no_step),
        CASE(a_save_that_the_driver_refuses_counts_for_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

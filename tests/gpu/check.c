/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For scripts/check-gpu. Host ranks and a CUDA rank share one thread with their leader.
 *
 *   gpu-check compare   random workloads; every array on the GPU must equal the host's,
 *                       and so must what a graph reads that was captured before the first step
 *   gpu-check tier      blocks must come back from the host tier as they went in
 *   gpu-check time      a decode step of 256 sequences, from the upload until it is on the GPU,
 *                       beside a copy of the whole table
 */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/base/clock.h"
#include "tests/workers/cuda_graphs.h"

enum {
    TIMEOUT_MS = 120000,
    MAX_SEQS = 256,
    N_HOSTS = 3,
    N_TIMED = 512,
    BOTH_LAYOUTS = KVSHM_TABLES_DENSE | KVSHM_TABLES_COMPRESSED
};

struct rig {
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_worker
        *hosts[N_HOSTS]; /* the second has the same share of the context as the GPU */
    struct kvshm_worker *gpu;
    cu_graph_exec graph; /* copies the first cache group's dense table */
    kvs_cu_address graph_output;
};

static struct kvs_cuda_driver driver;
static struct {
#define FIELD(name, suffix, ...) kvs_cu_result (*(name))(__VA_ARGS__);
    GRAPH_CALLS(FIELD)
} graphs;
static kvs_cu_stream streams[2];
static struct rig rig;

static void close_rig(void)
{
    if (rig.graph_output)
        driver.MemFree(rig.graph_output);
    kvshm_worker_detach(rig.gpu);
    for (int rank = 0; rank < N_HOSTS; rank++)
        kvshm_worker_detach(rig.hosts[rank]);
    kvshm_sched_close(rig.sched);
    kvshm_leader_close(rig.leader);
    rig = (struct rig){0};
}

static void die(const char *reason)
{
    fprintf(stderr, "gpu-check: %s\n", reason);
    close_rig();
    exit(1);
}

static void check(enum kvshm_status status)
{
    if (status)
        die(kvshm_last_error());
}

/* As PyTorch has it: the primary context is current, and the streams are the caller's. */
static void open_gpu(void)
{
    kvs_cu_context context;
    int gpu;

    check(kvs_cuda_load(&driver));
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, suffix, ...) graphs.name = dlsym(library, "cu" #name #suffix);
    GRAPH_CALLS(FIND)
    check(KVS_CU(&driver, DeviceGet, &gpu, 0));
    check(KVS_CU(&driver, DevicePrimaryCtxRetain, &context, gpu));
    check(KVS_CU(&driver, CtxPushCurrent, context));
    for (int i = 0; i < 2; i++)
        check(KVS_CU(&driver, StreamCreate, &streams[i], KVS_CU_STREAM_NON_BLOCKING));
}

static void open_rig(const struct kvshm_pool_opts *pool, const struct kvshm_tables_opts *tables)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = N_HOSTS + 1, .pool = pool};
    const struct kvshm_worker_opts cuda = {sizeof(cuda), .spin_us = 1000, .device = "cuda",
                                           .tables = tables};
    const struct kvshm_worker_opts host = {sizeof(host), .tables = tables};

    check(kvshm_leader_create(&opts, &rig.leader));
    check(kvshm_sched_create(rig.leader, NULL, &rig.sched));
    for (int rank = 0; rank < N_HOSTS; rank++)
        check(kvshm_worker_attach(kvshm_leader_name(rig.leader), rank, &host, 0, &rig.hosts[rank]));
    check(kvshm_worker_attach(kvshm_leader_name(rig.leader), N_HOSTS, &cuda, 0, &rig.gpu));
}

/* Prompts of the same `family` share a prefix. */
static void submit(uint32_t family, uint32_t n_tokens, uint32_t output_tokens)
{
    static uint32_t prompt[16384];
    const struct kvshm_request_opts opts = {sizeof(opts), .tokens = prompt, .n_tokens = n_tokens,
                                            .output_tokens = output_tokens};

    prompt[0] = family;
    check(kvshm_sched_submit(rig.sched, &opts, NULL));
}

/* Publish what can be planned, and upload it on the host. NULL if nothing can. */
static const struct kvshm_step *next_step(void)
{
    const struct kvshm_step *step;
    enum kvshm_status status = kvshm_sched_plan(rig.sched);

    if (status == KVSHM_WAIT)
        return NULL;
    check(status);
    check(kvshm_step_publish(rig.leader, NULL, 0));
    for (int rank = 0; rank < N_HOSTS; rank++) {
        check(kvshm_worker_next(rig.hosts[rank], 0, &step));
        check(kvshm_worker_upload(rig.hosts[rank], NULL));
        check(kvshm_worker_done(rig.hosts[rank], NULL, 0, 0));
    }
    check(kvshm_worker_next(rig.gpu, 0, &step));
    return step;
}

static void commit(void)
{
    static const uint32_t tokens[MAX_SEQS];
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t n_outputs;

    check(kvshm_step_wait(rig.leader, 0, &batch));
    check(kvshm_sched_commit(rig.sched, tokens, batch->n_samples, &outputs, &n_outputs));
}

static void compare_array(const void *on_gpu, const void *on_host, size_t bytes, const char *what)
{
    void *copy = malloc(bytes + 1);

    check(kvshm_worker_download(rig.gpu, copy, on_gpu, bytes, TIMEOUT_MS));

    int difference = memcmp(copy, on_host, bytes);
    free(copy);
    if (difference)
        die(what);
}

static void compare_tables(uint32_t g, size_t n_rows, size_t row_width)
{
    const struct kvshm_tables *gpu;
    const struct kvshm_tables *host;

    if (kvshm_worker_tables(rig.gpu, g, &gpu))
        return;
    check(kvshm_worker_tables(rig.hosts[1], g, &host));

    size_t table_bytes = n_rows * row_width * host->id_bytes;
    compare_array(gpu->query_offsets, host->query_offsets, (n_rows + 1) * host->length_bytes,
                  "the query offsets differ");
    compare_array(gpu->key_offsets, host->key_offsets, (n_rows + 1) * host->length_bytes,
                  "the key offsets differ");
    compare_array(gpu->lengths, host->lengths, n_rows * host->length_bytes, "the lengths differ");
    compare_array(gpu->dense, host->dense, table_bytes, "the dense tables differ");
    compare_array(gpu->indptr, host->indptr, (n_rows + 1) * host->length_bytes,
                  "the row pointers differ");
    compare_array(gpu->indices, host->indices, table_bytes, "the indices differ");
    compare_array(gpu->last_lengths, host->last_lengths, n_rows * host->length_bytes,
                  "the last lengths differ");
    if (g == 0) {
        void *copy = malloc(table_bytes);

        check(KVS_CU(&driver, MemcpyDtoH, copy, rig.graph_output, table_bytes));
        int difference = memcmp(copy, host->dense, table_bytes);
        free(copy);
        if (difference)
            die("the graph has read another table than the step's");
    }
}

/* Capture a CUDA graph as an engine does: on an inert batch, before the first step. */
static void capture_graph(uint32_t n_rows)
{
    const struct kvshm_tables *tables;
    const struct kvshm_view *view;
    cu_graph graph;

    check(kvshm_worker_wait_pool(rig.gpu, 0, NULL));
    check(kvshm_worker_upload_inert(rig.gpu, n_rows, 1, 100, streams[0], TIMEOUT_MS));
    check(kvshm_worker_tables(rig.gpu, 0, &tables));
    check(kvshm_worker_view(rig.gpu, 0, &view));

    size_t bytes = (size_t)n_rows * view->row_width * tables->id_bytes;
    check(KVS_CU(&driver, MemAlloc, &rig.graph_output, bytes));
    if (graphs.StreamBeginCapture(streams[0], 0) ||
        graphs.MemcpyDtoDAsync(rig.graph_output, (uintptr_t)tables->dense, bytes, streams[0]) ||
        graphs.StreamEndCapture(streams[0], &graph) ||
        graphs.GraphInstantiateWithFlags(&rig.graph, graph, 0))
        die("the graph cannot be captured");
}

static void compare_views(const struct kvshm_step *step)
{
    const struct kvshm_pool_info *pool = kvshm_leader_pool(rig.leader);

    for (uint32_t g = 0; g < pool->n_groups; g++) {
        const struct kvshm_view *gpu;
        const struct kvshm_view *host;

        check(kvshm_worker_view(rig.gpu, g, &gpu));
        check(kvshm_worker_view(rig.hosts[1], g, &host));
        compare_array(gpu->table, host->table, sizeof(int32_t) * pool->max_seqs * host->row_width,
                      "the tables differ");
        compare_array(gpu->positions, host->positions, sizeof(int64_t) * step->n_tokens,
                      "the positions differ");
        compare_array(gpu->slots, host->slots, sizeof(int64_t) * step->n_tokens,
                      "the slots differ");
        compare_array(gpu->copies, step->copies, sizeof(*step->copies) * step->n_copies,
                      "the blocks to copy differ");
        compare_array(gpu->clears, step->clears, sizeof(*step->clears) * step->n_clears,
                      "the blocks to clear differ");
        compare_tables(g, pool->max_seqs, host->row_width);
    }
}

/* Two steps in flight, a change of stream now and then, and some uploads left out. */
static uint64_t compare_workload(struct kvshm_pool_opts pool, uint32_t width_bytes)
{
    uint64_t n_compared = 0;
    unsigned seed = pool.n_blocks;
    const struct kvshm_tables_opts tables = {sizeof(tables), BOTH_LAYOUTS, width_bytes, width_bytes,
                                             .pad_block = -1};

    pool.size = sizeof(pool);
    pool.max_seqs = 24;
    pool.max_seq_tokens = 8192;
    open_rig(&pool, width_bytes ? &tables : NULL);
    if (width_bytes)
        capture_graph(pool.max_seqs);
    for (int i = 0; i < 60; i++)
        submit((uint32_t)rand_r(&seed) % 20, 1 + (uint32_t)rand_r(&seed) % 8000,
               (uint32_t)rand_r(&seed) % 60);
    while (kvshm_sched_stats(rig.sched)->n_waiting || kvshm_sched_stats(rig.sched)->n_running) {
        const struct kvshm_step *step = next_step();

        if (!step) {
            check(kvshm_worker_done(rig.gpu, NULL, 0, TIMEOUT_MS));
            commit();
        } else if (rand_r(&seed) % 32) {
            check(kvshm_worker_upload(rig.gpu, streams[step->number / 8 % 2]));
            if (rig.graph && graphs.GraphLaunch(rig.graph, streams[step->number / 8 % 2]))
                die("the graph cannot be launched");
            if (rand_r(&seed) % 4) {
                compare_views(step);
                n_compared++;
            }
        }
    }
    close_rig();
    return n_compared;
}

static uint64_t compare_workloads(void)
{
    const struct kvshm_group_opts uneven[] = {{sizeof(*uneven), .block_tokens = 32},
                                              {sizeof(*uneven), .block_tokens = 48}};
    const struct kvshm_group_opts hybrid[] = {
        {sizeof(*hybrid), .block_tokens = 64, .kernel_block_tokens = 16, .cp_ranks = 2,
         .cp_interleave = 4},
        {sizeof(*hybrid), .kind = "window", .span_tokens = 500},
        {sizeof(*hybrid), .kind = "mamba", .block_tokens = 96},
    };

    return compare_workload((struct kvshm_pool_opts){.n_blocks = 3750}, 4) +
           compare_workload((struct kvshm_pool_opts){.n_blocks = 60000, .block_tokens = 1}, 0) +
           compare_workload(
               (struct kvshm_pool_opts){.n_blocks = 1875, .n_groups = 2, .groups = uneven}, 8) +
           compare_workload(
               (struct kvshm_pool_opts){
                   .n_blocks = 2000, .n_groups = 3, .groups = hybrid, .draft_tokens = 3},
               4);
}

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void print_times(const char *what, uint64_t ns[N_TIMED])
{
    enum {
        MEDIAN = N_TIMED / 2,
        P99 = N_TIMED * 99 / 100
    };

    qsort(ns, N_TIMED, sizeof(*ns), by_value);
    printf("%s: median %.1f us, p99 %.1f us\n", what, (double)ns[MEDIAN] / 1e3,
           (double)ns[P99] / 1e3);
}

/* The baseline: copying the batch's rows at their full width, from pinned memory. */
static void time_full_copy(void)
{
    const size_t bytes = sizeof(int32_t) * MAX_SEQS * 131072 / 16;
    uint64_t ns[N_TIMED];
    kvs_cu_address table;
    void *pinned;

    check(KVS_CU(&driver, MemAlloc, &table, bytes));
    check(KVS_CU(&driver, MemHostAlloc, &pinned, bytes, 0));
    memset(pinned, 0, bytes);
    for (int n = 0; n < N_TIMED; n++) {
        uint64_t start_ns = kvs_now_ns();

        check(KVS_CU(&driver, MemcpyHtoDAsync, table, pinned, bytes, streams[0]));
        while (driver.StreamQuery(streams[0]) == KVS_CU_NOT_READY)
            continue;
        ns[n] = kvs_now_ns() - start_ns;
    }
    print_times("a copy of the whole table", ns);
    driver.MemFree(table);
    driver.MemFreeHost(pinned);
}

static void time_decode(const struct kvshm_tables_opts *tables)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 65536, .max_seq_tokens = 131072};
    uint64_t queued_ns[N_TIMED];
    uint64_t ready_ns[N_TIMED];

    puts(tables ? "With both layouts in batch order:" : "With the views alone:");
    open_rig(&pool, tables);
    for (uint32_t i = 0; i < MAX_SEQS; i++)
        submit(i, 2048 + i, 2 * N_TIMED);
    for (int n = 0; n < N_TIMED; commit()) {
        const struct kvshm_step *step = next_step();
        bool decodes = step && step->n_tokens == MAX_SEQS;
        uint64_t start_ns = kvs_now_ns();

        check(kvshm_worker_upload(rig.gpu, streams[0]));
        queued_ns[n] = kvs_now_ns() - start_ns;
        check(kvshm_worker_done(rig.gpu, NULL, 0, TIMEOUT_MS));
        ready_ns[n] = kvs_now_ns() - start_ns;
        n += decodes;
    }
    print_times("upload call", queued_ns);
    print_times("upload until complete", ready_ns);
    close_rig();
}

static void time_uploads(void)
{
    time_full_copy();
    time_decode(NULL);
    time_decode(
        &(struct kvshm_tables_opts){sizeof(struct kvshm_tables_opts), .flags = BOTH_LAYOUTS});
}

static void finish_with_transfers(void)
{
    const struct kvshm_step *step;

    check(kvshm_worker_done(rig.gpu, NULL, 0, TIMEOUT_MS));
    check(kvshm_step_commit(rig.leader, NULL, 0));
    while (kvshm_transfer_wait(rig.leader, 0) == KVSHM_TIMED_OUT)
        if (kvshm_worker_next(rig.gpu, 1, &step) != KVSHM_TIMED_OUT)
            die(kvshm_last_error());
}

static void publish_and_take(void)
{
    const struct kvshm_step *step;

    check(kvshm_step_publish(rig.leader, NULL, 0));
    check(kvshm_worker_next(rig.gpu, 0, &step));
    check(kvshm_worker_upload(rig.gpu, streams[0]));
}

/* Two prompts, each as large as the pool, take turns. From the third turn on they are loaded. */
static void check_tier(void)
{
    enum {
        N_BLOCKS = 64,
        PAGE_WORDS = 16384,
        PAGE_BYTES = PAGE_WORDS * sizeof(uint32_t)
    };
    static uint32_t prompt[N_BLOCKS * 16];
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = N_BLOCKS + 1,
                                         .max_seq_tokens = N_BLOCKS * 16, .host_blocks = 256};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .pool = &pool};
    const struct kvshm_worker_opts cuda = {sizeof(cuda), .device = "cuda"};
    const struct kvshm_seq_opts seq_opts = {sizeof(seq_opts), .tokens = prompt,
                                            .n_tokens = N_BLOCKS * 16};
    uint32_t(*pages)[PAGE_WORDS];
    kvs_cu_address kv;

    check(kvshm_leader_create(&opts, &rig.leader));
    check(kvshm_worker_attach(kvshm_leader_name(rig.leader), 0, &cuda, 0, &rig.gpu));
    check(kvshm_worker_wait_pool(rig.gpu, 0, NULL));
    check(KVS_CU(&driver, MemAlloc, &kv, (size_t)pool.n_blocks * PAGE_BYTES));
    check(KVS_CU(&driver, MemHostAlloc, (void **)&pages, (size_t)N_BLOCKS * PAGE_BYTES, 0));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    check(kvshm_worker_register(rig.gpu, &(struct kvshm_buffer){(void *)(uintptr_t)kv, PAGE_BYTES},
                                1));

    for (uint32_t turn = 0; turn < 6; turn++) {
        struct kvshm_entry entry;
        const int32_t *blocks;
        uint32_t n_blocks;
        kvshm_seq seq;

        prompt[0] = turn % 2;
        check(kvshm_seq_create(rig.leader, &seq_opts, &seq));
        check(kvshm_seq_admit(rig.leader, seq, UINT32_MAX, NULL, &entry));
        check(kvshm_seq_blocks(rig.leader, seq, 0, &blocks, &n_blocks));
        publish_and_take();
        for (uint32_t cell = 0; turn < 2 && cell < n_blocks; cell++) {
            for (uint32_t i = 0; i < PAGE_WORDS; i++)
                pages[cell][i] = (turn * N_BLOCKS + cell) * PAGE_WORDS + i;
            check(KVS_CU(&driver, MemcpyHtoDAsync, kv + (size_t)blocks[cell] * PAGE_BYTES,
                         pages[cell], PAGE_BYTES, streams[0]));
        }
        finish_with_transfers();
        if (turn >= 2 && (entry.n_tokens || n_blocks < N_BLOCKS - 2))
            die("a prompt was not loaded from the host tier");
        for (uint32_t cell = 0; cell < n_blocks; cell++) {
            check(KVS_CU(&driver, MemcpyDtoH, pages[0], kv + (size_t)blocks[cell] * PAGE_BYTES,
                         PAGE_BYTES));
            for (uint32_t i = 0; i < PAGE_WORDS; i++)
                if (pages[0][i] != (turn % 2 * N_BLOCKS + cell) * PAGE_WORDS + i)
                    die("a block came back changed");
        }
        check(kvshm_seq_free(rig.leader, seq));
        publish_and_take();
        finish_with_transfers();
    }
    printf("%" PRIu64 " tokens came back unchanged\n",
           kvshm_leader_stats(rig.leader)->loaded_tokens);
    close_rig();
    driver.MemFree(kv);
    driver.MemFreeHost(pages);
}

int main(int argc, char **argv)
{
    const char *what = argc == 2 ? argv[1] : "";

    open_gpu();
    if (strcmp(what, "compare") == 0)
        printf("%" PRIu64 " steps are the same on the device and on the host\n",
               compare_workloads());
    else if (strcmp(what, "tier") == 0)
        check_tier();
    else if (strcmp(what, "time") == 0)
        time_uploads();
    else
        die("usage: gpu-check compare|tier|time");
    return 0;
}

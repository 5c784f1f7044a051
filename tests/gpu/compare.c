/* SPDX-License-Identifier: Apache-2.0 */
/* Holds the GPU's arrays against those of the host back end. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "tests/gpu/checks.h"
#include "tests/gpu/rig.h"

enum {
    TWIN = 1 /* the host's rank that has the same share of the context as the GPU's */
};

struct load {
    uint32_t n_requests;
    uint32_t max_seqs;
    uint32_t prompt_tokens; /* these two are upper bounds */
    uint32_t output_tokens;
    uint32_t step_tokens;
    uint32_t pool_divisor;
};

struct comparison {
    struct rig rig;
    uint64_t step; /* what is being compared, for messages */
    uint32_t group;
    cu_graph_exec graph; /* copies the first cache group's dense table */
    kvs_cu_address graph_output;
};

static void compare_array(struct comparison *c, const void *on_gpu, const void *on_host,
                          size_t bytes, const char *what)
{
    unsigned char *copy = malloc(bytes + 1);
    size_t at = 0;

    if (!copy)
        rig_die(&c->rig, "out of memory");
    rig_check(&c->rig, kvshm_worker_download(c->rig.rank, copy, on_gpu, bytes, RIG_TIMEOUT_MS));
    if (bytes && memcmp(copy, on_host, bytes) != 0) {
        while (copy[at] == ((const unsigned char *)on_host)[at])
            at++;
        rig_die(&c->rig,
                "step %" PRIu64 ", cache group %u: the GPU and the host differ in %s, at byte %zu",
                c->step, c->group, what, at);
    }
    free(copy);
}

static void compare_graph_output(struct comparison *c, const void *on_host, size_t bytes)
{
    void *copy = malloc(bytes);

    if (!copy)
        rig_die(&c->rig, "out of memory");
    rig_check(&c->rig, KVS_CU(&c->rig.gpu->driver, MemcpyDtoH, copy, c->graph_output, bytes));
    if (memcmp(copy, on_host, bytes) != 0)
        rig_die(&c->rig, "step %" PRIu64 ": the graph has read another step's table", c->step);
    free(copy);
}

/* What FlashInfer would be planned from must be what its kernels then read. */
static void compare_host_tables(struct comparison *c, const struct kvshm_tables *gpu,
                                size_t lengths_bytes)
{
    const size_t offsets_bytes = lengths_bytes + gpu->length_bytes;
    const struct kvshm_host_tables *own;

    rig_check(&c->rig, kvshm_worker_host_tables(c->rig.rank, c->group, &own));
    compare_array(c, gpu->query_offsets, own->query_offsets, offsets_bytes,
                  "the host tables' query_offsets");
    compare_array(c, gpu->key_offsets, own->key_offsets, offsets_bytes,
                  "the host tables' key_offsets");
    compare_array(c, gpu->lengths, own->lengths, lengths_bytes, "the host tables' lengths");
    compare_array(c, gpu->indptr, own->indptr, offsets_bytes, "the host tables' indptr");
    compare_array(c, gpu->last_lengths, own->last_lengths, lengths_bytes,
                  "the host tables' last_lengths");
}

static void compare_tables(struct comparison *c, size_t n_rows, size_t row_width)
{
    const struct kvshm_tables *gpu;
    const struct kvshm_tables *host;

    rig_check(&c->rig, kvshm_worker_tables(c->rig.rank, c->group, &gpu));
    rig_check(&c->rig, kvshm_worker_tables(c->rig.hosts[TWIN], c->group, &host));

    size_t table_bytes = n_rows * row_width * host->id_bytes;
    size_t lengths_bytes = n_rows * host->length_bytes;
    size_t offsets_bytes = lengths_bytes + host->length_bytes;
    compare_array(c, gpu->query_offsets, host->query_offsets, offsets_bytes, "query_offsets");
    compare_array(c, gpu->key_offsets, host->key_offsets, offsets_bytes, "key_offsets");
    compare_array(c, gpu->lengths, host->lengths, lengths_bytes, "lengths");
    compare_array(c, gpu->dense, host->dense, table_bytes, "dense");
    compare_array(c, gpu->indptr, host->indptr, offsets_bytes, "indptr");
    compare_array(c, gpu->indices, host->indices, table_bytes, "indices");
    compare_array(c, gpu->last_lengths, host->last_lengths, lengths_bytes, "last_lengths");
    compare_host_tables(c, gpu, lengths_bytes);
    if (c->group == 0)
        compare_graph_output(c, host->dense, table_bytes);
}

static void compare_step(struct comparison *c, const struct kvshm_step *step)
{
    const struct kvshm_pool_info *pool = kvshm_leader_pool(c->rig.leader);

    c->step = step->number;
    for (c->group = 0; c->group < pool->n_groups; c->group++) {
        const struct kvshm_view *gpu;
        const struct kvshm_view *host;

        rig_check(&c->rig, kvshm_worker_view(c->rig.rank, c->group, &gpu));
        rig_check(&c->rig, kvshm_worker_view(c->rig.hosts[TWIN], c->group, &host));
        compare_array(c, gpu->table, host->table,
                      sizeof(int32_t) * pool->max_seqs * host->row_width, "table");
        compare_array(c, gpu->positions, host->positions, sizeof(int64_t) * step->n_tokens,
                      "positions");
        compare_array(c, gpu->slots, host->slots, sizeof(int64_t) * step->n_tokens, "slots");
        compare_array(c, gpu->copies, step->copies, sizeof(*step->copies) * step->n_copies,
                      "copies");
        compare_array(c, gpu->clears, step->clears, sizeof(*step->clears) * step->n_clears,
                      "clears");
        if (c->graph)
            compare_tables(c, pool->max_seqs, host->row_width);
    }
}

/* Capture a CUDA graph as an engine does: on an inert batch, before the first step. */
static void capture_graph(struct comparison *c, uint32_t n_rows)
{
    struct rig *rig = &c->rig;
    const struct gpu *gpu = rig->gpu;
    kvs_cu_stream stream = gpu->streams[0];
    const struct kvshm_tables *tables;
    const struct kvshm_view *view;
    cu_graph graph;

    rig_check(rig, kvshm_worker_upload_inert(rig->rank, n_rows, 1, 100, stream, RIG_TIMEOUT_MS));
    rig_check(rig, kvshm_worker_tables(rig->rank, 0, &tables));
    rig_check(rig, kvshm_worker_view(rig->rank, 0, &view));

    size_t bytes = (size_t)n_rows * view->row_width * tables->id_bytes;
    rig_check(rig, KVS_CU(&gpu->driver, MemAlloc, &c->graph_output, bytes));
    /* Once outside the graph, so that initcheck need not follow a graph's copies. */
    rig_check(rig, GPU_GRAPH_CALL(gpu, MemcpyDtoDAsync, c->graph_output, (uintptr_t)tables->dense,
                                  bytes, stream));
    rig_check(rig, GPU_GRAPH_CALL(gpu, StreamBeginCapture, stream, 0));
    rig_check(rig, GPU_GRAPH_CALL(gpu, MemcpyDtoDAsync, c->graph_output, (uintptr_t)tables->dense,
                                  bytes, stream));
    rig_check(rig, GPU_GRAPH_CALL(gpu, StreamEndCapture, stream, &graph));
    rig_check(rig, GPU_GRAPH_CALL(gpu, GraphInstantiateWithFlags, &c->graph, graph, 0));
}

/* Two steps in flight, a change of stream now and then, and some uploads left out. */
static uint64_t run_steps(struct comparison *c, unsigned seed)
{
    struct rig *rig = &c->rig;
    uint64_t n_compared = 0;

    while (kvshm_sched_stats(rig->sched)->n_waiting || kvshm_sched_stats(rig->sched)->n_running) {
        const struct kvshm_step *step = rig_next_step(rig);

        if (!step) {
            rig_check(rig, kvshm_worker_done(rig->rank, NULL, 0, RIG_TIMEOUT_MS));
            rig_commit(rig);
        } else if (rand_r(&seed) % 32) {
            kvs_cu_stream stream = rig->gpu->streams[step->number / 8 % 2];

            rig_check(rig, kvshm_worker_upload(rig->rank, stream));
            if (c->graph)
                rig_check(rig, GPU_GRAPH_CALL(rig->gpu, GraphLaunch, c->graph, stream));
            if (rand_r(&seed) % 4) {
                compare_step(c, step);
                n_compared++;
            }
        }
    }
    return n_compared;
}

/* The rank has tables in batch order, with integers of width_bytes, unless that is zero. */
static uint64_t compare_workload(const struct gpu *gpu, const struct load *load,
                                 struct kvshm_pool_opts pool, uint32_t width_bytes)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), RIG_BOTH_LAYOUTS, width_bytes,
                                             width_bytes, .pad_block = -1};
    struct comparison c = {.rig = {.gpu = gpu, .n_hosts = RIG_MAX_HOSTS}};
    unsigned seed = pool.n_blocks;

    pool.size = sizeof(pool);
    pool.n_blocks /= load->pool_divisor;
    pool.max_seqs = load->max_seqs;
    pool.max_seq_tokens = load->prompt_tokens + 192;
    pool.max_step_tokens = load->step_tokens;
    rig_open(&c.rig, &pool, width_bytes ? &tables : NULL);
    if (width_bytes)
        capture_graph(&c, pool.max_seqs);
    for (uint32_t i = 0; i < load->n_requests; i++) {
        uint32_t family = (uint32_t)rand_r(&seed) % (load->n_requests / 3);
        uint32_t n_tokens = 1 + (uint32_t)rand_r(&seed) % load->prompt_tokens;

        rig_submit(&c.rig, family, n_tokens, (uint32_t)rand_r(&seed) % load->output_tokens);
    }

    uint64_t n_compared = run_steps(&c, seed);
    rig_close(&c.rig);
    if (c.graph_output)
        gpu->driver.MemFree(c.graph_output);
    return n_compared;
}

void compare_workloads(const struct gpu *gpu, bool is_quick)
{
    /* Even the quick load has rows and entries that are longer than a thread block. */
    const struct load load = is_quick ? (struct load){12, 4, 2000, 20, 1024, 8}
                                      : (struct load){60, 24, 8000, 60, 8192, 1};
    const struct kvshm_group_opts uneven[] = {{sizeof(*uneven), .block_tokens = 32},
                                              {sizeof(*uneven), .block_tokens = 48}};
    const struct kvshm_group_opts hybrid[] = {
        {sizeof(*hybrid), .block_tokens = 64, .kernel_block_tokens = 16, .cp_ranks = 2,
         .cp_interleave = 4},
        {sizeof(*hybrid), .kind = "window", .span_tokens = 500},
        {sizeof(*hybrid), .kind = "mamba", .block_tokens = 96},
    };
    const struct {
        struct kvshm_pool_opts pool;
        uint32_t width_bytes;
    } workloads[] = {
        {{.n_blocks = 3750}, 4},
        {{.n_blocks = 60000, .block_tokens = 1}, 0},
        {{.n_blocks = 1875, .n_groups = 2, .groups = uneven}, 8},
        {{.n_blocks = 2000, .n_groups = 3, .groups = hybrid, .draft_tokens = 3}, 4},
    };
    uint64_t n_compared = 0;

    for (size_t i = 0; i < KVS_COUNT(workloads); i++)
        n_compared += compare_workload(gpu, &load, workloads[i].pool, workloads[i].width_bytes);
    printf("%" PRIu64 " steps are the same on the device and on the host\n", n_compared);
}

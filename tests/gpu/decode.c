/* SPDX-License-Identifier: Apache-2.0 */
/* Times the upload of a decode step, beside a copy of the whole table. */
#include <stdio.h>
#include <string.h>

#include "src/base/clock.h"
#include "tests/gpu/checks.h"
#include "tests/gpu/figures.h"
#include "tests/gpu/rig.h"

enum {
    MAX_SEQ_TOKENS = 131072,
    MAX_SAMPLES = 512,
    TARGET_US = 15 /* on an H100 */
};

static double report(const char *what, uint64_t *ns, uint32_t n_samples)
{
    double median_us = percentile(ns, n_samples, 50) / 1e3;

    printf("  %s: median %.1f µs, p99 %.1f µs\n", what, median_us,
           percentile(ns, n_samples, 99) / 1e3);
    return median_us;
}

/* The baseline: copying the batch's rows at their full width, from pinned memory. */
static double time_full_copy(struct rig *rig, uint32_t n_samples)
{
    const struct kvs_cuda_driver *driver = &rig->gpu->driver;
    const size_t bytes = sizeof(int32_t) * RIG_MAX_SEQS * MAX_SEQ_TOKENS / 16;
    uint64_t ns[MAX_SAMPLES];
    kvs_cu_address table;
    void *pinned;

    puts("Without kvshm:");
    rig_check(rig, KVS_CU(driver, MemAlloc, &table, bytes));
    rig_check(rig, KVS_CU(driver, MemHostAlloc, &pinned, bytes, 0));
    memset(pinned, 0, bytes);
    for (uint32_t n = 0; n < n_samples; n++) {
        uint64_t start_ns = kvs_now_ns();

        rig_check(rig, gpu_copy(rig->gpu, table, (uintptr_t)pinned, bytes));
        ns[n] = kvs_now_ns() - start_ns;
    }
    driver->MemFree(table);
    driver->MemFreeHost(pinned);
    return report("a copy of the whole table", ns, n_samples);
}

/* A step counts once every sequence decodes. None ends while the others' prompts are computed. */
static double time_uploads(struct rig *rig, const struct kvshm_tables_opts *tables,
                           uint32_t prompt_tokens, uint32_t n_samples)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 65536,
                                         .max_seq_tokens = MAX_SEQ_TOKENS};
    uint64_t queued_ns[MAX_SAMPLES];
    uint64_t ready_ns[MAX_SAMPLES];

    puts(tables ? "With both layouts in batch order:" : "With the views alone:");
    rig_open(rig, &pool, tables);
    for (uint32_t i = 0; i < RIG_MAX_SEQS; i++)
        rig_submit(rig, i, prompt_tokens + i % 16, 2 * MAX_SAMPLES);
    for (uint32_t n = 0; n < n_samples; rig_commit(rig)) {
        const struct kvshm_step *step = rig_next_step(rig);

        if (!step)
            rig_die(rig, "the sequences have ended after %u of %u decode steps", n, n_samples);

        bool decodes = step->n_entries == RIG_MAX_SEQS && step->n_tokens == RIG_MAX_SEQS;
        uint64_t start_ns = kvs_now_ns();
        rig_check(rig, kvshm_worker_upload(rig->rank, rig->gpu->streams[0]));
        queued_ns[n] = kvs_now_ns() - start_ns;
        rig_check(rig, kvshm_worker_done(rig->rank, NULL, 0, RIG_TIMEOUT_MS));
        ready_ns[n] = kvs_now_ns() - start_ns;
        n += decodes;
    }
    rig_close(rig);
    report("the upload call", queued_ns, n_samples);
    return report("from that call until the step is done", ready_ns, n_samples);
}

void time_decode(const struct gpu *gpu, bool is_quick)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), .flags = RIG_BOTH_LAYOUTS};
    const uint32_t prompt_tokens = is_quick ? 16 : 2048;
    const uint32_t n_samples = is_quick ? 3 : MAX_SAMPLES;
    struct rig rig = {.gpu = gpu};
    double copy_us = time_full_copy(&rig, n_samples);
    double views_us = time_uploads(&rig, NULL, prompt_tokens, n_samples);
    double tables_us = time_uploads(&rig, &tables, prompt_tokens, n_samples);

    printf("ready in %.1f µs (target %d µs: %s), or %.1f µs with tables in batch order "
           "(target %d µs: %s); a copy of the whole table takes %.1f µs\n",
           views_us, TARGET_US, verdict(views_us <= TARGET_US), tables_us, TARGET_US,
           verdict(tables_us <= TARGET_US), copy_us);
}

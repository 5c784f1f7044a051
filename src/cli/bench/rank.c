/* SPDX-License-Identifier: Apache-2.0 */
/* The rank of kvshm bench. It runs no model, and its transfers move next to no bytes. */
#include "src/cli/bench/rank.h"

#include <stdlib.h>
#include <string.h>

#include "src/cli/bench/workload.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"

uint32_t sample_tokens(const struct kvshm_entry *entries, uint32_t n_entries, uint32_t n_tokens,
                       const uint32_t *inputs, uint32_t *ids)
{
    uint32_t n = 0;

    if (n_tokens == n_entries) {
        for (; n < n_entries; n++)
            ids[n] = inputs[n] + 1;
        return n;
    }
    for (uint32_t i = 0; i < n_entries; inputs += entries[i++].n_tokens)
        for (uint32_t at = 0, n_accepted = i % (entries[i].n_drafts + 1U);
             at <= entries[i].n_drafts; at++)
            ids[n++] = at <= n_accepted ? *inputs + 1 : KVSHM_NO_TOKEN;
    return n;
}

static enum kvshm_status next_by_polling(struct kvshm_worker *worker,
                                         const struct kvshm_step **step)
{
    int fd;
    enum kvshm_status status = kvshm_worker_fd(worker, &fd);

    while (!status && (status = kvshm_worker_next(worker, 0, step)) == KVSHM_TIMED_OUT) {
        await_readable(fd);
        status = kvshm_worker_poll(worker);
    }
    return status;
}

static enum kvshm_status register_pages(struct kvshm_worker *worker, void **pages)
{
    const struct kvshm_pool_info *pool;
    enum kvshm_status status = kvshm_worker_wait_pool(worker, BENCH_TIMEOUT_MS, &pool);

    if (status)
        return status;
    *pages = must_alloc(pool->n_blocks, BENCH_PAGE_BYTES);
    memset(*pages, 1, (size_t)pool->n_blocks * BENCH_PAGE_BYTES);
    return kvshm_worker_register(worker, &(struct kvshm_buffer){*pages, BENCH_PAGE_BYTES}, 1);
}

int member_bench_rank(int argc, char **argv)
{
    struct reply *reply = must_alloc(1, reply_bytes(BENCH_MAX_SEQS * (1 + BENCH_MAX_DRAFTS)));
    bool uploads = argc > 1 && strchr(argv[1], 'u');
    bool polls = argc > 1 && strchr(argv[1], 'p');
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    void *pages = NULL;
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, BENCH_TIMEOUT_MS, &worker);

    if (!status && argc > 1 && strchr(argv[1], 's'))
        status = register_pages(worker, &pages);

    while (!status && !(status = polls ? next_by_polling(worker, &step)
                                       : kvshm_worker_next(worker, BENCH_TIMEOUT_MS, &step))) {
        uint64_t before = kvshm_worker_get(worker)->upload_bytes;
        uint32_t n = 0;

        if (uploads)
            status = kvshm_worker_upload(worker, NULL);
        reply->upload_bytes = kvshm_worker_get(worker)->upload_bytes - before;
        for (uint32_t i = 0; !status && i < step->n_transfers; i++)
            status = kvshm_worker_end_transfer(worker, step->transfers[i].ticket, KVSHM_ALL_TOKENS);
        if (step->payload_bytes)
            n = sample_tokens(step->entries, step->n_entries, step->n_tokens, step->payload,
                              reply->tokens);
        if (!status)
            status = kvshm_worker_done(worker, reply, reply_bytes(n), BENCH_TIMEOUT_MS);
    }

    int exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(worker);
    free(pages);
    free(reply);
    return exit_status;
}

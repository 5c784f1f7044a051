/* SPDX-License-Identifier: Apache-2.0 */
/* The rank of kvshm bench. It runs no model: it answers input token t with t + 1. */
#include "src/cli/bench/rank.h"

#include <stdlib.h>

#include <kvshm/kvshm.h>

#include "src/cli/bench/workload.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"

int member_bench_rank(int argc, char **argv)
{
    struct reply *reply = must_alloc(1, reply_bytes(BENCH_MAX_SEQS));
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, BENCH_TIMEOUT_MS, &worker);

    (void)argv;
    while (!status && !(status = kvshm_worker_next(worker, BENCH_TIMEOUT_MS, &step))) {
        uint64_t before = kvshm_worker_get(worker)->upload_bytes;
        const uint32_t *inputs = step->payload;
        uint32_t n = step->payload_bytes ? step->n_entries : 0;

        if (argc > 1)
            status = kvshm_worker_upload(worker, NULL);
        reply->upload_bytes = kvshm_worker_get(worker)->upload_bytes - before;
        for (uint32_t i = 0; i < n; i++)
            reply->tokens[i] = inputs[i] + 1;
        if (!status)
            status = kvshm_worker_done(worker, reply, reply_bytes(n), BENCH_TIMEOUT_MS);
    }

    int exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(worker);
    free(reply);
    return exit_status;
}

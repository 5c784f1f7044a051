/* SPDX-License-Identifier: Apache-2.0 */
/* A rank for leader.c and planner.c. Its "model" predicts the last input token plus one. */
#include <stdio.h>

#include <kvshm/kvshm.h>

enum {
    MAX_SEQS = 256,
    TIMEOUT_MS = 60000
};

int main(void)
{
    uint32_t last_sampled[MAX_SEQS] = {0}; /* by row; the input of an entry with a pending token */
    uint32_t sampled[MAX_SEQS];            /* by entry */
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, TIMEOUT_MS, &worker);

    while (!status && !(status = kvshm_worker_next(worker, TIMEOUT_MS, &step)) &&
           !(status = kvshm_worker_upload(worker, NULL))) {
        const uint32_t *inputs = (const uint32_t *)step->payload;

        /* A real model would run here, on the table and slots of kvshm_worker_view(). */
        for (uint32_t i = 0; i < step->n_entries; i++) {
            const struct kvshm_entry *entry = &step->entries[i];
            uint32_t token = inputs[entry->n_tokens - 1]; /* the entry's last input */

            if (entry->flags & KVSHM_ENTRY_PENDING) /* the payload has KVSHM_NO_TOKEN there */
                token = last_sampled[entry->row];
            sampled[i] = last_sampled[entry->row] = token + 1;
            inputs += entry->n_tokens;
        }
        status = kvshm_worker_done(worker, sampled, step->n_entries * sizeof(*sampled), TIMEOUT_MS);
    }
    if (status != KVSHM_CLOSED)
        fprintf(stderr, "worker: %s\n", kvshm_last_error());
    kvshm_worker_detach(worker);
    return status != KVSHM_CLOSED;
}

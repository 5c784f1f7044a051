/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/steps.h"

void kvs_steps_init(struct kvs_steps *steps, struct kvs_tickets *tickets,
                    struct kvs_store_link *store, struct kvs_mail *mail)
{
    struct kvs_segment *segment = tickets->ranks->segment;
    uint64_t published = atomic_load(&segment->header->published);

    /* An earlier leader's steps in flight are not ours to commit, so they count as over. */
    *steps = (struct kvs_steps){
        .timeline = {.published = published, .committed = published},
        .replies_erased = published,
        .cache = tickets->seqs->cache,
        .seqs = tickets->seqs,
        .tickets = tickets,
        .store = store,
        .segment = segment,
        .ranks = tickets->ranks,
        .mail = mail,
        .changes = tickets->changes,
    };
}

void kvs_steps_carve(struct kvs_steps *steps, struct kvs_arena *arena,
                     const struct kvs_config *config)
{
    uint32_t max_transfers = config->has_transfers ? KVSHM_MAX_TRANSFERS : 0;

    for (uint32_t i = 0; i <= steps->segment->params.steps_in_flight; i++) {
        struct kvs_batch *batch = &steps->batches[i];

        batch->entries = kvs_arena_take(arena, config->n_rows, sizeof(*batch->entries));
        batch->seqs = kvs_arena_take(arena, config->n_rows, sizeof(*batch->seqs));
        batch->inputs = kvs_arena_take(arena, config->n_rows, sizeof(*batch->inputs));
        kvs_block_ops_carve(&batch->ops, arena, config);
        batch->transfers = kvs_arena_take(arena, max_transfers, sizeof(*batch->transfers));
        batch->moves = kvs_arena_take(arena, kvs_tickets_max_moves(config), sizeof(*batch->moves));
    }
}

void kvs_steps_open_plan(struct kvs_steps *steps)
{
    uint64_t step = steps->timeline.published + 1;
    struct kvs_batch *plan = &steps->batches[kvs_steps_batch_index(steps, step)];

    plan->view = (struct kvshm_batch){
        .step = step,
        .entries = plan->entries,
        .seqs = plan->seqs,
        .copies = plan->ops.copies,
        .clears = plan->ops.clears,
        .transfers = plan->transfers,
        .moves = plan->moves,
    };
    kvs_block_ops_clear(&plan->ops);
    plan->n_inputs = 0;
    plan->n_admitted = 0;
    plan->data_bytes = 0;
    steps->plan = plan;
    kvs_tickets_count_in(steps->tickets, &plan->view);
}

struct kvs_open_ops kvs_steps_open_ops(const struct kvs_steps *steps)
{
    struct kvs_open_ops open = {0};

    for (uint64_t step = steps->timeline.committed + 1; step <= steps->plan->view.step; step++)
        open.steps[open.n_steps++] = &kvs_steps_batch(steps, step)->ops;
    return open;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's transfers: reporting them, and for the host tier carrying them out. */
#include <stdlib.h>
#include <string.h>

#include "workers/worker.h"

void kvs_transfers_take(struct kvshm_worker *worker, const struct kvshm_step *step)
{
    struct kvs_transfers *transfers = &worker->transfers;

    for (const struct kvshm_transfer *t = step->transfers; t < step->transfers + step->n_transfers;
         t++) {
        bool blocks_step = t->type == KVSHM_TRANSFER_LOAD;

        transfers->open[t->ticket % KVSHM_MAX_TRANSFERS] =
            (struct kvs_open_transfer){t->ticket, blocks_step ? step->number : 0};
        transfers->n_awaited[kvs_segment_ring_entry(&worker->segment, step->number)] += blocks_step;
    }
    transfers->n_open += step->n_transfers;
}

void kvs_transfers_orphan(struct kvs_transfers *transfers)
{
    for (struct kvs_open_transfer *open = transfers->open;
         open < transfers->open + KVSHM_MAX_TRANSFERS; open++) {
        if (open->ticket)
            transfers->orphans[transfers->n_orphans++] = open->ticket;
        open->ticket = 0;
    }
    transfers->n_open = 0;
}

static bool report_orphan(struct kvshm_worker *worker, uint64_t ticket)
{
    struct kvs_transfers *transfers = &worker->transfers;

    for (uint32_t i = 0; i < transfers->n_orphans; i++) {
        if (transfers->orphans[i] == ticket) {
            transfers->orphans[i] = transfers->orphans[--transfers->n_orphans];
            atomic_store_explicit(&worker->own->n_orphans, transfers->n_orphans,
                                  memory_order_release);
            kvs_wakeup_signal(&worker->own->leader_wakeup);
            return true;
        }
    }
    return false;
}

/* The ring has room: a ticket's slot is reused only once the leader has read every report of it. */
static void report(struct kvshm_worker *worker, uint64_t ticket, uint32_t valid_tokens)
{
    struct kvs_open_transfer *open = &worker->transfers.open[ticket % KVSHM_MAX_TRANSFERS];
    uint64_t n_reports = atomic_load_explicit(&worker->own->n_reports, memory_order_relaxed);

    if (open->awaited_by > worker->done)
        worker->transfers.n_awaited[kvs_segment_ring_entry(&worker->segment, open->awaited_by)]--;
    open->ticket = 0;
    worker->transfers.n_open--;
    worker->own->reports[n_reports % KVSHM_MAX_TRANSFERS] =
        (struct kvs_report){(uint32_t)ticket, valid_tokens};
    /* The leader must see the report, and may then give the blocks to others. */
    atomic_store_explicit(&worker->own->n_reports, n_reports + 1, memory_order_release);
    kvs_wakeup_signal(&worker->own->leader_wakeup);
}

enum kvshm_status kvshm_worker_end_transfer(struct kvshm_worker *worker, uint64_t ticket,
                                            uint32_t valid_tokens)
{
    enum kvshm_status status = KVSHM_OK;

    if (!worker)
        return KVS_FAIL_NULL("worker");
    if (worker->segment.shape.host_blocks)
        status = KVS_FAIL(KVSHM_INVALID, "the library reports the host tier's transfers itself");
    else if (ticket && worker->transfers.open[ticket % KVSHM_MAX_TRANSFERS].ticket == ticket)
        report(worker, ticket, valid_tokens);
    else if (!report_orphan(worker, ticket))
        status = KVS_FAIL(KVSHM_STALE, "transfer %" PRIu64 " was reported, or never taken", ticket);
    return kvs_worker_explain(worker, status);
}

static enum kvshm_status check_buffers(const struct kvshm_worker *worker,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint64_t *block_bytes)
{
    if (!worker->has_pool || !worker->segment.shape.host_blocks || worker->transfers.buffers)
        return KVS_FAIL(KVSHM_INVALID, "buffers are registered once, after kvshm_worker_wait_pool, "
                                       "and only for a pool with host_blocks");
    if (!buffers || !n_buffers || n_buffers > 2 * KVSHM_MAX_LAYERS)
        return KVS_FAIL(KVSHM_INVALID, "it cannot have %u buffers at %p", n_buffers,
                        (const void *)buffers);
    for (uint32_t i = 0; i < n_buffers; i++) {
        if (!buffers[i].address || !buffers[i].page_bytes || buffers[i].page_bytes > UINT32_MAX)
            return KVS_FAIL(KVSHM_INVALID, "buffer %u cannot have pages of %" PRIu64 " bytes at %p",
                            i, buffers[i].page_bytes, buffers[i].address);
        *block_bytes += buffers[i].page_bytes;
    }
    return KVSHM_OK;
}

static enum kvshm_status register_buffers(struct kvshm_worker *worker,
                                          const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    struct kvs_transfers *transfers = &worker->transfers;
    uint32_t n_blocks = worker->segment.shape.host_blocks;
    uint64_t block_bytes = 0;
    size_t bytes = 0;
    enum kvshm_status status = check_buffers(worker, buffers, n_buffers, &block_bytes);

    if (status)
        return status;

    struct kvshm_buffer *own = reallocarray(NULL, n_buffers, sizeof(*own));
    if (!own || __builtin_mul_overflow(block_bytes, n_blocks, &bytes))
        status = KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    if (!status)
        status = worker->backend->allocate_tier(worker->device, bytes, &transfers->tier);
    if (status) {
        free(own);
        return KVS_FAIL(status, "cannot hold %u host blocks of %" PRIu64 " bytes: %s", n_blocks,
                        block_bytes, kvshm_last_error());
    }
    kvs_placer_place_memory(&worker->placer, transfers->tier, bytes);
    worker->own->tier_node = kvs_node_of_own(transfers->tier, bytes);
    transfers->buffers = memcpy(own, buffers, n_buffers * sizeof(*own));
    transfers->n_buffers = n_buffers;
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_register(struct kvshm_worker *worker,
                                        const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, register_buffers(worker, buffers, n_buffers));
}

/* Moves that are neighbours on both sides, in either order. */
struct run {
    uint64_t block;
    uint64_t place;
    uint32_t length;
};

/* A sequence's blocks are released last first, so the next one often gets them falling. */
static struct run run_at(const struct kvshm_move *moves, uint32_t n_moves)
{
    struct run run = {(uint64_t)moves->block, moves->place, 1};

    for (; run.length < n_moves; run.length++) {
        uint64_t block = (uint64_t)moves[run.length].block;
        uint64_t place = moves[run.length].place;

        if (block + 1 == run.block && place + 1 == run.place)
            run = (struct run){block, place, run.length};
        else if (block != run.block + run.length || place != run.place + run.length)
            break;
    }
    return run;
}

/* The tier has each buffer's pages together, so that a run is one copy in each. */
static bool copy_run(const struct kvshm_worker *worker, struct run run, bool saves)
{
    const struct kvs_transfers *transfers = &worker->transfers;
    char *tier = transfers->tier;

    for (uint32_t b = 0; b < transfers->n_buffers; b++) {
        uint64_t page_bytes = transfers->buffers[b].page_bytes;
        char *on_device = (char *)transfers->buffers[b].address + run.block * page_bytes;
        char *on_host = tier + run.place * page_bytes;

        if (worker->backend->move(worker->device, saves ? on_host : on_device,
                                  saves ? on_device : on_host, run.length * page_bytes))
            return false;
        tier += worker->segment.shape.host_blocks * page_bytes;
    }
    return true;
}

static bool copy_moves(const struct kvshm_worker *worker, const struct kvshm_move *moves,
                       const struct kvshm_transfer *transfer)
{
    struct run run;

    for (uint32_t i = 0; i < transfer->n_moves; i += run.length) {
        run = run_at(moves + i, transfer->n_moves - i);
        if (!copy_run(worker, run, transfer->type == KVSHM_TRANSFER_SAVE))
            return false;
    }
    return true;
}

/* Their blocks are idle or final by the time they are published, so they wait for no step. */
void kvs_transfers_start(struct kvshm_worker *worker, uint64_t step_number)
{
    struct kvs_transfers *transfers = &worker->transfers;

    while (worker->segment.shape.host_blocks && transfers->started < step_number) {
        const struct kvshm_step *step =
            &worker->steps[kvs_segment_ring_entry(&worker->segment, ++transfers->started)];

        for (const struct kvshm_transfer *t = step->transfers;
             t < step->transfers + step->n_transfers; t++) {
            bool whole = transfers->buffers && copy_moves(worker, step->moves + t->first_move, t);

            transfers->queued[transfers->n_queued++ % KVSHM_MAX_TRANSFERS] =
                (struct kvs_queued_transfer){t->ticket, whole ? KVSHM_ALL_TOKENS : 0};
        }
    }
}

/* One mark is on the device at a time. When it is reached, all that was queued before it is over.
 */
enum kvshm_status kvs_transfers_poll(struct kvshm_worker *worker)
{
    struct kvs_transfers *transfers = &worker->transfers;
    enum kvshm_status status = KVSHM_OK;

    while (!status && kvs_transfers_are_moving(transfers)) {
        bool is_new = transfers->n_marked == transfers->n_reported;

        if (is_new && transfers->buffers)
            status = worker->backend->mark_moves(worker->device);
        if (is_new && !status)
            transfers->n_marked = transfers->n_queued;
        if (!status && transfers->buffers)
            status = worker->backend->poll_moves(worker->device);
        for (; !status && transfers->n_reported < transfers->n_marked; transfers->n_reported++) {
            const struct kvs_queued_transfer *done =
                &transfers->queued[transfers->n_reported % KVSHM_MAX_TRANSFERS];

            report(worker, done->ticket, done->valid_tokens);
        }
    }
    return status == KVSHM_WAIT ? KVSHM_OK : status;
}

/* SPDX-License-Identifier: Apache-2.0 */
#ifndef KVS_WORKERS_LINK_REPORTER_H
#define KVS_WORKERS_LINK_REPORTER_H

#include <stdbool.h>

#include <kvshm/worker.h>

struct kvs_open_transfer {
    uint64_t ticket;
    uint64_t awaited_by; /* the step that cannot be done before it, or zero */
};

struct kvs_queued_transfer {
    uint64_t ticket;
    uint32_t valid_tokens;
};

struct kvs_transfers {
    struct kvs_open_transfer open[KVSHM_MAX_TRANSFERS];
    uint32_t n_awaited[KVSHM_MAX_IN_FLIGHT]; /* for each step's slot */
    uint32_t n_open;

    /* Tickets of earlier leaders. Their reports only lower a count. */
    uint64_t orphans[KVSHM_MAX_TRANSFERS];
    uint32_t n_orphans;

    /* The host tier. The counters run freely. */
    struct kvshm_buffer *buffers;
    uint32_t n_buffers;
    void *tier;
    uint64_t started; /* the newest step whose transfers are queued */
    uint64_t n_queued;
    uint64_t n_marked;
    uint64_t n_reported;
    struct kvs_queued_transfer queued[KVSHM_MAX_TRANSFERS];
};

/* Note the transfers of a step that has just been taken. */
void kvs_transfers_take(struct kvshm_worker *worker, const struct kvshm_step *step);

/* The leader is a new one. There is room for all that are open to become orphans. */
void kvs_transfers_orphan(struct kvs_transfers *transfers);

/* Queue the host tier's copies, for the steps up to this one. Without buffers they all fail. */
void kvs_transfers_start(struct kvshm_worker *worker, uint64_t step_number);

/* Report those that have completed. Never blocks. */
enum kvshm_status kvs_transfers_poll(struct kvshm_worker *worker);

static inline bool kvs_transfers_are_moving(const struct kvs_transfers *transfers)
{
    return transfers->n_reported < transfers->n_queued;
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Where everything lies, given the sizes in the header. */
#ifndef KVS_SHM_LAYOUT_H
#define KVS_SHM_LAYOUT_H

#include "shm/format.h"
#include "src/base/arith.h"

/* One process's pointers into one slot of the step ring. */
struct kvs_frame {
    struct kvs_frame_head *head;
    struct kvshm_entry *entries;
    struct kvshm_row_event *released;
    struct kvshm_row_event *started;
    struct kvs_edit *edits;
    struct kvshm_copy *copies;
    int32_t *clears;
    struct kvshm_transfer *transfers;
    struct kvshm_move *moves;
    char *model_id; /* that the step is for, without a terminator */
    void *payload;
    int32_t *tables[KVSHM_MAX_GROUPS];
};

/* The cells in the tables of all cache groups, counted in kernel blocks. */
static inline uint64_t kvs_shape_cells(const struct kvs_shape *shape)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++)
        cells +=
            (uint64_t)shape->pool.max_seqs * shape->groups[g].row_width * shape->groups[g].split;
    return cells;
}

static inline uint32_t kvs_shape_max_copies(const struct kvs_shape *shape)
{
    return shape->pool.max_seqs * shape->pool.n_groups;
}

static inline uint32_t kvs_shape_max_transfers(const struct kvs_shape *shape)
{
    return shape->max_moves ? KVSHM_MAX_TRANSFERS : 0;
}

/* A row can change at both of its ends. */
static inline uint32_t kvs_shape_max_edits(const struct kvs_shape *shape)
{
    return 2 * shape->pool.max_seqs * shape->pool.n_groups;
}

/* The header and the message ring. */
uint64_t kvs_layout_control_bytes(const struct kvs_params *params);

/* The step ring. A group without ranks has none. Fills frames[] if start is not NULL. */
uint64_t kvs_layout_ring(const struct kvs_params *params, const struct kvs_shape *shape,
                         char *start, struct kvs_frame *frames);

static inline uint64_t kvs_layout_ring_bytes(const struct kvs_params *params,
                                             const struct kvs_shape *shape)
{
    return kvs_layout_ring(params, shape, NULL, NULL);
}

/* One rank's part of the sync object. */
uint64_t kvs_layout_rank_bytes(const struct kvs_params *params);

static inline uint64_t kvs_layout_sync_bytes(const struct kvs_params *params)
{
    return params->n_ranks * kvs_layout_rank_bytes(params) + KVS_REGION_BYTES;
}

/* For a reply or for a failure's text. */
static inline uint32_t kvs_layout_reply_room(const struct kvs_params *params)
{
    return kvs_max(params->reply_bytes, KVS_FAILURE_BYTES);
}

/* The reply to a step in `ring_entry`, or with slot == steps_in_flight the reply to a message. */
struct kvs_reply *kvs_layout_reply(const struct kvs_params *params, struct kvs_rank *rank,
                                   uint32_t ring_entry);

#endif

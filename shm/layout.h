/* SPDX-License-Identifier: Apache-2.0 */
/* Computes the offset and size of each region in shm/format.h from the sizes in the header. */
#ifndef KVS_SHM_LAYOUT_H
#define KVS_SHM_LAYOUT_H

#include "shm/format.h"
#include "src/base/folded_row.h"

/* One process's pointers into one entry of the step ring. See struct kvs_frame_head. */
struct kvs_frame {
    struct kvs_frame_head *head;
    struct kvshm_entry *entries;
    struct kvshm_row_event *released;
    struct kvshm_row_event *started;
    struct kvshm_row_event *finished;
    uint32_t *data_sizes; /* one for each started row */
    char *data;
    struct kvs_edit *edits;
    struct kvshm_copy *copies;
    int32_t *clears;
    struct kvshm_transfer *transfers;
    struct kvshm_move *moves;
    char *model_id; /* the model that the step is for, without a terminator */
    void *payload;
    int32_t *tables[KVSHM_MAX_GROUPS];             /* see shm/table_versions.h */
    const int32_t *whole_tables[KVSHM_MAX_GROUPS]; /* the same, but NULL if folded */
};

/* How many cells of a row are stored, at most. */
static inline uint32_t kvs_shape_row_cells(const struct kvs_group_shape *group)
{
    return group->fold_cells ? group->fold_cells : group->row_width;
}

/* The size of one version of a cache group's table. */
static inline uint64_t kvs_shape_table_bytes(const struct kvs_shape *shape, uint32_t g)
{
    return sizeof(int32_t) * shape->pool.max_seqs *
           kvs_row_words(shape->groups[g].row_width, shape->groups[g].fold_cells);
}

/* The stored cells in the tables of all cache groups, counted in kernel blocks. */
static inline uint64_t kvs_shape_cells(const struct kvs_shape *shape)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++)
        cells += (uint64_t)shape->pool.max_seqs * kvs_shape_row_cells(&shape->groups[g]) *
                 shape->groups[g].split;
    return cells;
}

static inline uint32_t kvs_shape_max_copies(const struct kvs_shape *shape)
{
    return shape->pool.max_seqs * shape->pool.n_groups;
}

/* One for each released row, and as many again for sequences that ended without a row. */
static inline uint32_t kvs_shape_max_finished(const struct kvs_shape *shape)
{
    return 2 * shape->pool.max_seqs;
}

/* The room that a sequence's data takes in a frame. */
static inline uint64_t kvs_data_span(uint64_t bytes)
{
    return kvs_round_up(bytes, KVS_DATA_ALIGN);
}

static inline uint32_t kvs_layout_data_room(const struct kvs_params *params)
{
    return (uint32_t)kvs_data_span(params->payload_bytes);
}

static inline uint32_t kvs_shape_max_transfers(const struct kvs_shape *shape)
{
    return shape->max_moves ? KVSHM_MAX_TRANSFERS : 0;
}

/* In one step a row can change at both of its ends, which takes two edits. */
static inline uint32_t kvs_shape_max_edits(const struct kvs_shape *shape)
{
    return 2 * shape->pool.max_seqs * shape->pool.n_groups;
}

/* The size of the header and the message ring together. */
uint64_t kvs_layout_control_bytes(const struct kvs_params *params);

/*
 * Returns the size of the step ring, which is zero without ranks. Fills frames[] if start is not
 * NULL.
 */
uint64_t kvs_layout_ring(const struct kvs_params *params, const struct kvs_shape *shape,
                         char *start, struct kvs_frame *frames);

static inline uint64_t kvs_layout_ring_bytes(const struct kvs_params *params,
                                             const struct kvs_shape *shape)
{
    return kvs_layout_ring(params, shape, NULL, NULL);
}

/* The size of one rank's part of the sync object. */
uint64_t kvs_layout_rank_bytes(const struct kvs_params *params);

static inline uint64_t kvs_layout_sync_bytes(const struct kvs_params *params)
{
    return kvs_params_workers(params) * kvs_layout_rank_bytes(params) + KVS_REGION_BYTES;
}

/* The size of a reply buffer, which must also fit the text of a failure. */
static inline uint32_t kvs_layout_reply_room(const struct kvs_params *params)
{
    return kvs_max(params->reply_bytes, KVS_FAILURE_BYTES);
}

/* The reply to the step in `ring_entry`. The value steps_in_flight selects a message's reply. */
struct kvs_reply *kvs_layout_reply(const struct kvs_params *params, struct kvs_rank *rank,
                                   uint32_t ring_entry);

#endif

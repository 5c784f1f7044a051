/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One group's block table as the leader plans it. It guards the width of its rows, keeps every
 * cell past a row's length null, and remembers which cells have changed.
 */
#ifndef KVS_CACHE_TABLE_H
#define KVS_CACHE_TABLE_H

#include <stdbool.h>

#include <kvshm/status.h>

#include "src/base/arith.h"

/* Only the leader writes it. */
struct kvs_row {
    uint32_t length;
    uint32_t undo_length; /* before the row's last allocation */
    uint32_t dirty_start; /* the cells changed since the last kvs_table_pop_change() */
    uint32_t dirty_end;   /* zero if there are none */
};

_Static_assert(sizeof(struct kvs_row) == 16, "format");

struct kvs_table {
    int32_t *cells;
    struct kvs_row *rows;
    uint32_t *dirty_rows;
    uint32_t n_dirty;
    uint32_t n_rows;
    uint32_t width;
    uint32_t group;
};

/* Of the n_cells from `start` on, the first n_ids lie inside the row and the rest are null. */
struct kvs_change {
    uint32_t row;
    uint32_t start;
    uint32_t n_cells;
    uint32_t n_ids;
};

/* Zeroed memory is an empty table. */
void kvs_table_carve(struct kvs_table *table, struct kvs_arena *arena, uint32_t group,
                     uint32_t n_rows, uint32_t width);

static inline int32_t *kvs_table_row(const struct kvs_table *table, uint32_t row)
{
    return table->cells + (size_t)row * table->width;
}

/* KVSHM_ROW_FULL unless the row has n more cells. */
enum kvshm_status kvs_table_check_room(const struct kvs_table *table, uint32_t row, uint32_t n);

/* Refuses as kvs_table_check_room() does. */
enum kvshm_status kvs_table_append(struct kvs_table *table, uint32_t row, const int32_t *ids,
                                   uint32_t n);

/* Shorten the row to `length` cells, if it is longer. */
void kvs_table_cut(struct kvs_table *table, uint32_t row, uint32_t length);

/* Take one row's changes, or return false. No cell is named twice before it changes again. */
bool kvs_table_pop_change(struct kvs_table *table, struct kvs_change *change);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One cache group's block table, as the leader plans it. It refuses to overfill a row, keeps every
 * cell past a row's length null, and remembers which cells have changed since the last step.
 *
 * It is in shared memory, where only the leader writes it. Ranks never read this table: each step
 * has a copy that stays unchanged while they use it. Inspectors bound every length and id that they
 * read, and a successor uses the ids only for the order of eviction. So it needs no lock, and a
 * half-written row harms nobody.
 *
 * A table can be folded. Its whole rows are then in private memory, of which only the pages that
 * rows have reached are ever touched, and shared memory has the last n_slots cells of each row.
 * Only a long lookahead makes a row hold blocks before those, and its step does not read them.
 */
#ifndef KVS_CACHE_POOL_TABLE_H
#define KVS_CACHE_POOL_TABLE_H

#include <stdbool.h>

#include <kvshm/status.h>

#include "src/base/folded_row.h"

struct kvs_row {
    uint32_t length;
    uint32_t first; /* the cells before this one are null */
    /* The coordinator owns these six. The table only keeps them with the row. */
    uint32_t keyed;       /* those before this one have their keys, or will get none */
    uint32_t offered;     /* those before this one were offered to be saved */
    uint32_t undo_length; /* `length` and `keyed` from before the row's last allocation */
    uint32_t undo_keyed;
    uint32_t partial_tokens;  /* the length that its last partial key stands for */
    uint32_t offered_partial; /* and the last such length that was offered to the store */
    /* Changes since the last kvs_table_pop_change(). A window changes at both of its ends. */
    struct kvs_cells dirty;
    struct kvs_cells trimmed;
};

_Static_assert(sizeof(struct kvs_row) == 48, "format");

struct kvs_table {
    int32_t *cells;  /* whole rows; if it is folded, NULL before kvs_table_unfold() */
    int32_t *shared; /* the same, or the folded rows */
    struct kvs_row *rows;
    uint32_t *dirty_rows;
    uint32_t n_dirty;
    uint32_t n_rows;
    uint32_t width;
    uint32_t n_slots; /* of a folded row, or zero */
    uint32_t group;
    bool lacks_cells; /* kvs_table_unfold() found a row that holds more than it shows */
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
                     uint32_t n_rows, uint32_t width, uint32_t n_slots);

/* Give a folded table its private rows, with what the shared ones show. Others need nothing. */
enum kvshm_status kvs_table_unfold(struct kvs_table *table);
void kvs_table_close(struct kvs_table *table);

/* Empty all rows, whatever state they are in. This counts as no change. */
void kvs_table_clear(struct kvs_table *table);

static inline int32_t *kvs_table_row(const struct kvs_table *table, uint32_t row)
{
    return table->cells + (size_t)row * table->width;
}

/* KVSHM_ROW_FULL unless the row has n more cells. */
enum kvshm_status kvs_table_check_room(const struct kvs_table *table, uint32_t row, uint32_t n);

/* Refuses as kvs_table_check_room() does. */
enum kvshm_status kvs_table_append(struct kvs_table *table, uint32_t row, const int32_t *ids,
                                   uint32_t n);

/* Lengthen the row with nulls to `length` cells, if it is shorter. Refuses likewise. */
enum kvshm_status kvs_table_pad(struct kvs_table *table, uint32_t row, uint32_t length);

/* Replace a cell that lies between the row's `first` and its length. */
void kvs_table_set(struct kvs_table *table, uint32_t row, uint32_t cell, int32_t id);

/* Null the cells before `first`, which is within the row's length. */
void kvs_table_trim(struct kvs_table *table, uint32_t row, uint32_t first);

/* Shorten the row to `length` cells, if it is longer. */
void kvs_table_cut(struct kvs_table *table, uint32_t row, uint32_t length);

/* Take the next change, or return false. A row has at most two, and they do not overlap. */
bool kvs_table_pop_change(struct kvs_table *table, struct kvs_change *change);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Reads and copies a step's version of a block table, whether its rows are folded or not. */
#ifndef KVS_SHM_TABLE_VERSIONS_H
#define KVS_SHM_TABLE_VERSIONS_H

#include <string.h>

#include "shm/format.h"
#include "src/base/folded_row.h"

/* Where a cell is stored. In a folded row, that holds its id only if the row shows it. */
static inline int32_t *kvs_version_cell(const struct kvs_group_shape *group, int32_t *table,
                                        uint32_t row, uint32_t cell)
{
    if (!group->fold_cells)
        return table + (size_t)row * group->row_width + cell;
    return &kvs_folded_row(table, group->fold_cells, row)->slots[cell % group->fold_cells];
}

/* Those of `cells` that are stored. The others are null. */
static inline struct kvs_cells kvs_version_stored(const struct kvs_group_shape *group,
                                                  int32_t *table, uint32_t row,
                                                  struct kvs_cells cells)
{
    if (!group->fold_cells)
        return cells;
    return kvs_folded_among(kvs_folded_row(table, group->fold_cells, row), group->fold_cells,
                            cells);
}

/* How many of the stored cells, from their start on, are consecutive in memory. */
static inline uint32_t kvs_version_run(const struct kvs_group_shape *group, struct kvs_cells cells)
{
    if (!group->fold_cells)
        return cells.end - cells.start;
    return kvs_folded_run(group->fold_cells, cells.start, cells.end);
}

/* The cells whose ids an edit carries. Its cells before and after them are null. */
static inline struct kvs_cells kvs_edit_ids(const struct kvs_group_shape *group, int32_t *table,
                                            const struct kvs_edit *edit)
{
    return kvs_version_stored(group, table, edit->row,
                              (struct kvs_cells){edit->start, edit->start + edit->n_ids});
}

/* Bring the cells of an edit up to date in one version of a table, from a newer one. */
static inline void kvs_edit_copy(const struct kvs_group_shape *group, int32_t *into, int32_t *from,
                                 const struct kvs_edit *edit)
{
    struct kvs_cells cells = kvs_version_stored(
        group, from, edit->row, (struct kvs_cells){edit->start, edit->start + edit->n_cells});

    if (group->fold_cells)
        kvs_folded_row(into, group->fold_cells, edit->row)->shown =
            kvs_folded_row(from, group->fold_cells, edit->row)->shown;
    for (uint32_t n; cells.start < cells.end; cells.start += n) {
        size_t at = (size_t)(kvs_version_cell(group, from, edit->row, cells.start) - from);

        n = kvs_version_run(group, cells);
        if (n == 1) /* most are; without a call to memcpy, their cache misses overlap */
            into[at] = from[at];
        else
            memcpy(into + at, from + at, n * sizeof(*into));
    }
}

#endif

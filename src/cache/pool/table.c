/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/table.h"

#include <string.h>

#include "src/base/error.h"

void kvs_table_carve(struct kvs_table *table, struct kvs_arena *arena, uint32_t group,
                     uint32_t n_rows, uint32_t width)
{
    *table = (struct kvs_table){.n_rows = n_rows, .width = width, .group = group};
    table->rows = kvs_arena_take(arena, n_rows, sizeof(*table->rows));
    table->dirty_rows = kvs_arena_take(arena, n_rows, sizeof(*table->dirty_rows));
    table->cells = kvs_arena_take(arena, (uint64_t)n_rows * width, sizeof(*table->cells));
}

static void widen(struct kvs_cells *range, struct kvs_cells more)
{
    range->start = range->end ? kvs_min(range->start, more.start) : more.start;
    range->end = kvs_max(range->end, more.end);
}

/* Note a change in `range`, which is the row's `dirty` or its `trimmed`. */
static void mark(struct kvs_table *table, uint32_t row, struct kvs_cells *range,
                 struct kvs_cells changed)
{
    if (changed.start >= changed.end)
        return;
    if (!table->rows[row].dirty.end && !table->rows[row].trimmed.end)
        table->dirty_rows[table->n_dirty++] = row;
    widen(range, changed);
}

enum kvshm_status kvs_table_check_room(const struct kvs_table *table, uint32_t row, uint32_t n)
{
    if (row >= table->n_rows)
        return KVS_FAIL(KVSHM_INVALID, "group %u has no row %u", table->group, row);
    if (n > table->width - table->rows[row].length)
        return KVS_FAIL(KVSHM_ROW_FULL, "row %u of group %u holds %u of %u blocks, not %u more",
                        row, table->group, table->rows[row].length, table->width, n);
    return KVSHM_OK;
}

enum kvshm_status kvs_table_append(struct kvs_table *table, uint32_t row, const int32_t *ids,
                                   uint32_t n)
{
    enum kvshm_status status = kvs_table_check_room(table, row, n);

    if (status || n == 0)
        return status;

    struct kvs_row *record = &table->rows[row];
    const struct kvs_cells added = {record->length, record->length + n};
    memcpy(kvs_table_row(table, row) + added.start, ids, n * sizeof(*ids));
    record->length = added.end;
    mark(table, row, &record->dirty, added);
    return KVSHM_OK;
}

enum kvshm_status kvs_table_pad(struct kvs_table *table, uint32_t row, uint32_t length)
{
    struct kvs_row *record = &table->rows[row];
    enum kvshm_status status = kvs_table_check_room(table, row, kvs_excess(length, record->length));

    if (status || length <= record->length)
        return status;
    if (!record->length)
        record->first = length;
    record->length = length;
    return KVSHM_OK;
}

void kvs_table_set(struct kvs_table *table, uint32_t row, uint32_t cell, int32_t id)
{
    kvs_table_row(table, row)[cell] = id;
    mark(table, row, &table->rows[row].dirty, (struct kvs_cells){cell, cell + 1});
}

static void make_null(struct kvs_table *table, uint32_t row, struct kvs_cells *range,
                      struct kvs_cells cells)
{
    memset(kvs_table_row(table, row) + cells.start, 0,
           kvs_excess(cells.end, cells.start) * sizeof(*table->cells));
    mark(table, row, range, cells);
}

void kvs_table_trim(struct kvs_table *table, uint32_t row, uint32_t first)
{
    struct kvs_row *record = &table->rows[row];

    make_null(table, row, &record->trimmed, (struct kvs_cells){record->first, first});
    record->first = kvs_max(record->first, first);
}

void kvs_table_cut(struct kvs_table *table, uint32_t row, uint32_t length)
{
    struct kvs_row *record = &table->rows[row];

    make_null(table, row, &record->dirty,
              (struct kvs_cells){kvs_max(length, record->first), record->length});
    record->length = kvs_min(record->length, length);
    record->first = kvs_min(record->first, length);
    record->keyed = kvs_min(record->keyed, length);
    record->offered = kvs_min(record->offered, length);
    if (!length)
        record->partial_tokens = record->offered_partial = 0;
}

bool kvs_table_pop_change(struct kvs_table *table, struct kvs_change *change)
{
    if (!table->n_dirty)
        return false;

    uint32_t row = table->dirty_rows[table->n_dirty - 1];
    struct kvs_row *record = &table->rows[row];
    struct kvs_cells cells = record->trimmed;
    uint32_t ids_end = 0;

    /*
     * If the two ranges overlap, they go out as one change. Otherwise the trimmed one goes first,
     * with no ids: a cell that was filled again would be dirty too, so all its cells are null.
     */
    if (!cells.end || (cells.start < record->dirty.end && record->dirty.start < cells.end)) {
        widen(&cells, record->dirty);
        ids_end = kvs_min(cells.end, record->length);
        record->dirty.end = 0;
    }
    record->trimmed.end = 0;
    table->n_dirty -= !record->dirty.end;
    *change = (struct kvs_change){row, cells.start, cells.end - cells.start,
                                  kvs_excess(ids_end, cells.start)};
    return true;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/table.h"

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

static void mark_dirty(struct kvs_table *table, uint32_t row, uint32_t start, uint32_t end)
{
    struct kvs_row *record = &table->rows[row];

    if (!record->dirty_end) {
        table->dirty_rows[table->n_dirty++] = row;
        record->dirty_start = start;
    }
    record->dirty_start = kvs_min(record->dirty_start, start);
    record->dirty_end = kvs_max(record->dirty_end, end);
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

    uint32_t length = table->rows[row].length;
    memcpy(kvs_table_row(table, row) + length, ids, n * sizeof(*ids));
    table->rows[row].length = length + n;
    mark_dirty(table, row, length, length + n);
    return KVSHM_OK;
}

void kvs_table_cut(struct kvs_table *table, uint32_t row, uint32_t length)
{
    uint32_t old_length = table->rows[row].length;

    if (length >= old_length)
        return;
    memset(kvs_table_row(table, row) + length, 0, (old_length - length) * sizeof(*table->cells));
    table->rows[row].length = length;
    mark_dirty(table, row, length, old_length);
}

bool kvs_table_pop_change(struct kvs_table *table, struct kvs_change *change)
{
    if (!table->n_dirty)
        return false;

    uint32_t row = table->dirty_rows[--table->n_dirty];
    struct kvs_row *record = &table->rows[row];
    *change = (struct kvs_change){
        .row = row,
        .start = record->dirty_start,
        .n_cells = record->dirty_end - record->dirty_start,
        .n_ids = kvs_excess(record->length, record->dirty_start),
    };
    record->dirty_end = 0;
    return true;
}

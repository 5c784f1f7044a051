/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/table.h"

#include <string.h>
#include <sys/mman.h>

#include "src/base/error.h"

void kvs_table_carve(struct kvs_table *table, struct kvs_arena *arena, uint32_t group,
                     uint32_t n_rows, uint32_t width, uint32_t n_slots)
{
    *table =
        (struct kvs_table){.n_rows = n_rows, .width = width, .n_slots = n_slots, .group = group};
    table->rows = kvs_arena_take(arena, n_rows, sizeof(*table->rows));
    table->dirty_rows = kvs_arena_take(arena, n_rows, sizeof(*table->dirty_rows));
    table->shared = kvs_arena_take(arena, (uint64_t)n_rows * kvs_row_words(width, n_slots),
                                   sizeof(*table->shared));
    table->cells = n_slots ? NULL : table->shared;
}

static size_t whole_bytes(const struct kvs_table *table)
{
    return (size_t)table->n_rows * table->width * sizeof(*table->cells);
}

enum kvshm_status kvs_table_unfold(struct kvs_table *table)
{
    if (!table->n_slots)
        return KVSHM_OK;

    void *memory = mmap(NULL, whole_bytes(table), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return KVS_FAIL(KVSHM_NO_MEMORY, "no %zu bytes of address space for the table of group %u",
                        whole_bytes(table), table->group);
    madvise(memory, whole_bytes(table), MADV_NOHUGEPAGE); /* or each row's first cell costs 2 MiB */
    table->cells = memory;

    for (uint32_t row = 0; row < table->n_rows; row++) {
        const struct kvs_folded_row *folded = kvs_folded_row(table->shared, table->n_slots, row);
        const struct kvs_cells cells =
            kvs_folded_among(folded, table->n_slots, (struct kvs_cells){0, table->width});

        for (uint32_t cell = cells.start; cell < cells.end; cell++)
            kvs_table_row(table, row)[cell] = folded->slots[cell % table->n_slots];
        table->lacks_cells |= table->rows[row].length - table->rows[row].first > table->n_slots;
    }
    return KVSHM_OK;
}

void kvs_table_close(struct kvs_table *table)
{
    if (table->n_slots && table->cells)
        munmap(table->cells, whole_bytes(table));
    table->cells = NULL;
}

void kvs_table_clear(struct kvs_table *table)
{
    memset(table->rows, 0, table->n_rows * sizeof(*table->rows));
    memset(table->shared, 0,
           sizeof(*table->shared) * table->n_rows * kvs_row_words(table->width, table->n_slots));
    /* Dropping the pages fails in a process that has locked its memory. */
    if (table->n_slots && madvise(table->cells, whole_bytes(table), MADV_DONTNEED) != 0)
        memset(table->cells, 0, whole_bytes(table));
    table->lacks_cells = false;
}

/* Where the cells start that a folded row shows. */
static uint32_t first_shown(const struct kvs_table *table, const struct kvs_row *record)
{
    return kvs_max(record->first, kvs_excess(record->length, table->n_slots));
}

static void fold(struct kvs_table *table, uint32_t row, struct kvs_cells changed)
{
    struct kvs_folded_row *folded = kvs_folded_row(table->shared, table->n_slots, row);

    folded->shown =
        (struct kvs_cells){first_shown(table, &table->rows[row]), table->rows[row].length};
    changed = kvs_folded_among(folded, table->n_slots, changed);
    for (uint32_t cell = changed.start; cell < changed.end; cell++)
        folded->slots[cell % table->n_slots] = kvs_table_row(table, row)[cell];
}

static void widen(struct kvs_cells *range, struct kvs_cells more)
{
    range->start = range->end ? kvs_min(range->start, more.start) : more.start;
    range->end = kvs_max(range->end, more.end);
}

/* Note a change in `range`, which is the row's `dirty` or its `trimmed`. Call it afterwards. */
static void mark(struct kvs_table *table, uint32_t row, struct kvs_cells *range,
                 struct kvs_cells changed)
{
    if (changed.start >= changed.end)
        return;
    if (!table->rows[row].dirty.end && !table->rows[row].trimmed.end)
        table->dirty_rows[table->n_dirty++] = row;
    widen(range, changed);
    if (table->n_slots)
        fold(table, row, changed);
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

    const struct kvs_cells added = {record->length, length};
    record->length = length;
    if (!added.start)
        record->first = length;
    else if (table->n_slots) /* their slots still hold earlier cells */
        mark(table, row, &record->dirty, added);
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
    const struct kvs_cells trimmed = {record->first, first};

    record->first = kvs_max(record->first, first);
    make_null(table, row, &record->trimmed, trimmed);
}

void kvs_table_cut(struct kvs_table *table, uint32_t row, uint32_t length)
{
    struct kvs_row *record = &table->rows[row];
    const struct kvs_cells cut = {kvs_max(length, record->first), record->length};
    uint32_t was_shown = first_shown(table, record);

    record->length = kvs_min(record->length, length);
    record->first = kvs_min(record->first, length);
    make_null(table, row, &record->dirty, cut);
    if (table->n_slots) /* cells that it hid can come into view */
        mark(table, row, &record->dirty,
             (struct kvs_cells){first_shown(table, record), kvs_min(was_shown, record->length)});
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

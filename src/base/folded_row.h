/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A row of a block table, folded into a ring. A window or a state needs only the last few cells of
 * its row, however long the sequence gets, so shared memory keeps only those.
 *
 * The row shows a range of at most n_slots cells, and all others count as null. Cell c is in slot
 * c % n_slots. Whoever writes a row must write each cell that changes or comes into the range.
 * Readers bound the range, so a torn or damaged row cannot lead them outside it.
 */
#ifndef KVS_BASE_FOLDED_ROW_H
#define KVS_BASE_FOLDED_ROW_H

#include "src/base/arith.h"

/* The cells [start, end). */
struct kvs_cells {
    uint32_t start;
    uint32_t end;
};

struct kvs_folded_row {
    struct kvs_cells shown;
    int32_t slots[];
};

/* The size of a table's row in 32-bit words. With no slots, the row is not folded. */
static inline uint32_t kvs_row_words(uint32_t width, uint32_t n_slots)
{
    return n_slots ? n_slots + (uint32_t)(sizeof(struct kvs_folded_row) / sizeof(int32_t)) : width;
}

static inline struct kvs_folded_row *kvs_folded_row(int32_t *table, uint32_t n_slots, uint32_t row)
{
    return (struct kvs_folded_row *)(table + (size_t)row * kvs_row_words(0, n_slots));
}

/* Those of `cells` that the row shows. If there are none, the range is empty but within `cells`. */
static inline struct kvs_cells kvs_folded_among(const struct kvs_folded_row *row, uint32_t n_slots,
                                                struct kvs_cells cells)
{
    const struct kvs_cells shown = row->shown;
    uint32_t start = kvs_min(kvs_max(cells.start, shown.start), cells.end);
    uint32_t n = kvs_min(kvs_excess(kvs_min(cells.end, shown.end), start), n_slots);

    return (struct kvs_cells){start, start + n};
}

/* How many of the cells from `start` up to `end` lie in one run of slots. */
static inline uint32_t kvs_folded_run(uint32_t n_slots, uint32_t start, uint32_t end)
{
    return kvs_min(end - start, n_slots - start % n_slots);
}

#endif

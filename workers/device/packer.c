/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/packer.h"

#include <stdlib.h>
#include <string.h>

#include "shm/stages.h"
#include "shm/table_versions.h"
#include "src/base/error.h"

#define WORDS(type) ((uint32_t)(sizeof(type) / sizeof(uint32_t)))

/* The blocks to copy and to clear travel as two more edits, of an item that has no row. */
enum {
    N_LISTS = 2
};

enum kvshm_status kvs_packer_open(struct kvs_packer *packer, const struct kvs_shape *shape,
                                  uint32_t rank, uint32_t stage)
{
    uint32_t n_rows = shape->pool.max_seqs;
    uint32_t first_cell = 0;

    packer->shape = shape;
    packer->edit_of_row = malloc(n_rows * sizeof(*packer->edit_of_row));
    packer->chosen = malloc(kvs_shape_max_edits(shape) * sizeof(*packer->chosen));
    if (!packer->edit_of_row || !packer->chosen) {
        kvs_packer_close(packer);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    }
    for (uint32_t row = 0; row < n_rows; row++)
        packer->edit_of_row[row] = KVS_NO_EDIT;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        const struct kvs_group_shape *group = &shape->groups[g];
        uint32_t tokens = group->kernel_block_tokens / group->tokens_per_slot;

        packer->own_groups[g] = KVS_NO_GROUP;
        if (!kvs_stage_has_group(stage, group))
            continue;
        packer->own_groups[g] = (uint8_t)packer->n_groups;
        packer->pool_groups[packer->n_groups] = (uint8_t)g;
        packer->groups[packer->n_groups++] = (struct kvs_packet_group){
            .first_cell = first_cell,
            .row_width = group->row_width * group->split,
            .block_tokens = tokens,
            .block_shift = tokens & (tokens - 1) ? KVS_NO_SHIFT : (uint32_t)__builtin_ctz(tokens),
            .tokens_per_slot = group->tokens_per_slot,
            .checkpoint_unit = group->checkpoint_align ? shape->pool.align_tokens : 0,
            .checkpoint_margin = shape->pool.checkpoint_margin,
            .cp_interleave = group->cp_interleave,
            .cp_ranks = (uint16_t)group->cp_ranks,
            .cp_rank = (uint8_t)(rank % group->cp_ranks),
            .content = (uint8_t)group->content,
        };
        first_cell += n_rows * group->row_width * group->split;
        packer->max_ids += n_rows * kvs_shape_row_cells(group) * group->split;
    }
    packer->copies_cell = (uint32_t)kvs_round_up(first_cell, WORDS(struct kvshm_copy));
    packer->clears_cell =
        packer->copies_cell + kvs_shape_max_copies(shape) * WORDS(struct kvshm_copy);
    packer->n_cells = packer->clears_cell + shape->max_clears;
    return KVSHM_OK;
}

void kvs_packer_close(struct kvs_packer *packer)
{
    free(packer->edit_of_row);
    free(packer->chosen);
    *packer = (struct kvs_packer){0};
}

/* There is room for two items a row, which is enough even for a frame that names a row twice. */
size_t kvs_packer_max_bytes(const struct kvs_packer *packer)
{
    const struct kvs_shape *shape = packer->shape;

    return sizeof(struct kvs_packet) + packer->n_groups * sizeof(struct kvs_packet_group) +
           (kvs_shape_max_edits(shape) + N_LISTS) * sizeof(struct kvs_packet_edit) +
           ((size_t)packer->max_ids + packer->n_cells - packer->copies_cell) * sizeof(int32_t) +
           (2 * shape->pool.max_seqs + 1) * sizeof(struct kvs_packet_item);
}

static uint32_t list_whole_rows(struct kvs_packer *packer, const struct kvs_frame *frame)
{
    uint32_t n = 0;

    for (uint32_t own = 0; own < packer->n_groups; own++) {
        uint32_t g = packer->pool_groups[own];
        const struct kvs_group_shape *group = &packer->shape->groups[g];

        for (uint32_t row = 0; row < packer->shape->pool.max_seqs; row++) {
            struct kvs_cells ids = kvs_version_stored(group, frame->tables[g], row,
                                                      (struct kvs_cells){0, group->row_width});

            while (ids.end > ids.start &&
                   *kvs_version_cell(group, frame->tables[g], row, ids.end - 1) == KVSHM_NULL_BLOCK)
                ids.end--;
            packer->chosen[n++] = (struct kvs_edit){g, row, 0, group->row_width, ids.end};
        }
    }
    return n;
}

/* Set *edits to those that the packet needs, and return their count. */
static uint32_t choose_edits(struct kvs_packer *packer, const struct kvs_frame *frame, bool whole,
                             const struct kvs_edit **edits)
{
    uint32_t n = 0;

    *edits = packer->chosen;
    if (whole)
        return list_whole_rows(packer, frame);
    if (packer->n_groups == packer->shape->pool.n_groups) {
        *edits = frame->edits;
        return frame->head->n_edits;
    }
    for (uint32_t e = 0; e < frame->head->n_edits; e++)
        if (packer->own_groups[frame->edits[e].group] != KVS_NO_GROUP)
            packer->chosen[n++] = frame->edits[e];
    return n;
}

/*
 * Turn block ids into kernel block ids; the null block splits into null blocks. Returns the first
 * id that is out of range, or zero.
 */
static uint32_t split_ids(const struct kvs_group_shape *group, int32_t *table, uint32_t row,
                          struct kvs_cells cells, uint32_t *words)
{
    uint32_t split = group->split;

    for (uint32_t n; (n = kvs_version_run(group, cells)); cells.start += n) {
        const int32_t *ids = kvs_version_cell(group, table, row, cells.start);

        for (uint32_t i = 0; i < n; i++) {
            uint32_t id = (uint32_t)ids[i];

            if (id >= group->n_blocks)
                return id;
            for (uint32_t part = 0; part < split; part++)
                *words++ = id ? id * split + part : KVSHM_NULL_BLOCK;
        }
    }
    return 0;
}

/* Chains each row's edits from edit_of_row, and moves items_at past their ids. */
static enum kvshm_status pack_edits(struct kvs_packer *packer, const struct kvs_frame *frame,
                                    const struct kvs_edit *edits, uint32_t n_edits,
                                    struct kvs_packet *packet)
{
    uint32_t *words = (uint32_t *)packet;
    struct kvs_packet_edit *packed = (struct kvs_packet_edit *)(words + packet->edits_at);
    uint64_t ids_end = (uint64_t)packet->items_at + packer->max_ids;
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t e = 0; e < n_edits; e++) {
        const struct kvs_edit edit = edits[e];
        const struct kvs_group_shape *group = &packer->shape->groups[edit.group];
        uint32_t cell = edit.row * group->row_width + edit.start;
        struct kvs_cells ids = kvs_edit_ids(group, frame->tables[edit.group], &edit);

        /* The frame's check knows only the total of all stages' tables. */
        if (packet->items_at + (uint64_t)(ids.end - ids.start) * group->split > ids_end) {
            status = KVS_FAIL(KVSHM_CORRUPT, "step %" PRIu64 " edits more cells than there are",
                              frame->head->step);
            ids.end = ids.start;
        }

        uint32_t stray =
            split_ids(group, frame->tables[edit.group], edit.row, ids, words + packet->items_at);

        /* On a device, such an id would be an illegal address, and that ends the process. */
        if (stray)
            status = KVS_FAIL(KVSHM_CORRUPT, "the table of step %" PRIu64 " holds block %d of %u",
                              frame->head->step, (int32_t)stray, group->n_blocks);
        packed[e] = (struct kvs_packet_edit){
            .first_cell =
                packer->groups[packer->own_groups[edit.group]].first_cell + cell * group->split,
            .n_cells = edit.n_cells * group->split,
            .n_nulls = (ids.start - edit.start) * group->split,
            .n_ids = (ids.end - ids.start) * group->split,
            .ids_at = packet->items_at,
            .next = packer->edit_of_row[edit.row],
        };
        packer->edit_of_row[edit.row] = e;
        packet->items_at += packed[e].n_ids;
    }
    return status;
}

/* The lists of blocks to copy and to clear become the edits first_edit and first_edit + 1. */
static void pack_lists(const struct kvs_packer *packer, const struct kvs_frame *frame,
                       uint32_t first_edit, struct kvs_packet *packet)
{
    uint32_t *words = (uint32_t *)packet;
    struct kvs_packet_edit *packed =
        (struct kvs_packet_edit *)(words + packet->edits_at) + first_edit;
    uint32_t copy_words = frame->head->n_copies * WORDS(struct kvshm_copy);
    uint32_t n_clears = frame->head->n_clears;
    uint32_t at = packet->items_at;

    packed[0] = (struct kvs_packet_edit){packer->copies_cell, copy_words, 0,
                                         copy_words,          at,         first_edit + 1};
    packed[1] = (struct kvs_packet_edit){packer->clears_cell, n_clears,   0, n_clears,
                                         at + copy_words,     KVS_NO_EDIT};
    memcpy(words + at, frame->copies, copy_words * sizeof(*words));
    memcpy(words + at + copy_words, frame->clears, n_clears * sizeof(*words));
    packet->items_at += copy_words + n_clears;
}

static uint32_t take_edits(uint32_t *edit_of_row, uint32_t row)
{
    uint32_t first = edit_of_row[row];

    edit_of_row[row] = KVS_NO_EDIT;
    return first;
}

/* Make an item for each row of the batch, and then for each other row that has edits. */
static uint32_t pack_items(struct kvs_packer *packer, const struct kvs_frame *frame,
                           const struct kvs_edit *edits, uint32_t n_edits,
                           struct kvs_packet_item *items)
{
    uint32_t n_items = frame->head->n_entries;
    uint32_t *edit_of_row = packer->edit_of_row;
    const struct kvshm_entry *entry = frame->entries;
    uint32_t first_token = 0;

    for (struct kvs_packet_item *item = items; item < items + n_items; item++, entry++) {
        uint32_t row = entry->row;
        uint32_t n_tokens = entry->n_tokens;

        item->row = (uint16_t)row;
        item->n_drafts = (uint8_t)entry->n_drafts;
        item->flags = (uint8_t)entry->flags;
        item->first_position = entry->computed_tokens;
        item->n_tokens = n_tokens;
        item->first_token = first_token;
        item->first_edit = take_edits(edit_of_row, row);
        first_token += n_tokens;
    }
    for (uint32_t e = 0; e < n_edits; e++) {
        uint32_t first_edit = take_edits(edit_of_row, edits[e].row);

        if (first_edit != KVS_NO_EDIT)
            items[n_items++] =
                (struct kvs_packet_item){.row = (uint16_t)edits[e].row, .first_edit = first_edit};
    }
    return n_items;
}

void kvs_packer_begin(const struct kvs_packer *packer, struct kvs_packet *packet)
{
    const struct kvshm_pool_info *pool = &packer->shape->pool;

    *packet = (struct kvs_packet){
        .n_groups = packer->n_groups,
        .slots_stride = pool->max_step_tokens,
        .edits_at = WORDS(*packet) + packer->n_groups * WORDS(struct kvs_packet_group),
    };
    memcpy(packet + 1, packer->groups, packer->n_groups * sizeof(*packer->groups));
    packet->items_at = packet->edits_at;
}

enum kvshm_status kvs_packer_pack(struct kvs_packer *packer, const struct kvs_frame *frame,
                                  bool whole, struct kvs_packet *packet, struct kvs_packed *packed)
{
    const struct kvs_edit *edits;
    uint32_t n_edits = choose_edits(packer, frame, whole, &edits);
    bool has_lists = frame->head->n_copies || frame->head->n_clears;

    kvs_packer_begin(packer, packet);
    packet->items_at =
        packet->edits_at + (n_edits + (has_lists ? N_LISTS : 0)) * WORDS(struct kvs_packet_edit);
    enum kvshm_status status = pack_edits(packer, frame, edits, n_edits, packet);
    if (has_lists)
        pack_lists(packer, frame, n_edits, packet);

    struct kvs_packet_item *items =
        (struct kvs_packet_item *)((uint32_t *)packet + packet->items_at);
    packed->n_items = pack_items(packer, frame, edits, n_edits, items);
    if (has_lists)
        items[packed->n_items++] = (struct kvs_packet_item){.first_edit = n_edits};
    packed->bytes = (size_t)((char *)(items + packed->n_items) - (char *)packet);
    return status;
}

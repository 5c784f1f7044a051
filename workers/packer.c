/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/packer.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

#define WORDS(type) ((uint32_t)(sizeof(type) / sizeof(uint32_t)))

enum kvshm_status kvs_packer_open(struct kvs_packer *packer, const struct kvs_shape *shape)
{
    uint32_t n_rows = shape->pool.max_seqs;
    uint32_t first_cell = 0;

    packer->shape = shape;
    packer->edit_of_row = malloc(n_rows * sizeof(*packer->edit_of_row));
    packer->whole = malloc(kvs_shape_max_edits(shape) * sizeof(*packer->whole));
    if (!packer->edit_of_row || !packer->whole) {
        kvs_packer_close(packer);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    }
    for (uint32_t row = 0; row < n_rows; row++)
        packer->edit_of_row[row] = KVS_NO_EDIT;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        uint32_t tokens = shape->groups[g].block_tokens;

        packer->groups[g] = (struct kvs_packet_group){
            .first_cell = first_cell,
            .row_width = shape->groups[g].row_width,
            .block_tokens = tokens,
            .block_shift = tokens & (tokens - 1) ? KVS_NO_SHIFT : (uint32_t)__builtin_ctz(tokens),
        };
        first_cell += n_rows * shape->groups[g].row_width;
    }
    return KVSHM_OK;
}

void kvs_packer_close(struct kvs_packer *packer)
{
    free(packer->edit_of_row);
    free(packer->whole);
    *packer = (struct kvs_packer){0};
}

/* Twice the rows for the items, which is enough even for a frame that names a row twice. */
size_t kvs_packer_max_bytes(const struct kvs_shape *shape)
{
    return sizeof(struct kvs_packet) + shape->pool.n_groups * sizeof(struct kvs_packet_group) +
           kvs_shape_max_edits(shape) * sizeof(struct kvs_packet_edit) +
           kvs_shape_cells(shape) * sizeof(int32_t) +
           sizeof(struct kvs_packet_item) * 2 * shape->pool.max_seqs;
}

static uint32_t list_whole_rows(struct kvs_packer *packer, const struct kvs_frame *frame)
{
    uint32_t n = 0;

    for (uint32_t g = 0; g < packer->shape->pool.n_groups; g++) {
        uint32_t width = packer->groups[g].row_width;

        for (uint32_t row = 0; row < packer->shape->pool.max_seqs; row++) {
            const int32_t *ids = frame->tables[g] + (size_t)row * width;
            uint32_t n_ids = width;

            while (n_ids && ids[n_ids - 1] == KVSHM_NULL_BLOCK)
                n_ids--;
            packer->whole[n++] = (struct kvs_edit){g, row, 0, width, n_ids};
        }
    }
    return n;
}

/* Chains each row's edits from edit_of_row. Returns the largest id, and sets items_at. */
static uint32_t pack_edits(struct kvs_packer *packer, const struct kvs_frame *frame,
                           const struct kvs_edit *edits, uint32_t n_edits,
                           struct kvs_packet *packet)
{
    uint32_t *words = (uint32_t *)packet;
    struct kvs_packet_edit *packed = (struct kvs_packet_edit *)(words + packet->edits_at);
    uint32_t at = packet->edits_at + n_edits * WORDS(*packed);
    uint32_t largest = 0;

    for (uint32_t e = 0; e < n_edits; e++) {
        const struct kvs_edit edit = edits[e];
        const struct kvs_packet_group *group = &packer->groups[edit.group];
        uint32_t cell = edit.row * group->row_width + edit.start;
        const int32_t *ids = frame->tables[edit.group] + cell;

        packed[e] = (struct kvs_packet_edit){group->first_cell + cell, edit.n_cells, edit.n_ids, at,
                                             packer->edit_of_row[edit.row]};
        packer->edit_of_row[edit.row] = e;
        for (uint32_t i = 0; i < edit.n_ids; i++) {
            words[at++] = (uint32_t)ids[i];
            largest = kvs_max(largest, (uint32_t)ids[i]);
        }
    }
    packet->items_at = at;
    return largest;
}

static uint32_t take_edits(struct kvs_packer *packer, uint32_t row)
{
    uint32_t first = packer->edit_of_row[row];

    packer->edit_of_row[row] = KVS_NO_EDIT;
    return first;
}

/* The batch's rows, then the edited rows that it leaves out. */
static uint32_t pack_items(struct kvs_packer *packer, const struct kvs_frame *frame,
                           const struct kvs_edit *edits, uint32_t n_edits,
                           struct kvs_packet_item *items)
{
    uint32_t n_items = frame->head->n_entries;
    uint32_t first_token = 0;

    for (uint32_t i = 0; i < n_items; i++) {
        const struct kvshm_entry entry = frame->entries[i];

        items[i] = (struct kvs_packet_item){entry.row, entry.computed_tokens, entry.n_tokens,
                                            first_token, take_edits(packer, entry.row)};
        first_token += entry.n_tokens;
    }
    for (uint32_t e = 0; e < n_edits; e++) {
        uint32_t first_edit = take_edits(packer, edits[e].row);

        if (first_edit != KVS_NO_EDIT)
            items[n_items++] =
                (struct kvs_packet_item){.row = edits[e].row, .first_edit = first_edit};
    }
    return n_items;
}

enum kvshm_status kvs_packer_pack(struct kvs_packer *packer, const struct kvs_frame *frame,
                                  bool whole, struct kvs_packet *packet, struct kvs_packed *packed)
{
    const struct kvshm_pool_info *pool = &packer->shape->pool;
    const struct kvs_edit *edits = whole ? packer->whole : frame->edits;
    uint32_t n_edits = whole ? list_whole_rows(packer, frame) : frame->head->n_edits;

    *packet = (struct kvs_packet){
        .n_groups = pool->n_groups,
        .slots_stride = pool->max_step_tokens,
        .edits_at = WORDS(*packet) + pool->n_groups * WORDS(struct kvs_packet_group),
    };
    memcpy(packet + 1, packer->groups, pool->n_groups * sizeof(*packer->groups));

    uint32_t largest = pack_edits(packer, frame, edits, n_edits, packet);
    struct kvs_packet_item *items =
        (struct kvs_packet_item *)((uint32_t *)packet + packet->items_at);
    packed->n_items = pack_items(packer, frame, edits, n_edits, items);
    packed->bytes = (size_t)((char *)(items + packed->n_items) - (char *)packet);

    /* On a device, such an id would be an illegal address, and that ends the process. */
    if (largest >= pool->n_blocks)
        return KVS_FAIL(KVSHM_CORRUPT, "the table of step %" PRIu64 " holds block %d of %u",
                        frame->head->step, (int32_t)largest, pool->n_blocks);
    return KVSHM_OK;
}

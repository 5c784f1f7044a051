/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The device's half of the batch tables: block tables and lengths in batch order, as attention
 * kernels take them (struct kvshm_tables). Their description is the last part of a packet. Like
 * packet.h, this file is compiled both as C and as CUDA.
 *
 * The team of item i copies the row of batch entry i. Only that team has edited the row, so its own
 * barrier is all the ordering that it needs. The short arrays, such as the lengths, depend only on
 * the packet, and all teams share that work, each element going to one thread. The packet also says
 * how far the previous one wrote, in the fields named old_*, so that only that much is padded
 * again.
 */
#ifndef KVS_WORKERS_DEVICE_GATHER_H
#define KVS_WORKERS_DEVICE_GATHER_H

#include "workers/device/packet.h"

#define KVS_GATHER_ALIGN_BYTES 256U

/* A struct kvs_gather_group follows for each cache group. */
struct kvs_gather {
    uint32_t flags; /* KVSHM_TABLES_* */
    uint32_t id_bytes;
    uint32_t length_bytes;
    int32_t pad_block;
    uint32_t pad_length;
    uint32_t max_seqs;
    uint32_t is_inert;
    uint32_t n_entries;
    uint32_t n_rows; /* the entries of this packet or of the last, whichever had more */
    uint32_t n_tokens;
    uint32_t old_tokens;
};

/*
 * One cache group. rows_at is the offset of its kvs_gather_row array in the packet, in words. The
 * other offsets are into kvs_arrays.tables, in units of KVS_GATHER_ALIGN_BYTES.
 */
struct kvs_gather_group {
    uint32_t query_offsets_at;
    uint32_t key_offsets_at;
    uint32_t lengths_at;
    uint32_t dense_at;
    uint32_t indptr_at;
    uint32_t indices_at;
    uint32_t last_lengths_at;
    uint32_t rows_at;
    uint32_t n_keys;
    uint32_t n_indices;
    uint32_t old_indices;
};

struct kvs_gather_row {
    uint32_t length;
    uint32_t first_key;
    uint32_t first_index;
    uint32_t n_cells; /* in the dense row, including those for lookahead and drafts */
    uint32_t old_cells;
};

/* One item's part in the work. */
struct kvs_gather_share {
    const struct kvs_packet *packet;
    const struct kvs_gather *gather;
    struct kvs_arrays arrays;
    struct kvs_team team; /* the threads that copy this item's row */
    struct kvs_team all;  /* the threads of all items, which share the other arrays */
    uint32_t index;
};

KVS_PORTABLE void kvs_gather_store(char *tables, uint32_t at, uint32_t bytes, size_t index,
                                   int64_t value)
{
    char *array = tables + (size_t)at * KVS_GATHER_ALIGN_BYTES;

    if (bytes == sizeof(int64_t))
        ((int64_t *)array)[index] = value;
    else
        ((int32_t *)array)[index] = (int32_t)value;
}

KVS_PORTABLE uint32_t kvs_gather_pages(struct kvs_packet_group group, uint32_t length)
{
    return length ? kvs_packet_cell(group, length - 1) + 1 : 0;
}

KVS_PORTABLE void kvs_gather_row(const struct kvs_gather_share *share,
                                 struct kvs_packet_group group, const struct kvs_gather_group *to)
{
    const struct kvs_gather gather = *share->gather;
    const struct kvs_gather_row row =
        ((const struct kvs_gather_row *)kvs_packet_at(share->packet, to->rows_at))[share->index];
    const int32_t *ids =
        share->arrays.cells + group.first_cell +
        (size_t)kvs_packet_get_item(share->packet, share->index).row * group.row_width;
    uint32_t n_pages = kvs_gather_pages(group, row.length);
    uint32_t end = row.n_cells > row.old_cells ? row.n_cells : row.old_cells;

    for (uint32_t i = share->team.thread; i < end; i += share->team.n_threads) {
        int32_t id = i >= row.n_cells  ? gather.pad_block
                     : gather.is_inert ? KVSHM_NULL_BLOCK
                                       : ids[i];

        if (gather.flags & KVSHM_TABLES_DENSE)
            kvs_gather_store(share->arrays.tables, to->dense_at, gather.id_bytes,
                             (size_t)share->index * group.row_width + i, id);
        if ((gather.flags & KVSHM_TABLES_COMPRESSED) && i < n_pages)
            kvs_gather_store(share->arrays.tables, to->indices_at, gather.id_bytes,
                             row.first_index + i, id);
    }
}

KVS_PORTABLE void kvs_gather_lengths(const struct kvs_gather_share *share,
                                     struct kvs_packet_group group,
                                     const struct kvs_gather_group *to)
{
    const struct kvs_gather gather = *share->gather;
    const struct kvs_gather_row *rows =
        (const struct kvs_gather_row *)kvs_packet_at(share->packet, to->rows_at);
    char *tables = share->arrays.tables;

    for (uint32_t i = share->all.thread; i <= gather.max_seqs; i += share->all.n_threads) {
        bool is_entry = i < gather.n_entries;
        uint32_t length = is_entry ? rows[i].length : gather.pad_length;

        kvs_gather_store(tables, to->query_offsets_at, gather.length_bytes, i,
                         is_entry ? kvs_packet_get_item(share->packet, i).first_token
                                  : gather.n_tokens);
        kvs_gather_store(tables, to->key_offsets_at, gather.length_bytes, i,
                         is_entry ? rows[i].first_key
                                  : to->n_keys + (i - gather.n_entries) * gather.pad_length);
        if (i < gather.max_seqs)
            kvs_gather_store(tables, to->lengths_at, gather.length_bytes, i, length);
        if (!(gather.flags & KVSHM_TABLES_COMPRESSED))
            continue;
        kvs_gather_store(tables, to->indptr_at, gather.length_bytes, i,
                         is_entry ? rows[i].first_index
                                  : to->n_indices + (i - gather.n_entries) * gather.pad_length);
        if (i < gather.max_seqs)
            kvs_gather_store(
                tables, to->last_lengths_at, gather.length_bytes, i,
                length ? length - kvs_packet_cell(group, length - 1) * group.block_tokens : 0);
    }
}

/*
 * Pad the slots, positions and indices behind the batch. For an inert batch this covers the batch's
 * own tokens too, since its items map none.
 */
KVS_PORTABLE void kvs_gather_pad(const struct kvs_gather_share *share, uint32_t g,
                                 const struct kvs_gather_group *to)
{
    const struct kvs_gather gather = *share->gather;
    const struct kvs_team all = share->all;
    uint32_t end = gather.n_tokens > gather.old_tokens ? gather.n_tokens : gather.old_tokens;
    int64_t *slots = share->arrays.slots + (size_t)g * share->packet->slots_stride;

    for (uint32_t i = (gather.is_inert ? 0 : gather.n_tokens) + all.thread; i < end;
         i += all.n_threads) {
        slots[i] = gather.flags & KVSHM_TABLES_PAD_SLOT_0 ? 0 : KVSHM_NO_SLOT;
        if (g == 0)
            share->arrays.positions[i] = 0;
    }
    if (gather.flags & KVSHM_TABLES_COMPRESSED)
        for (uint32_t i = to->n_indices + all.thread; i < to->old_indices; i += all.n_threads)
            kvs_gather_store(share->arrays.tables, to->indices_at, gather.id_bytes, i,
                             gather.pad_block);
}

/* The last of an item's work. Call it after the barrier that follows the item's edits. */
KVS_PORTABLE void kvs_gather_item(const struct kvs_packet *packet, uint32_t index, uint32_t n_items,
                                  struct kvs_arrays arrays, struct kvs_team team)
{
    const struct kvs_packet_group *groups = (const struct kvs_packet_group *)(packet + 1);
    const struct kvs_gather *gather =
        (const struct kvs_gather *)kvs_packet_at(packet, packet->gather_at);

    if (!packet->gather_at)
        return;

    const struct kvs_gather_share share = {
        packet,
        gather,
        arrays,
        team,
        {index * team.n_threads + team.thread, n_items * team.n_threads},
        index};
    for (uint32_t g = 0; g < packet->n_groups; g++) {
        const struct kvs_gather_group *to = (const struct kvs_gather_group *)(gather + 1) + g;

        if (index < gather->n_rows)
            kvs_gather_row(&share, groups[g], to);
        kvs_gather_lengths(&share, groups[g], to);
        kvs_gather_pad(&share, g, to);
    }
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A packet is all that a device needs for one step: what changed in the block tables, and the
 * batch. The code that applies it is here too, and is compiled both as C and as CUDA, so the host
 * back end runs the same arithmetic as the kernel.
 *
 * The work is cut into items, one for each row that is edited or in the batch. A "team" of threads
 * takes an item; it is a thread block on a GPU, and one thread on the host. The team applies the
 * row's edits, meets at a barrier, and then computes the slots of the row's tokens. No item touches
 * another's row, so teams need no ordering among themselves, and one launch does both jobs.
 *
 * A packet is shared between one rank and its device, and no other process sees it. The rank writes
 * it in a staging buffer, and the device only reads it. With CUDA, the copy to the device and the
 * launch are queued on one stream, behind the previous step's work. So the kernel sees the whole
 * packet, and no earlier kernel still reads the cells that it edits. Each entry of the step ring
 * has its own staging buffer, which is refilled only after the device has finished that entry's
 * last step. The host back end applies a packet at once.
 *
 * The code here checks no index, since the rank has checked the frame and the block ids while
 * packing. If an upload fails or is skipped, the device's tables are out of date, so the next
 * packet carries every row. If the rank dies, its arrays go with it, and its replacement starts
 * with every row too.
 */
#ifndef KVS_WORKERS_DEVICE_PACKET_H
#define KVS_WORKERS_DEVICE_PACKET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/kernel.h>

#ifdef __CUDACC__
#define KVS_PORTABLE static __device__ __forceinline__
#else
#define KVS_PORTABLE static inline
#endif

#define KVS_NO_EDIT  UINT32_MAX
#define KVS_NO_SHIFT UINT32_MAX

/*
 * A struct kvs_packet_group follows for each cache group. The other arrays are found by their
 * offsets from the packet's start, in 32-bit words.
 */
struct kvs_packet {
    uint32_t n_groups;
    uint32_t slots_stride;
    uint32_t edits_at;
    uint32_t items_at;
    uint32_t gather_at; /* see gather.h; zero without it */
};

/* One cache group. Its sizes count kernel blocks, into which the packer has split the ids. */
struct kvs_packet_group {
    uint32_t first_cell; /* of its table, in the one array that holds all tables */
    uint32_t row_width;
    uint32_t block_tokens; /* the slots of a block */
    uint32_t block_shift;  /* log2(block_tokens), or KVS_NO_SHIFT if not a power of two */
    uint32_t tokens_per_slot;
    uint32_t checkpoint_unit; /* the pool's align_tokens, or zero if the group has no checkpoints */
    uint32_t checkpoint_margin;
    uint32_t cp_interleave;
    uint16_t cp_ranks;
    uint8_t cp_rank;
    uint8_t content;
};

struct kvs_packet_edit {
    uint32_t first_cell;
    uint32_t n_cells;
    uint32_t n_nulls; /* the cells before its ids become null */
    uint32_t n_ids;   /* and so do those after them */
    uint32_t ids_at;
    uint32_t next; /* the next edit of the same row, or KVS_NO_EDIT */
};

struct kvs_packet_item {
    uint16_t row;
    uint8_t n_drafts;
    uint8_t flags; /* of its entry */
    uint32_t first_position;
    uint32_t n_tokens;
    uint32_t first_token; /* its place in the batch */
    uint32_t first_edit;
};

/* The arrays at fixed addresses on the device. */
struct kvs_arrays {
    int32_t *cells; /* the tables, then the lists of blocks to copy and to clear */
    int64_t *positions;
    int64_t *slots; /* slots_stride of them for each cache group */
    char *tables;   /* the tables in batch order: see gather.h */
};

struct kvs_team {
    uint32_t thread;
    uint32_t n_threads;
};

KVS_PORTABLE const uint32_t *kvs_packet_at(const struct kvs_packet *packet, uint32_t word)
{
    return (const uint32_t *)packet + word;
}

KVS_PORTABLE const struct kvs_packet_group *kvs_packet_groups(const struct kvs_packet *packet)
{
    return (const struct kvs_packet_group *)(packet + 1);
}

KVS_PORTABLE const struct kvs_packet_edit *kvs_packet_edits(const struct kvs_packet *packet)
{
    return (const struct kvs_packet_edit *)kvs_packet_at(packet, packet->edits_at);
}

KVS_PORTABLE const struct kvs_packet_item *kvs_packet_items(const struct kvs_packet *packet)
{
    return (const struct kvs_packet_item *)kvs_packet_at(packet, packet->items_at);
}

KVS_PORTABLE struct kvs_packet_item kvs_packet_get_item(const struct kvs_packet *packet,
                                                        uint32_t index)
{
    return kvs_packet_items(packet)[index];
}

KVS_PORTABLE uint32_t kvs_packet_cell(struct kvs_packet_group group, uint32_t position)
{
    return group.block_shift == KVS_NO_SHIFT ? position / group.block_tokens
                                             : position >> group.block_shift;
}

/*
 * With compression, the last token of each run has that run's slot, and the others have none.
 * With context parallelism, runs of cp_interleave tokens go to the ranks in turn. A rank stores its
 * own runs without gaps, and has no slot for the others' tokens.
 */
KVS_PORTABLE int64_t kvs_packet_token_slot(const int32_t *row, struct kvs_packet_group group,
                                           uint32_t position)
{
    if (group.tokens_per_slot > 1) {
        if ((position + 1) % group.tokens_per_slot)
            return KVSHM_NO_SLOT;
        position /= group.tokens_per_slot;
    } else if (group.cp_ranks > 1) {
        uint32_t run = position / group.cp_interleave;

        if (run % group.cp_ranks != group.cp_rank)
            return KVSHM_NO_SLOT;
        position = run / group.cp_ranks * group.cp_interleave + position % group.cp_interleave;
    }

    uint32_t cell = kvs_packet_cell(group, position);
    return (int64_t)row[cell] * group.block_tokens + (position - cell * group.block_tokens);
}

/*
 * For a recurrent state, the slot is a block id. The state after the last token that is not a draft
 * goes to the cell of the item's last token, and the state after draft i goes i cells further on,
 * counting from 1. A checkpoint goes one cell further back. Other tokens have no slot.
 */
KVS_PORTABLE int64_t kvs_packet_state_slot(const int32_t *row, struct kvs_packet_group group,
                                           struct kvs_packet_item item, uint32_t token)
{
    uint32_t first_kept = item.n_tokens - 1 - item.n_drafts;
    uint32_t end = item.first_position + item.n_tokens;
    uint32_t running = kvs_packet_cell(group, end - 1);

    if (token >= first_kept)
        return row[running + token - first_kept];
    if ((item.flags & KVSHM_ENTRY_CHECKPOINT) && group.checkpoint_unit && running &&
        item.first_position + token + 1 ==
            (end - group.checkpoint_margin) / group.checkpoint_unit * group.checkpoint_unit)
        return row[running - 1];
    return KVSHM_NO_SLOT;
}

/* A token whose slot a later token of the same item takes has none, so no slot is written twice. */
KVS_PORTABLE int64_t kvs_packet_circular_slot(const int32_t *row, struct kvs_packet_group group,
                                              struct kvs_packet_item item, uint32_t token)
{
    if (item.n_tokens - token > group.block_tokens)
        return KVSHM_NO_SLOT;
    return (int64_t)row[0] * group.block_tokens +
           (item.first_position + token) % group.block_tokens;
}

KVS_PORTABLE int64_t kvs_packet_slot(const int32_t *row, struct kvs_packet_group group,
                                     struct kvs_packet_item item, uint32_t token)
{
    switch (group.content) {
    case KVSHM_CONTENT_TOKENS:
        return kvs_packet_token_slot(row, group, item.first_position + token);
    case KVSHM_CONTENT_STATE:
        return kvs_packet_state_slot(row, group, item, token);
    case KVSHM_CONTENT_CIRCULAR:
        return kvs_packet_circular_slot(row, group, item, token);
    default:
        return KVSHM_NO_SLOT;
    }
}

KVS_PORTABLE void kvs_packet_apply_edits(const struct kvs_packet *packet,
                                         struct kvs_packet_item item, struct kvs_arrays arrays,
                                         struct kvs_team team)
{
    const struct kvs_packet_edit *edits = kvs_packet_edits(packet);

    for (uint32_t e = item.first_edit; e != KVS_NO_EDIT; e = edits[e].next) {
        struct kvs_packet_edit edit = edits[e];
        const uint32_t *ids = kvs_packet_at(packet, edit.ids_at);
        int32_t *cells = arrays.cells + edit.first_cell;

        for (uint32_t i = team.thread; i < edit.n_cells; i += team.n_threads)
            cells[i] = i - edit.n_nulls < edit.n_ids ? (int32_t)ids[i - edit.n_nulls] : 0;
    }
}

/* Write the positions and slots of an item's tokens. `arrays.slots` is this cache group's. */
KVS_PORTABLE void kvs_packet_map_tokens(struct kvs_packet_group group, struct kvs_packet_item item,
                                        struct kvs_arrays arrays, struct kvs_team team)
{
    const int32_t *row = arrays.cells + group.first_cell + (size_t)item.row * group.row_width;
    int64_t *slots = arrays.slots + item.first_token;

    for (uint32_t i = team.thread; i < item.n_tokens; i += team.n_threads) {
        arrays.positions[item.first_token + i] = item.first_position + i;
        slots[i] = kvs_packet_slot(row, group, item, i);
    }
}

/* Do that for the items from `first` up to `end`, in all cache groups. */
KVS_PORTABLE void kvs_packet_map_items(const struct kvs_packet *packet, uint32_t first,
                                       uint32_t end, struct kvs_arrays arrays, struct kvs_team team)
{
    const struct kvs_packet_item *items = kvs_packet_items(packet);

    for (uint32_t g = 0; g < packet->n_groups; g++, arrays.slots += packet->slots_stride) {
        const struct kvs_packet_group group = kvs_packet_groups(packet)[g];

        for (uint32_t i = first; i < end; i++)
            kvs_packet_map_tokens(group, items[i], arrays, team);
    }
}

#endif

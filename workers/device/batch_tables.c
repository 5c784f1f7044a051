/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/batch_tables.h"

#include <stdlib.h>
#include <string.h>

#include "shm/table_versions.h"
#include "src/base/error.h"
#include "src/base/opts.h"

#define LAYOUTS (KVSHM_TABLES_DENSE | KVSHM_TABLES_COMPRESSED)

/* What a packet's tables are made of: a frame, or else n_entries of the same inert entry. */
struct batch {
    const struct kvs_frame *frame;
    const struct kvshm_row_event *started; /* with a frame: for each row */
    struct kvshm_entry inert;
    uint32_t n_entries;
    uint32_t n_tokens;
};

static bool is_width(uint32_t bytes)
{
    return bytes == sizeof(int32_t) || bytes == sizeof(int64_t);
}

enum kvshm_status kvs_batch_tables_open(struct kvs_batch_tables *batch_tables,
                                        const struct kvshm_tables_opts *opts)
{
    struct kvshm_tables_opts own;
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_tables_opts");

    if (!status)
        status = kvs_opts_flags(own.flags, LAYOUTS | KVSHM_TABLES_PAD_SLOT_0, "kvshm_tables_opts");
    if (status || !opts)
        return status;

    batch_tables->head =
        (struct kvs_gather){own.flags, kvs_or_default(own.id_bytes, sizeof(int32_t)),
                            kvs_or_default(own.length_bytes, sizeof(int32_t)),
                            .pad_block = own.pad_block, .pad_length = own.pad_length};
    if (!(own.flags & LAYOUTS))
        return KVS_FAIL(KVSHM_INVALID,
                        "its tables need KVSHM_TABLES_DENSE or KVSHM_TABLES_COMPRESSED");
    if (!is_width(batch_tables->head.id_bytes) || !is_width(batch_tables->head.length_bytes))
        return KVS_FAIL(KVSHM_INVALID, "id_bytes and length_bytes are 4 or 8, not %u and %u",
                        own.id_bytes, own.length_bytes);
    if (own.pad_length > 1 || (own.pad_length && own.pad_block != KVSHM_NULL_BLOCK))
        return KVS_FAIL(KVSHM_INVALID,
                        "pad_length is 0, or 1 with the null block as pad_block; not %u with %d",
                        own.pad_length, own.pad_block);
    return KVSHM_OK;
}

static uint32_t take(size_t *bytes, bool is_wanted, size_t count, uint32_t item_bytes)
{
    uint32_t at = (uint32_t)(*bytes / KVS_GATHER_ALIGN_BYTES);

    *bytes += is_wanted ? kvs_round_up(count * item_bytes, KVS_GATHER_ALIGN_BYTES) : 0;
    return at;
}

enum kvshm_status kvs_batch_tables_lay_out(struct kvs_batch_tables *batch_tables,
                                           const struct kvs_packer *packer)
{
    struct kvs_gather *head = &batch_tables->head;
    size_t n_rows = packer->shape->pool.max_seqs;
    uint32_t n_groups = packer->n_groups;
    bool compresses = head->flags & KVSHM_TABLES_COMPRESSED;
    size_t *bytes = &batch_tables->tables_bytes;

    if (!head->flags || batch_tables->old_cells)
        return KVSHM_OK;
    batch_tables->old_cells = calloc(n_rows * n_groups, sizeof(uint32_t));
    if (!batch_tables->old_cells)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %zu rows", n_rows);

    head->max_seqs = (uint32_t)n_rows;
    for (uint32_t g = 0; g < n_groups; g++) {
        struct kvs_gather_group *group = &batch_tables->groups[g];

        group->query_offsets_at = take(bytes, true, n_rows + 1, head->length_bytes);
        group->key_offsets_at = take(bytes, true, n_rows + 1, head->length_bytes);
        group->lengths_at = take(bytes, true, n_rows, head->length_bytes);
        group->indptr_at = take(bytes, compresses, n_rows + 1, head->length_bytes);
        group->last_lengths_at = take(bytes, compresses, n_rows, head->length_bytes);
    }
    batch_tables->lengths_bytes = *bytes;
    for (uint32_t g = 0; g < n_groups; g++) {
        struct kvs_gather_group *group = &batch_tables->groups[g];
        size_t n_cells = n_rows * packer->groups[g].row_width;

        group->dense_at = take(bytes, head->flags & KVSHM_TABLES_DENSE, n_cells, head->id_bytes);
        group->indices_at = take(bytes, compresses, n_cells, head->id_bytes);
    }
    batch_tables->packet_bytes =
        sizeof(*head) +
        n_groups * (sizeof(struct kvs_gather_group) + n_rows * sizeof(struct kvs_gather_row));
    return KVSHM_OK;
}

static const void *array_at(const char *memory, bool is_wanted, uint32_t at)
{
    return is_wanted ? memory + (size_t)at * KVS_GATHER_ALIGN_BYTES : NULL;
}

struct kvshm_tables kvs_batch_tables_get(const struct kvs_batch_tables *batch_tables,
                                         uint32_t group, const char *memory)
{
    const struct kvs_gather *head = &batch_tables->head;
    const struct kvs_gather_group *at = &batch_tables->groups[group];
    bool compresses = head->flags & KVSHM_TABLES_COMPRESSED;

    return (struct kvshm_tables){
        .query_offsets = array_at(memory, true, at->query_offsets_at),
        .key_offsets = array_at(memory, true, at->key_offsets_at),
        .lengths = array_at(memory, true, at->lengths_at),
        .dense = array_at(memory, head->flags & KVSHM_TABLES_DENSE, at->dense_at),
        .indptr = array_at(memory, compresses, at->indptr_at),
        .indices = array_at(memory, compresses, at->indices_at),
        .last_lengths = array_at(memory, compresses, at->last_lengths_at),
        .id_bytes = head->id_bytes,
        .length_bytes = head->length_bytes,
    };
}

struct kvshm_host_tables kvs_batch_tables_mirror(const struct kvs_batch_tables *batch_tables,
                                                 const struct kvs_packet *packet, uint32_t group,
                                                 char *memory)
{
    const struct kvs_gather *head = &batch_tables->head;
    const struct kvs_gather_group *at = &batch_tables->groups[group];
    const struct kvs_gather_row *rows = (const void *)kvs_packet_at(packet, at->rows_at);
    const struct kvs_gather_share share = {packet, head, {.tables = memory}, .all = {0, 1}};
    bool compresses = head->flags & KVSHM_TABLES_COMPRESSED;
    struct kvshm_host_tables tables = {
        .query_offsets = array_at(memory, true, at->query_offsets_at),
        .key_offsets = array_at(memory, true, at->key_offsets_at),
        .lengths = array_at(memory, true, at->lengths_at),
        .indptr = array_at(memory, compresses, at->indptr_at),
        .last_lengths = array_at(memory, compresses, at->last_lengths_at),
        .n_indices = at->n_indices,
    };

    kvs_gather_lengths(&share, kvs_packet_groups(packet)[group], at);
    for (uint32_t i = 0; i < head->n_entries; i++)
        tables.max_key_tokens = kvs_max(tables.max_key_tokens, rows[i].length);
    return tables;
}

/* How many slots the first n_tokens positions fill on this rank. */
static uint32_t local_tokens(const struct kvs_packet_group *group, uint32_t n_tokens)
{
    if (group->cp_ranks == 1)
        return group->tokens_per_slot == 1 ? n_tokens : n_tokens / group->tokens_per_slot;

    uint64_t cycle = (uint64_t)group->cp_interleave * group->cp_ranks;
    uint64_t before = (uint64_t)group->cp_interleave * group->cp_rank;
    uint64_t rest = kvs_max64(n_tokens % cycle, before) - before;
    return (uint32_t)(n_tokens / cycle * group->cp_interleave +
                      kvs_min64(rest, group->cp_interleave));
}

/* The tokens that an entry's sequence has in a cache group after the step, on all ranks together.
 */
static uint32_t count_tokens(const struct kvs_packer *packer, const struct batch *batch, uint32_t g,
                             struct kvshm_entry entry)
{
    uint32_t n_tokens = entry.computed_tokens + entry.n_tokens;

    if (!batch->frame)
        return kvs_min(n_tokens,
                       kvs_batch_tables_max_length(packer->shape, packer->pool_groups[g]));
    return packer->groups[g].content == KVSHM_CONTENT_ENCODER
               ? batch->started[entry.row].encoder_tokens
               : n_tokens;
}

static struct kvs_gather_row measure(const struct kvs_batch_tables *batch_tables,
                                     const struct kvs_packer *packer, const struct batch *batch,
                                     uint32_t g, uint32_t i)
{
    const struct kvs_packet_group *group = &packer->groups[g];
    const struct kvshm_entry entry = batch->frame ? batch->frame->entries[i] : batch->inert;
    uint32_t n_tokens = count_tokens(packer, batch, g, entry);
    uint32_t length = (uint32_t)kvs_min64(local_tokens(group, n_tokens),
                                          (uint64_t)group->row_width * group->block_tokens);
    uint32_t n_cells = kvs_gather_pages(*group, length);

    if (batch->frame && (batch_tables->head.flags & KVSHM_TABLES_DENSE)) {
        const struct kvs_group_shape *shape = &packer->shape->groups[packer->pool_groups[g]];
        int32_t *table = batch->frame->tables[packer->pool_groups[g]];
        uint32_t end =
            kvs_version_stored(shape, table, entry.row, (struct kvs_cells){0, shape->row_width})
                .end;

        n_cells = shape->split == 1 ? n_cells : kvs_ceil_div(n_cells, shape->split);
        while (n_cells < end &&
               *kvs_version_cell(shape, table, entry.row, n_cells) != KVSHM_NULL_BLOCK)
            n_cells++;
        n_cells *= shape->split;
    }
    return (struct kvs_gather_row){.length = length, .n_cells = n_cells};
}

static void pack_rows(struct kvs_batch_tables *batch_tables, const struct kvs_packer *packer,
                      const struct batch *batch, uint32_t g, struct kvs_gather_row *rows)
{
    struct kvs_gather_group *group = &batch_tables->groups[g];
    uint32_t *old_cells = batch_tables->old_cells + (size_t)g * batch_tables->head.max_seqs;
    uint32_t width = packer->groups[g].row_width;

    group->old_indices =
        batch_tables->was_submitted ? group->n_indices : batch_tables->head.max_seqs * width;
    group->n_keys = group->n_indices = 0;
    for (uint32_t i = 0; i < batch_tables->head.n_rows; i++) {
        struct kvs_gather_row row = i < batch->n_entries
                                        ? measure(batch_tables, packer, batch, g, i)
                                        : (struct kvs_gather_row){0};

        row.first_key = group->n_keys;
        group->n_keys += row.length;
        row.first_index = group->n_indices;
        row.old_cells = batch_tables->was_submitted ? old_cells[i] : width;
        old_cells[i] = row.n_cells;
        group->n_indices += kvs_gather_pages(packer->groups[g], row.length);
        rows[i] = row;
    }
}

static void append(struct kvs_batch_tables *batch_tables, const struct kvs_packer *packer,
                   const struct batch *batch, struct kvs_packet *packet, struct kvs_packed *packed)
{
    struct kvs_gather *head = &batch_tables->head;
    uint32_t *words = (uint32_t *)packet;
    struct kvs_packet_item *items = (struct kvs_packet_item *)(words + packet->items_at);

    head->n_rows =
        batch_tables->was_submitted ? kvs_max(head->n_entries, batch->n_entries) : head->max_seqs;
    head->old_tokens = batch_tables->was_submitted ? head->n_tokens : packet->slots_stride;
    head->n_entries = batch->n_entries;
    head->n_tokens = batch->n_tokens;
    head->is_inert = !batch->frame;
    while (packed->n_items < head->n_rows) /* for the rows that only need padding */
        items[packed->n_items++] = (struct kvs_packet_item){.first_edit = KVS_NO_EDIT};

    struct kvs_gather *gather = memcpy(items + packed->n_items, head, sizeof(*head));
    struct kvs_gather_group *groups = (struct kvs_gather_group *)(gather + 1);
    struct kvs_gather_row *rows = (struct kvs_gather_row *)(groups + packet->n_groups);
    packet->gather_at = (uint32_t)((uint32_t *)gather - words);
    for (uint32_t g = 0; g < packet->n_groups; g++, rows += head->n_rows) {
        batch_tables->groups[g].rows_at = (uint32_t)((uint32_t *)rows - words);
        pack_rows(batch_tables, packer, batch, g, rows);
        groups[g] = batch_tables->groups[g];
    }
    packed->bytes = (size_t)((char *)rows - (char *)packet);
    batch_tables->was_submitted = false;
}

void kvs_batch_tables_pack(struct kvs_batch_tables *batch_tables, const struct kvs_packer *packer,
                           const struct kvs_frame *frame, const struct kvshm_row_event *started,
                           struct kvs_packet *packet, struct kvs_packed *packed)
{
    struct batch batch = {frame, started, .n_entries = frame->head->n_entries};

    if (!batch_tables->head.flags)
        return;
    for (uint32_t i = 0; i < batch.n_entries; i++)
        batch.n_tokens += frame->entries[i].n_tokens;
    append(batch_tables, packer, &batch, packet, packed);
}

void kvs_batch_tables_pack_inert(struct kvs_batch_tables *batch_tables,
                                 const struct kvs_packer *packer, struct kvshm_entry entry,
                                 uint32_t n_entries, struct kvs_packet *packet,
                                 struct kvs_packed *packed)
{
    const struct batch batch = {NULL, NULL, entry, n_entries, n_entries * entry.n_tokens};

    kvs_packer_begin(packer, packet);

    struct kvs_packet_item *items =
        (struct kvs_packet_item *)((uint32_t *)packet + packet->items_at);
    for (packed->n_items = 0; packed->n_items < n_entries; packed->n_items++)
        items[packed->n_items] = (struct kvs_packet_item){
            .first_token = packed->n_items * entry.n_tokens, .first_edit = KVS_NO_EDIT};
    append(batch_tables, packer, &batch, packet, packed);
}

void kvs_batch_tables_close(struct kvs_batch_tables *batch_tables)
{
    free(batch_tables->old_cells);
}

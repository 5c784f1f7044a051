/* SPDX-License-Identifier: Apache-2.0 */
/* A sequence's row in the block tables: who owns it, and the ways in which it releases blocks. */
#ifndef KVS_CACHE_ROW_H
#define KVS_CACHE_ROW_H

#include "src/cache/coordinator.h"

/*
 * What a sequence keeps about its row. Most decode steps stay below both lengths, and then need no
 * call into the cache. Zero in either is always safe: it only makes the next step call.
 */
struct kvs_row_state {
    uint32_t row;
    uint32_t room_tokens; /* up to this length, the row needs no allocation */
    uint32_t due_tokens;  /* below this length, none of its blocks is due a key */
};

/* Record the owner of a row that has just been allocated for that sequence. */
void kvs_cache_set_owner(struct kvs_cache *cache, uint32_t row, const struct kvs_owner *owner,
                         const struct kvs_prefix *prefix);

/* `name` has at most KVSHM_MAX_REQUEST_NAME bytes. */
static inline void kvs_cache_set_owner_name(struct kvs_cache *cache, uint32_t row, const char *name)
{
    memcpy(cache->owner_names[row].text, name, strlen(name) + 1);
}

static inline void kvs_cache_set_owner_state(struct kvs_cache *cache, uint32_t row,
                                             enum kvshm_seq_state state)
{
    cache->owners[row].state = state;
}

/* Correct the owner's hit, once its load has ended. */
static inline void kvs_cache_set_owner_hit(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    cache->owners[row].hit_tokens = n_tokens;
}

/* A block that stood in that cell leaves the row while its sequence goes on. Tell the policy. */
void kvs_cache_label_early(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t cell,
                           int32_t id);

static inline struct kvs_row_view kvs_cache_row_view(const struct kvs_cache *cache, uint32_t group,
                                                     uint32_t row)
{
    const struct kvs_table *table = &cache->tables[group];

    return (struct kvs_row_view){cache->pool_of[group], kvs_table_row(table, row),
                                 table->rows[row].length};
}

/* Prefetch what an allocation at n_tokens reads of the row. */
static inline void kvs_cache_prefetch_row(const struct kvs_cache *cache, uint32_t row,
                                          uint32_t n_tokens)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];

        kvs_prefetch_to_write(&table->rows[row]);
        kvs_prefetch_to_write(
            kvs_table_row(table, row) +
            kvs_min(n_tokens / cache->config.groups[g].block_tokens, table->width));
    }
}

/* Prefetch the cells that trimming and saving read next. */
static inline void kvs_cache_prefetch_passed(const struct kvs_cache *cache, uint32_t row)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];

        if (cache->config.groups[g].kind->first_cell)
            kvs_prefetch_to_write(kvs_table_row(table, row) + table->rows[row].first);
        if (cache->config.has_transfers)
            kvs_prefetch(kvs_table_row(table, row) + table->rows[row].offered);
    }
}

/* Once those have arrived, prefetch their blocks. */
static inline void kvs_cache_prefetch_passed_blocks(const struct kvs_cache *cache, uint32_t row)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];

        if (cache->config.groups[g].kind->first_cell &&
            table->rows[row].first < table->rows[row].length)
            kvs_prefetch_to_write(
                &cache->pool_of[g]->blocks[kvs_table_row(table, row)[table->rows[row].first]]);
    }
}

/* How many blocks of the shared pool the row holds. */
uint64_t kvs_cache_held_blocks(const struct kvs_cache *cache, uint32_t row);

/* How many of those kvs_cache_trim() would release at n_tokens. */
uint64_t kvs_cache_passed_blocks(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/*
 * Release the blocks that nothing reads any more, now that `step` has committed n_tokens. Returns
 * the length below which there will be no more to release.
 */
uint32_t kvs_cache_trim(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens, uint64_t step);

/* In one cache group, release the blocks before cell `first`, or those from cell `length` on. */
void kvs_cache_trim_group(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t first);
void kvs_cache_shrink(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t length);

/*
 * Whether the row still has every block that a step from n_tokens on would read. For a recurrent
 * kind, and inside a circular buffer's run, the caller must also know that the row is at exactly
 * that length.
 */
bool kvs_cache_can_resume(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/*
 * Cut a row back to n_tokens. If that is inside a block that others can read, cut back to a block
 * boundary instead; and inside a circular buffer's run, to its start. Returns the new length; or
 * zero, with nothing changed, if the row cannot resume there. The cache must have no recurrent
 * kind.
 */
uint32_t kvs_cache_roll_back(struct kvs_cache *cache, struct kvs_row_state *row_state,
                             uint32_t n_tokens);

/*
 * Release all of the row's blocks, cache group 0 first, and leave its cells null. `finished` is the
 * sequence, with the keys of its committed tokens; or NULL if it has yet to finish.
 */
void kvs_cache_release(struct kvs_cache *cache, struct kvs_row_state *row_state,
                       const struct kvs_prefix *finished);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Giving a row the blocks for a step: measured in all groups first, then done, and undone. */
#include "src/base/error.h"
#include "src/cache/coordinator.h"

static bool is_state(const struct kvs_group *group)
{
    return group->kind->content == KVSHM_CONTENT_STATE;
}

/* The part of the last lookup that the row adopts. Loaded tokens can make the rest needless. */
static struct kvs_cells hit_cells(const struct kvs_group *group,
                                  const struct kvs_alloc_request *request)
{
    if (!request->hit.n_tokens)
        return (struct kvs_cells){0};
    if (group->kind->content == KVSHM_CONTENT_ENCODER)
        return kvs_group_cells(group, &request->reach);

    uint32_t first = kvs_group_first_cell(group, request->reach.start_tokens);
    return (struct kvs_cells){
        first, kvs_max(first, kvs_ceil_div(request->hit.n_tokens, group->block_tokens))};
}

/* Whether the row would go on writing in the hit's last block, and so needs a copy of it. */
static bool hit_needs_copy(const struct kvs_group *group, const struct kvs_alloc_request *request)
{
    const struct kvs_cells hit = hit_cells(group, request);

    return hit.start < hit.end && group->kind->content != KVSHM_CONTENT_ENCODER &&
           request->hit.n_tokens % group->block_tokens != 0;
}

/* The block of a running row's state, if the step would overwrite it though it has a tail. */
static int32_t endangered_state(const struct kvs_cache *cache, const struct kvs_group *group,
                                uint32_t row, uint32_t n_tokens)
{
    if (!cache->config.has_partial_keys || !is_state(group))
        return KVSHM_NULL_BLOCK;

    int32_t id =
        kvs_table_row(&cache->tables[group->id], row)[kvs_group_first_cell(group, n_tokens)];
    return cache->pool.blocks[id].state & KVS_BLOCK_PARTIAL ? id : KVSHM_NULL_BLOCK;
}

static bool loads(const struct kvs_alloc_request *request)
{
    return request->reach.start_tokens > request->local_tokens;
}

/* The cells that receive loaded KV. */
static struct kvs_cells loaded_cells(const struct kvs_group *group,
                                     const struct kvs_alloc_request *request)
{
    uint32_t n_tokens = request->reach.start_tokens;

    return kvs_group_cells(group, &(struct kvs_reach){n_tokens, n_tokens, n_tokens, 0});
}

/* How a row grows. Its end has spare blocks once it has grown for the first time. */
struct growth {
    uint32_t length;
    uint32_t n_spares;
};

/* The spare blocks that the new cells leave behind. They move to the end of the row. */
static uint32_t count_moved(const struct growth *growth, struct kvs_cells cells)
{
    return kvs_min(growth->n_spares, kvs_excess(cells.start + growth->n_spares, growth->length));
}

/* Returns the blocks that it takes from the pool. */
static uint32_t count_growth(const struct kvs_group *group, struct growth *growth,
                             struct kvs_cells cells)
{
    uint32_t filled = kvs_max(growth->length, cells.start) + count_moved(growth, cells);

    *growth = (struct growth){kvs_max(growth->length, cells.end), group->spare_cells};
    return kvs_excess(cells.end, filled);
}

static struct growth growth_of(const struct kvs_cache *cache, const struct kvs_group *group,
                               uint32_t row)
{
    uint32_t length = cache->tables[group->id].rows[row].length;

    return (struct growth){length, length ? group->spare_cells : 0};
}

/* Copies run, and states are read, before the step writes anything. */
static bool hit_is_too_new(const struct kvs_cache *cache, const struct kvs_group *group,
                           const struct kvs_alloc_request *request)
{
    const struct kvs_cells hit = hit_cells(group, request);
    const struct kvs_pool *pool = &cache->pool;

    if (request->hit.forked || hit.start == hit.end ||
        !(is_state(group) || hit_needs_copy(group, request)))
        return false;
    if (kvs_pool_last_step(pool, (uint32_t)cache->scratch[group->id][hit.end - 1]) >= request->step)
        return true;
    if (!is_state(group))
        return false;

    /* vLLM also waits when the step writes another copy of the state. */
    const struct kvs_key *key =
        &request->prefix->keys[request->hit.n_tokens / cache->config.hash_tokens - 1];
    uint32_t oldest = kvs_index_find(&pool->index, key, group->id);
    return pool->blocks[kvs_index_newest_duplicate(&pool->index, oldest)].written_step >=
           request->step;
}

static uint32_t count_whole(const struct kvs_group *group, const struct kvs_alloc_request *request,
                            struct growth growth)
{
    struct kvs_reach reach = request->reach;

    reach.end_tokens = reach.slot_tokens = request->whole_tokens;

    struct kvs_cells cells = kvs_group_cells(group, &reach);
    if (!is_state(group)) /* whose cells are its footprint as they are */
        cells.end = kvs_min(cells.end, kvs_group_footprint(group, reach.end_tokens));
    return count_growth(group, &growth, cells);
}

static enum kvshm_status measure_group(const struct kvs_cache *cache, const struct kvs_group *group,
                                       uint32_t row, const struct kvs_alloc_request *request,
                                       struct kvs_demand *demand)
{
    const struct kvs_table *table = &cache->tables[group->id];
    const struct kvs_block *blocks = cache->pool_of[group->id]->blocks;
    const int32_t *found = cache->scratch[group->id];
    const struct kvs_cells hit = hit_cells(group, request);
    struct growth growth = growth_of(cache, group, row);
    uint32_t n = hit_needs_copy(group, request) ||
                 endangered_state(cache, group, row, request->local_tokens);

    if (hit_is_too_new(cache, group, request))
        return KVS_FAIL(KVSHM_WAIT, "its hit of %u tokens in group %u is not written yet",
                        request->hit.n_tokens, group->id);
    for (uint32_t cell = hit.start; cell < hit.end; cell++)
        n += found[cell] != KVSHM_NULL_BLOCK && !blocks[found[cell]].refs;
    if (hit.end) /* the row is empty, and has no spares yet */
        growth.length = hit.end;

    demand->for_whole = request->whole_tokens ? n + count_whole(group, request, growth) : 0;
    if (loads(request))
        n += count_growth(group, &growth, loaded_cells(group, request));
    demand->for_step = n + count_growth(group, &growth, kvs_group_cells(group, &request->reach));
    return kvs_table_check_room(table, row, growth.length - table->rows[row].length);
}

static enum kvshm_status measure(const struct kvs_cache *cache, uint32_t row,
                                 const struct kvs_alloc_request *request, struct kvs_demand *sum)
{
    *sum = (struct kvs_demand){0};
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_demand demand;
        enum kvshm_status status =
            measure_group(cache, &cache->config.groups[g], row, request, &demand);

        if (status)
            return status;
        if (!cache->config.groups[g].compact) {
            sum->for_step += demand.for_step;
            sum->for_whole += demand.for_whole;
        } else if (demand.for_step > kvs_pool_free_blocks(cache->pool_of[g])) {
            return KVS_FAIL(KVSHM_WAIT, "the last states of group %u are being copied", g);
        }
    }

    uint64_t needed = kvs_max64(sum->for_step, sum->for_whole) + request->kept_blocks;
    uint32_t n_free = kvs_pool_free_blocks(&cache->pool);
    if (needed <= n_free)
        return KVSHM_OK;
    sum->missing = needed - n_free;
    return KVS_FAIL(KVSHM_NO_ROOM, "needs %" PRIu64 " blocks%s, %u are free", needed,
                    request->kept_blocks ? " with the watermark and what loads have reserved" : "",
                    n_free);
}

/* From here on, measure() has shown that nothing will refuse. */

static void adopt_hit(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                      const struct kvs_alloc_request *request)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct kvs_row *record = &table->rows[row];
    const struct kvs_cells hit = hit_cells(group, request);
    const int32_t *ids = cache->scratch[group->id] + hit.start;

    record->undo_length = record->length;
    if (hit.end) {
        kvs_pool_hold(cache->pool_of[group->id], ids, hit.end - hit.start);
        kvs_table_pad(table, row, hit.start);
        kvs_table_append(table, row, ids, hit.end - hit.start);
        record->keyed = hit.end - hit_needs_copy(group, request);
    }
    record->undo_keyed = record->keyed;
}

static void grow(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                 struct kvs_block_ops *ops, struct kvs_cells cells, uint32_t n_spares)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct growth growth = {table->rows[row].length, n_spares};
    uint32_t spare = growth.length - n_spares;
    uint32_t n_moved = count_moved(&growth, cells);
    uint32_t n_new = count_growth(group, &growth, cells);
    int32_t *ids = cache->scratch[group->id];

    kvs_table_pad(table, row, cells.start);
    for (; n_moved; n_moved--, spare++) {
        kvs_table_append(table, row, &kvs_table_row(table, row)[spare], 1);
        kvs_table_set(table, row, spare, KVSHM_NULL_BLOCK);
    }
    if (!n_new || kvs_pool_take(cache->pool_of[group->id], n_new, ids))
        return;
    kvs_table_append(table, row, ids, n_new);
    if (group->clears && ops) {
        memcpy(ops->clears + ops->n_clears, ids, n_new * sizeof(*ids));
        ops->n_clears += n_new;
    }
}

/*
 * A hit gives up the shared block for a copy. A running state keeps its block, where the ranks
 * expect it, and the copy takes over the tail. The order holds whichever is not in the row.
 */
static void copy_on_write(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                          const struct kvs_alloc_request *request)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct kvs_pool *pool = cache->pool_of[group->id];
    uint32_t cell = request->hit.n_tokens / group->block_tokens;
    bool for_hit = hit_needs_copy(group, request);
    struct kvshm_copy copy = {
        .group = group->id,
        .row = row,
        .from = for_hit ? kvs_table_row(table, row)[cell]
                        : endangered_state(cache, group, row, request->local_tokens),
    };

    if (copy.from == KVSHM_NULL_BLOCK || kvs_pool_take(pool, 1, &copy.to))
        return;
    if (for_hit)
        kvs_table_set(table, row, cell, copy.to);
    else
        kvs_pool_move_partial_key(pool, (uint32_t)copy.from, (uint32_t)copy.to, request->step);
    request->ops->held[request->ops->n_copies] = for_hit ? copy.from : copy.to;
    pool->pins[request->ops->held[request->ops->n_copies]]++;
    request->ops->copies[request->ops->n_copies++] = copy;
}

/* Blocks before the first that is needed are not loaded, so one that was begun stays unfinished. */
static void make_room_to_load(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                              const struct kvs_alloc_request *request)
{
    struct kvs_row *record = &cache->tables[group->id].rows[row];
    const struct kvs_cells cells = loaded_cells(group, request);

    grow(cache, group, row, request->transfers ? NULL : request->ops, cells, 0);
    if (cells.start > request->local_tokens / group->block_tokens)
        record->keyed = kvs_max(record->keyed, cells.start);
}

/* A state that the step leaves short of its block's end must never get that block's key. */
static void pass_over_stale_states(struct kvs_cache *cache, const struct kvs_group *group,
                                   uint32_t row, const struct kvs_alloc_request *request)
{
    const int32_t *ids = kvs_table_row(&cache->tables[group->id], row);
    struct kvs_row *record = &cache->tables[group->id].rows[row];
    uint32_t end = kvs_group_first_cell(group, request->reach.end_tokens - request->n_drafts);

    for (uint32_t cell = request->reach.start_tokens / group->block_tokens; cell < end; cell++)
        if (ids[cell] != KVSHM_NULL_BLOCK)
            record->keyed = kvs_max(record->keyed, cell + 1);
}

static uint32_t room_tokens(const struct kvs_cache *cache, const struct kvs_group *group,
                            uint32_t row, uint32_t known_tokens)
{
    if (group->kind->content == KVSHM_CONTENT_ENCODER)
        return UINT32_MAX;
    if (!is_state(group))
        return cache->tables[group->id].rows[row].length * group->block_tokens;
    if (endangered_state(cache, group, row, known_tokens))
        return known_tokens;
    return (uint32_t)kvs_round_up(known_tokens, group->block_tokens);
}

static void give_due_keys(struct kvs_cache *cache, struct kvs_row_state *row_state,
                          const struct kvs_alloc_request *request)
{
    uint32_t n_tokens =
        kvs_min(request->reach.end_tokens - request->n_drafts, request->prefix->n_tokens);

    if (!request->transfers && n_tokens >= row_state->due_tokens)
        kvs_cache_give_keys(cache, row_state, request->prefix, n_tokens,
                            n_tokens == request->reach.end_tokens, request->step);
}

/*
 * What follows comes to this for most allocations: a running row, in groups of tokens alone, goes
 * on by one block at most. Returns false, with nothing done, for any other.
 */
static bool go_on(struct kvs_cache *cache, struct kvs_row_state *row_state,
                  const struct kvs_alloc_request *request, struct kvs_demand *demand)
{
    const struct kvs_config *config = &cache->config;
    const uint32_t slot_tokens = request->reach.slot_tokens;
    uint32_t n_new = 0;

    if (config->has_state || config->encoder_tokens || request->hit.n_tokens ||
        request->whole_tokens || request->kept_blocks || loads(request) || !request->local_tokens)
        return false;
    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];
        uint32_t length = cache->tables[g].rows[row_state->row].length;

        if (slot_tokens > (length + 1) * group->block_tokens || length == group->row_width ||
            group->clears)
            return false;
        n_new += slot_tokens > length * group->block_tokens;
    }
    if (n_new && n_new > kvs_pool_free_blocks(&cache->pool))
        return false;

    *demand = (struct kvs_demand){.for_step = n_new};
    row_state->room_tokens = UINT32_MAX;
    for (uint32_t g = 0; g < config->n_groups; g++) {
        struct kvs_row *record = &cache->tables[g].rows[row_state->row];
        int32_t id;

        record->undo_length = record->length;
        record->undo_keyed = record->keyed;
        if (slot_tokens > record->length * config->groups[g].block_tokens &&
            !kvs_pool_take(&cache->pool, 1, &id))
            kvs_table_append(&cache->tables[g], row_state->row, &id, 1);
        row_state->room_tokens =
            kvs_min(row_state->room_tokens, record->length * config->groups[g].block_tokens);
    }
    give_due_keys(cache, row_state, request);
    return true;
}

enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_row_state *row_state,
                                     const struct kvs_alloc_request *request,
                                     struct kvs_demand *demand)
{
    const struct kvs_group *groups = cache->config.groups;
    const struct kvs_group *end = groups + cache->config.n_groups;
    const struct kvs_group *group;
    uint32_t row = row_state->row;

    if (go_on(cache, row_state, request, demand))
        return KVSHM_OK;

    enum kvshm_status status = measure(cache, row, request, demand);
    if (status)
        return status;

    /* Every group holds its hit before any group takes a block, which might evict that hit. */
    for (group = groups; group < end; group++)
        adopt_hit(cache, group, row, request);
    for (group = groups; loads(request) && group < end; group++)
        make_room_to_load(cache, group, row, request);
    for (group = groups; group < end; group++) {
        bool was_running = cache->tables[group->id].rows[row].undo_length > 0;

        copy_on_write(cache, group, row, request);
        grow(cache, group, row, request->ops, kvs_group_cells(group, &request->reach),
             was_running || loads(request) ? group->spare_cells : 0);
        if (is_state(group))
            pass_over_stale_states(cache, group, row, request);
    }

    give_due_keys(cache, row_state, request);
    row_state->room_tokens = UINT32_MAX;
    for (group = groups; group < end; group++)
        row_state->room_tokens =
            kvs_min(row_state->room_tokens,
                    room_tokens(cache, group, row, request->reach.end_tokens - request->n_drafts));
    return KVSHM_OK;
}

static void undo_keys(struct kvs_cache *cache, uint32_t group, uint32_t row, uint64_t step)
{
    struct kvs_row *record = &cache->tables[group].rows[row];
    const int32_t *ids = kvs_table_row(&cache->tables[group], row);

    for (uint32_t cell = record->undo_keyed; cell < record->keyed; cell++)
        kvs_pool_drop_keys(cache->pool_of[group], (uint32_t)ids[cell], step);
    for (uint32_t cell = record->first; cache->config.has_partial_keys && cell < record->length;
         cell++)
        kvs_pool_drop_partial_keys(&cache->pool, (uint32_t)ids[cell], step);
    record->keyed = record->undo_keyed;
}

/* The spare blocks that moved are the first blocks behind the old end, in their old order. */
static void undo_growth(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row)
{
    struct kvs_table *table = &cache->tables[group->id];
    const int32_t *ids = kvs_table_row(table, row);
    uint32_t length = table->rows[row].undo_length;
    uint32_t moved = length;

    for (uint32_t cell = kvs_excess(length, group->spare_cells); cell < length; cell++) {
        if (ids[cell] != KVSHM_NULL_BLOCK)
            break;
        while (ids[moved] == KVSHM_NULL_BLOCK)
            moved++;
        kvs_table_set(table, row, cell, ids[moved]);
        kvs_table_set(table, row, moved, KVSHM_NULL_BLOCK);
    }
    kvs_cache_shrink(cache, group->id, row, length);
}

static void undo_block_ops(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops,
                           uint64_t step)
{
    uint32_t n_copies = 0;
    uint32_t n_clears = 0;

    /* Before the copies let go, the only listed blocks that nobody holds are this row's. */
    for (uint32_t i = 0; i < ops->n_clears; i++)
        if (cache->pool.blocks[ops->clears[i]].refs)
            ops->clears[n_clears++] = ops->clears[i];
    ops->n_clears = n_clears;

    for (uint32_t i = 0; i < ops->n_copies; i++) {
        const struct kvshm_copy copy = ops->copies[i];
        struct kvs_pool *pool = cache->pool_of[copy.group];

        if (copy.row != row) {
            ops->held[n_copies] = ops->held[i];
            ops->copies[n_copies++] = copy;
            continue;
        }
        if (ops->held[i] == copy.to) /* see copy_on_write() */
            kvs_pool_move_partial_key(pool, (uint32_t)copy.to, (uint32_t)copy.from, step - 1);
        kvs_pool_unpin(pool, ops->held[i]);
    }
    ops->n_copies = n_copies;
}

void kvs_cache_undo(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops, uint64_t step)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        undo_keys(cache, g, row, step);
        undo_growth(cache, &cache->config.groups[g], row);
    }
    undo_block_ops(cache, row, ops, step);
}

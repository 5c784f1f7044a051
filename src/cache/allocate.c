/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An allocation has two passes. The first measures what it needs in every cache group and changes
 * nothing. The second takes the blocks and cannot fail. So a refusal leaves the cache as it was.
 */
#include "src/cache/allocate.h"

#include "src/base/error.h"
#include "src/cache/keying.h"

/* ---- What both passes must agree on ---- */

static struct kvs_shared shared_of(const struct kvs_group *group,
                                   const struct kvs_alloc_request *request)
{
    bool has_hit = group->is_cached || request->hit.forked;

    return kvs_group_shared(group, &request->reach, has_hit ? request->hit.n_tokens : 0);
}

static int32_t block_to_preserve(const struct kvs_cache *cache, const struct kvs_group *group,
                                 uint32_t row, const struct kvs_alloc_request *request)
{
    const struct kvs_row_view view = kvs_cache_row_view(cache, group->id, row);

    return kvs_group_block_to_preserve(group, &view, request->local_tokens);
}

static bool loads(const struct kvs_alloc_request *request)
{
    return request->reach.start_tokens > request->local_tokens;
}

/* The cells that receive loaded KV: those that a sequence of the loaded length still reads. */
static struct kvs_cells loaded_cells(const struct kvs_group *group,
                                     const struct kvs_alloc_request *request)
{
    uint32_t n_tokens = request->reach.start_tokens;

    return kvs_group_cells(group, &(struct kvs_reach){n_tokens, n_tokens, .slot_tokens = n_tokens});
}

/*
 * The end of a row, as it grows. Once a row has grown for the first time, its last spare_cells
 * cells hold spare blocks. A spare that the next step no longer needs where it is moves to the
 * row's new end, in place of a block from the pool.
 */
struct row_end {
    uint32_t length;
    uint32_t n_spares;
};

/* How many of the spares lie before `cells`, and so move. */
static uint32_t count_moved(const struct row_end *end, struct kvs_cells cells)
{
    return kvs_min(end->n_spares, kvs_excess(cells.start + end->n_spares, end->length));
}

/* Advance *end to cover `cells`. Returns how many blocks that takes from the pool. */
static uint32_t count_growth(const struct kvs_group *group, struct row_end *end,
                             struct kvs_cells cells)
{
    uint32_t filled = kvs_max(end->length, cells.start) + count_moved(end, cells);

    *end = (struct row_end){kvs_max(end->length, cells.end), group->spare_cells};
    return kvs_excess(cells.end, filled);
}

/* ---- The first pass: measuring ---- */

/*
 * Attention can read a block that its own step writes, so most hits need not wait. But the ranks
 * make a step's copies before that step runs, and some kinds read their hit that early too.
 */
static bool hit_is_too_new(const struct kvs_cache *cache, const struct kvs_group *group,
                           const struct kvs_alloc_request *request, struct kvs_shared shared)
{
    if (request->hit.forked || shared.cells.start == shared.cells.end)
        return false;

    uint32_t last = (uint32_t)cache->scratch[group->id][shared.cells.end - 1];
    if (shared.copies_last && kvs_pool_last_step(&cache->pool, last) >= request->step)
        return true;
    if (!group->kind->hit_needs_step)
        return false;

    const struct kvs_key *key =
        &request->prefix->keys[request->hit.n_tokens / cache->config.hash_tokens - 1];
    return group->kind->hit_needs_step(group, &cache->pool, last, key) >= request->step;
}

static uint32_t count_whole(const struct kvs_cache *cache, const struct kvs_group *group,
                            const struct kvs_alloc_request *request, struct row_end end)
{
    struct kvs_reach reach = request->reach;

    reach.end_tokens = reach.slot_tokens = request->whole_tokens;
    reach.checkpoint_tokens =
        kvs_cache_checkpoint(cache, request->prefix, reach.start_tokens, reach.end_tokens);
    return count_growth(group, &end, kvs_group_whole_cells(group, &reach));
}

static enum kvshm_status measure_group(const struct kvs_cache *cache, const struct kvs_group *group,
                                       uint32_t row, const struct kvs_alloc_request *request,
                                       struct kvs_demand *demand)
{
    const struct kvs_table *table = &cache->tables[group->id];
    const struct kvs_block *blocks = cache->pool_of[group->id]->blocks;
    const int32_t *found = cache->scratch[group->id];
    const struct kvs_shared shared = shared_of(group, request);
    uint32_t length = row == KVSHM_NO_ROW ? 0 : table->rows[row].length;
    struct row_end end = {length, length ? group->spare_cells : 0};
    uint32_t n = shared.copies_last || (length && block_to_preserve(cache, group, row, request));

    if (hit_is_too_new(cache, group, request, shared))
        return KVS_FAIL(KVSHM_WAIT, "its hit of %u tokens in group %u is not written yet",
                        request->hit.n_tokens, group->id);
    for (uint32_t cell = shared.cells.start; cell < shared.cells.end; cell++)
        n += found[cell] != KVSHM_NULL_BLOCK && !blocks[found[cell]].refs;
    if (shared.cells.end) /* only an admission has a hit, so the row has no spares yet */
        end.length = shared.cells.end;

    demand->for_whole = request->whole_tokens ? n + count_whole(cache, group, request, end) : 0;
    if (loads(request))
        n += count_growth(group, &end, loaded_cells(group, request));
    demand->for_step = n + count_growth(group, &end, kvs_group_cells(group, &request->reach));
    return row == KVSHM_NO_ROW ? KVSHM_OK : kvs_table_check_room(table, row, end.length - length);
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
        } else if (row != KVSHM_NO_ROW &&
                   demand.for_step > kvs_pool_free_blocks(cache->pool_of[g])) {
            /* A compact pool has blocks for every row, so only copies can make it run short. */
            return KVS_FAIL(KVSHM_WAIT, "the last states of group %u are being copied", g);
        }
    }

    uint64_t needed = kvs_max64(sum->for_step, sum->for_whole) + request->kept_blocks;
    uint32_t n_free = kvs_pool_free_blocks(&cache->pool);
    if (needed <= n_free)
        return KVSHM_OK;
    sum->missing = needed - n_free;
    return KVS_FAIL(KVSHM_NO_ROOM, "needs %" PRIu64 " blocks%s, %u are free", needed,
                    request->kept_blocks ? " with the watermark and what others have reserved" : "",
                    n_free);
}

enum kvshm_status kvs_cache_measure(const struct kvs_cache *cache,
                                    const struct kvs_alloc_request *request, uint64_t *n_blocks)
{
    struct kvs_demand demand;
    enum kvshm_status status = measure(cache, KVSHM_NO_ROW, request, &demand);

    *n_blocks = kvs_max64(demand.for_step, demand.for_whole) + request->kept_blocks;
    return status == KVSHM_NO_ROOM ? KVSHM_OK : status;
}

void kvs_cache_pretend_hit(struct kvs_cache *cache, const struct kvs_alloc_request *request,
                           int change)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_cells cells = shared_of(&cache->config.groups[g], request).cells;

        kvs_pool_pretend(cache->pool_of[g], cache->scratch[g] + cells.start,
                         cells.end - cells.start, change);
    }
}

uint64_t kvs_cache_pretend_row(struct kvs_cache *cache, uint32_t row, int change)
{
    uint64_t n = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_row *record = &cache->tables[g].rows[row];

        if (!cache->config.groups[g].compact)
            n += kvs_pool_pretend(&cache->pool,
                                  kvs_table_row(&cache->tables[g], row) + record->first,
                                  record->length - record->first, change);
    }
    return n;
}

/* ---- The second pass: measure() has shown that neither a pool nor a table will refuse ---- */

/* This also notes the two numbers that kvs_cache_undo() goes back to. */
static void adopt_hit(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                      const struct kvs_alloc_request *request)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct kvs_row *record = &table->rows[row];
    const struct kvs_shared shared = shared_of(group, request);
    const int32_t *ids = cache->scratch[group->id] + shared.cells.start;
    uint32_t n_ids = shared.cells.end - shared.cells.start;

    record->undo_length = record->length;
    if (shared.cells.end) {
        kvs_pool_hold(cache->pool_of[group->id], ids, n_ids);
        for (uint32_t i = 0; group->kind->keeps && i < n_ids; i++) /* requests do resume here */
            kvs_pool_set_spare(cache->pool_of[group->id], ids[i], false);
        kvs_table_pad(table, row, shared.cells.start);
        kvs_table_append(table, row, ids, n_ids);
        record->keyed = shared.cells.end - shared.copies_last;
    }
    record->undo_keyed = record->keyed;
}

/* Give the row blocks for `cells`. If ops is NULL, the new blocks are not listed to be cleared. */
static void grow(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                 struct kvs_block_ops *ops, struct kvs_cells cells, uint32_t n_spares)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct row_end end = {table->rows[row].length, n_spares};
    uint32_t spare = end.length - n_spares;
    uint32_t n_moved = count_moved(&end, cells);
    uint32_t n_new = count_growth(group, &end, cells);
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

/* The row's hold on `pinned`, or the one from taking it, becomes the copy's pin. */
static void add_copy(struct kvs_pool *pool, struct kvs_block_ops *ops, struct kvshm_copy copy,
                     int32_t pinned)
{
    kvs_pool_turn_hold_into_pin(pool, pinned);
    ops->pinned[ops->n_copies] = pinned;
    ops->copies[ops->n_copies++] = copy;
}

/*
 * No step may write into a block that others can hit. There are two ways to avoid that:
 *
 * - A new row whose hit ends inside a block gets a copy in place of that block.
 * - A running row keeps its block, since the ranks expect it there. The copy takes over its key.
 */
static void copy_on_write(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                          const struct kvs_alloc_request *request)
{
    struct kvs_table *table = &cache->tables[group->id];
    struct kvs_pool *pool = cache->pool_of[group->id];
    const struct kvs_shared shared = shared_of(group, request);
    struct kvshm_copy copy = {
        .group = group->id,
        .row = row,
        .from = shared.copies_last ? kvs_table_row(table, row)[shared.cells.end - 1]
                                   : block_to_preserve(cache, group, row, request),
    };

    if (copy.from == KVSHM_NULL_BLOCK || kvs_pool_take(pool, 1, &copy.to))
        return;
    if (shared.copies_last) {
        kvs_table_set(table, row, shared.cells.end - 1, copy.to);
        add_copy(pool, request->ops, copy, copy.from);
    } else {
        kvs_pool_move_partial_key(pool, (uint32_t)copy.from, (uint32_t)copy.to, request->step);
        add_copy(pool, request->ops, copy, copy.to);
    }
    kvs_cache_label_early(cache, group->id, row, request->local_tokens / group->block_tokens,
                          shared.copies_last ? copy.from : copy.to);
}

static void grow_for_load(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                          const struct kvs_alloc_request *request)
{
    struct kvs_row *record = &cache->tables[group->id].rows[row];
    const struct kvs_cells cells = loaded_cells(group, request);

    grow(cache, group, row, request->transfers ? NULL : request->ops, cells, 0);
    /* A half-written block before the loaded ones will never be finished, so it gets no key. */
    if (cells.start > request->local_tokens / group->block_tokens)
        record->keyed = kvs_max(record->keyed, cells.start);
    if (request->loads_all && group->kind->is_paged)
        record->keyed =
            kvs_max(record->keyed, kvs_group_first_cell(group, request->prefix->n_tokens));
}

static void grow_for_step(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                          const struct kvs_alloc_request *request)
{
    struct kvs_row *record = &cache->tables[group->id].rows[row];
    bool has_grown = record->undo_length > 0 || loads(request);

    copy_on_write(cache, group, row, request);
    grow(cache, group, row, request->ops, kvs_group_cells(group, &request->reach),
         has_grown ? group->spare_cells : 0);
    if (group->kind->first_keyable_cell) {
        const struct kvs_row_view view = kvs_cache_row_view(cache, group->id, row);
        struct kvs_reach reach = request->reach;

        reach.end_tokens -= request->n_drafts;
        record->keyed =
            kvs_max(record->keyed, group->kind->first_keyable_cell(group, &view, &reach));
    }
}

/* Drafts, and a token that is still being sampled, are not known yet, so no key can cover them. */
static void give_due_keys(struct kvs_cache *cache, struct kvs_row_state *row_state,
                          const struct kvs_alloc_request *request)
{
    uint32_t n_tokens =
        kvs_min(request->reach.end_tokens - request->n_drafts, request->prefix->n_tokens);

    if (request->reach.checkpoint_tokens)
        kvs_cache_key_checkpoint(cache, row_state->row, request->prefix, &request->reach,
                                 request->step);
    if (!request->transfers && n_tokens >= row_state->due_tokens)
        kvs_cache_give_keys(cache, row_state, request->prefix, n_tokens,
                            n_tokens == request->reach.end_tokens, request->step);
}

static uint32_t room_tokens(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    uint32_t room = UINT32_MAX;

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_row_view view = kvs_cache_row_view(cache, g, row);

        room = kvs_min(room, kvs_group_room_tokens(&cache->config.groups[g], &view, n_tokens));
    }
    return room;
}

enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_row_state *row_state,
                                     const struct kvs_alloc_request *request,
                                     struct kvs_demand *demand)
{
    const struct kvs_group *groups = cache->config.groups;
    const struct kvs_group *end = groups + cache->config.n_groups;
    const struct kvs_group *group;
    uint32_t row = row_state->row;

    enum kvshm_status status = measure(cache, row, request, demand);
    if (status)
        return status;

    /* Every group holds its hit before any group takes a block, which might evict that hit. */
    for (group = groups; group < end; group++)
        adopt_hit(cache, group, row, request);
    for (group = groups; loads(request) && group < end; group++)
        grow_for_load(cache, group, row, request);
    for (group = groups; group < end; group++)
        grow_for_step(cache, group, row, request);

    give_due_keys(cache, row_state, request);
    row_state->room_tokens = room_tokens(cache, row, request->reach.end_tokens - request->n_drafts);
    return KVSHM_OK;
}

bool kvs_cache_append(struct kvs_cache *cache, struct kvs_row_state *row_state,
                      uint32_t slot_tokens)
{
    const struct kvs_config *config = &cache->config;
    const uint32_t row = row_state->row;
    uint32_t room = UINT32_MAX;

    if (slot_tokens > row_state->room_tokens) {
        uint64_t n_new = 0;

        for (uint32_t g = 0; g < config->n_groups; g++)
            n_new += kvs_excess(kvs_ceil_div(slot_tokens, config->groups[g].block_tokens),
                                cache->tables[g].rows[row].length);
        if (n_new > kvs_pool_free_blocks(&cache->pool))
            return false;
    }
    for (uint32_t g = 0; g < config->n_groups; g++) {
        struct kvs_row *record = &cache->tables[g].rows[row];
        uint32_t block_tokens = config->groups[g].block_tokens;
        int32_t id;

        record->undo_length = record->length;
        record->undo_keyed = record->keyed;
        while (slot_tokens > record->length * block_tokens && !kvs_pool_take(&cache->pool, 1, &id))
            kvs_table_append(&cache->tables[g], row, &id, 1);
        room = kvs_min(room, record->length * block_tokens);
    }
    row_state->room_tokens = room;
    return true;
}

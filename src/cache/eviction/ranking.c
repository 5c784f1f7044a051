/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/ranking.h"

void kvs_ranking_carve(struct kvs_ranking *ranking, struct kvs_arena *arena, uint32_t n_slots,
                       uint32_t n_blocks)
{
    ranking->runs = kvs_arena_take(arena, n_slots + KVS_LEVELS, sizeof(*ranking->runs));
    ranking->slot_of = kvs_arena_take(arena, n_blocks, sizeof(*ranking->slot_of));
    ranking->n_slots = n_slots;
}

void kvs_ranking_clear(struct kvs_ranking *ranking)
{
    for (uint32_t head = ranking->n_slots; head < ranking->n_slots + KVS_LEVELS; head++) {
        for (uint32_t slot = ranking->runs[head].next; ranking->n_blocks && slot != head;
             slot = ranking->runs[slot].next)
            ranking->runs[slot].n_blocks = 0;
        ranking->runs[head].prev = ranking->runs[head].next = head;
    }
    memset(ranking->used_levels, 0, sizeof(ranking->used_levels));
    ranking->n_blocks = 0;
}

void kvs_ranking_join(struct kvs_ranking *ranking, uint32_t slot, uint32_t level)
{
    struct kvs_ranked *run = &ranking->runs[slot];

    run->level = level;
    run->next = ranking->n_slots + level;
    run->prev = ranking->runs[run->next].prev;
    ranking->runs[run->prev].next = ranking->runs[run->next].prev = slot;
    ranking->used_levels[level / 64] |= UINT64_C(1) << level % 64;
}

void kvs_ranking_leave(struct kvs_ranking *ranking, uint32_t slot)
{
    const struct kvs_ranked *run = &ranking->runs[slot];

    ranking->runs[run->prev].next = run->next;
    ranking->runs[run->next].prev = run->prev;
    if (run->prev == run->next)
        ranking->used_levels[run->level / 64] &= ~(UINT64_C(1) << run->level % 64);
}

void kvs_ranking_move(struct kvs_ranking *ranking, uint32_t slot, uint32_t level)
{
    kvs_ranking_leave(ranking, slot);
    kvs_ranking_join(ranking, slot, level);
}

void kvs_ranking_let_go(struct kvs_ranking *ranking, const struct kvs_pool *pool, uint32_t slot)
{
    struct kvs_ranked *run = &ranking->runs[slot];

    if (run->n_blocks)
        kvs_ranking_leave(ranking, slot);
    for (uint32_t block = run->first; run->n_blocks; run->n_blocks--) {
        ranking->slot_of[block] = KVS_NO_SLOT;
        block = pool->blocks[block].next;
    }
}

uint32_t kvs_ranking_lowest(const struct kvs_ranking *ranking)
{
    uint32_t word = 0;

    while (!ranking->used_levels[word])
        word++;

    uint32_t level = 64 * word + (uint32_t)__builtin_ctzll(ranking->used_levels[word]);
    return ranking->runs[ranking->n_slots + level].next;
}

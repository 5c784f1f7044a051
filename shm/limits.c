/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/limits.h"

#include <string.h>

#include "shm/layout.h"
#include "shm/stages.h"
#include "src/base/error.h"
#include "src/base/opts.h"

/* These let an upload address any word of its packet, and any cell on the device, with 32 bits. */
#define MAX_CELLS        (UINT64_C(1) << 31)
#define MAX_DEVICE_CELLS (UINT64_C(3) << 30)

enum {
    MIN_MESSAGE_BYTES = 256
};

enum kvshm_status kvs_params_check(const struct kvs_params *params)
{
    const struct kvs_range ranges[] = {
        {"n_ranks", params->n_ranks, 0, KVSHM_MAX_RANKS},
        {"n_beacons", params->n_beacons, 0, params->n_ranks ? 0 : KVSHM_MAX_RANKS},
        {"n_stages", params->n_stages, 1, KVSHM_MAX_STAGES},
        {"steps_in_flight", params->steps_in_flight, 1, KVSHM_MAX_IN_FLIGHT},
        {"stall_ms", params->stall_ms, 1, UINT32_MAX},
        {"payload_bytes", params->payload_bytes, 1, KVSHM_MAX_BYTES},
        {"reply_bytes", params->reply_bytes, 1, KVSHM_MAX_BYTES},
        {"message_bytes", params->message_bytes, MIN_MESSAGE_BYTES, KVSHM_MAX_BYTES},
    };
    enum kvshm_status status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));

    if (!status && params->n_ranks % params->n_stages)
        return KVS_FAIL(KVSHM_INVALID, "n_stages is %u, which does not divide %u ranks",
                        params->n_stages, params->n_ranks);
    return status;
}

/*
 * A row must be wide enough for the longest sequence, and a kernel block's id must fit an int32_t.
 */
static enum kvshm_status check_group_shape(const struct kvs_group_shape *group,
                                           const struct kvshm_pool_info *pool)
{
    uint64_t rank_tokens = (uint64_t)group->kernel_block_tokens * group->split;
    bool is_state = group->content == KVSHM_CONTENT_STATE;
    const struct kvs_range ranges[] = {
        {"content", group->content, 0, KVSHM_CONTENT_CIRCULAR},
        {"tokens_per_slot", group->tokens_per_slot, 1, group->kernel_block_tokens},
        {"a block's tokens", rank_tokens, 1, KVSHM_MAX_TOKENS},
        {"cp_ranks", group->cp_ranks, 1, is_state ? 1 : KVSHM_MAX_RANKS},
        {"cp_interleave", group->cp_interleave, 1, rank_tokens},
        {"the kernel blocks", (uint64_t)group->n_blocks * group->split, 2, UINT64_C(1) << 31},
        {"its blocks", group->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"a row's cells", (uint64_t)group->row_width * group->split, 1, MAX_CELLS},
        {"a folded row's cells", group->fold_cells, 0, group->row_width / 2},
    };
    enum kvshm_status status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));

    if (!status && group->stages >> pool->n_stages)
        return KVS_FAIL(KVSHM_INVALID, "it is in stage %d, but there are only %u",
                        31 - __builtin_clz(group->stages), pool->n_stages);
    if (!status && !memchr(group->kind, '\0', sizeof(group->kind)))
        return KVS_FAIL(KVSHM_INVALID, "the name of its kind has no end");
    if (status || (!is_state && group->content != KVSHM_CONTENT_TOKENS)) /* its rows are fixed */
        return status;

    uint64_t cells = kvs_excess(group->row_width, is_state ? pool->draft_tokens : 0);
    if (rank_tokens % group->cp_interleave || group->kernel_block_tokens % group->tokens_per_slot ||
        (group->tokens_per_slot > 1 && group->cp_ranks > 1) ||
        kvs_min64(cells, KVSHM_MAX_TOKENS) * rank_tokens * group->cp_ranks < pool->max_seq_tokens)
        return KVS_FAIL(KVSHM_INVALID, "its rows do not hold %u tokens", pool->max_seq_tokens);
    return KVSHM_OK;
}

static enum kvshm_status check_cells(uint64_t cells, uint64_t most)
{
    if (cells > most)
        return KVS_FAIL(KVSHM_INVALID,
                        "the block tables would have %" PRIu64 " cells, and the limit is %" PRIu64
                        ": allow fewer or shorter sequences, or use larger blocks",
                        cells, most);
    return KVSHM_OK;
}

/* On a device the rows are whole. */
static enum kvshm_status check_device_cells(const struct kvs_shape *shape, uint32_t stage)
{
    uint64_t sum = 0;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        uint64_t cells =
            (uint64_t)shape->pool.max_seqs * shape->groups[g].row_width * shape->groups[g].split;

        if (check_cells(cells, MAX_CELLS))
            return KVSHM_INVALID;
        sum += kvs_stage_has_group(stage, &shape->groups[g]) ? cells : 0;
    }
    return check_cells(sum, MAX_DEVICE_CELLS);
}

enum kvshm_status kvs_shape_check(const struct kvs_shape *shape, const struct kvs_params *params)
{
    const struct kvshm_pool_info *pool = &shape->pool;
    const struct kvs_range ranges[] = {
        {"n_blocks", pool->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"n_groups", pool->n_groups, 1, KVSHM_MAX_GROUPS},
        {"n_stages", pool->n_stages, params->n_stages, params->n_stages},
        {"max_seqs", pool->max_seqs, 1, KVSHM_MAX_SEQS},
        {"max_seq_tokens", pool->max_seq_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_step_tokens", pool->max_step_tokens, 1, KVSHM_MAX_TOKENS},
        {"draft_tokens", pool->draft_tokens, 0, KVSHM_MAX_DRAFTS},
        {"the tails", shape->n_partial_keys, 0, pool->n_blocks},
        {"the moves", shape->max_moves, 0, UINT64_C(2) * pool->n_blocks},
        {"event_slots", shape->events.n_ring_entries, 0, KVSHM_MAX_BLOCKS},
        {"the keys", shape->events.n_entries, 0, UINT64_C(2) * pool->n_blocks},
        {"an event's tokens", shape->events.max_tokens, 0, KVSHM_MAX_TOKENS + KVSHM_MAX_DRAFTS},
        {"the blocks to clear", shape->max_clears, 0, pool->n_blocks},
    };
    enum kvshm_status status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));

    if (status)
        return status;
    if (!memchr(shape->eviction, '\0', sizeof(shape->eviction)))
        return KVS_FAIL(KVSHM_INVALID, "the name of its eviction policy has no end");
    if (!memchr(shape->store, '\0', KVSHM_MAX_NAME + 1) || strchr(shape->store, '/'))
        return KVS_FAIL(KVSHM_INVALID, "the name of its store is impossible");

    uint32_t stages = 0;
    for (uint32_t g = 0; g < pool->n_groups; g++) {
        if (check_group_shape(&shape->groups[g], pool))
            return KVS_FAIL(KVSHM_INVALID, "cache group %u: %s", g, kvshm_last_error());
        stages |= shape->groups[g].stages;
    }
    if (stages != (1U << pool->n_stages) - 1)
        return KVS_FAIL(KVSHM_INVALID, "stage %d has no cache group", __builtin_ctz(~stages));
    status = check_cells(kvs_shape_cells(shape), MAX_CELLS);
    for (uint32_t s = 0; !status && params->n_ranks && s < pool->n_stages; s++)
        status = check_device_cells(shape, s);
    return status;
}

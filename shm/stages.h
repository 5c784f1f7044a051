/* SPDX-License-Identifier: Apache-2.0 */
/* Pipeline stages: which ranks and cache groups each has. Without a pipeline there is one stage. */
#ifndef KVS_SHM_STAGES_H
#define KVS_SHM_STAGES_H

#include <stdbool.h>

#include <kvshm/pool.h>

#include "shm/format.h"

/* A stage has the ranks from first_rank up to end_rank. */
struct kvs_stage {
    uint32_t number;
    uint32_t first_rank;
    uint32_t end_rank;
};

static inline struct kvs_stage kvs_stage_at(const struct kvs_params *params, uint32_t number)
{
    uint32_t n_ranks = params->n_ranks / params->n_stages;

    return (struct kvs_stage){number, number * n_ranks, (number + 1) * n_ranks};
}

static inline struct kvs_stage kvs_stage_of(const struct kvs_params *params, uint32_t rank)
{
    return kvs_stage_at(params, rank / (params->n_ranks / params->n_stages));
}

static inline uint32_t kvs_stage_ranks(struct kvs_stage stage)
{
    return stage.end_rank - stage.first_rank;
}

static inline bool kvs_stage_has_group(uint32_t stage, const struct kvs_group_shape *group)
{
    return group->stages >> stage & 1;
}

/*
 * Where a stage's parts begin in a shared store's object of that cache group; for n_stages, the
 * object's size. A stage without the group has no part, and one where it is replicated has one.
 */
static inline uint64_t kvs_stage_part_offset(const struct kvs_params *params,
                                             const struct kvs_store_use *use,
                                             const struct kvs_group_shape *group, uint32_t number)
{
    uint64_t offset = 0;

    for (uint32_t s = 0; s < number; s++) {
        const struct kvs_stage stage = kvs_stage_at(params, s);
        uint32_t end =
            group->flags & KVSHM_GROUP_REPLICATED ? stage.first_rank + 1 : stage.end_rank;

        if (kvs_stage_has_group(s, group))
            offset += use->part_sums[end] - use->part_sums[stage.first_rank];
    }
    return offset;
}

#endif

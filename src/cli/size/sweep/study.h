/* SPDX-License-Identifier: Apache-2.0 */
/* What kvshm size simulates: one engine, and the choices that are tried in every combination. */
#ifndef KVS_CLI_SIZE_SWEEP_STUDY_H
#define KVS_CLI_SIZE_SWEEP_STUDY_H

#include "src/cli/common/cache_group.h"
#include "src/cli/common/numbers.h"
#include "src/cli/simulate/fit.h"
#include "src/cli/simulate/highest_rate.h"
#include "src/cli/size/args.h"

enum axis {
    AXIS_POOL,
    AXIS_MEMORY,
    AXIS_DISK,
    AXIS_REPLICAS,
    AXIS_RATE,
    N_AXES
};

struct choice {
    double amount;  /* of blocks, of replicas, or of requests a second */
    uint64_t bytes; /* of a size, if they are known; for a pool, on each GPU */
    struct number_text label;
};

struct choices {
    uint32_t n;
    struct choice items[MAX_LIST_ITEMS]; /* in rising order */
};

/* One combination, and how it has done. */
struct row {
    const struct choice *chosen[N_AXES];
    struct outcome outcome;
    struct rate_bounds highest; /* if there is a target */
};

struct study {
    const struct size_args *args;
    struct scenario base; /* without the choices */
    struct choices axes[N_AXES];

    const struct kvshm_model *model; /* or NULL */
    uint32_t n_ranks;
    uint32_t max_len;            /* of a request; the pool's may be lower, to fit the trace */
    uint64_t block_bytes;        /* on one rank; zero if unknown */
    uint64_t stored_block_bytes; /* of all ranks' parts */
    bool is_timed;               /* or else steps cost nothing, and there are no latencies */
    struct fit fit;              /* its n_steps is zero unless the cost was fitted */

    struct trace fit_trace; /* of --fit */
    struct cache_group parsed_groups[KVSHM_MAX_GROUPS];
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];

    struct row *rows; /* the last axis varies fastest */
    uint32_t n_rows;
};

static inline bool study_has_target(const struct study *study)
{
    return study->args->target.first_token_s > 0 || study->args->target.between_tokens_s > 0;
}

/* Whether any choice on that axis is above zero. */
static inline bool study_uses(const struct study *study, enum axis axis)
{
    return study->axes[axis].items[study->axes[axis].n - 1].amount > 0;
}

/* Of the first cache group. */
static inline uint32_t study_block_tokens(const struct study *study)
{
    const struct kvshm_pool_opts *pool = &study->base.pool;

    if (pool->n_groups && pool->groups->block_tokens)
        return pool->groups->block_tokens;
    return pool->block_tokens ? pool->block_tokens : 16;
}

/* A real store drops the writes that its disk cannot keep up with, and the simulation does not. */
static inline bool row_outruns_disk(const struct study *study, const struct row *row)
{
    double arrivals_s = (double)study->base.trace->n_requests / row->chosen[AXIS_RATE]->amount;

    return row->chosen[AXIS_DISK]->amount > 0 &&
           (double)row->outcome.saved_blocks * study->base.disk_block_s >
               arrivals_s * row->chosen[AXIS_REPLICAS]->amount;
}

/*
 * Fill in all but the rows, from the options, a recording and the defaults, in that order. Returns
 * an exit status. Call study_free() after a failure too.
 */
int study_init(struct study *study, const struct size_args *args, const struct trace *trace);

void study_free(struct study *study);

#endif

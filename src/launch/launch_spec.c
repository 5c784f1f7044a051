/* SPDX-License-Identifier: Apache-2.0 */
/* Turns struct kvshm_launch_opts into a launch spec. */
#include "src/launch/launch_spec.h"

#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"

enum {
    DEFAULT_GRACE_MS = 2000,
    DAY_MS = 86400000
};

enum kvshm_status kvs_launch_spec_init(struct kvs_launch_spec *spec,
                                       const struct kvshm_launch_opts *given)
{
    struct kvshm_launch_opts opts;
    enum kvshm_status status = kvs_opts_copy(&opts, sizeof(opts), given, "kvshm_launch_opts");

    if (status)
        return status;
    if (!opts.rank_argv || !opts.rank_argv[0] || (opts.leader_argv && !opts.leader_argv[0]) ||
        (opts.relay_argv && !opts.relay_argv[0]))
        return KVS_FAIL(KVSHM_INVALID, "rank_argv, leader_argv or relay_argv names no program");

    *spec = (struct kvs_launch_spec){
        .n_ranks = kvs_or_default(opts.n_ranks, 1),
        .rank_argv = opts.rank_argv,
        .leader_argv = opts.first_rank ? opts.relay_argv : opts.leader_argv,
        .relay_argv = opts.first_rank ? NULL : opts.relay_argv,
        .replaces_leader = opts.leader_argv && !opts.relay_argv,
        .first_rank = opts.first_rank,
        .group_ranks = kvs_or_default(opts.group_ranks, kvs_or_default(opts.n_ranks, 1)),
        .restarts = (uint32_t)opts.restarts,
        .grace_ms = opts.grace_ms ? opts.grace_ms : DEFAULT_GRACE_MS,
        /* The members have their own session, so in a background job they would steal input. */
        .passes_input = tcgetpgrp(STDIN_FILENO) < 0 || tcgetpgrp(STDIN_FILENO) == getpgrp(),
    };
    const struct kvs_range ranges[] = {
        {"n_ranks", spec->n_ranks, 1, KVSHM_MAX_RANKS},
        {"grace_ms", spec->grace_ms, 1, DAY_MS},
        {"group_ranks", spec->group_ranks, (uint64_t)spec->first_rank + spec->n_ranks,
         opts.relay_argv ? KVSHM_MAX_RANKS : spec->n_ranks},
        {"restarts", opts.restarts, 0, opts.relay_argv ? 0 : UINT32_MAX},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (status || (status = kvs_name_choose(opts.name, &spec->name)))
        return status;
    spec->n_members = spec->n_ranks + (spec->leader_argv != NULL) + (spec->relay_argv != NULL);
    return kvs_environment_init(&spec->environment, spec->restarts > 0);
}

void kvs_launch_spec_destroy(struct kvs_launch_spec *spec)
{
    kvs_environment_destroy(&spec->environment);
}

int32_t kvs_launch_spec_rank(const struct kvs_launch_spec *spec, uint32_t member)
{
    uint32_t index = member - (spec->leader_argv != NULL);

    if (index < spec->n_ranks)
        return (int32_t)(spec->first_rank + index);
    return member || spec->first_rank ? KVSHM_THE_RELAY : KVSHM_THE_LEADER;
}

char *const *kvs_launch_spec_argv(const struct kvs_launch_spec *spec, int32_t rank)
{
    if (rank == KVSHM_THE_RELAY && spec->relay_argv)
        return spec->relay_argv;
    return rank < 0 ? spec->leader_argv : spec->rank_argv;
}

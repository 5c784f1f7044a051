/* SPDX-License-Identifier: Apache-2.0 */
/* From a leader's options to the sizes in its segment. */
#ifndef KVS_LEADER_SPEC_H
#define KVS_LEADER_SPEC_H

#include <kvshm/leader.h>

#include "shm/format.h"
#include "src/base/job.h"
#include "src/cache/config/config.h"

/* A pool's options, checked and measured. */
struct kvs_pool_spec {
    struct kvs_config config;
    struct kvs_shape shape;
    uint64_t cache_bytes;
};

/* The same for a worker group's options. */
struct kvs_group_spec {
    struct kvshm_leader_opts opts;
    struct kvs_job job; /* opts.name may point into this */
    struct kvs_params params;
    struct kvs_pool_spec pool; /* if opts.pool */
    uint64_t shm_bytes;
};

/* default_blocks stands in for an n_blocks of zero. */
enum kvshm_status kvs_spec_read_pool(struct kvs_pool_spec *spec, const struct kvshm_pool_opts *opts,
                                     const struct kvs_params *params, uint32_t default_blocks);

enum kvshm_status kvs_spec_read_group(struct kvs_group_spec *spec,
                                      const struct kvshm_leader_opts *given);

#endif

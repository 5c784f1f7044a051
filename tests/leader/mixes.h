/* SPDX-License-Identifier: Apache-2.0 */
/* Small pools of every mix of kinds, for the property tests. */
#ifndef TESTS_LEADER_MIXES_H
#define TESTS_LEADER_MIXES_H

#include "tests/leader/device.h"

/* The options point to `groups`, which this fills. The mixes without caching come last. */
struct kvshm_pool_opts draw_pool(uint64_t mix_number, uint64_t *random,
                                 const struct kvshm_leader_opts *opts,
                                 struct kvshm_group_opts groups[DEVICE_GROUPS]);

#define CACHING_MIXES 19

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* --aged: making a new pool look like one that has served for a long time. */
#ifndef KVS_CLI_BENCH_AGE_H
#define KVS_CLI_BENCH_AGE_H

#include <kvshm/kvshm.h>

/*
 * Fill the pool with cached blocks and hit each once in a random order, which shuffles the free
 * queue.
 */
enum kvshm_status age_pool(struct kvshm_leader *leader);

#endif

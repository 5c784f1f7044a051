/* SPDX-License-Identifier: Apache-2.0 */
/* Lower bounds for the benchmarks: the microseconds that the same work takes without kvshm. */
#ifndef KVS_CLI_BENCH_FLOOR_H
#define KVS_CLI_BENCH_FLOOR_H

#include <stddef.h>
#include <stdint.h>

#include "src/cli/bench/spread.h"
#include "src/cli/bench/workload.h"

/* Hash n_blocks blocks with SHA-256, each together with the digest of the one before. */
double time_bare_chain(const uint32_t *tokens, uint32_t n_blocks);

/*
 * Send out_bytes to each of bench->n_ranks forked processes through shared memory, and get
 * back_bytes in reply. The processes spin while they wait, or with --pace sleep on a semaphore.
 */
struct spread time_bare_exchange(const struct bench *bench, size_t out_bytes, size_t back_bytes);

#endif

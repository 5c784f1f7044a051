/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench decode and handoff. Each call runs its benchmark and prints the result. */
#ifndef KVS_CLI_BENCH_DECODE_H
#define KVS_CLI_BENCH_DECODE_H

#include <kvshm/kvshm.h>

#include "src/cli/bench/workload.h"

/* Time a decode step without ranks, with ranks, and through the scheduler. */
enum kvshm_status bench_decode(const struct bench *bench);

/* Time only a step's way to the ranks and the reply's way back. */
enum kvshm_status bench_handoff(const struct bench *bench);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench admit: the time to admit a long prompt into a full pool. */
#ifndef KVS_CLI_BENCH_ADMIT_H
#define KVS_CLI_BENCH_ADMIT_H

#include <kvshm/kvshm.h>

#include "src/cli/bench/workload.h"

/* Run the benchmark and print its result. */
enum kvshm_status bench_admit(const struct bench *bench);

#endif

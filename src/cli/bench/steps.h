/* SPDX-License-Identifier: Apache-2.0 */
/* Timing decode steps, on a worker group that is made for the purpose. */
#ifndef KVS_CLI_BENCH_STEPS_H
#define KVS_CLI_BENCH_STEPS_H

#include <kvshm/kvshm.h>

#include "src/cli/bench/spread.h"
#include "src/cli/bench/workload.h"

enum step_part {
    MANAGER,        /* the leader alone */
    WHOLE_STEP,     /* from planning to commit, with ranks */
    SCHEDULED_STEP, /* the same, planned and committed by the scheduler */
    ENGINE_LOOP,    /* the same with two steps in flight, from one commit to the next */
    HANDOFF         /* the ranks do not upload, and only publishing until the reply is timed */
};

struct step_times {
    struct spread us;
    struct spread upload_bytes;
};

enum kvshm_status time_steps(const struct bench *bench, enum step_part part,
                             struct step_times *times);

#endif

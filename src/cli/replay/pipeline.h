/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Stands in for the activations that one pipeline stage sends to the next. Each rank shows, in the
 * replay's progress, the number of the last step that it has computed. The rank in the same place
 * of the next stage waits for that. Hosts share no memory, so no rank waits for one on another.
 */
#ifndef KVS_CLI_REPLAY_PIPELINE_H
#define KVS_CLI_REPLAY_PIPELINE_H

#include <kvshm/kvshm.h>

#include "src/cli/replay/job.h"

/* Fails as kvshm_worker_check_step() does, if the input will not come. */
enum kvshm_status replay_await_input(const struct replay_job *job, struct kvshm_worker *worker,
                                     uint64_t step);

void replay_pass_output(const struct replay_job *job, const struct kvshm_worker *worker,
                        uint64_t step);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Printing a replay's result. */
#ifndef KVS_CLI_REPLAY_SUMMARY_H
#define KVS_CLI_REPLAY_SUMMARY_H

#include "src/cli/replay/job.h"
#include "src/cli/replay/progress.h"

/* Print a summary for people, or one JSON object if job->json is set. */
void replay_print(const struct replay_job *job, const struct replay_result *result);

#endif

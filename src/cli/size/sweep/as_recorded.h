/* SPDX-License-Identifier: Apache-2.0 */
/* How the engine of a recording really did, to set beside a prediction. */
#ifndef KVS_CLI_SIZE_SWEEP_AS_RECORDED_H
#define KVS_CLI_SIZE_SWEEP_AS_RECORDED_H

#include "src/cli/simulate/latencies.h"
#include "src/trace/recording.h"

struct as_recorded {
    uint64_t prompt_tokens;
    uint64_t hit_tokens;
    struct percentiles first_token;
};

struct as_recorded as_recorded(const struct recording *recording);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Adds up the results of a recording's requests. */
#include "src/cli/size/sweep/as_recorded.h"

#include <stdlib.h>

#include "src/cli/common/memory.h"

struct as_recorded as_recorded(const struct recording *recording)
{
    struct latencies *latencies = must_alloc(1, sizeof(*latencies));
    struct as_recorded sum = {0};

    for (uint64_t i = 0; i < recording->n_results; i++) {
        const struct recorded_result *result = &recording->results[i];

        sum.prompt_tokens += result->input_tokens;
        sum.hit_tokens += result->hit_tokens;
        if (result->first_token_s >= 0)
            latencies_add(latencies, result->first_token_s);
    }
    sum.first_token = latencies_percentiles(latencies);
    free(latencies);
    return sum;
}

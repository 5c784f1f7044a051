/* SPDX-License-Identifier: Apache-2.0 */
/* Loads a trace through src/trace, and prints its errors. */
#include "src/cli/common/trace_input.h"

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/trace/error.h"
#include "src/trace/read.h"
#include "src/trace/synthetic.h"
#include "src/trace/trace.h"

int load_trace(struct trace *trace, const char *synthetic, const char *path, uint32_t limit)
{
    struct trace_error error;
    enum kvshm_status status = synthetic ? trace_synthesize(trace, synthetic, limit, &error)
                                         : trace_read(trace, path, limit, &error);

    if (status)
        return FAIL(status == KVSHM_INVALID ? EXIT_USAGE : EXIT_FAILED, "%s", error.text);
    return EXIT_OK;
}

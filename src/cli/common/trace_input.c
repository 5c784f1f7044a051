/* SPDX-License-Identifier: Apache-2.0 */
/* Loads a trace through src/trace, and prints its errors and warnings. */
#include "src/cli/common/trace_input.h"

#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/trace/error.h"
#include "src/trace/options.h"
#include "src/trace/read.h"
#include "src/trace/synthetic.h"
#include "src/trace/trace.h"

static void warn(const char *message)
{
    complain("warning: %s", message);
}

/* Returns zero for an unknown unit. */
static double seconds_of(const char *unit)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"s", 1}, {"ms", 1e-3}, {"us", 1e-6}, {"ns", 1e-9}};

    for (size_t i = 0; unit && i < sizeof(units) / sizeof(*units); i++)
        if (strcmp(unit, units[i].name) == 0)
            return units[i].seconds;
    return 0;
}

static enum trace_turns turns_of(const char *word)
{
    if (word && strcmp(word, "whole") == 0)
        return TRACE_TURNS_WHOLE;
    return word && strcmp(word, "new") == 0 ? TRACE_TURNS_NEW : TRACE_TURNS_INFERRED;
}

int choose_trace(struct trace_args *args, const char *command, int n_operands, char **operands)
{
    if (n_operands + (args->synthetic != NULL) != 1)
        return FAIL(EXIT_USAGE,
                    "%s needs one trace: a file, - or --synthetic chat; see kvshm %s --help",
                    command, command);
    if (args->synthetic && args->tokens_per_id)
        return FAIL(EXIT_USAGE, "--tokens-per-id is for a file, not for --synthetic");
    if (args->synthetic && (args->turns || args->time_unit))
        return FAIL(EXIT_USAGE, "--turns and --time-unit are for a file, not for --synthetic");
    if (args->turns && !turns_of(args->turns))
        return FAIL(EXIT_USAGE, "--turns takes whole or new, not \"%s\"", args->turns);
    if (args->time_unit && seconds_of(args->time_unit) == 0)
        return FAIL(EXIT_USAGE, "--time-unit takes s, ms, us or ns, not \"%s\"", args->time_unit);
    args->path = *operands;
    return EXIT_OK;
}

int load_trace(struct trace *trace, const struct trace_args *args)
{
    const struct trace_options options = {
        .limit = args->limit ? args->limit : UINT32_MAX,
        .tokens_per_id = args->tokens_per_id,
        .time_unit_s = seconds_of(args->time_unit),
        .turns = turns_of(args->turns),
        .ignores_times = args->ignores_times,
        .warn = warn,
    };
    struct trace_error error;
    enum kvshm_status status = args->synthetic
                                   ? trace_synthesize(trace, args->synthetic, options.limit, &error)
                                   : trace_read(trace, args->path, &options, &error);

    if (status)
        return FAIL(status == KVSHM_INVALID ? EXIT_USAGE : EXIT_FAILED, "%s", error.text);
    return EXIT_OK;
}

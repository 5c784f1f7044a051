/* SPDX-License-Identifier: Apache-2.0 */
/* Reads timestamps, and chooses their unit. */
#include "src/trace/arrivals.h"

#include <inttypes.h>
#include <math.h>

#include "src/trace/error.h"
#include "src/trace/text.h"
#include "src/trace/values.h"

/* Unix times of the years 2001 to 2096. */
#define FIRST_EPOCH_S 1e9
#define LAST_EPOCH_S  4e9

/* Above any clock's count of nanoseconds. It keeps the differences finite. */
#define MAX_TIMESTAMP 1e20

static const struct unit {
    const char *name;
    double seconds;
} units[] = {{"milliseconds", 1e-3}, {"seconds", 1}, {"microseconds", 1e-6}, {"nanoseconds", 1e-9}};

enum kvshm_status arrivals_read(struct arrivals *arrivals, const struct text *text,
                                struct keyed_value timestamp, struct trace_request *request)
{
    json_object *value = timestamp.value;

    if (!value)
        return KVSHM_OK;
    if (value_is_number(value) && fabs(json_object_get_double(value)) < MAX_TIMESTAMP) {
        request->arrival_s = json_object_get_double(value);
        arrivals->has_numbers = true;
        arrivals->has_fractions |= request->arrival_s != floor(request->arrival_s);
    } else if (json_object_is_type(value, json_type_string) &&
               parse_date(json_object_get_string(value), &request->arrival_s)) {
        arrivals->has_dates = true;
    } else {
        return ROW_FAIL(text,
                        "%s is %.40s, neither a plain number nor a time such as "
                        "2024-05-10 18:17:03.25",
                        timestamp.key, value_shown(value));
    }
    if (arrivals->has_dates && arrivals->has_numbers)
        return ROW_FAIL(text, "%s is %.40s, but the rows before have %s", timestamp.key,
                        value_shown(value), value_is_number(value) ? "dates" : "numbers");
    request->has_arrival = true;
    return KVSHM_OK;
}

/* The unit in which a timestamp is a Unix time of this century, or NULL. */
static const struct unit *find_epoch_unit(double timestamp)
{
    for (const struct unit *unit = units; unit < units + sizeof(units) / sizeof(*units); unit++)
        if (timestamp * unit->seconds >= FIRST_EPOCH_S && timestamp * unit->seconds < LAST_EPOCH_S)
            return unit;
    return NULL;
}

static double choose_unit_s(const struct arrivals *arrivals, const struct trace_options *options,
                            const char *file, double earliest, double latest)
{
    if (arrivals->has_dates || earliest >= latest)
        return 1;
    if (options->time_unit_s > 0)
        return options->time_unit_s;
    if (arrivals->format_unit_s > 0)
        return arrivals->format_unit_s;

    const struct unit *epoch = find_epoch_unit(earliest);
    const struct unit *unit = epoch ? epoch : units;
    bool is_sure = epoch ? epoch == units : arrivals->is_mooncake && !arrivals->has_fractions;
    if (!is_sure && !options->ignores_times)
        trace_warn(options->warn,
                   "%s: taking the timestamps as %s, so the trace lasts %.6g s; if that is wrong, "
                   "give --time-unit",
                   file, unit->name, (latest - earliest) * unit->seconds);
    return unit->seconds;
}

void arrivals_finish(const struct arrivals *arrivals, const struct trace_options *options,
                     const char *file, struct trace *trace)
{
    struct trace_request *end = trace->requests + trace->n_requests;
    double earliest = INFINITY;
    double latest = -INFINITY;
    uint64_t n_untimed = 0;

    for (const struct trace_request *request = trace->requests; request < end; request++) {
        n_untimed += !request->has_arrival && !request->is_later_turn;
        if (request->has_arrival) {
            earliest = fmin(earliest, request->arrival_s);
            latest = fmax(latest, request->arrival_s);
        }
    }

    if (n_untimed && earliest <= latest && !options->ignores_times)
        trace_warn(options->warn, "%s: the timestamp is missing in %" PRIu64 " of the rows", file,
                   n_untimed);

    double unit_s = choose_unit_s(arrivals, options, file, earliest, latest);
    for (struct trace_request *request = trace->requests; request < end; request++)
        if (request->has_arrival)
            request->arrival_s = (request->arrival_s - earliest) * unit_s;
}

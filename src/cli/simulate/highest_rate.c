/* SPDX-License-Identifier: Apache-2.0 */
/* Doubles or halves the rate until the verdict changes, and then bisects. */
#include "src/cli/simulate/highest_rate.h"

#include <math.h>

#include "src/cli/common/errors.h"
#include "src/cli/simulate/simulate.h"

#define WIDEST_FACTOR 256
#define PRECISION     1.05

static bool is_within(double seconds, double target_s)
{
    return target_s == 0 || seconds <= target_s;
}

/* Refusals count against the 99% too, or the smallest pool would win by serving the least. */
bool meets_target(const struct outcome *outcome, struct latency_target target)
{
    return !outcome->gave_up && 100 * outcome->refused <= outcome->n_requests &&
           is_within(outcome->first_token.p99_s, target.first_token_s) &&
           is_within(outcome->between_tokens.p99_s, target.between_tokens_s);
}

/* Zero once the search is over. */
static double next_rate(const struct rate_bounds *bounds, double first_rate)
{
    if (bounds->missed == 0)
        return bounds->met < first_rate * WIDEST_FACTOR ? 2 * bounds->met : 0;
    if (bounds->met == 0)
        return bounds->missed > first_rate / WIDEST_FACTOR ? bounds->missed / 2 : 0;
    return bounds->missed > PRECISION * bounds->met ? sqrt(bounds->met * bounds->missed) : 0;
}

int find_highest_rate(const struct scenario *scenario, struct latency_target target,
                      struct progress_bar *bar, struct rate_bounds *bounds)
{
    const double first_rate = fmax(bounds->met, bounds->missed);
    struct scenario trial = *scenario;

    trial.give_up = target;
    while ((trial.rate = next_rate(bounds, first_rate)) > 0) {
        struct outcome outcome;
        int exit_status = simulate(&trial, bar, &outcome);

        if (exit_status)
            return exit_status;
        *(meets_target(&outcome, target) ? &bounds->met : &bounds->missed) = trial.rate;
    }
    return EXIT_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/forecast.h"

#define FIRST_ODDS 0.03F /* at any age, before anything is known */
#define FADE       3e-5F /* of a factor towards its prior, at each lesson */
#define AGES_AHEAD 16U

/* Ages are logarithms, so the difference of two is their ratio. */
enum term {
    TERM_ANY,
    TERM_GAP,
    TERM_USES,
    TERM_NEW_KEYS,
    TERM_OUTPUT_KEYS,
    TERM_AGE, /* this and the rest change with a run's age */
    TERM_AGE_OVER_PACE,
    TERM_AGE_OVER_GAP,
    TERM_THREE_AGES, /* so that neighbouring ages learn from each other */
    N_TERMS
};

_Static_assert(N_TERMS == KVS_FORECAST_TERMS && 2 * KVS_AGES <= KVS_FORECAST_VALUES, "room");

/* How far the factors of each term are expected to differ from 1. */
static const float prior_variances[N_TERMS] = {
    [TERM_ANY] = 0.5F,           [TERM_GAP] = 0.2F,          [TERM_USES] = 0.1F,
    [TERM_NEW_KEYS] = 0.1F,      [TERM_OUTPUT_KEYS] = 0.1F,  [TERM_AGE] = 0.1F,
    [TERM_AGE_OVER_PACE] = 0.2F, [TERM_AGE_OVER_GAP] = 0.2F, [TERM_THREE_AGES] = 0.5F,
};

/* Each term's value for one run at age 0. */
struct values {
    uint32_t of[N_TERMS];
};

/* The traits are in shared memory, so none is trusted to be in range. */
static inline struct values values_of(const struct kvs_traits *traits)
{
    uint32_t gap = kvs_min(traits->gap, KVS_AGES - 1);

    return (struct values){{
        [TERM_GAP] = traits->uses ? 1 + gap / 2 : 0,
        [TERM_USES] = kvs_octave(traits->uses),
        [TERM_NEW_KEYS] = traits->new_octave % KVS_FORECAST_VALUES,
        [TERM_OUTPUT_KEYS] = traits->output_octave % KVS_FORECAST_VALUES,
        [TERM_AGE_OVER_PACE] = KVS_AGES - kvs_min((traits->pace + 4U) / 8, KVS_AGES - 1),
        [TERM_AGE_OVER_GAP] = KVS_AGES - gap,
    }};
}

static inline uint32_t value_at(const struct values *values, enum term term, uint32_t age)
{
    return values->of[term] + (term < TERM_AGE ? 0 : term == TERM_THREE_AGES ? age / 3 : age);
}

static inline float odds_of_return(const struct kvs_forecast *forecast, uint32_t part,
                                   const struct values *values, uint32_t age)
{
    float odds = FIRST_ODDS;

#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++)
        odds *= forecast->factors[part][term][value_at(values, term, age)].value;
    return odds;
}

void kvs_forecast_reset(struct kvs_forecast *forecast)
{
    for (uint32_t part = 0; part < KVS_PARTS; part++)
        for (enum term term = 0; term < N_TERMS; term++)
            for (uint32_t value = 0; value < KVS_FORECAST_VALUES; value++)
                forecast->factors[part][term][value] =
                    (struct kvs_factor){1, prior_variances[term]};
}

/*
 * A step of a Kalman filter on the factors' logarithms: they share the error by their variances,
 * which then shrink. Steps are below 1, where (2 + x) / (2 - x) is as good as exp(x).
 */
void kvs_forecast_learn(struct kvs_forecast *forecast, const struct kvs_traits *traits,
                        uint32_t age, float away, float back)
{
    const struct values values = values_of(traits);
    uint32_t part = traits->part % KVS_PARTS;
    float odds = odds_of_return(forecast, part, &values, age);
    float chance = odds / (1 + odds);
    float information = away * chance * (1 - chance);
    float variance = 0;

#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++)
        variance += forecast->factors[part][term][value_at(&values, term, age)].variance;

    float damping = 1 / (1 + information * variance);
#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++) {
        struct kvs_factor *factor = &forecast->factors[part][term][value_at(&values, term, age)];
        float gain = factor->variance * damping;
        float step = gain * (back - away * chance);
        float value = factor->value * (2 + step) / (2 - step);

        factor->value = value + (1 - value * value) * FADE / 4 * away;
        factor->variance += (prior_variances[term] - factor->variance) * FADE * away -
                            gain * information * factor->variance;
    }
}

float kvs_forecast_worth(const struct kvs_forecast *forecast, const struct kvs_traits *traits,
                         uint32_t age)
{
    const struct values values = values_of(traits);
    float hits = 0;
    float ticks = 0;
    float stays = 1; /* the chance to get this far without a hit */
    float best = 0;

    for (uint32_t end = kvs_min(age + AGES_AHEAD, KVS_AGES); age < end; age++) {
        float odds = odds_of_return(forecast, traits->part % KVS_PARTS, &values, age);
        float chance = odds / (1 + odds);

        hits += stays * chance;
        ticks += stays * (1 - chance / 2) * (float)(kvs_age_start(age + 1) - kvs_age_start(age));
        stays *= 1 - chance;
        best = hits / ticks > best ? hits / ticks : best;
    }
    return best;
}

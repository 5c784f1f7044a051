/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/forecast.h"

#include <math.h>

#define FIRST_LOG_ODDS (-3.5F) /* at any age, before anything is known */
#define FADE           3e-5F   /* of a weight towards its prior, at each lesson */
#define AGES_AHEAD     16U

enum term {
    TERM_ANY,
    TERM_AGE,
    TERM_THREE_AGES, /* so that neighbouring ages learn from each other */
    TERM_AGE_OVER_PACE,
    TERM_AGE_OVER_GAP,
    TERM_GAP,
    TERM_USES,
    TERM_NEW_KEYS,
    TERM_OUTPUT_KEYS,
    N_TERMS
};

_Static_assert(N_TERMS == KVS_FORECAST_TERMS, "each term has its weights");

/* How far the weights of each term are expected to differ from zero. */
static const float prior_variances[N_TERMS] = {
    [TERM_ANY] = 0.5F,           [TERM_AGE] = 0.1F,          [TERM_THREE_AGES] = 0.5F,
    [TERM_AGE_OVER_PACE] = 0.2F, [TERM_AGE_OVER_GAP] = 0.2F, [TERM_GAP] = 0.2F,
    [TERM_USES] = 0.1F,          [TERM_NEW_KEYS] = 0.1F,     [TERM_OUTPUT_KEYS] = 0.1F,
};

/* The index of the weight that a term has for a run of that age. Ages are logarithms. */
static inline uint32_t weight_of(enum term term, const struct kvs_traits *traits, uint32_t age)
{
    bool has_gap = traits->uses;
    const uint32_t values[N_TERMS] = {
        [TERM_AGE] = age,
        [TERM_THREE_AGES] = age / 3,
        [TERM_AGE_OVER_PACE] = has_gap * (KVS_AGES + age - (traits->pace + 4U) / 8),
        [TERM_AGE_OVER_GAP] = has_gap * (KVS_AGES + age - traits->gap),
        [TERM_GAP] = has_gap * (1U + traits->gap / 2),
        [TERM_USES] = kvs_octave(traits->uses),
        [TERM_NEW_KEYS] = traits->new_octave,
        [TERM_OUTPUT_KEYS] = traits->output_octave,
    };

    return term * KVS_FORECAST_VALUES + values[term] % KVS_FORECAST_VALUES;
}

void kvs_forecast_reset(struct kvs_forecast *forecast)
{
    for (uint32_t part = 0; part < KVS_PARTS; part++)
        for (uint32_t i = 0; i < N_TERMS * KVS_FORECAST_VALUES; i++)
            forecast->weights[part][i] =
                (struct kvs_weight){0, prior_variances[i / KVS_FORECAST_VALUES]};
}

static inline float chance_of_return(const struct kvs_weight *weights,
                                     const struct kvs_traits *traits, uint32_t age)
{
    float log_odds = FIRST_LOG_ODDS;

#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++)
        log_odds += weights[weight_of(term, traits, age)].mean;
    return 1 / (1 + expf(-log_odds));
}

/* One step of a Kalman filter: the weights share the error by their variances, which then shrink.
 */
void kvs_forecast_learn(struct kvs_forecast *forecast, const struct kvs_traits *traits,
                        uint32_t age, float away, float back)
{
    struct kvs_weight *weights = forecast->weights[traits->part % KVS_PARTS];
    float chance = chance_of_return(weights, traits, age);
    float error = back - away * chance;
    float information = away * chance * (1 - chance);
    float variance = 0;

#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++)
        variance += weights[weight_of(term, traits, age)].variance;

    float damping = 1 / (1 + information * variance);
#pragma GCC unroll N_TERMS
    for (enum term term = 0; term < N_TERMS; term++) {
        struct kvs_weight *weight = &weights[weight_of(term, traits, age)];
        float gain = weight->variance * damping;

        weight->mean += gain * error - weight->mean * FADE / 2 * away;
        weight->variance += (prior_variances[term] - weight->variance) * FADE * away -
                            gain * information * weight->variance;
    }
}

float kvs_forecast_worth(const struct kvs_forecast *forecast, const struct kvs_traits *traits,
                         uint32_t age)
{
    const struct kvs_weight *weights = forecast->weights[traits->part % KVS_PARTS];
    float hits = 0;
    float ticks = 0;
    float stays = 1; /* the chance to get this far without a hit */
    float best = 0;

    for (uint32_t end = kvs_min(age + AGES_AHEAD, KVS_AGES); age < end; age++) {
        float chance = chance_of_return(weights, traits, age);

        hits += stays * chance;
        ticks += stays * (1 - chance / 2) * (float)(kvs_age_start(age + 1) - kvs_age_start(age));
        stays *= 1 - chance;
        if (hits > best * ticks)
            best = hits / ticks;
    }
    return best;
}

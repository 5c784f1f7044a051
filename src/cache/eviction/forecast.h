/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Forecasting when a run of blocks will be wanted again.
 *
 * This is a logistic regression that learns online. It estimates the odds that a run which has
 * reached some age comes back before the next age. Those odds are a product of factors, one for
 * each thing that is known of the run. So what one run teaches holds for all that resemble it.
 */
#ifndef KVS_CACHE_EVICTION_FORECAST_H
#define KVS_CACHE_EVICTION_FORECAST_H

#include <stdbool.h>

#include "src/base/arith.h"

#define KVS_AGES 28U

/* Time is counted in ticks, and ages start half an octave apart: 0, 4, 8, 12, 16, 24, 32, 48... */
static inline uint32_t kvs_age_start(uint32_t age)
{
    return age < 2 ? 4 * age : (4 + age % 2 * 2) << age / 2;
}

static inline uint32_t kvs_age_of(uint32_t ticks)
{
    uint32_t octave = kvs_octave(ticks / 8);

    return kvs_min(octave ? 2 * octave + (ticks >> (octave + 1) & 1) : ticks / 4, KVS_AGES - 1);
}

/* Which part of its sequence a run is. */
enum kvs_part {
    KVS_PART_LOOSE, /* blocks of which nothing is known, and for which there is no forecast */
    KVS_PART_SEEN,  /* of the prompt, with keys that were used before */
    KVS_PART_NEW,   /* the rest of the prompt */
    KVS_PART_OUTPUT,
    KVS_PARTS
};

/* What is known of a run. One with new keys has the uses, gap and pace of the run before it. */
struct kvs_traits {
    uint8_t part;          /* enum kvs_part */
    uint8_t uses;          /* how often its keys have come back */
    uint8_t gap;           /* the age at which they last did */
    uint8_t pace;          /* the usual such age, in eighths */
    uint8_t new_octave;    /* of the number of new keys in its sequence's prompt */
    uint8_t output_octave; /* and of those in its output */
};

#define KVS_FORECAST_TERMS  9U
#define KVS_FORECAST_VALUES 64U

struct kvs_factor {
    float value;
    float variance; /* of its logarithm */
};

/* Each part has a regression of its own, with a factor for each value of each term. */
struct kvs_forecast {
    struct kvs_factor factors[KVS_PARTS][KVS_FORECAST_TERMS][KVS_FORECAST_VALUES];
};

/* Forget all. It then expects less of a run the older that is, as LRU does. */
void kvs_forecast_reset(struct kvs_forecast *forecast);

/* A run began that age with the share `away` of its keys not yet back, and `back` then came. */
void kvs_forecast_learn(struct kvs_forecast *forecast, const struct kvs_traits *traits,
                        uint32_t age, float away, float back);

/*
 * A block's worth at that age: the hits that it can be expected to bring for each tick in the pool,
 * if it stays for the time that makes this the most. Beckmann, Chen and Cidon call such a ratio
 * hit density (LHD, NSDI 2018). It rises with age while a block's time is still to come.
 */
float kvs_forecast_worth(const struct kvs_forecast *forecast, const struct kvs_traits *traits,
                         uint32_t age);

#endif

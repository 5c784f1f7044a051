/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/change.h"

#include <math.h>

/* How many requests each mix remembers. */
#define USUAL_REQUESTS  1024.0F
#define RECENT_REQUESTS 32.0F

/* Only what a request shows beyond this factor counts, so that a slow drift never adds up. */
#define ALLOWANCE 1.25F
/* So high that a burst of a dozen odd requests is no change. */
#define SURE 1e14F

/* The share of a sort in a mix, which leans on `prior` while it has few requests. */
static float share(const float *counts, uint32_t sort, float prior)
{
    float total = 0;

    for (uint32_t i = 0; i < KVS_CHANGE_SORTS; i++)
        total += counts[i];
    return (counts[sort] + KVS_CHANGE_SORTS * prior) / (total + KVS_CHANGE_SORTS);
}

bool kvs_change_count(struct kvs_change *change, const struct kvs_traits *traits)
{
    uint32_t sort = traits->uses ? kvs_min(1U + traits->gap / 4, KVS_CHANGE_SORTS - 1) : 0;
    float usual = share(change->usual, sort, 1.0F / KVS_CHANGE_SORTS);
    float recent = share(change->recent, sort, usual);

    change->odds = fmaxf(change->odds, 1) * recent / usual / ALLOWANCE;
    for (uint32_t i = 0; i < KVS_CHANGE_SORTS; i++) {
        change->usual[i] *= 1 - 1 / USUAL_REQUESTS;
        change->recent[i] *= 1 - 1 / RECENT_REQUESTS;
    }
    change->usual[sort]++;
    change->recent[sort]++;
    if (change->odds < SURE)
        return false;
    *change = (struct kvs_change){0};
    return true;
}

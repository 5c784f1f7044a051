/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Noticing that the traffic has suddenly changed, long before its hits would show that.
 *
 * Requests are sorted by how long ago their longest known prefix was used. Page's CUSUM test asks
 * whether the latest ones fit the recent mix of those sorts far better than the usual mix.
 */
#ifndef KVS_CACHE_EVICTION_CHANGE_H
#define KVS_CACHE_EVICTION_CHANGE_H

#include "src/cache/eviction/forecast.h"

#define KVS_CHANGE_SORTS 8U

/* Starts out zeroed. */
struct kvs_change {
    float usual[KVS_CHANGE_SORTS];  /* counts that fade slowly */
    float recent[KVS_CHANGE_SORTS]; /* and quickly */
    float odds;                     /* that there was a change */
};

/* Count a request, by the traits of its last run. Returns whether the traffic has changed. */
bool kvs_change_count(struct kvs_change *change, const struct kvs_traits *traits);

#endif

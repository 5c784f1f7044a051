/* SPDX-License-Identifier: Apache-2.0 */
/* vLLM's names for the tiers. */
#ifndef KVS_CLI_EVENTS_MEDIUM_H
#define KVS_CLI_EVENTS_MEDIUM_H

#include <kvshm/kvshm.h>

/* For a stored or a removed event. */
static inline const char *event_medium(const struct kvshm_event *event)
{
    if (event->tier == KVSHM_TIER_MEMORY)
        return "CPU";
    return event->tier == KVSHM_TIER_DISK ? "STORAGE" : "GPU";
}

#endif

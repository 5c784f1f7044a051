/* SPDX-License-Identifier: Apache-2.0 */
/* Choosing the replica for a request, as a cache-aware router in front of the engines would. */
#ifndef KVS_CLI_SIMULATE_ROUTER_H
#define KVS_CLI_SIMULATE_ROUTER_H

#include "src/cli/simulate/replica.h"

struct router {
    struct replica *replicas;
    uint32_t next_turn;
};

enum kvshm_status route(struct router *router, uint64_t request, struct replica **chosen);

#endif

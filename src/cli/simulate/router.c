/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A request goes to the replica with the fewest open requests, unless another has at least a tenth
 * more of its prompt cached, and is not far busier. A common system prompt alone thus attracts
 * little, and a popular prefix spreads once its replica is loaded.
 */
#include "src/cli/simulate/router.h"

static bool is_far_busier(const struct replica *replica, const struct replica *idlest)
{
    return replica->n_open > 2 * idlest->n_open + 8;
}

static enum kvshm_status follow_cache(struct router *router, uint64_t request,
                                      struct replica **chosen)
{
    struct replica *idlest = *chosen;
    const struct scenario *scenario = idlest->scenario;
    const uint32_t n_tokens = scenario->trace->requests[request].input_tokens;
    uint32_t to_beat = 0;

    trace_prompt(scenario->trace, request, idlest->prompt);

    enum kvshm_status status = replica_lookup(idlest, idlest->prompt, n_tokens, &to_beat);
    to_beat += n_tokens / 10;
    for (uint32_t i = 0; !status && i < scenario->n_replicas; i++) {
        struct replica *replica = &router->replicas[i];
        uint32_t hit_tokens = 0;

        if (replica != idlest && !is_far_busier(replica, idlest))
            status = replica_lookup(replica, idlest->prompt, n_tokens, &hit_tokens);
        if (hit_tokens > to_beat) {
            to_beat = hit_tokens;
            *chosen = replica;
        }
    }
    return status;
}

enum kvshm_status route(struct router *router, uint64_t request, struct replica **chosen)
{
    const struct scenario *scenario = router->replicas->scenario;
    const uint32_t turn = router->next_turn;

    *chosen = &router->replicas[turn];
    router->next_turn = (turn + 1) % scenario->n_replicas;
    if (scenario->takes_turns || scenario->n_replicas == 1)
        return KVSHM_OK;
    for (uint32_t i = 1; i < scenario->n_replicas; i++) {
        struct replica *replica = &router->replicas[(turn + i) % scenario->n_replicas];

        *chosen = replica->n_open < (*chosen)->n_open ? replica : *chosen;
    }
    return follow_cache(router, request, chosen);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/sched/overtake.h"

#include "src/base/arith.h"

/* The front of the heap has roughly the earliest requests. */
#define MAX_CANDIDATES 1024U

struct kvs_request *kvs_best_to_admit(const struct kvs_planner *planner)
{
    const struct kvs_heap *waiting = &planner->requests->waiting;
    struct kvs_request *candidates[MAX_CANDIDATES];
    kvshm_seq seqs[MAX_CANDIDATES];
    uint32_t n = 0;
    uint32_t best;

    for (uint32_t i = 0; i < kvs_min(waiting->n, MAX_CANDIDATES); i++) {
        candidates[n] = waiting->items[i];
        seqs[n] = waiting->items[i]->seq;
        n += waiting->items[i]->priority == waiting->items[0]->priority;
    }
    return n > 1 && !kvshm_seq_find_longest_hit(planner->leader, seqs, n, &best)
               ? candidates[best]
               : waiting->items[0];
}

void kvs_note_admission(struct kvs_planner *planner, struct kvs_request *request, bool overtakes)
{
    planner->requests->n_overtakes += overtakes;
    if (planner->max_overtakes && request->arrival >= KVS_FIRST_ARRIVAL)
        request->arrival = planner->n_admitted++;
}

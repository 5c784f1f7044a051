/* SPDX-License-Identifier: Apache-2.0 */
/* Holding still for an inspector that cannot otherwise copy the cache between two changes. */
#include "src/base/clock.h"
#include "src/leader/leader.h"

#define NAP_NS (100 * KVS_US)

/* However many inspectors ask, the leader works for at least as long as it has paused. */
void kvs_leader_pause(struct kvshm_leader *leader, uint64_t request)
{
    struct kvs_header *header = leader->segment.header;
    uint64_t start_ns = kvs_now_ns();
    uint64_t last_nap_ns = start_ns + KVS_PAUSE_MS * KVS_MS - KVS_MS; /* naps overshoot */

    if (start_ns < leader->next_pause_ns)
        return;
    kvs_total_add(&header->totals.pauses, 1);
    atomic_store(&header->paused_for, request);
    while (atomic_load(&leader->requests->pause) == request && kvs_now_ns() < last_nap_ns)
        kvs_sleep_ns(NAP_NS);

    uint64_t end_ns = kvs_now_ns();
    leader->next_pause_ns = end_ns + kvs_min64(end_ns - start_ns, KVS_PAUSE_MS * KVS_MS);
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/peers/changes.h"

#include "src/base/clock.h"

#define NAP_NS (100 * KVS_US)

void kvs_changes_init(struct kvs_changes *changes, const struct kvs_segment *segment)
{
    *changes =
        (struct kvs_changes){.header = segment->header, .requests = kvs_segment_requests(segment)};
}

/* However many inspectors ask, the leader works for at least as long as it has paused. */
void kvs_changes_pause(struct kvs_changes *changes, uint64_t request)
{
    struct kvs_header *header = changes->header;
    uint64_t start_ns = kvs_now_ns();
    uint64_t last_nap_ns = start_ns + KVS_PAUSE_MS * KVS_MS - KVS_MS; /* naps overshoot */

    if (start_ns < changes->next_pause_ns)
        return;
    kvs_total_add(&header->totals.pauses, 1);
    atomic_store(&header->paused_for, request);
    while (atomic_load(&changes->requests->pause) == request && kvs_now_ns() < last_nap_ns)
        kvs_sleep_ns(NAP_NS);

    uint64_t end_ns = kvs_now_ns();
    changes->next_pause_ns = end_ns + kvs_min64(end_ns - start_ns, KVS_PAUSE_MS * KVS_MS);
}

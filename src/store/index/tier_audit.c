/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/tier_audit.h"

#include "src/base/error.h"

struct sums {
    uint32_t n_ready;
    uint32_t n_reserved;
    uint32_t used_units;
    uint32_t reserved_units;
};

static enum kvshm_status audit_object(const struct kvs_tier *tier, uint32_t id, struct sums *sums)
{
    const struct kvs_extent *extent = &tier->extents.all[id];
    struct kvs_object_name name;
    const struct kvs_found found = kvs_store_index_read(&tier->index, id, &name);
    uint32_t n_units = kvs_store_index_units(&tier->index, found.bytes);

    if (!found.record || found.first_unit != extent->start ||
        n_units != extent->end - extent->start)
        return KVS_FAIL(KVSHM_CORRUPT, "object %u is not where it was placed", id);
    if (tier->extents.all[extent->prev].end > extent->start)
        return KVS_FAIL(KVSHM_CORRUPT, "objects %u and %u overlap", extent->prev, id);
    if (kvs_store_index_find(&tier->index, &name.key).record != id)
        return KVS_FAIL(KVSHM_CORRUPT, "object %u is not found under its key", id);
    sums->used_units += n_units;
    sums->n_ready += kvs_found_is_ready(found);
    sums->n_reserved += !kvs_found_is_ready(found);
    sums->reserved_units += kvs_found_is_ready(found) ? 0 : n_units;
    return KVSHM_OK;
}

enum kvshm_status kvs_tier_audit(const struct kvs_tier *tier)
{
    const struct kvs_index_head *head = tier->index.head;
    const uint32_t end = kvs_store_index_end(&tier->index);
    struct sums sums = {0};
    uint32_t n_in_use = 0;

    if (!head)
        return KVSHM_OK;
    for (uint32_t id = tier->extents.all[0].next; id; id = tier->extents.all[id].next)
        if (audit_object(tier, id, &sums))
            return KVSHM_CORRUPT;
    for (uint32_t id = 1; id < end; id++)
        n_in_use += kvs_tier_state(tier, id) != KVS_OBJECT_FREE;

    uint32_t n_queued = kvs_order_count(&tier->order);
    uint32_t n_placed = sums.n_ready + sums.n_reserved;
    if (n_queued != n_placed || n_in_use != n_placed || n_placed + tier->n_unused + 1 != end)
        return KVS_FAIL(KVSHM_CORRUPT,
                        "of %u records, %u are in use, %u placed, %u queued and %u free", end - 1,
                        n_in_use, n_placed, n_queued, tier->n_unused);
    if (sums.n_ready != head->n_ready || sums.n_reserved != head->n_reserved ||
        sums.used_units != head->used_units || sums.reserved_units != tier->reserved_units)
        return KVS_FAIL(KVSHM_CORRUPT, "the counters differ from its %u objects", n_placed);
    return KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/finishing.h"

/* Keys without an object are left out. Most are of windows and states that were never saved. */
static void end_release(struct kvs_tier *tier)
{
    struct kvs_finishing *finishing = tier->finishing;
    struct kvs_visit visit = {.keys = finishing->keys};

    for (uint32_t i = finishing->n_keys; i--;) {
        uint32_t id = kvs_tier_find_word(tier, finishing->words[i]);

        if (!id)
            continue;
        finishing->keys[visit.n_keys] = tier->index.records[id].name.key;
        finishing->ids[visit.n_keys++] = (int32_t)id;
        visit.n_prompt_keys += i >= finishing->n_output_keys;
    }
    finishing->n_keys = finishing->n_output_keys = 0;
    if (!visit.n_keys)
        return;

    const struct kvs_extent *first = &tier->extents.all[finishing->ids[0]];
    visit.pool_keys = kvs_min(tier->index.shape.n_units / (first->end - first->start),
                              tier->index.shape.n_records - 1);
    kvs_order_release(&tier->order, &visit, finishing->ids);
    while (visit.n_keys--)
        kvs_tier_stamp(tier, (uint32_t)finishing->ids[visit.n_keys]);
}

void kvs_tier_release(struct kvs_tier *tier, uint64_t word, uint32_t flags)
{
    struct kvs_finishing *finishing = tier->finishing;

    if (!(flags & KVS_RELEASE_NO_KEY))
        finishing->words[finishing->n_keys++] = word;
    if (flags & KVS_RELEASE_OUTPUT)
        finishing->n_output_keys = finishing->n_keys;
    if ((flags & KVS_RELEASE_ENDS) || finishing->n_keys == KVS_FINISHING_KEYS)
        end_release(tier);
}

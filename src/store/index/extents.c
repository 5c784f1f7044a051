/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/extents.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"

/* In one list. More than one, or the short gap at a tier's end would hide all that follow it. */
#define MAX_TRIES 4U

static unsigned list_for(uint32_t n_units)
{
    return 31 - (unsigned)__builtin_clz(n_units);
}

static void list_gap(struct kvs_extents *extents, uint32_t id)
{
    uint32_t gap = kvs_extents_gap(extents, id);

    if (!gap)
        return;

    uint32_t *first = &extents->gaps[list_for(gap)];
    extents->all[id].prev_alike = KVS_NO_GAP;
    extents->all[id].next_alike = *first;
    if (*first != KVS_NO_GAP)
        extents->all[*first].prev_alike = id;
    *first = id;
}

static void unlist_gap(struct kvs_extents *extents, uint32_t id)
{
    const struct kvs_extent *extent = &extents->all[id];
    uint32_t gap = kvs_extents_gap(extents, id);

    if (!gap)
        return;
    if (extent->prev_alike == KVS_NO_GAP)
        extents->gaps[list_for(gap)] = extent->next_alike;
    else
        extents->all[extent->prev_alike].next_alike = extent->next_alike;
    if (extent->next_alike != KVS_NO_GAP)
        extents->all[extent->next_alike].prev_alike = extent->prev_alike;
}

bool kvs_extents_open(struct kvs_extents *extents, uint32_t n_units, uint32_t n_records)
{
    extents->all = calloc(n_records, sizeof(*extents->all));
    extents->n_units = n_units;
    memset(extents->gaps, 0xff, sizeof(extents->gaps));
    if (extents->all)
        list_gap(extents, 0);
    return extents->all;
}

void kvs_extents_close(struct kvs_extents *extents)
{
    free(extents->all);
    extents->all = NULL;
}

uint32_t kvs_extents_find_gap(const struct kvs_extents *extents, uint32_t n_units)
{
    for (unsigned list = list_for(n_units); list < KVS_COUNT(extents->gaps); list++) {
        uint32_t id = extents->gaps[list];

        for (unsigned n_tried = 0; id != KVS_NO_GAP && n_tried < MAX_TRIES; n_tried++) {
            if (kvs_extents_gap(extents, id) >= n_units)
                return id;
            id = extents->all[id].next_alike;
        }
    }
    return KVS_NO_GAP;
}

void kvs_extents_insert(struct kvs_extents *extents, uint32_t prev, uint32_t id, uint32_t start,
                        uint32_t n_units)
{
    uint32_t next = extents->all[prev].next;

    unlist_gap(extents, prev);
    extents->all[id] = (struct kvs_extent){start, start + n_units, .prev = prev, .next = next};
    extents->all[prev].next = extents->all[next].prev = id;
    list_gap(extents, prev);
    list_gap(extents, id);
}

uint32_t kvs_extents_remove(struct kvs_extents *extents, uint32_t id)
{
    uint32_t prev = extents->all[id].prev;
    uint32_t next = extents->all[id].next;

    unlist_gap(extents, prev);
    unlist_gap(extents, id);
    extents->all[prev].next = next;
    extents->all[next].prev = prev;
    list_gap(extents, prev);
    return prev;
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Chooses how many cache groups each family of layers gets, and their block size.
 *
 * A block belongs to one cache group at a time, so the groups can share memory. A family's layers
 * are dealt to its groups in turn, the largest first, and the j-th layer of every group uses buffer
 * j of its stage. A buffer's pages are as large as its largest layer needs. Little is wasted if the
 * groups have about as many layers, and their pages are about as large.
 *
 * An interleaved packing has one buffer, in whose page a group's layers lie one after the other.
 * Then only the sums of the groups' pages need be about as large.
 */
#ifndef KVS_CACHE_LAYOUT_PACKING_H
#define KVS_CACHE_LAYOUT_PACKING_H

#include "src/cache/layout/layers.h"

#define KVS_PLACE_ALIGN_BYTES 256U

struct kvs_packing {
    struct {
        uint32_t n_groups;
        uint32_t block_tokens;
    } families[KVSHM_MAX_GROUPS];
    bool is_interleaved;
    double waste; /* as in struct kvshm_layout */
    double cost;  /* that, with what large blocks and many groups lose besides */
};

/* KVSHM_INVALID: a page would be too large. */
enum kvshm_status kvs_packing_choose(struct kvs_packing *packing, const struct kvs_layers *layers,
                                     const struct kvshm_layout_opts *opts,
                                     const struct kvshm_pool_opts *pool);

/* Deals out the layers of a packing, which must come in their sorted order. */
struct kvs_dealer {
    const struct kvs_layers *layers;
    const struct kvs_packing *packing;
    uint32_t first_groups[KVSHM_MAX_GROUPS]; /* of each family */
    uint64_t ends[KVSHM_MAX_GROUPS];         /* of each group's interleaved pages, in this stage */
};

void kvs_dealer_start(struct kvs_dealer *dealer, const struct kvs_layers *layers,
                      const struct kvs_packing *packing);

/* The place's offset is within its buffer's page, and its page_stride the least that will do. */
struct kvshm_place kvs_dealer_place(struct kvs_dealer *dealer, const struct kvs_layer *layer);

#endif

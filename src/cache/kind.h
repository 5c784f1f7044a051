/* SPDX-License-Identifier: Apache-2.0 */
/* A cache kind holds the rules in which one sort of layer differs from the others. */
#ifndef KVS_CACHE_KIND_H
#define KVS_CACHE_KIND_H

#include "src/cache/index.h"

struct kvs_kind;

/* A group: the layers of one kind that share a block table. */
struct kvs_group {
    const struct kvs_kind *kind;
    uint32_t id;
    uint32_t block_tokens;
    uint32_t keys_per_block;
    uint32_t row_width;
};

/* A sequence has a key for each hash unit. A block goes by that of its last unit. */
static inline const struct kvs_key *kvs_group_key(const struct kvs_group *group,
                                                  const struct kvs_key *keys, uint32_t block)
{
    return &keys[(size_t)(block + 1) * group->keys_per_block - 1];
}

struct kvs_kind {
    const char *name;
    /* The cells that a row needs for sequences of up to max_tokens. */
    uint32_t (*row_width)(const struct kvs_group *group, uint32_t max_tokens);
    /* The most blocks held at once by a sequence of n_tokens. Start-up and admission share it. */
    uint32_t (*footprint)(const struct kvs_group *group, uint32_t n_tokens);
    /* The longest hit of at most limit_tokens, in tokens. Its row goes to ids. */
    uint32_t (*find_hit)(const struct kvs_group *group, const struct kvs_index *index,
                         const struct kvs_key *keys, uint32_t limit_tokens, int32_t *ids);
};

extern const struct kvs_kind kvs_kind_full;

#endif

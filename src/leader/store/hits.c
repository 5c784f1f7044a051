/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/hits.h"

#include "src/cache/lookup.h"
#include "src/leader/seq/keys.h"

struct tiers {
    struct kvs_key_set set; /* first, so that its address is this struct's */
    const struct kvs_store_link *link;
    enum kvshm_tier tier;
};

static bool has_down_to(struct kvs_key_set *set, const struct kvs_key *key, uint32_t group)
{
    const struct tiers *tiers = (const struct tiers *)set;
    const struct kvs_object_name name = kvs_store_link_name(tiers->link, key, group);

    return kvs_store_has_down_to(&tiers->link->channel.store, tiers->tier, &name);
}

static bool has_only(struct kvs_key_set *set, const struct kvs_key *key, uint32_t group)
{
    const struct tiers *tiers = (const struct tiers *)set;
    const struct kvs_object_name name = kvs_store_link_name(tiers->link, key, group);

    return kvs_store_has(&tiers->link->channel.store, tiers->tier, &name.key, name.bytes);
}

uint32_t kvs_store_lookup(const struct kvs_store_link *link, const struct kvs_seq *seq,
                          uint32_t pool_tokens, enum kvshm_tier lowest)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(link->seqs, seq);
    struct tiers tiers = {
        {has_down_to, kvs_round_down(pool_tokens, link->config->common_tokens)}, link, lowest};

    return kvs_max(pool_tokens, kvs_cache_lookup_in(link->seqs->cache, &prefix, &tiers.set));
}

uint32_t kvs_store_lookup_only(const struct kvs_store_link *link, const struct kvs_seq *seq,
                               enum kvshm_tier tier)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(link->seqs, seq);
    struct tiers tiers = {{has_only, 0}, link, tier};

    return kvs_cache_lookup_in(link->seqs->cache, &prefix, &tiers.set);
}

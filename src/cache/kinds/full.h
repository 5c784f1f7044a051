/* SPDX-License-Identifier: Apache-2.0 */
/* Full attention, and its hooks for the kinds that cache their blocks in the same way. */
#ifndef KVS_CACHE_KINDS_FULL_H
#define KVS_CACHE_KINDS_FULL_H

#include "src/cache/kinds/kind.h"

extern const struct kvs_kind kvs_kind_full;

uint32_t kvs_full_find_hit(const struct kvs_search *search, uint32_t limit_tokens);
uint32_t kvs_full_partial_key_tokens(const struct kvs_group *group,
                                     const struct kvs_keying *keying);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Checking a tier's index against all that its writer derives from it. */
#ifndef KVS_STORE_INDEX_TIER_AUDIT_H
#define KVS_STORE_INDEX_TIER_AUDIT_H

#include "src/store/index/tier.h"

/* KVSHM_CORRUPT names an invariant that is broken. Accepts a tier that is all zeros. */
enum kvshm_status kvs_tier_audit(const struct kvs_tier *tier);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Checks of the cache's invariants. On a failure, the message names the first breach. */
#ifndef KVS_CACHE_AUDIT_H
#define KVS_CACHE_AUDIT_H

#include "src/cache/block_ops.h"
#include "src/cache/pool/pool_audit.h"

/*
 * Audit the pools and the rows, and each block's holds against the rows and the pins. It trusts
 * nothing that it reads. If auditor is NULL, it stops at the first breach with KVSHM_CORRUPT.
 */
enum kvshm_status kvs_cache_audit(const struct kvs_cache *cache, const struct kvs_auditor *auditor);

/* The rest is for the leader, who knows who holds what. The cache must have passed that audit. */

/* The block operations of the open plan and of each step in flight. */
struct kvs_open_ops {
    const struct kvs_block_ops *steps[KVSHM_MAX_IN_FLIGHT + 1];
    uint32_t n_steps;
};

/*
 * Check the free lanes, and each block's pins. `pins` has, for each block, the count of transfers
 * that pin it. The pins of copies and of retention are added to it here.
 */
enum kvshm_status kvs_cache_audit_pins(const struct kvs_cache *cache,
                                       const struct kvs_open_ops *open, uint32_t *pins);

/* What a sequence believes about its row. */
struct kvs_expected_row {
    uint32_t row;
    enum kvshm_seq_state state;
    const struct kvs_key *keys;
    uint32_t n_keys;
    uint32_t planned_tokens;
    uint32_t encoder_tokens;
    bool is_fork; /* it may share blocks that have no keys yet, or keys that it has yet to hash */
    bool is_stale;
    bool is_loading; /* so a transfer pins the blocks that it will write */
};

/* Check that the row is long enough, has the right keys, and shares no block that it will write. */
enum kvshm_status kvs_cache_audit_row(const struct kvs_cache *cache,
                                      const struct kvs_open_ops *open,
                                      const struct kvs_expected_row *expected);

#endif

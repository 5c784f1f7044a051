/* SPDX-License-Identifier: Apache-2.0 */
/* Checking a pool's options, and deriving its configuration from them. */
#ifndef KVS_CACHE_CONFIG_OPTIONS_H
#define KVS_CACHE_CONFIG_OPTIONS_H

#include "src/cache/config/config.h"

/* default_blocks is used if opts has an n_blocks of zero. KVSHM_INVALID names the bad option. */
enum kvshm_status kvs_config_read(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                  uint32_t default_blocks, uint32_t steps_in_flight);

/* The same, but it accepts a pool that is too small, and leaves max_seq_tokens at zero. */
enum kvshm_status kvs_config_read_rules(struct kvs_config *config,
                                        const struct kvshm_pool_opts *opts, uint32_t default_blocks,
                                        uint32_t steps_in_flight);

/* With this many blocks of the shared pool, a sequence of n_tokens is sure to complete. */
uint64_t kvs_config_footprint(const struct kvs_config *config, uint32_t n_tokens);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Checking the cache groups' options, and settling what all groups must agree on. */
#ifndef KVS_CACHE_CONFIG_GROUPS_H
#define KVS_CACHE_CONFIG_GROUPS_H

#include "src/cache/config/config.h"

/* `config` has the pool's own options already. KVSHM_INVALID names the group and the option. */
enum kvshm_status kvs_config_read_groups(struct kvs_config *config,
                                         const struct kvshm_pool_opts *opts);

#endif

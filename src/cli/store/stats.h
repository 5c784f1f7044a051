/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm store stats: the state of a store's server and tiers. */
#ifndef KVS_CLI_STORE_STATS_H
#define KVS_CLI_STORE_STATS_H

int cmd_store_stats(int argc, char **argv);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm ls, rm and health: listing, removing and probing the worker groups of this host. */
#ifndef KVS_CLI_INSPECT_GROUPS_H
#define KVS_CLI_INSPECT_GROUPS_H

int cmd_ls(int argc, char **argv);
int cmd_rm(int argc, char **argv);
int cmd_health(int argc, char **argv);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm top: a live view of a worker group's ranks and block pool. */
#ifndef KVS_CLI_INSPECT_TOP_H
#define KVS_CLI_INSPECT_TOP_H

int cmd_top(int argc, char **argv);

#endif

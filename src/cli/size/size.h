/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size: measures the prefix-cache hit rate of a trace for several pool sizes. */
#ifndef KVS_CLI_SIZE_SIZE_H
#define KVS_CLI_SIZE_SIZE_H

int cmd_size(int argc, char **argv);

#endif

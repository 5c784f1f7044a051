/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size: predicts the hits and the latencies of a trace for several sizes of cache. */
#ifndef KVS_CLI_SIZE_SIZE_H
#define KVS_CLI_SIZE_SIZE_H

int cmd_size(int argc, char **argv);

#endif

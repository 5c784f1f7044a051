/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench: times the library. docs/performance.md describes the workloads. */
#ifndef KVS_CLI_BENCH_BENCH_H
#define KVS_CLI_BENCH_BENCH_H

int cmd_bench(int argc, char **argv);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Timing a store that has a disk, and a much smaller memory. */
#ifndef KVS_CLI_BENCH_STORE_DISK_H
#define KVS_CLI_BENCH_STORE_DISK_H

#include "src/cli/bench/store/client.h"
#include "src/cli/bench/store/server.h"

/* The memory of these stores. */
uint64_t memory_before_disk(const struct bench_client *client);

/* Time filling the client's buffer with objects that are only on the disk. Returns an exit status.
 */
int time_disk_gets(struct bench_server *server, struct bench_client *client, double *seconds);

struct restart_times {
    double serving_s; /* from starting the process to the end of the first get */
    struct spread lookup_us;
};

/* Time starting a server on a disk with n_objects, with no shared memory and no cached pages. */
int time_restarts(struct bench_server *server, struct bench_client *client, uint32_t n_objects,
                  struct restart_times *times);

#endif

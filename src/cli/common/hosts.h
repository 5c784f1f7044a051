/* SPDX-License-Identifier: Apache-2.0 */
/* --mpi: finding out which host of a multi-host worker group this process is on. */
#ifndef KVS_CLI_COMMON_HOSTS_H
#define KVS_CLI_COMMON_HOSTS_H

#include <stdint.h>

struct hosts {
    uint32_t n_hosts; /* zero without --mpi */
    uint32_t host;    /* host 0 runs the leader */
};

/*
 * Fill *hosts from the variables of mpirun or srun, and check that the values of -n and --restart
 * can work with them. Returns an exit status.
 */
int find_hosts(struct hosts *hosts, uint32_t host_ranks, uint32_t restarts);

#endif

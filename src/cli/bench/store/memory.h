/* SPDX-License-Identifier: Apache-2.0 */
/* Timing a store that has only memory. */
#ifndef KVS_CLI_BENCH_STORE_MEMORY_H
#define KVS_CLI_BENCH_STORE_MEMORY_H

#include "src/cli/bench/store/client.h"
#include "src/cli/bench/store/server.h"

/* Each time is that of one pass over the client's buffer. */
struct memory_times {
    struct spread lookup_us;
    double memcpy_s;
    double put_s;
    double get_s;
    double first_put_s; /* of a new client, which has not touched the store's pages yet */
    double first_get_s;
};

/* The store's memory is as large as the client's buffer. Returns an exit status. */
int time_memory(struct bench_server *server, struct bench_client *client,
                struct memory_times *times);

#endif

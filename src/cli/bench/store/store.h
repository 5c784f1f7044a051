/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench store: a client of a store whose server is another process. */
#ifndef KVS_CLI_BENCH_STORE_STORE_H
#define KVS_CLI_BENCH_STORE_STORE_H

#include <stdbool.h>
#include <stdint.h>

/* Zero selects the default. */
struct store_options {
    uint64_t data_bytes; /* that one pass moves */
    uint32_t n_objects;  /* on the disk at a restart */
    const char *disk_dir;
};

/* Returns an exit status. */
int bench_store(const struct store_options *options, bool json);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The benchmark's own store: a fresh name and folder, and kvshm store serve in a child. */
#ifndef KVS_CLI_BENCH_STORE_SERVER_H
#define KVS_CLI_BENCH_STORE_SERVER_H

#include <limits.h>
#include <stdint.h>
#include <sys/types.h>

#include <kvshm/store.h>

struct bench_server {
    char name[KVSHM_MAX_NAME + 1];
    char dir[PATH_MAX]; /* for its disk */
    uint64_t memory_bytes;
    uint64_t disk_bytes; /* zero for no disk */
    pid_t pid;           /* zero while none runs */
};

/* Choose the name, and make the folder inside `parent`. Each int here is an exit status. */
int server_prepare(struct bench_server *server, const char *parent);

/* Start a server with the struct's sizes, and return once it serves. */
int server_start(struct bench_server *server);

/* End the server, if one runs. Its shared memory is removed, and its files leave the page cache. */
void server_stop(struct bench_server *server);

/* Also remove its files. The next server starts with nothing. */
void server_clear(struct bench_server *server);

/* Also remove the folder. */
void server_remove(struct bench_server *server);

#endif

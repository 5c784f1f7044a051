/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the store's tests share: servers in child processes, and clients of numbered objects. An
 * object's key and bytes follow from its number. tests/store/disk-1/ has some, so neither may
 * change.
 *
 * On a busy machine a server can look stopped for a moment, and its clients then miss. So a test
 * repeats a call until it has the hits that it expects.
 */
#ifndef TESTS_STORE_STORES_H
#define TESTS_STORE_STORES_H

#include <kvshm/store.h>

#include "tests/support/support.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)

#define MAX_KEYS 512 /* in one call of the helpers below */

/* A formatted text that lasts until the end of the block. */
#define TEXT(...) format_text((char[1024]){0}, __VA_ARGS__)
__attribute__((format(printf, 2, 3))) char *format_text(char *text, const char *format, ...);

/* The teardown removes the stores test_name() and other_name(), and the folder. */
#define STORE_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down_stores)
int set_up_stores(void **state);
int tear_down_stores(void **state);
const char *other_name(void);
const char *test_folder(void);

/* A server's options. The name is test_name() and the memory 1 MiB, unless they are given. */
#define SERVER(...) with_defaults((struct kvshm_store_server_opts){.flags = 0, __VA_ARGS__})
struct kvshm_store_server_opts with_defaults(struct kvshm_store_server_opts opts);

/* Start a server in a child, and wait until it is ready. */
pid_t serve(struct kvshm_store_server_opts opts);

/* Have it close, kill it, or send it SIGSTOP. Each waits until that has happened. */
void end_server(pid_t pid);
void kill_child(pid_t pid);
void stop_child(pid_t pid);

/* The status of starting a server that must fail to. */
enum kvshm_status refusal(struct kvshm_store_server_opts opts);

/* Valid until the next call. */
const struct kvshm_store_report *report_of(const char *name);

struct client {
    struct kvshm_store *store;
    size_t bytes;
    uint32_t timeout_ms; /* of its calls; PATIENCE_MS at first */
};

/* Closed by the teardown. By default it is of store test_name(), with objects of 8,000 bytes. */
#define CLIENT(...) open_client((struct kvshm_store_opts){.size = 0, __VA_ARGS__})
struct client *open_client(struct kvshm_store_opts opts);
void close_client(struct client *client);

/* Valid until the next call. */
const uint8_t *keys_of(uint32_t first, uint32_t n);

/* Each makes one call for the objects first, first + 1, ..., and counts the results. */
uint32_t put(const struct client *client, uint32_t first, uint32_t n);
uint32_t fetch(const struct client *client, uint32_t first, uint32_t n);
uint32_t wait_for(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier);
uint32_t count_in(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier);

/* Also checks that a hit has the right bytes, and that a miss is untouched or zeroed. */
uint32_t get(const struct client *client, uint32_t first, uint32_t n);

/* Put the objects until all of them are in `tier`. */
void put_in(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier);

#define assert_gets(client, first, n) assert_eventually(get(client, first, n) == (n))

/* Call it first in a child, so that a failed assertion ends it. */
void abort_on_failure(void);

#endif

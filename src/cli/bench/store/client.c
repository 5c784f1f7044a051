/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/bench/store/client.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#include "src/cli/bench/workload.h"
#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/stop_signals.h"

enum {
    N_LOOKUPS = 1000
};

struct batch {
    uint64_t first;
    uint32_t n;
    uint8_t keys[BATCH_KEYS][KVSHM_KEY_BYTES];
    void *objects[BATCH_KEYS];
    uint8_t results[BATCH_KEYS];
};

/* A word that looks random, and differs for each number. */
static uint64_t scramble(uint64_t number)
{
    for (int round = 0; round < 2; round++)
        number = (number ^ number >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return number;
}

char *make_buffer(uint64_t bytes)
{
    uint64_t *words = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    must_exist(words == MAP_FAILED ? NULL : words);
    madvise(words, bytes, MADV_DONTFORK); /* or after each server's start, every page would fault */
    for (uint64_t i = 0; i < bytes / sizeof(*words); i++)
        words[i] = scramble(i);
    return (char *)words;
}

void free_buffer(char *buffer, uint64_t bytes)
{
    munmap(buffer, bytes);
}

static void make_key(uint8_t *key, uint64_t number)
{
    uint64_t words[KVSHM_KEY_BYTES / sizeof(uint64_t)];

    for (size_t i = 0; i < COUNT(words); i++)
        words[i] = scramble(number * COUNT(words) + i);
    memcpy(key, words, sizeof(words));
}

int client_connect(struct bench_client *client, const char *name)
{
    const struct kvshm_store_opts opts = {sizeof(opts), .name = name, .model_id = "bench",
                                          .kv_format = "bytes",
                                          .object_bytes = client->object_bytes};

    client_disconnect(client);

    enum kvshm_status status = kvshm_store_open(&opts, BENCH_TIMEOUT_MS, &client->store);
    return status ? fail_with(status) : EXIT_OK;
}

void client_disconnect(struct bench_client *client)
{
    kvshm_store_close(client->store);
    client->store = NULL;
}

static void prepare(const struct bench_client *client, enum client_action action,
                    struct batch *batch)
{
    for (uint32_t i = 0; i < batch->n; i++) {
        uint64_t number = batch->first + i;

        make_key(batch->keys[i], number);
        batch->objects[i] =
            client->buffer + number % client_capacity(client) * client->object_bytes;
        *(uint64_t *)batch->objects[i] = action == CLIENT_GET ? ~number : number;
    }
}

static enum kvshm_status call(struct kvshm_store *store, enum client_action action,
                              struct batch *batch)
{
    if (action == CLIENT_GET)
        return kvshm_store_get(store, *batch->keys, batch->objects, batch->n, BENCH_TIMEOUT_MS,
                               batch->results);

    enum kvshm_status status =
        kvshm_store_put(store, *batch->keys, (const void *const *)batch->objects, batch->n,
                        BENCH_TIMEOUT_MS, batch->results);
    if (status || action == CLIENT_PUT)
        return status;
    return kvshm_store_wait(store, *batch->keys, batch->n, KVSHM_TIER_DISK, BENCH_TIMEOUT_MS,
                            batch->results);
}

static int verify(enum client_action action, const struct batch *batch)
{
    for (uint32_t i = 0; i < batch->n; i++) {
        if (!batch->results[i])
            return FAIL(EXIT_FAILED, "the store has %s object %" PRIu64,
                        action == CLIENT_GET ? "missed" : "dropped", batch->first + i);
        if (*(const uint64_t *)batch->objects[i] != batch->first + i)
            return FAIL(EXIT_FAILED, "object %" PRIu64 " has the wrong bytes", batch->first + i);
    }
    return EXIT_OK;
}

int client_move(struct bench_client *client, enum client_action action, uint64_t first, uint64_t n,
                double *seconds)
{
    struct batch batch;
    double sum_s = 0;

    for (batch.first = first; batch.first < first + n; batch.first += batch.n) {
        uint64_t n_left = first + n - batch.first;

        batch.n = n_left < client->batch_objects ? (uint32_t)n_left : client->batch_objects;
        prepare(client, action, &batch);

        double start_s = now_s();
        enum kvshm_status status = call(client->store, action, &batch);
        sum_s += now_s() - start_s;
        if (status)
            return fail_with(status);
        if (is_stop_pending() || verify(action, &batch))
            return EXIT_FAILED;
    }
    if (seconds)
        *seconds = sum_s;
    return EXIT_OK;
}

int client_look_up(struct bench_client *client, uint64_t first, uint64_t n, enum kvshm_tier tier,
                   struct spread *us)
{
    double samples_us[N_LOOKUPS];
    struct batch batch;

    for (uint64_t i = 0; i < N_LOOKUPS; i++) {
        for (uint32_t k = 0; k < BATCH_KEYS; k++)
            make_key(batch.keys[k], first + (scramble(i * BATCH_KEYS + k) >> 32) % n);

        double start_s = now_s();
        enum kvshm_status status =
            kvshm_store_lookup(client->store, *batch.keys, BATCH_KEYS, batch.results);
        samples_us[i] = (now_s() - start_s) * 1e6;
        if (status)
            return fail_with(status);
        for (uint32_t k = 0; k < BATCH_KEYS; k++)
            if (batch.results[k] != tier)
                return FAIL(EXIT_FAILED, "a lookup has not found an object where it was put");
    }
    *us = spread_of(samples_us, N_LOOKUPS);
    return EXIT_OK;
}

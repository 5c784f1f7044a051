/* SPDX-License-Identifier: Apache-2.0 */
/* Passes of the store take turns with passes of memcpy(), so each finds the CPU's caches cold. */
#include "src/cli/bench/store/memory.h"

#include <string.h>

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"

enum {
    N_PASSES = 5,
    LAST_PASS = N_PASSES + 1 /* pass p puts the objects from p * client_capacity() on */
};

static double time_memcpy(const struct bench_client *client, char *to, const char *from)
{
    /* Through this pointer, the compiler can neither join the calls nor drop them. */
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    double start_s = now_s();

    for (uint64_t at = 0; at < client->buffer_bytes; at += client->object_bytes)
        copy(to + at, from + at, client->object_bytes);
    return now_s() - start_s;
}

/* Passes 0 and 1 have filled the store, so each of these evicts all of the one before. */
static int time_passes(struct bench_client *client, struct memory_times *times)
{
    uint64_t n = client_capacity(client);
    char *other = make_buffer(client->buffer_bytes);
    double memcpy_s[2 * N_PASSES] = {0};
    double put_s[N_PASSES] = {0};
    double get_s[N_PASSES] = {0};
    int status = EXIT_OK;

    for (uint64_t i = 0; !status && i < N_PASSES; i++) {
        memcpy_s[i] = time_memcpy(client, other, client->buffer);
        status = client_move(client, CLIENT_PUT, (i + 2) * n, n, &put_s[i]);
    }
    for (uint64_t i = 0; !status && i < N_PASSES; i++) {
        memcpy_s[N_PASSES + i] = time_memcpy(client, client->buffer, other);
        status = client_move(client, CLIENT_GET, LAST_PASS * n, n, &get_s[i]);
    }
    free_buffer(other, client->buffer_bytes);
    times->memcpy_s = spread_of(memcpy_s, COUNT(memcpy_s)).median;
    times->put_s = spread_of(put_s, N_PASSES).median;
    times->get_s = spread_of(get_s, N_PASSES).median;
    return status;
}

int time_memory(struct bench_server *server, struct bench_client *client,
                struct memory_times *times)
{
    uint64_t n = client_capacity(client);

    server->memory_bytes = client->buffer_bytes;
    server->disk_bytes = 0;

    int status = server_start(server);
    if (!status && !(status = client_connect(client, server->name)))
        status = client_move(client, CLIENT_PUT, 0, n, NULL);
    if (!status && !(status = client_connect(client, server->name)))
        status = client_move(client, CLIENT_PUT, n, n, &times->first_put_s);
    if (!status)
        status = time_passes(client, times);
    if (!status)
        status = client_look_up(client, LAST_PASS * n, n, KVSHM_TIER_MEMORY, &times->lookup_us);
    if (!status && !(status = client_connect(client, server->name)))
        status = client_move(client, CLIENT_GET, LAST_PASS * n, n, &times->first_get_s);
    client_disconnect(client);
    server_clear(server);
    return status;
}

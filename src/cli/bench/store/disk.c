/* SPDX-License-Identifier: Apache-2.0 */
/* Each pass has a new server with empty memory, so all that it gets has come from the disk. */
#include "src/cli/bench/store/disk.h"

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"

#define LEAST_MEMORY_BYTES (UINT64_C(16) << 20) /* for objects of 2 MiB */

enum {
    N_PASSES = 3
};

uint64_t memory_before_disk(const struct bench_client *client)
{
    uint64_t bytes = client->buffer_bytes / 8;

    return bytes > LEAST_MEMORY_BYTES ? bytes : LEAST_MEMORY_BYTES;
}

static int start(struct bench_server *server, struct bench_client *client)
{
    int status = server_start(server);

    return status ? status : client_connect(client, server->name);
}

static void stop(struct bench_server *server, struct bench_client *client)
{
    client_disconnect(client);
    server_stop(server);
}

static int fill_disk(struct bench_server *server, const struct bench_client *client, uint64_t n)
{
    struct bench_client writer = *client;
    uint64_t bytes = n * client->object_bytes;

    server->memory_bytes = memory_before_disk(client);
    server->disk_bytes = bytes + bytes / 32 + LEAST_MEMORY_BYTES; /* with room for the index */

    /* A batch must stay in memory until it has been written. */
    uint64_t most = server->memory_bytes / 4 / client->object_bytes;
    if (writer.batch_objects > most)
        writer.batch_objects = (uint32_t)most;

    int status = start(server, &writer);
    if (!status)
        status = client_move(&writer, CLIENT_PUT_ON_DISK, 0, n, NULL);
    stop(server, &writer);
    return status;
}

int time_disk_gets(struct bench_server *server, struct bench_client *client, double *seconds)
{
    uint64_t n_warm_up = memory_before_disk(client) / client->object_bytes;
    double samples_s[N_PASSES] = {0};
    int status = fill_disk(server, client, n_warm_up + client_capacity(client));

    for (int i = 0; !status && i < N_PASSES; i++) {
        if (!(status = start(server, client)))
            status = client_move(client, CLIENT_GET, 0, n_warm_up, NULL);
        if (!status)
            status =
                client_move(client, CLIENT_GET, n_warm_up, client_capacity(client), &samples_s[i]);
        stop(server, client);
    }
    server_clear(server);
    *seconds = spread_of(samples_s, N_PASSES).median;
    return status;
}

int time_restarts(struct bench_server *server, struct bench_client *client, uint32_t n_objects,
                  struct restart_times *times)
{
    double samples_s[N_PASSES] = {0};
    int status = fill_disk(server, client, n_objects);

    for (int i = 0; !status && i < N_PASSES; i++) {
        double start_s = now_s();

        if (!(status = start(server, client)))
            status = client_move(client, CLIENT_GET, 0, 1, NULL);
        samples_s[i] = now_s() - start_s;
        if (!status && i == N_PASSES - 1) /* all but object 0, which is now in memory */
            status = client_look_up(client, 1, n_objects - 1, KVSHM_TIER_DISK, &times->lookup_us);
        stop(server, client);
    }
    server_clear(server);
    times->serving_s = spread_of(samples_s, N_PASSES).median;
    return status;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Runs the store's workloads for each size of object, and prints their figures. */
#include "src/cli/bench/store/store.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/cli/bench/store/disk.h"
#include "src/cli/bench/store/memory.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/stop_signals.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)
#define GIB (KIB * MIB)

enum {
    N_SIZES = 2,
    RESTART_OBJECT_BYTES = 4096 /* so that a million take only 4 GB */
};

static const uint32_t object_sizes[N_SIZES] = {64 * KIB, 2 * MIB};

struct size_result {
    uint32_t object_bytes;
    uint32_t batch_objects;
    struct memory_times memory;
    double disk_get_s;
};

struct result {
    uint64_t data_bytes;
    uint64_t small_memory_bytes; /* of the stores with a disk */
    uint32_t n_objects;
    struct size_result sizes[N_SIZES];
    struct restart_times restart;
};

/* A batch has BATCH_KEYS objects, or fewer if a pass would then have under eight batches. */
static void set_object_size(struct bench_client *client, uint32_t bytes)
{
    client->object_bytes = bytes;
    client->batch_objects = client_capacity(client) / 8;
    if (client->batch_objects > BATCH_KEYS)
        client->batch_objects = BATCH_KEYS;
}

static int measure(struct bench_server *server, struct result *result)
{
    struct bench_client client = {.buffer = make_buffer(result->data_bytes),
                                  .buffer_bytes = result->data_bytes};
    int status = EXIT_OK;

    result->small_memory_bytes = memory_before_disk(&client);
    for (size_t i = 0; !status && i < N_SIZES; i++) {
        struct size_result *size = &result->sizes[i];

        set_object_size(&client, object_sizes[i]);
        size->object_bytes = client.object_bytes;
        size->batch_objects = client.batch_objects;
        if (!(status = time_memory(server, &client, &size->memory)))
            status = time_disk_gets(server, &client, &size->disk_get_s);
    }
    set_object_size(&client, RESTART_OBJECT_BYTES);
    if (!status)
        status = time_restarts(server, &client, result->n_objects, &result->restart);
    free_buffer(client.buffer, client.buffer_bytes);
    return status;
}

static double gb_per_s(const struct result *result, double pass_s)
{
    return (double)result->data_bytes / pass_s / 1e9;
}

static json_object *size_to_json(const struct result *result, const struct size_result *size)
{
    const struct memory_times *memory = &size->memory;
    const struct field fields[] = {
        {"object_bytes", .count = size->object_bytes},
        {"batch_objects", .count = size->batch_objects},
        {"lookup_us", FIELD_REAL, .real = memory->lookup_us.median},
        {"lookup_p99_us", FIELD_REAL, .real = memory->lookup_us.p99},
        {"memcpy_gb_s", FIELD_REAL, .real = gb_per_s(result, memory->memcpy_s)},
        {"put_gb_s", FIELD_REAL, .real = gb_per_s(result, memory->put_s)},
        {"get_gb_s", FIELD_REAL, .real = gb_per_s(result, memory->get_s)},
        {"first_put_gb_s", FIELD_REAL, .real = gb_per_s(result, memory->first_put_s)},
        {"first_get_gb_s", FIELD_REAL, .real = gb_per_s(result, memory->first_get_s)},
        {"disk_get_gb_s", FIELD_REAL, .real = gb_per_s(result, size->disk_get_s)},
    };

    return fields_to_json(fields, COUNT(fields));
}

static void print_as_json(const struct result *result)
{
    json_object *sizes = must_exist(json_object_new_array());
    const struct field fields[] = {
        {"data_bytes", .count = result->data_bytes},
        {"sizes", FIELD_JSON, .json = sizes},
        {"restart_objects", .count = result->n_objects},
        {"restart_object_bytes", .count = RESTART_OBJECT_BYTES},
        {"restart_s", FIELD_REAL, .real = result->restart.serving_s},
        {"disk_lookup_us", FIELD_REAL, .real = result->restart.lookup_us.median},
    };

    for (size_t i = 0; i < N_SIZES; i++)
        json_object_array_add(sizes, size_to_json(result, &result->sizes[i]));
    print_json(fields, COUNT(fields));
}

static void print_beside_memcpy(const struct result *result, const char *title, double pass_s,
                                double memcpy_s)
{
    printf("  %-28s %8.2f GB/s (%.2f of memcpy)\n", title, gb_per_s(result, pass_s),
           memcpy_s / pass_s);
}

static void print_size(const struct result *result, const struct size_result *size)
{
    const struct memory_times *memory = &size->memory;

    printf("\nObjects of %s, in batches of %u\n", in_units(size->object_bytes).text,
           size->batch_objects);
    printf("  Look up %d keys             %8.2f us (p99 %.2f)\n", BATCH_KEYS,
           memory->lookup_us.median, memory->lookup_us.p99);
    printf("  memcpy                       %8.2f GB/s\n", gb_per_s(result, memory->memcpy_s));
    print_beside_memcpy(result, "Put, evicting", memory->put_s, memory->memcpy_s);
    print_beside_memcpy(result, "Get from memory", memory->get_s, memory->memcpy_s);
    print_beside_memcpy(result, "A new client's first puts", memory->first_put_s, memory->memcpy_s);
    print_beside_memcpy(result, "A new client's first gets", memory->first_get_s, memory->memcpy_s);
    printf("  Get from disk, checksums on  %8.2f GB/s\n", gb_per_s(result, size->disk_get_s));
}

static void print_as_text(const struct result *result)
{
    printf(
        "A store's client: medians of passes over %s. With a disk, the store has %s of memory.\n",
        in_units(result->data_bytes).text, in_units(result->small_memory_bytes).text);
    for (size_t i = 0; i < N_SIZES; i++)
        print_size(result, &result->sizes[i]);
    printf("\n%s objects of %s on disk, and no shared memory\n",
           with_commas(result->n_objects).text, in_units(RESTART_OBJECT_BYTES).text);
    printf("  From start to the first get  %8.3f s\n", result->restart.serving_s);
    printf("  Look up %d keys             %8.2f us (p99 %.2f)\n", BATCH_KEYS,
           result->restart.lookup_us.median, result->restart.lookup_us.p99);
}

static const char *temporary_dir(void)
{
    const char *dir = getenv("TMPDIR");

    return dir && *dir ? dir : "/tmp";
}

int bench_store(const struct store_options *options, bool json)
{
    struct result result = {.data_bytes = options->data_bytes ? options->data_bytes : GIB,
                            .n_objects = options->n_objects ? options->n_objects : 1000000};
    struct bench_server server;

    if (result.data_bytes < 16 * MIB || result.data_bytes > KIB * GIB)
        return FAIL(EXIT_USAGE, "--data must be from 16M to 1T");
    result.data_bytes -= result.data_bytes % object_sizes[N_SIZES - 1];
    block_stop_signals();

    int status = server_prepare(&server, options->disk_dir ? options->disk_dir : temporary_dir());
    if (!status) {
        status = measure(&server, &result);
        server_remove(&server);
    }
    unblock_stop_signals();
    if (!status)
        (json ? print_as_json : print_as_text)(&result);
    return status;
}

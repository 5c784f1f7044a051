/* SPDX-License-Identifier: Apache-2.0 */
/* A store's clients against a real server, while either of them stops, dies or comes back. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "src/store/client/client.h"
#include "tests/store/stores.h"
#include "tests/support/traps.h"

#define ROOM 128U /* for objects of the default size in the default memory */

#define WITH_DISK(bytes) SERVER(.disk_dir = test_folder(), .disk_bytes = (bytes))

TEST(what_one_client_puts_another_gets)
{
    serve(SERVER());

    const struct client *writer = CLIENT(), *reader = CLIENT();
    assert_int_equal(get(reader, 0, 10), 0);
    put_in(writer, 0, 10, KVSHM_TIER_MEMORY);
    assert_int_equal(count_in(reader, 0, 10, KVSHM_TIER_MEMORY), 10);
    assert_int_equal(count_in(reader, 10, 10, KVSHM_TIER_NONE), 10);
    assert_int_equal(get(reader, 5, 10), 5);
    assert_int_equal(fetch(reader, 5, 10), 5);
    assert_int_equal(wait_for(reader, 0, 10, KVSHM_TIER_DISK), 0);
    assert_int_equal(wait_for(reader, 0, 10, KVSHM_TIER_REMOTE), 0);

    const struct kvshm_store_report *report = report_of(test_name());
    assert_int_equal(report->n_clients, 2);
    assert_int_equal(report->memory.objects, 10);
    assert_int_equal(report->memory.used_bytes, 80 * KIB);
}

static void *beat_soon(void *header)
{
    kvs_sleep_ns(50 * KVS_MS);
    atomic_store(&((struct kvs_store_header *)header)->heartbeat_ns, kvs_now_ns());
    return NULL;
}

/* A server that has the store and no heartbeat is what a client sees of one that is starting. */
TEST(opening_waits_for_a_server_that_is_starting_but_not_for_one_that_has_ended)
{
    pid_t server = serve(SERVER());
    struct kvs_store_header *header = CLIENT()->store->channel.store.header;

    stop_child(server);
    atomic_store(&header->heartbeat_ns, 0);

    pthread_t beater;
    assert_int_equal(pthread_create(&beater, NULL, beat_soon, header), 0);
    CLIENT();
    assert_int_not_equal(atomic_load(&header->heartbeat_ns), 0);
    assert_int_equal(pthread_join(beater, NULL), 0);

    kill_child(server);
    atomic_store(&header->heartbeat_ns, 0);

    struct kvshm_store *store;
    const struct kvshm_store_opts opts = {sizeof(opts), .name = test_name(), .model_id = "model",
                                          .kv_format = "format", .object_bytes = 1};
    assert_ok(kvshm_store_open(&opts, UINT32_MAX, &store));
    kvshm_store_close(store);
}

TEST(object_that_is_there_is_not_replaced)
{
    static const char zeros[8000];
    uint8_t stored;

    serve(SERVER());

    const struct client *client = CLIENT();
    put_in(client, 0, 1, KVSHM_TIER_MEMORY);
    assert_ok(kvshm_store_put(client->store, keys_of(0, 1), (const void *[]){zeros}, 1, PATIENCE_MS,
                              &stored));
    assert_int_equal(stored, 1);
    assert_int_equal(get(client, 0, 1), 1);
}

TEST(other_model_format_or_size_hits_nothing)
{
    serve(WITH_DISK(MIB));
    put_in(CLIENT(), 0, 10, KVSHM_TIER_DISK);

    const struct client *others[] = {CLIENT(.model_id = "model2"), CLIENT(.kv_format = "format2"),
                                     CLIENT(.model_id = "modelf", .kv_format = "ormat"),
                                     CLIENT(.object_bytes = 7999)};
    for (size_t i = 0; i < COUNT(others); i++) {
        assert_int_equal(count_in(others[i], 0, 10, KVSHM_TIER_NONE), 10);
        assert_int_equal(get(others[i], 0, 10), 0);
        put_in(others[i], 0, 10, KVSHM_TIER_MEMORY);
    }
    assert_int_equal(report_of(test_name())->memory.objects, 50);
}

TEST(prefix_is_evicted_from_its_end_in_memory)
{
    serve(SERVER());

    const struct client *client = CLIENT();
    put_in(client, 0, 100, KVSHM_TIER_MEMORY);
    put_in(client, 1000, ROOM - 70, KVSHM_TIER_MEMORY);
    assert_int_equal(count_in(client, 0, 70, KVSHM_TIER_MEMORY), 70);
    assert_int_equal(count_in(client, 70, 30, KVSHM_TIER_NONE), 30);

    /* A get is a use too. */
    assert_int_equal(get(client, 0, 70), 70);
    assert_eventually(wait_for(client, 0, 70, KVSHM_TIER_MEMORY) == 70);
    put_in(client, 2000, ROOM - 40, KVSHM_TIER_MEMORY);
    assert_int_equal(count_in(client, 0, 40, KVSHM_TIER_MEMORY), 40);
}

/* A disk of 2 MiB has room for 251. */
TEST(prefix_is_evicted_from_its_end_on_disk)
{
    serve(WITH_DISK(2 * MIB));

    const struct client *client = CLIENT();
    put_in(client, 0, 100, KVSHM_TIER_DISK);
    put_in(client, 1000, 100, KVSHM_TIER_DISK);
    put_in(client, 2000, 151 - 70, KVSHM_TIER_DISK);
    assert_int_equal(count_in(client, 0, 70, KVSHM_TIER_DISK), 70);
    assert_int_equal(count_in(client, 70, 30, KVSHM_TIER_NONE), 30);
}

TEST(prefix_larger_than_the_memory_is_read_and_then_evicted_from_its_end)
{
    serve(WITH_DISK(2 * MIB));

    const struct client *client = CLIENT();
    put_in(client, 0, 100, KVSHM_TIER_DISK);
    put_in(client, 100, 100, KVSHM_TIER_DISK);
    assert_gets(client, 0, 200);
    put_in(client, 1000, 251 - 150, KVSHM_TIER_DISK);
    assert_int_equal(wait_for(client, 0, 150, KVSHM_TIER_DISK), 150);
}

TEST(fetch_without_a_timeout_reads_ahead)
{
    serve(WITH_DISK(2 * MIB));

    struct client *client = CLIENT();
    put_in(client, 0, 20, KVSHM_TIER_DISK);
    put_in(client, 1000, ROOM, KVSHM_TIER_DISK);
    assert_int_equal(count_in(client, 0, 20, KVSHM_TIER_DISK), 20);
    client->timeout_ms = 0;
    assert_eventually(fetch(client, 0, 20) == 20);
    assert_eventually(report_of(test_name())->disk.reads == 20);
    assert_int_equal(get(client, 0, 20), 20);
}

static void assert_open_fails(struct kvshm_store_opts opts, enum kvshm_status status,
                              const char *why)
{
    struct kvshm_store *store;

    opts.size = sizeof(opts);
    assert_status(kvshm_store_open(&opts, 0, &store), status);
    assert_error_has(why);
    assert_null(store);
}

#define OPTS(...) ((struct kvshm_store_opts){0, __VA_ARGS__})

TEST(bad_options_are_refused_by_name)
{
    const char *name = test_name();

    assert_open_fails(OPTS(0, name, "m", "f", 1), KVSHM_TIMED_OUT, "does not exist");
    serve(SERVER());
    assert_open_fails(OPTS(0, NULL, "m", "f", 1), KVSHM_INVALID, "name");
    assert_open_fails(OPTS(0, "../x", "m", "f", 1), KVSHM_INVALID, "name");
    assert_open_fails(OPTS(0, name, "", "f", 1), KVSHM_INVALID, "model_id");
    assert_open_fails(OPTS(0, name, "m", NULL, 1), KVSHM_INVALID, "kv_format");
    assert_open_fails(OPTS(0, name, "m", "f", 0), KVSHM_INVALID, "object_bytes");
    assert_open_fails(OPTS(4, name, "m", "f", 1), KVSHM_INVALID, "flag");
    assert_open_fails(OPTS(0, name, "m", "f", MIB / 8 + 1), KVSHM_TOO_LARGE, "an eighth");

    assert_status(refusal(SERVER()), KVSHM_BUSY);
    assert_status(kvshm_store_remove(name), KVSHM_BUSY);
    assert_status(refusal(SERVER(.name = other_name(), .memory_bytes = 1)), KVSHM_INVALID);
    assert_error_has("memory's size");
    assert_status(refusal(SERVER(.name = other_name(), .disk_bytes = MIB)), KVSHM_INVALID);
    assert_error_has("no folder");
    assert_status(refusal(SERVER(.name = other_name(), .memory_dir = "/proc")), KVSHM_INVALID);
    assert_error_has("neither a tmpfs");
    assert_status(kvshm_store_check(other_name(), NULL), KVSHM_STALE);
}

TEST(bad_arguments_are_refused)
{
    struct kvshm_store *store = CLIENT(.flags = KVSHM_STORE_OPTIONAL)->store;
    const uint8_t *key = keys_of(0, 1);
    uint8_t result;

    assert_status(kvshm_store_open(NULL, 0, &(struct kvshm_store *){NULL}), KVSHM_INVALID);
    assert_status(kvshm_store_lookup(NULL, key, 1, &result), KVSHM_INVALID);
    assert_status(kvshm_store_lookup(store, NULL, 1, &result), KVSHM_INVALID);
    assert_status(kvshm_store_fetch(store, key, 1, 0, NULL), KVSHM_INVALID);
    assert_status(kvshm_store_put(store, key, NULL, 1, 0, &result), KVSHM_INVALID);
    assert_status(kvshm_store_get(store, key, (void *[]){NULL}, 1, 0, &result), KVSHM_INVALID);
    assert_error_has("object 0 is NULL");
    assert_status(kvshm_store_wait(store, key, 1, KVSHM_TIER_NONE, 0, &result), KVSHM_INVALID);
    assert_ok(kvshm_store_put(store, NULL, NULL, 0, 0, NULL));
    kvshm_store_close(NULL);
}

TEST(shared_memory_is_for_its_user_alone)
{
    const struct kvs_store_path paths[] = {kvs_store_control_path(test_name()),
                                           kvs_store_kv_path(KVS_SHM_DIR, test_name())};
    mode_t mask = umask(0);
    struct stat file;

    end_server(serve(SERVER()));
    umask(mask);
    for (size_t i = 0; i < COUNT(paths); i++) {
        assert_int_equal(stat(paths[i].text, &file), 0);
        assert_int_equal(file.st_mode & 0777, 0600);
    }
    assert_ok(kvshm_store_remove(test_name()));
    for (size_t i = 0; i < COUNT(paths); i++)
        assert_int_not_equal(stat(paths[i].text, &file), 0);
}

static void look_up_without_the_kernel(const void *argument)
{
    const struct client *client = CLIENT();

    (void)argument;
    forbid_system_calls();
    syscall(SYS_exit_group, count_in(client, 0, 100, KVSHM_TIER_MEMORY) != 50);
}

TEST(lookup_makes_no_system_call)
{
    int status = -1;

    serve(WITH_DISK(MIB));
    put_in(CLIENT(), 0, 50, KVSHM_TIER_MEMORY);
    /* It may make one if the server is late just then. */
    for (int n_tries = 0; n_tries < 10 && status && status != 77; n_tries++)
        status = join(spawn(look_up_without_the_kernel, NULL));
    if (status == 77)
        skip();
    assert_int_equal(status, 0);
}

/* With no deadline, so a call that waited for the server would never return. */
static void assert_calls_miss(struct client *client, uint32_t first)
{
    client->timeout_ms = UINT32_MAX;
    assert_int_equal(put(client, first, 10), 0);
    assert_int_equal(get(client, first, 10), 0);
    assert_int_equal(fetch(client, first, 10), 0);
    assert_int_equal(wait_for(client, first, 10, KVSHM_TIER_DISK), 0);
    assert_int_equal(count_in(client, first, 10, KVSHM_TIER_NONE), 10);
    client->timeout_ms = PATIENCE_MS;
}

TEST(optional_store_is_picked_up_whenever_it_appears)
{
    struct client *client = CLIENT(.flags = KVSHM_STORE_OPTIONAL);

    assert_calls_miss(client, 0);
    for (uint32_t i = 0; i < 3; i++) {
        pid_t server = serve(SERVER(.memory_bytes = (i + 1) * MIB));

        put_in(client, 10 * i, 10, KVSHM_TIER_MEMORY);
        assert_int_equal(get(CLIENT(), 0, 30), 10);
        kill_child(server);
        if (i == 0) /* the next time, the server replaces a store of another size */
            assert_ok(kvshm_store_remove(test_name()));
    }
}

TEST(server_ends_when_its_shared_memory_is_removed)
{
    pid_t server = serve(SERVER());
    const struct client *client = CLIENT();

    assert_int_equal(unlink(kvs_store_control_path(test_name()).text), 0);
    assert_int_equal(join(server), KVSHM_STALE);
    serve(SERVER());
    put_in(client, 0, 10, KVSHM_TIER_MEMORY);
    assert_int_equal(get(CLIENT(), 0, 10), 10);
}

TEST(stopped_server_costs_only_new_objects)
{
    pid_t server = serve(WITH_DISK(MIB));
    struct client *client = CLIENT();

    put_in(client, 0, 10, KVSHM_TIER_MEMORY);
    stop_child(server);
    assert_calls_miss(client, 100);
    assert_false(report_of(test_name())->is_serving);
    for (uint32_t i = 0; i < KVS_STORE_COMMANDS + 10; i++) /* their uses fill the ring */
        assert_int_equal(get(client, i % 10, 1), 1);
    kill(server, SIGCONT);
    put_in(client, 100, 10, KVSHM_TIER_DISK);
    assert_int_equal(report_of(test_name())->reserved_objects, 0);
}

TEST(next_server_adopts_the_objects_and_clients_of_a_killed_one)
{
    pid_t server = serve(SERVER());
    struct client *client = CLIENT();

    put_in(client, 0, 10, KVSHM_TIER_MEMORY);
    kill_child(server);
    assert_false(report_of(test_name())->is_serving);
    assert_ok(kvshm_store_check(test_name(), NULL));
    assert_calls_miss(client, 100);
    assert_int_equal(get(client, 0, 10), 10);
    serve(SERVER());
    put_in(client, 100, 10, KVSHM_TIER_MEMORY);
    assert_int_equal(get(client, 0, 110), 20);
    assert_int_equal(report_of(test_name())->reserved_objects, 0);
    assert_int_equal(report_of(test_name())->server_starts, 2);
}

/* A buffer for one object. A copy stops its process when it reaches the second half. */
enum {
    HALF = 64 * KIB
};
static char *trap;

static void on_fault(int signo, siginfo_t *info, void *context)
{
    (void)signo, (void)info, (void)context;
    raise(SIGSTOP);
    mprotect(trap + HALF, HALF, PROT_READ | PROT_WRITE);
}

static const struct client *open_trapped_client(void)
{
    abort_on_failure();
    trap = mmap(NULL, 2 * (size_t)HALF, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(trap + HALF, HALF, PROT_NONE);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    return CLIENT(.object_bytes = 2 * (size_t)HALF);
}

static void stop_in_put(const void *argument)
{
    const struct client *client = open_trapped_client();

    (void)argument;
    for (uint8_t stored = 0; !stored;)
        assert_ok(kvshm_store_put(client->store, keys_of(0, 1), (const void *[]){trap}, 1,
                                  PATIENCE_MS, &stored));
}

static void stop_in_get(const void *argument)
{
    const struct client *client = open_trapped_client();
    uint8_t found;

    (void)argument;
    assert_ok(kvshm_store_get(client->store, keys_of(0, 1), (void *[]){trap}, 1, 0, &found));
    assert_false(found);
    assert_memory_equal(trap, (char[2 * HALF]){0}, 2 * (size_t)HALF);
}

static pid_t spawn_until_stopped(void (*body)(const void *argument))
{
    pid_t pid = spawn(body, NULL);
    int status;

    assert_int_equal(waitpid(pid, &status, WUNTRACED), pid);
    assert_true(WIFSTOPPED(status));
    return pid;
}

TEST(stopped_writer_blocks_nobody_and_its_room_comes_back_at_its_death)
{
    pid_t server = serve(SERVER());
    pid_t writer = spawn_until_stopped(stop_in_put);
    struct client *client = CLIENT(.object_bytes = 2 * (size_t)HALF);

    for (uint32_t i = 1; i < 30; i += 7)
        put_in(client, i, 7, KVSHM_TIER_MEMORY);
    client->timeout_ms = 10;
    assert_int_equal(wait_for(client, 0, 1, KVSHM_TIER_MEMORY), 0);
    assert_int_equal(get(client, 0, 1), 0);
    client->timeout_ms = PATIENCE_MS;

    kill_child(server);
    serve(SERVER());
    assert_ok(kvshm_store_check(test_name(), NULL));
    assert_true(report_of(test_name())->reserved_objects > 0);
    kill_child(writer);
    put_in(client, 100, 1, KVSHM_TIER_MEMORY);
    assert_eventually(!report_of(test_name())->reserved_objects);
    put_in(client, 0, 8, KVSHM_TIER_MEMORY);
    assert_int_equal(get(client, 0, 8), 8);
}

TEST(object_evicted_during_its_copy_is_a_miss)
{
    serve(SERVER());

    const struct client *client = CLIENT(.object_bytes = 2 * (size_t)HALF);
    put_in(client, 0, 1, KVSHM_TIER_MEMORY);

    pid_t reader = spawn_until_stopped(stop_in_get);
    put_in(client, 1, 8, KVSHM_TIER_MEMORY);
    kill(reader, SIGCONT);
    assert_int_equal(join(reader), 0);
}

TEST(lease_is_refused_while_all_are_held)
{
    struct client *last = NULL;

    serve(SERVER());
    for (uint32_t i = 0; i < KVS_STORE_CLIENTS; i++)
        put_in(last = CLIENT(), i, 1, KVSHM_TIER_MEMORY);
    assert_int_equal(report_of(test_name())->n_clients, KVS_STORE_CLIENTS);
    assert_open_fails(OPTS(0, test_name(), "m", "f", 1), KVSHM_TIMED_OUT, "has 64 clients");

    struct client *waiting = CLIENT(.flags = KVSHM_STORE_OPTIONAL);
    assert_calls_miss(waiting, 0);
    close_client(last);
    assert_gets(waiting, 0, KVS_STORE_CLIENTS);
}

TEST(lease_lasts_while_anyone_has_joined_it)
{
    struct kvs_lease leader, rank;
    struct kvs_store store;
    struct kvs_name name;

    serve(SERVER());
    assert_ok(kvs_store_read_name(test_name(), &name));
    assert_ok(kvs_store_open(&store, &name, KVS_STORE_LEADER));
    assert_ok(kvs_lease_take(&leader, &store));

    const uint64_t number = leader.number;
    assert_ok(kvs_lease_join(&rank, &store, number));
    kvs_lease_leave(&leader);

    /* Once a later lease has ended, the server has looked at this one too. */
    assert_ok(kvs_lease_take(&leader, &store));
    kvs_lease_leave(&leader);
    assert_eventually(!store.clients[1].lease);
    assert_int_equal(store.clients[0].lease, number);
    kvs_lease_leave(&rank);
    assert_eventually(!store.clients[0].lease);
    assert_status(kvs_lease_join(&rank, &store, number), KVSHM_STALE);
    kvs_store_close(&store);
}

static const uint64_t mixed_bytes[] = {3000, 8000, 8000, 30000};
static _Atomic uint64_t *n_hits; /* of all children */

static void put_and_get(const void *argument)
{
    uint64_t random = *(const uint64_t *)argument;
    const struct client *client = CLIENT(.object_bytes = mixed_bytes[random % COUNT(mixed_bytes)]);

    abort_on_failure();
    for (;;) {
        put(client, next_random(&random, 150), 1 + next_random(&random, 4));
        *n_hits += get(client, next_random(&random, 150), 1 + next_random(&random, 8));
    }
}

static void await_hits(uint32_t n)
{
    uint64_t end = *n_hits + n;

    assert_eventually(*n_hits >= end);
}

static void race(struct kvshm_store_server_opts opts, uint32_t n_kills)
{
    pid_t server = serve(opts);
    pid_t children[COUNT(mixed_bytes)];
    uint64_t random = 1;

    n_hits = mmap(NULL, sizeof(*n_hits), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (uint64_t i = 0; i < COUNT(children); i++)
        children[i] = spawn(put_and_get, &(uint64_t){COUNT(children) + i});
    await_hits(n_kills ? 500 : 5000);
    for (uint64_t round = 2; round < n_kills + 2; round++) {
        uint32_t i = next_random(&random, 2 * COUNT(children));

        await_hits(next_random(&random, 50));
        kill_child(i < COUNT(children) ? children[i] : server);
        if (i < COUNT(children)) {
            children[i] = spawn(put_and_get, &(uint64_t){round * COUNT(children) + i});
            continue;
        }
        server = serve(opts);
        assert_ok(kvshm_store_check(test_name(), NULL));
    }
    for (size_t i = 0; i < COUNT(children); i++)
        kill_child(children[i]);
    munmap((void *)n_hits, sizeof(*n_hits));

    assert_eventually(!report_of(test_name())->reserved_objects &&
                      !report_of(test_name())->queued_objects);
    assert_ok(kvshm_store_check(test_name(), NULL));
    assert_true(report_of(test_name())->memory.evictions > 0);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 0);
    put_in(CLIENT(), 1000, 100, opts.disk_dir ? KVSHM_TIER_DISK : KVSHM_TIER_MEMORY);
}

TEST(readers_that_race_with_eviction_never_get_wrong_bytes)
{
    race(SERVER(), 0);
}

TEST(random_kills_leave_nothing_reserved_and_nothing_damaged)
{
    race(WITH_DISK(2 * MIB), 40);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_CASE(what_one_client_puts_another_gets),
        STORE_CASE(opening_waits_for_a_server_that_is_starting_but_not_for_one_that_has_ended),
        STORE_CASE(object_that_is_there_is_not_replaced),
        STORE_CASE(other_model_format_or_size_hits_nothing),
        STORE_CASE(prefix_is_evicted_from_its_end_in_memory),
        STORE_CASE(prefix_is_evicted_from_its_end_on_disk),
        STORE_CASE(prefix_larger_than_the_memory_is_read_and_then_evicted_from_its_end),
        STORE_CASE(fetch_without_a_timeout_reads_ahead),
        STORE_CASE(bad_options_are_refused_by_name),
        STORE_CASE(bad_arguments_are_refused),
        STORE_CASE(shared_memory_is_for_its_user_alone),
        STORE_CASE(lookup_makes_no_system_call),
        STORE_CASE(optional_store_is_picked_up_whenever_it_appears),
        STORE_CASE(server_ends_when_its_shared_memory_is_removed),
        STORE_CASE(stopped_server_costs_only_new_objects),
        STORE_CASE(next_server_adopts_the_objects_and_clients_of_a_killed_one),
        STORE_CASE(stopped_writer_blocks_nobody_and_its_room_comes_back_at_its_death),
        STORE_CASE(object_evicted_during_its_copy_is_a_miss),
        STORE_CASE(lease_is_refused_while_all_are_held),
        STORE_CASE(lease_lasts_while_anyone_has_joined_it),
        STORE_CASE(readers_that_race_with_eviction_never_get_wrong_bytes),
        STORE_CASE(random_kills_leave_nothing_reserved_and_nothing_damaged),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

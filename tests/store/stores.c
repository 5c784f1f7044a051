/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/store/stores.h"

#include <signal.h>
#include <sys/wait.h>

enum {
    MAX_CLIENTS = 80,
    UNTOUCHED = 0xee
};

static char folder[64];
static struct client clients[MAX_CLIENTS];
static const struct kvshm_store_report *last_report;

char *format_text(char *text, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(text, 1024, format, args);
    va_end(args);
    return text;
}

const char *other_name(void)
{
    static char name[80];

    snprintf(name, sizeof(name), "%s-other", test_name());
    return name;
}

const char *test_folder(void)
{
    return folder;
}

int set_up_stores(void **state)
{
    (void)state;
    snprintf(folder, sizeof(folder), "/tmp/kvshm-store-XXXXXX");
    return mkdtemp(folder) ? 0 : -1;
}

int tear_down_stores(void **state)
{
    for (size_t i = 0; i < MAX_CLIENTS; i++)
        close_client(&clients[i]);
    close_all(state);
    kvshm_store_remove(test_name());
    kvshm_store_remove(other_name());
    kvshm_store_report_free(last_report);
    last_report = NULL;
    return system(TEXT("rm -r %s", folder));
}

void abort_on_failure(void)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1);
}

/* ---- Servers ---- */

struct kvshm_store_server_opts with_defaults(struct kvshm_store_server_opts opts)
{
    opts.size = sizeof(opts);
    opts.name = opts.name ? opts.name : test_name();
    opts.memory_bytes = opts.memory_bytes ? opts.memory_bytes : MIB;
    return opts;
}

static volatile sig_atomic_t must_end;
static int ready_pipe[2];

static void on_term(int signo)
{
    (void)signo;
    must_end = true;
}

static void run_server(const void *opts)
{
    struct kvshm_store_server *server;
    enum kvshm_status status = KVSHM_OK;

    abort_on_failure();
    signal(SIGTERM, on_term);
    assert_ok(kvshm_store_server_create(opts, &server));
    REQUIRE(write(ready_pipe[1], "", 1) == 1);
    while (!must_end && !status)
        status = kvshm_store_server_run(server, 10);
    kvshm_store_server_close(server);
    _exit((int)status);
}

pid_t serve(struct kvshm_store_server_opts opts)
{
    char byte;

    assert_int_equal(pipe(ready_pipe), 0);

    pid_t pid = spawn(run_server, &opts);
    close(ready_pipe[1]);
    assert_int_equal(read(ready_pipe[0], &byte, 1), 1);
    close(ready_pipe[0]);
    return pid;
}

void end_server(pid_t pid)
{
    kill(pid, SIGTERM);
    assert_int_equal(join(pid), 0);
}

void kill_child(pid_t pid)
{
    kill(pid, SIGKILL);
    assert_int_equal(join(pid), 128 + SIGKILL);
}

void stop_child(pid_t pid)
{
    kill(pid, SIGSTOP);
    assert_int_equal(waitpid(pid, NULL, WUNTRACED), pid);
}

enum kvshm_status refusal(struct kvshm_store_server_opts opts)
{
    struct kvshm_store_server *server;
    enum kvshm_status status = kvshm_store_server_create(&opts, &server);

    kvshm_store_server_close(server);
    return status;
}

const struct kvshm_store_report *report_of(const char *name)
{
    kvshm_store_report_free(last_report);
    assert_ok(kvshm_store_inspect(name, &last_report));
    return last_report;
}

/* ---- Clients ---- */

struct client *open_client(struct kvshm_store_opts opts)
{
    struct client *client = clients;

    while (client->store)
        assert_true(++client < clients + MAX_CLIENTS);
    opts.size = sizeof(opts);
    opts.name = opts.name ? opts.name : test_name();
    opts.model_id = opts.model_id ? opts.model_id : "model";
    opts.kv_format = opts.kv_format ? opts.kv_format : "format";
    opts.object_bytes = opts.object_bytes ? opts.object_bytes : 8000;
    *client = (struct client){.bytes = opts.object_bytes, .timeout_ms = PATIENCE_MS};
    assert_ok(kvshm_store_open(&opts, opts.flags & KVSHM_STORE_OPTIONAL ? 0 : PATIENCE_MS,
                               &client->store));
    return client;
}

void close_client(struct client *client)
{
    kvshm_store_close(client->store);
    client->store = NULL;
}

/* The keys differ only in their last bytes, as a careless caller's might. */
const uint8_t *keys_of(uint32_t first, uint32_t n)
{
    static uint8_t keys[MAX_KEYS][KVSHM_KEY_BYTES];

    assert_true(n <= MAX_KEYS);
    for (uint32_t i = 0; i < n; i++)
        for (uint32_t at = 0; at < 4; at++)
            keys[i][KVSHM_KEY_BYTES - 1 - at] = (uint8_t)((first + i) >> 8 * at);
    return keys[0];
}

static void fill(uint8_t *object, size_t bytes, uint32_t number)
{
    uint32_t noise = number * 2654435761U + (uint32_t)bytes;

    for (size_t at = 0; at < bytes; at++) {
        noise = noise * 1664525 + 1013904223;
        object[at] = (uint8_t)(noise >> 24);
    }
}

static uint32_t count(const uint8_t *results, uint32_t n, unsigned value)
{
    uint32_t n_equal = 0;

    for (uint32_t i = 0; i < n; i++)
        n_equal += results[i] == value;
    return n_equal;
}

uint32_t put(const struct client *client, uint32_t first, uint32_t n)
{
    const uint8_t *keys = keys_of(first, n);
    uint8_t *all = malloc(n * client->bytes);
    const void *objects[MAX_KEYS];
    uint8_t stored[MAX_KEYS];

    for (uint32_t i = 0; i < n; i++) {
        fill(all + i * client->bytes, client->bytes, first + i);
        objects[i] = all + i * client->bytes;
    }
    assert_ok(kvshm_store_put(client->store, keys, objects, n, client->timeout_ms, stored));
    free(all);
    return count(stored, n, 1);
}

uint32_t get(const struct client *client, uint32_t first, uint32_t n)
{
    const uint8_t *keys = keys_of(first, n);
    uint8_t *all = malloc((n + 1) * client->bytes);
    uint8_t *expected = all + n * client->bytes;
    void *objects[MAX_KEYS];
    uint8_t found[MAX_KEYS];

    for (uint32_t i = 0; i < n; i++)
        objects[i] = memset(all + i * client->bytes, UNTOUCHED, client->bytes);
    assert_ok(kvshm_store_get(client->store, keys, objects, n, client->timeout_ms, found));
    for (uint32_t i = 0; i < n; i++) {
        const uint8_t *object = all + i * client->bytes;

        if (found[i])
            fill(expected, client->bytes, first + i);
        else
            memset(expected, *object ? UNTOUCHED : 0, client->bytes);
        if (memcmp(object, expected, client->bytes) != 0)
            fail_msg("object %u has wrong bytes, and found is %u", first + i, found[i]);
    }
    free(all);
    return count(found, n, 1);
}

uint32_t fetch(const struct client *client, uint32_t first, uint32_t n)
{
    uint8_t found[MAX_KEYS];

    assert_ok(kvshm_store_fetch(client->store, keys_of(first, n), n, client->timeout_ms, found));
    return count(found, n, 1);
}

uint32_t wait_for(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier)
{
    uint8_t stored[MAX_KEYS];

    assert_ok(
        kvshm_store_wait(client->store, keys_of(first, n), n, tier, client->timeout_ms, stored));
    return count(stored, n, 1);
}

uint32_t count_in(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier)
{
    uint8_t tiers[MAX_KEYS];

    assert_ok(kvshm_store_lookup(client->store, keys_of(first, n), n, tiers));
    return count(tiers, n, tier);
}

void put_in(const struct client *client, uint32_t first, uint32_t n, enum kvshm_tier tier)
{
    assert_eventually(put(client, first, n) == n && wait_for(client, first, n, tier) == n);
}

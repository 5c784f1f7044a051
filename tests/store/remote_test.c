/* SPDX-License-Identifier: Apache-2.0 */
/* The remote tier's client against real servers, and against one that answers from a script. */
#include <arpa/inet.h>
#include <hiredis.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>

#include "src/store/remote/format.h"
#include "src/store/remote/map.h"
#include "tests/support/clock.h"

#define N_ITEMS   48
#define MAX_BYTES (3 << 20)
#define SECRET    "s3cret w0rd"

#define SERVERS TESTS_DIR "/servers.sh"

static char folder[64];
static char url[512];
static struct kvs_url servers; /* of `url` */
static struct kvs_remote *remote;
static struct kvs_remote_link *the_link;
static uint8_t keys[N_ITEMS][KVSHM_KEY_BYTES];
static struct kvs_remote_item items[N_ITEMS];

#define TEXT(...) format_text((char[1024]){0}, __VA_ARGS__)

__attribute__((format(printf, 2, 3))) static char *format_text(char *text, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(text, 1024, format, args);
    va_end(args);
    return text;
}

static void disconnect(void)
{
    kvs_remote_link_close(the_link);
    kvs_remote_close(remote);
    the_link = NULL;
    remote = NULL;
}

static void connect_to(const char *text)
{
    disconnect();
    assert_ok(kvs_remote_open(text, &remote));
    assert_non_null(the_link = kvs_remote_link_open(remote));
}

static uint8_t byte_of(uint32_t item, uint32_t at)
{
    return (uint8_t)(item * 31 + at * 7 + (at >> 8));
}

static int set_up(void **state)
{
    static const char *const variables[] = {"PASSWORD", "PASSWORD_FILE", "CA_FILE", "CERT_FILE",
                                            "KEY_FILE"};

    for (size_t i = 0; i < COUNT(variables); i++)
        unsetenv(TEXT("KVSHM_REMOTE_%s", variables[i]));
    snprintf(folder, sizeof(folder), "/tmp/kvshm-remote-XXXXXX");
    assert_non_null(mkdtemp(folder));
    for (uint32_t i = 0; i < N_ITEMS; i++) {
        uint32_t bytes = i == N_ITEMS - 1 ? MAX_BYTES : 1 + i * 997;

        for (uint32_t at = 0; at < KVSHM_KEY_BYTES; at++)
            keys[i][at] = byte_of(i, at);
        items[i] = (struct kvs_remote_item){.key = keys[i], .data = malloc(bytes), .bytes = bytes};
    }
    return set_up_clock(state);
}

static int tear_down(void **state)
{
    disconnect();
    for (uint32_t i = 0; i < N_ITEMS; i++)
        free(items[i].data);
    return system(TEXT("'%s' stop %s && rm -r %s", SERVERS, folder, folder)) |
           tear_down_clock(state);
}

#define REMOTE_CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

/* Run servers.sh, set `url` and `servers`, and return the first port. */
static int start(const char *kind, const char *arguments)
{
    FILE *output = popen(TEXT("'%s' %s %s %s", SERVERS, kind, folder, arguments), "r");
    int n_read = fscanf(output, "%511s", url), status = pclose(output);

    if (WEXITSTATUS(status) == 77)
        skip();
    assert_int_equal(status, 0);
    assert_int_equal(n_read, 1);
    assert_ok(kvs_url_parse(url, &servers));
    return servers.hosts[0].port;
}

static void restart(int port)
{
    assert_int_equal(system(TEXT("'%s' restart %s %d", SERVERS, folder, port)), 0);
}

static void send_signal(int port, const char *name)
{
    assert_int_equal(system(TEXT("kill -%s $(cat %s/%d.pid)", name, folder, port)), 0);
}

static bool listens(int port)
{
    redisContext *connection = redisConnect("127.0.0.1", port);
    bool connected = !connection->err;

    redisFree(connection);
    return connected;
}

static void kill_server(int port)
{
    send_signal(port, "KILL");
    assert_eventually(!listens(port));
}

/* Run a command on a connection of its own. The reply is valid until the next one. */
static const redisReply *admin(int port, const char *format, ...)
{
    static redisReply *reply;
    redisContext *connection = redisConnect("127.0.0.1", port);
    redisReply *previous = reply;
    va_list args;

    va_start(args, format);
    reply = redisvCommand(connection, format, args);
    va_end(args);
    freeReplyObject(previous);
    redisFree(connection);
    if (!reply || reply->type == REDIS_REPLY_ERROR)
        fail_msg("%s: %s", format, reply ? reply->str : "no reply");
    return reply;
}

#define NAME(item) TEXT("%s", kvs_format_name(keys[item]).text)

static void put(void)
{
    for (uint32_t i = 0; i < N_ITEMS; i++)
        for (uint32_t at = 0; at < items[i].bytes; at++)
            ((uint8_t *)items[i].data)[at] = byte_of(i, at);
    kvs_remote_put(the_link, items, N_ITEMS);
}

/* Also checks that each hit has the right bytes, and that nothing else was written to. */
static void get(void)
{
    for (uint32_t i = 0; i < N_ITEMS; i++)
        memset(items[i].data, 0xee, items[i].bytes);
    kvs_remote_get(the_link, items, N_ITEMS);
    for (uint32_t i = 0; i < N_ITEMS; i++)
        for (uint32_t at = 0; at < items[i].bytes; at++)
            if (((uint8_t *)items[i].data)[at] !=
                (items[i].outcome == KVS_REMOTE_DONE ? byte_of(i, at) : 0xee))
                fail_msg("item %u is wrong at byte %u", i, at);
}

static void look(void)
{
    kvs_remote_probe(the_link, items, N_ITEMS);
}

static uint32_t count(enum kvs_remote_outcome outcome)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < N_ITEMS; i++)
        n += items[i].outcome == outcome;
    return n;
}

#define assert_all(call, outcome)                                                                  \
    do {                                                                                           \
        call();                                                                                    \
        if (count(KVS_REMOTE_##outcome) != N_ITEMS)                                                \
            fail_msg("%u are " #outcome ": %s", count(KVS_REMOTE_##outcome), kvshm_last_error());  \
    } while (0)

static void assert_works(void)
{
    assert_all(put, DONE);
    assert_all(get, DONE);
}

struct background {
    atomic_bool done;
    struct kvs_error_text error;
};

static void *look_in_background(void *argument)
{
    struct background *background = argument;

    look();
    kvs_save_error(&background->error);
    background->done = true;
    return NULL;
}

/* Probe while the clock moves on. Unless `trickle` is -1, that socket gets a byte at each tick. */
static void look_as_time_passes(int trickle)
{
    struct background background = {0};
    pthread_t thread;

    assert_int_equal(pthread_create(&thread, NULL, look_in_background, &background), 0);
    for (int peer = trickle < 0 ? -1 : accept(trickle, NULL, NULL);; usleep(10000)) {
        if (background.done) {
            close(peer);
            break;
        }
        send(peer, "+", 1, MSG_NOSIGNAL);
        advance_clock((trickle < 0 ? 10 : 100) * KVS_MS);
    }
    pthread_join(thread, NULL);
    kvs_set_error("%s", background.error.text);
}

static const char *write_file(const char *text, size_t bytes)
{
    static char path[128];
    FILE *file;

    snprintf(path, sizeof(path), "%s/file", folder);
    assert_non_null(file = fopen(path, "w"));
    fwrite(text, 1, bytes, file);
    fclose(file);
    return path;
}

static void assert_refused(const char *text, const char *why)
{
    assert_status(kvs_remote_open(text, &remote), KVSHM_INVALID);
    assert_error_has(why);
    assert_null(strstr(kvshm_last_error(), "s3cret"));
}

TEST(url_has_user_hosts_and_database)
{
    struct kvs_url parsed;

    assert_ok(kvs_url_parse("valkeys://a%40b@cache-1,[::1]:7000,10.0.0.2:1/3", &parsed));
    assert_true(parsed.tls);
    assert_string_equal(parsed.user, "a@b");
    assert_int_equal(parsed.n_hosts, 3);
    assert_string_equal(parsed.hosts[0].host, "cache-1");
    assert_int_equal(parsed.hosts[0].port, 6379);
    assert_string_equal(parsed.hosts[1].host, "::1");
    assert_int_equal(parsed.hosts[1].port, 7000);
    assert_int_equal(parsed.database, 3);
    assert_ok(kvs_url_parse("valkey://[::1]/", &parsed));
    assert_false(parsed.tls);
}

TEST(bad_url_is_refused_without_being_quoted)
{
    assert_refused("http://u:s3cret@h", "must start with");
    assert_refused("redis://:s3cret@h", "KVSHM_REMOTE_PASSWORD");
    assert_refused("redis://u:s3cret/@,@h", "KVSHM_REMOTE_PASSWORD");
    assert_refused("redis://h?password=s3cret", "KVSHM_REMOTE_PASSWORD");
    assert_refused("redis://u:s3cret", "port");
    assert_refused("redis://h:0", "port");
    assert_refused("redis://h:65536", "port");
    assert_refused("redis://", "host");
    assert_refused("redis://h,", "host");
    assert_refused("redis://::1", "brackets");
    assert_refused("redis://[::1", "without its ]");
    assert_refused("redis://u%4@h", "escape");
    assert_refused("redis://h/s3cret", "database");
}

TEST(password_file_reads_the_same_from_any_editor)
{
    static const char *const texts[] = {SECRET, SECRET "\n", SECRET "\r\n",
                                        "\xef\xbb\xbf" SECRET "\r\n"};

    for (size_t i = 0; i < COUNT(texts); i++) {
        setenv("KVSHM_REMOTE_PASSWORD_FILE", write_file(texts[i], strlen(texts[i])), 1);
        connect_to("redis://127.0.0.1");
        assert_string_equal(remote->password, SECRET);
    }
    write_file("\n", 1);
    assert_refused("redis://127.0.0.1", "is empty");
    write_file("\xff\xfes\0", 4);
    assert_refused("redis://127.0.0.1", "not one line of UTF-8");
    setenv("KVSHM_REMOTE_PASSWORD_FILE", SECRET, 1);
    assert_status(kvs_remote_open("redis://127.0.0.1", &remote), KVSHM_SYSTEM);
    assert_error_has("KVSHM_REMOTE_PASSWORD_FILE names: No such file");
    setenv("KVSHM_REMOTE_PASSWORD", SECRET, 1);
    assert_refused("redis://127.0.0.1", "not both");
}

TEST(what_was_put_is_found_in_its_database)
{
    start("single", "");
    connect_to(TEXT("%s/2", url));
    assert_all(look, ABSENT);
    assert_all(get, ABSENT);
    assert_works();
    assert_all(look, DONE);
    connect_to(url);
    assert_all(look, ABSENT);
    connect_to(TEXT("%s/99", url));
    assert_all(put, FAILED);
    assert_error_has("it refused the database");
}

/* remote-format-1.value is never made again. */
TEST(format_1_is_read_and_written)
{
    static const char name[] =
        "kvshm:1:00070e151c232a31383f464d545b626970777e858c939aa1a8afb6bdc4cbd2d9";
    static const char object[] = "the bytes of a page of KV";
    char value[128], data[sizeof(object)] = "";
    struct kvs_remote_item item = {.key = keys[0], .data = data, .bytes = sizeof(object) - 1};
    int port = start("single", "");
    FILE *file = fopen(TESTS_DIR "/remote-format-1.value", "r");
    size_t bytes = fread(value, 1, sizeof(value), file);

    fclose(file);
    connect_to(url);
    admin(port, "SET %s %b", name, value, bytes);
    kvs_remote_get(the_link, &item, 1);
    assert_int_equal(item.outcome, KVS_REMOTE_DONE);
    assert_string_equal(data, object);

    admin(port, "FLUSHALL");
    kvs_remote_put(the_link, &item, 1);
    assert_int_equal(admin(port, "STRLEN %s", name)->integer, bytes);
    assert_memory_equal(admin(port, "GET %s", name)->str, value, bytes);
}

TEST(damaged_values_are_corrupt_and_get_deleted)
{
    int port = start("single", "");
    uint32_t n = 0;

    connect_to(url);
    assert_all(put, DONE);
    /* A flipped bit in the magic, the version, the size, the checksum and the object. */
    for (const int *bit = (const int[]){3, 70, 100, 150, 300, 0}; *bit; bit++, n++)
        admin(port, "BITFIELD %s INCRBY u1 %d 1", NAME(n), *bit);
    admin(port, "SET %s %b", NAME(n), admin(port, "GET %s", NAME(n))->str, (size_t)1000);
    n++;
    admin(port, "SET %s %s", NAME(n++), "");
    admin(port, "APPEND %s x", NAME(n++));
    admin(port, "SETRANGE %s 20000000 x", NAME(n++));
    admin(port, "DEL %s", NAME(n));
    admin(port, "LPUSH %s x", NAME(n++));

    get();
    for (uint32_t i = 0; i < N_ITEMS; i++)
        assert_int_equal(items[i].outcome, i < n ? KVS_REMOTE_CORRUPT : KVS_REMOTE_DONE);
    look();
    assert_int_equal(count(KVS_REMOTE_ABSENT), n);
    assert_works();
}

TEST(whole_value_under_another_key_is_corrupt)
{
    int port = start("single", "");

    connect_to(url);
    items[2].bytes = items[1].bytes;
    assert_all(put, DONE);
    admin(port, "COPY %s %s REPLACE", NAME(1), NAME(2));
    get();
    assert_int_equal(items[2].outcome, KVS_REMOTE_CORRUPT);
    assert_int_equal(count(KVS_REMOTE_DONE), N_ITEMS - 1);
}

TEST(full_server_refuses_puts_and_serves_gets)
{
    int port = start("single", "'maxmemory-policy noeviction'");

    connect_to(url);
    assert_all(put, DONE);
    admin(port, "CONFIG SET maxmemory 1mb");
    assert_all(put, REFUSED);
    assert_error_has("OOM");
    assert_all(get, DONE);
}

TEST(login_needs_the_right_password_and_user)
{
    int port = start("single", "'requirepass \"" SECRET "\"' "
                               "'user kv on >other ~kvshm:* +get +set +exists +del'");

    connect_to(url);
    assert_all(look, FAILED);
    assert_error_has("set KVSHM_REMOTE_PASSWORD");
    setenv("KVSHM_REMOTE_PASSWORD", SECRET, 1);
    connect_to(url);
    assert_works();
    connect_to(TEXT("redis://kv@127.0.0.1:%d", port));
    assert_all(look, FAILED);
    assert_error_has("it refused the login: WRONGPASS");
    setenv("KVSHM_REMOTE_PASSWORD", "other", 1);
    connect_to(TEXT("redis://kv@127.0.0.1:%d", port));
    assert_works();
}

TEST(refused_login_writes_nothing_and_hides_the_password)
{
    int port = start("single", "'rename-command AUTH \"\"'");

    setenv("KVSHM_REMOTE_PASSWORD", SECRET, 1);
    connect_to(url);
    assert_all(put, FAILED);
    assert_error_has("it refused the login");
    assert_null(strstr(kvshm_last_error(), "s3cret"));
    assert_int_equal(admin(port, "DBSIZE")->integer, 0);
}

TEST(stopped_server_costs_one_timeout_and_then_rests)
{
    int port = start("single", "");

    connect_to(url);
    assert_works();
    send_signal(port, "STOP");
    look_as_time_passes(-1);
    assert_int_equal(count(KVS_REMOTE_FAILED), N_ITEMS);
    assert_error_has("no answer for 1 s");
    assert_all(get, FAILED); /* the clock stands, so this cannot have waited for a timeout */
    send_signal(port, "CONT");
    advance_clock(KVS_S);
    assert_all(get, DONE);
}

TEST(server_that_was_gone_is_used_again)
{
    int port = start("single", "");

    connect_to(url);
    assert_works();
    kill_server(port);
    assert_all(put, FAILED);
    assert_error_has(TEXT("remote 127.0.0.1:%d: ", port));
    assert_error_has("Connection refused");
    restart(port);
    advance_clock(KVS_S);
    assert_works();
    restart(port); /* between two calls, which fails neither */
    assert_all(get, ABSENT);
}

TEST(puts_follow_the_primary_among_the_listed_hosts)
{
    int first = start("single", ""), second = start("single", "");

    connect_to(TEXT("redis://127.0.0.1:%d,127.0.0.1:%d", first, second));
    assert_works();
    assert_int_equal(admin(second, "DBSIZE")->integer, 0);
    admin(first, "REPLICAOF 127.0.0.1 %d", second);
    assert_works();
    assert_int_equal(admin(second, "DBSIZE")->integer, N_ITEMS);

    assert_eventually(strstr(admin(first, "INFO replication")->str, "link_status:up") &&
                      admin(first, "DBSIZE")->integer == N_ITEMS);
    kill_server(second);
    assert_all(get, DONE);
    assert_all(put, REFUSED);
    assert_error_has("READONLY");
    admin(first, "REPLICAOF NO ONE");
    assert_works();
}

static int owner_of(uint32_t item)
{
    const redisReply *ranges = admin(servers.hosts[0].port, "CLUSTER SLOTS");
    long long slot = kvs_map_slot(keys[item]);

    for (size_t i = 0; i < ranges->elements; i++) {
        redisReply **range = ranges->element[i]->element;

        if (range[0]->integer <= slot && slot <= range[1]->integer)
            return (int)range[2]->element[1]->integer;
    }
    return 0;
}

#define ID(port) TEXT("%s", admin(port, "CLUSTER MYID")->str)

static bool has_redirected(int port, const char *kind)
{
    return strstr(admin(port, "INFO errorstats")->str, TEXT("errorstat_%s:", kind));
}

static void move_slot_of_first_item(int from, int to)
{
    int slot = (int)kvs_map_slot(keys[0]);

    admin(to, "CLUSTER SETSLOT %d IMPORTING %s", slot, ID(from));
    admin(from, "CLUSTER SETSLOT %d MIGRATING %s", slot, ID(to));
    admin(from, "MIGRATE 127.0.0.1 %d %s 0 60000", to, NAME(0));
    assert_all(get, DONE);
    assert_works();
    assert_true(has_redirected(from, "ASK"));

    admin(to, "CLUSTER SETSLOT %d NODE %s", slot, ID(to));
    admin(from, "CLUSTER SETSLOT %d NODE %s", slot, ID(to));
    assert_all(get, DONE);
    assert_true(has_redirected(from, "MOVED"));
}

TEST(cluster_is_found_from_one_node_and_followed_through_resharding)
{
    int port = start("cluster", ""), from = owner_of(0);

    connect_to(TEXT("redis://127.0.0.1:%d", port));
    assert_works();
    for (int i = 0; i < 3; i++) {
        assert_true(admin(servers.hosts[i].port, "DBSIZE")->integer > 0);
        assert_false(has_redirected(servers.hosts[i].port, "MOVED"));
    }
    move_slot_of_first_item(from, from == port ? servers.hosts[1].port : port);

    /* A user who may not run CLUSTER SLOTS gets there by redirects. */
    for (int i = 0; i < 3; i++)
        admin(servers.hosts[i].port, "ACL SETUSER kv on nopass ~* +get +set");
    connect_to(TEXT("redis://kv@127.0.0.1:%d", port));
    assert_works();
}

static int replica_of(int port)
{
    const char *at = strstr(admin(port, "INFO replication")->str, ",port=");

    return at ? (int)strtol(at + strlen(",port="), NULL, 10) : 0;
}

static bool all_are_found_later(void)
{
    advance_clock(KVS_S);
    get();
    return count(KVS_REMOTE_DONE) == N_ITEMS;
}

TEST(dead_node_fails_only_its_keys_until_its_replica_takes_over)
{
    int port = start("cluster", "1 'cluster-replica-no-failover yes'"), replica = replica_of(port);
    bool on_it[N_ITEMS];

    connect_to(TEXT("redis://127.0.0.1:%d", port));
    assert_works();
    for (uint32_t i = 0; i < N_ITEMS; i++)
        on_it[i] = owner_of(i) == port;
    assert_eventually(admin(replica, "DBSIZE")->integer == admin(port, "DBSIZE")->integer);

    send_signal(port, "STOP");
    look_as_time_passes(-1);
    for (uint32_t i = 0; i < N_ITEMS; i++)
        assert_int_equal(items[i].outcome, on_it[i] ? KVS_REMOTE_FAILED : KVS_REMOTE_DONE);
    get();
    for (uint32_t i = 0; i < N_ITEMS; i++)
        assert_int_equal(items[i].outcome, on_it[i] ? KVS_REMOTE_FAILED : KVS_REMOTE_DONE);

    kill_server(port);
    admin(replica, "CLUSTER FAILOVER TAKEOVER");
    assert_eventually(all_are_found_later());
    assert_works();
}

#ifdef HAVE_HIREDIS_SSL
static void assert_tls_fails(const char *text, const char *why)
{
    connect_to(text);
    assert_all(look, FAILED);
    assert_error_has(why);
}

TEST(tls_checks_certificate_and_host_name)
{
    int port = start("tls", "");

    assert_tls_fails(url, "cannot connect with TLS");
    setenv("KVSHM_REMOTE_CA_FILE", TEXT("%s/none.pem", folder), 1);
    assert_refused(url, "none.pem: No such file");
    setenv("KVSHM_REMOTE_CA_FILE", TEXT("%s/ca.pem", folder), 1);
    assert_tls_fails(url, "remote localhost"); /* the server wants our certificate */
    setenv("KVSHM_REMOTE_CERT_FILE", TEXT("%s/client.pem", folder), 1);
    assert_refused(url, "set both");
    setenv("KVSHM_REMOTE_KEY_FILE", TEXT("%s/server.key", folder), 1);
    assert_refused(url, "KVSHM_REMOTE_KEY_FILE");
    setenv("KVSHM_REMOTE_KEY_FILE", TEXT("%s/client.key", folder), 1);
    connect_to(url);
    assert_works();
    restart(port);
    assert_works();
    assert_tls_fails(TEXT("valkeys://127.0.0.1:%d", port), "IP address mismatch");

    /* This certificate is from the same authority, but for the name "client". */
    start("tls", "'tls-cert-file client.pem' 'tls-key-file client.key'");
    assert_tls_fails(url, "ostname mismatch");
}
#else
TEST(tls_checks_certificate_and_host_name)
{
    assert_refused("rediss://localhost", "built without TLS");
    skip();
}
#endif

/* A listening socket, to which the link leads. */
static int connect_to_socket(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    assert_int_equal(bind(listener, (struct sockaddr *)&address, size), 0);
    assert_int_equal(listen(listener, 8), 0);
    assert_int_equal(getsockname(listener, (struct sockaddr *)&address, &size), 0);
    servers.hosts[0].port = ntohs(address.sin_port);
    connect_to(TEXT("redis://127.0.0.1:%d", servers.hosts[0].port));
    return listener;
}

TEST(server_that_trickles_is_given_up)
{
    int listener = connect_to_socket();

    look_as_time_passes(listener);
    close(listener);
    assert_int_equal(count(KVS_REMOTE_FAILED), N_ITEMS);
    assert_error_has("too slowly");
}

struct script {
    int listener;
    const char *start, *repeated;
};

/* Send the start, and then the rest over and over until the client hangs up. */
static void *play(void *argument)
{
    const struct script *script = argument;
    int peer = accept(script->listener, NULL, NULL);
    size_t length = strlen(script->repeated), bytes = 0;
    char block[16384];

    for (; bytes + length <= sizeof(block); bytes += length)
        memcpy(block + bytes, script->repeated, length);
    send(peer, script->start, strlen(script->start), MSG_NOSIGNAL);
    while (send(peer, block, bytes, MSG_NOSIGNAL) > 0)
        continue;
    close(peer);
    return NULL;
}

static void assert_script_fails(const char *first, const char *repeated, const char *why)
{
    struct script script = {connect_to_socket(), first, repeated};
    pthread_t thread;

    assert_int_equal(pthread_create(&thread, NULL, play, &script), 0);
    look();
    disconnect();
    pthread_join(thread, NULL);
    close(script.listener);
    assert_int_equal(count(KVS_REMOTE_FAILED), N_ITEMS);
    assert_error_has(why);
}

TEST(endless_and_senseless_replies_fail_the_call)
{
    assert_script_fails("HTTP/1.1 400 Bad Request\r\n", " ", "is it a Valkey or Redis server?");
    assert_script_fails("*2000000000\r\n", ":1\r\n", "malformed");
    assert_script_fails("", "*1\r\n", "malformed");
    assert_script_fails("$2000000000\r\n", "x", "too long");
    assert_script_fails("-ERR single\r\n+", "x", "too long");
    assert_script_fails("-ERR single\r\n", "+OK\r\n", "makes no sense");
    assert_script_fails("*1\r\n*3\r\n:0\r\n:16384\r\n*0\r\n", " ", "makes no sense");
    assert_script_fails("-ERR single\r\n", "-MOVED 1 nowhere\r\n", "makes no sense");
    assert_script_fails("", "*0\r\n", "no node of the remote cluster serves");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        REMOTE_CASE(url_has_user_hosts_and_database),
        REMOTE_CASE(bad_url_is_refused_without_being_quoted),
        REMOTE_CASE(password_file_reads_the_same_from_any_editor),
        REMOTE_CASE(what_was_put_is_found_in_its_database),
        REMOTE_CASE(format_1_is_read_and_written),
        REMOTE_CASE(damaged_values_are_corrupt_and_get_deleted),
        REMOTE_CASE(whole_value_under_another_key_is_corrupt),
        REMOTE_CASE(full_server_refuses_puts_and_serves_gets),
        REMOTE_CASE(login_needs_the_right_password_and_user),
        REMOTE_CASE(refused_login_writes_nothing_and_hides_the_password),
        REMOTE_CASE(stopped_server_costs_one_timeout_and_then_rests),
        REMOTE_CASE(server_that_was_gone_is_used_again),
        REMOTE_CASE(puts_follow_the_primary_among_the_listed_hosts),
        REMOTE_CASE(cluster_is_found_from_one_node_and_followed_through_resharding),
        REMOTE_CASE(dead_node_fails_only_its_keys_until_its_replica_takes_over),
        REMOTE_CASE(tls_checks_certificate_and_host_name),
        REMOTE_CASE(server_that_trickles_is_given_up),
        REMOTE_CASE(endless_and_senseless_replies_fail_the_call),
    };
    sigset_t pipe_signal;

    /* As in the store server's threads. */
    sigemptyset(&pipe_signal);
    sigaddset(&pipe_signal, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_signal, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

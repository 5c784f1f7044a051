/* SPDX-License-Identifier: Apache-2.0 */
/* Two stores that share a real remote, while that is slow, gone, damaged or failing over. */
#include <sys/wait.h>

#include "tests/store/stores.h"

#define N 24U

#define SERVERS "'" TESTS_DIR "/servers.sh'"

static char url[512];
static long port; /* the first in it */
static struct client *writer, *reader;

static int tear_down(void **state)
{
    int status = system(TEXT(SERVERS " stop %s", test_folder()));

    return tear_down_stores(state) | status;
}

#define REMOTE_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down)

/* The first line of a command's output, valid until the next call. */
static const char *output_of(const char *command)
{
    static char line[sizeof(url)];
    FILE *output = popen(command, "r");

    if (!fgets(line, sizeof(line), output))
        *line = '\0';
    line[strcspn(line, "\r\n")] = '\0';

    int status = pclose(output);
    if (WEXITSTATUS(status) == 77)
        skip();
    assert_int_equal(status, 0);
    return line;
}

static const char *admin(long on_port, const char *command)
{
    return output_of(TEXT(SERVERS " cli %ld %s", on_port, command));
}

static void signal_remote(const char *name)
{
    output_of(TEXT("kill -%s $(cat %s/%ld.pid)", name, test_folder(), port));
}

/* The writer's store has no disk, and the reader's has one. */
static void start(const char *kind, const char *arguments)
{
    snprintf(url, sizeof(url), "%s",
             output_of(TEXT(SERVERS " %s %s %s", kind, test_folder(), arguments)));
    port = strtol(url + strlen("redis://127.0.0.1:"), NULL, 10);
    serve(SERVER(.remote_url = url));
    serve(SERVER(.name = other_name(), .remote_url = url, .disk_dir = test_folder(),
                 .disk_bytes = MIB));
    writer = CLIENT();
    reader = CLIENT(.name = other_name());
}

TEST(second_store_gets_what_the_first_has_put)
{
    start("single", "");
    put_in(writer, 0, N, KVSHM_TIER_REMOTE);
    assert_int_equal(count_in(reader, 0, N, KVSHM_TIER_NONE), N);
    assert_int_equal(get(CLIENT(.name = other_name(), .model_id = "another"), 0, N), 0);
    assert_eventually(get(reader, 0, 2 * N) == N);
    assert_eventually(wait_for(reader, 0, N, KVSHM_TIER_DISK) == N);
    assert_int_equal(report_of(other_name())->remote.reads, N);
    assert_int_equal(report_of(other_name())->remote.corrupt_objects, 0);
    assert_ok(kvshm_store_check(other_name(), NULL));
}

TEST(stopped_remote_gives_misses_until_it_goes_on)
{
    start("single", "");
    put_in(writer, 0, N, KVSHM_TIER_REMOTE);
    signal_remote("STOP");
    reader->timeout_ms = 10;
    assert_int_equal(get(reader, 0, N), 0);
    put_in(writer, N, N, KVSHM_TIER_MEMORY);
    assert_gets(writer, 0, 2 * N);

    /* Even a call without a deadline ends, once the server has given the remote up. */
    reader->timeout_ms = writer->timeout_ms = UINT32_MAX;
    assert_int_equal(get(reader, 0, N), 0);
    assert_int_equal(wait_for(writer, N, N, KVSHM_TIER_REMOTE), 0);
    assert_eventually(!report_of(other_name())->remote_is_up);
    assert_eventually(!report_of(other_name())->reserved_objects);

    signal_remote("CONT");
    put_in(writer, N, N, KVSHM_TIER_REMOTE);
    assert_gets(reader, 0, 2 * N);
}

TEST(remote_that_comes_back_empty_is_filled_again)
{
    start("single", "");
    put_in(writer, 0, N, KVSHM_TIER_REMOTE);
    signal_remote("KILL");
    assert_eventually(!report_of(test_name())->remote_is_up && *report_of(test_name())->warning);
    assert_int_equal(get(reader, 0, N), 0);
    put_in(writer, N, N, KVSHM_TIER_MEMORY);
    assert_true(report_of(test_name())->remote.dropped_writes >= N);

    output_of(TEXT(SERVERS " restart %s %ld", test_folder(), port));
    put_in(writer, 0, 2 * N, KVSHM_TIER_REMOTE);
    assert_gets(reader, 0, 2 * N);
    assert_eventually(!*report_of(test_name())->warning);
}

TEST(corrupt_value_is_a_miss_and_is_replaced)
{
    start("single", "");
    put_in(writer, 0, 1, KVSHM_TIER_REMOTE);
    admin(port, TEXT("SETRANGE %s 5000 damage", admin(port, "RANDOMKEY")));
    put_in(writer, 1, N, KVSHM_TIER_REMOTE);
    assert_eventually(get(reader, 0, N + 1) == N &&
                      report_of(other_name())->remote.corrupt_objects);
    assert_int_equal(get(reader, 0, 1), 0);
    put_in(reader, 0, 1, KVSHM_TIER_REMOTE);
    assert_string_equal(admin(port, "DBSIZE"), TEXT("%u", N + 1));
}

static long count_keys(long on_port)
{
    return strtol(admin(on_port, "DBSIZE"), NULL, 10);
}

TEST(cluster_serves_the_other_keys_until_a_replica_takes_over)
{
    start("cluster", "1 'cluster-replica-no-failover yes'");
    put_in(writer, 0, N, KVSHM_TIER_REMOTE);

    long replica =
        strtol(admin(port, "INFO replication | sed -n 's/^slave0:.*,port=//p'"), NULL, 10);
    long n_lost = count_keys(port);
    assert_in_range(n_lost, 1, N - 1);
    assert_eventually(count_keys(replica) == n_lost);
    signal_remote("KILL");
    assert_eventually(get(reader, 0, N) == N - n_lost);

    assert_string_equal(admin(replica, "CLUSTER FAILOVER TAKEOVER"), "OK");
    assert_gets(reader, 0, N);
    put_in(writer, N, N, KVSHM_TIER_REMOTE);
    assert_gets(reader, N, N);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        REMOTE_CASE(second_store_gets_what_the_first_has_put),
        REMOTE_CASE(stopped_remote_gives_misses_until_it_goes_on),
        REMOTE_CASE(remote_that_comes_back_empty_is_filled_again),
        REMOTE_CASE(corrupt_value_is_a_miss_and_is_replaced),
        REMOTE_CASE(cluster_serves_the_other_keys_until_a_replica_takes_over),
    };

    unsetenv("KVSHM_REMOTE_PASSWORD");
    unsetenv("KVSHM_REMOTE_PASSWORD_FILE");
    return cmocka_run_group_tests(tests, NULL, NULL);
}

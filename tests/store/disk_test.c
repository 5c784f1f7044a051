/* SPDX-License-Identifier: Apache-2.0 */
/* The disk tier: what survives a restart, damage to its files, and a file system that is full. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "src/store/disk/disk_format.h"
#include "tests/store/stores.h"

#define N    20U           /* objects that a test starts with */
#define SPAN ((off_t)8192) /* of each */

#define DISK  TEXT("%s/disk", test_folder())
#define INDEX TEXT("%s/disk/" KVS_DISK_INDEX_FILE, test_folder())
#define DATA  TEXT("%s/disk/" KVS_DISK_DATA_FILE, test_folder())

static pid_t server;
static struct client *client;

static void start(uint64_t disk_bytes)
{
    server = serve(SERVER(.disk_dir = DISK, .disk_bytes = disk_bytes));
    client = CLIENT();
}

/* As at a reboot, only the disk is left. */
static void shut_down(void)
{
    close_client(client);
    end_server(server);
    assert_ok(kvshm_store_remove(test_name()));
}

/* Object i then has entry i + 1, and lies at i * SPAN. */
static void make_disk(void)
{
    start(MIB);
    put_in(client, 0, N, KVSHM_TIER_DISK);
    shut_down();
}

static void transfer(const char *path, off_t offset, void *data, size_t bytes, bool writes)
{
    int fd = open(path, O_RDWR);

    assert_int_equal(writes ? pwrite(fd, data, bytes, offset) : pread(fd, data, bytes, offset),
                     bytes);
    close(fd);
}

static void flip_bit(const char *path, off_t offset)
{
    uint8_t byte;

    transfer(path, offset, &byte, 1, false);
    byte ^= 0x10;
    transfer(path, offset, &byte, 1, true);
}

static off_t entry_offset(uint32_t id)
{
    return (off_t)(id * sizeof(struct kvs_disk_entry));
}

static void write_entry(uint32_t id, struct kvs_disk_entry entry)
{
    transfer(INDEX, entry_offset(id), &entry, sizeof(entry), true);
}

static struct kvs_disk_object read_entry(uint32_t id)
{
    struct kvs_disk_entry entry;

    transfer(INDEX, entry_offset(id), &entry, sizeof(entry), false);

    struct kvs_disk_object object = {{.bytes = le32toh(entry.bytes), .label = le32toh(entry.label)},
                                     le32toh(entry.first_unit),
                                     le64toh(entry.checksum),
                                     le64toh(entry.used_at)};
    memcpy(object.name.key.bytes, entry.key, sizeof(entry.key));
    return object;
}

static struct stat status_of(const char *path)
{
    struct stat file;

    assert_int_equal(stat(path, &file), 0);
    return file;
}

static uint64_t file_bytes(void)
{
    return (uint64_t)(status_of(INDEX).st_size + status_of(DATA).st_size);
}

static void assert_lost_only(uint32_t first, uint32_t n)
{
    assert_gets(client, 0, first);
    assert_gets(client, first + n, N - first - n);
    assert_eventually(!get(client, first, n) && count_in(client, first, n, KVSHM_TIER_NONE) == n);
    assert_ok(kvshm_store_check(test_name(), NULL));
}

/* All can be written again, and the next start finds no damage. */
static void assert_heals(void)
{
    uint64_t n_checked;

    put_in(client, 0, N, KVSHM_TIER_DISK);
    shut_down();
    start(MIB);
    assert_ok(kvshm_store_check(test_name(), &n_checked));
    assert_int_equal(n_checked, N);
    assert_gets(client, 0, N);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 0);
}

TEST(objects_outlive_the_shared_memory)
{
    make_disk();
    assert_int_equal(status_of(DISK).st_mode & 0777, 0700);
    assert_int_equal(status_of(INDEX).st_mode & 0777, 0600);
    assert_int_equal(status_of(DATA).st_mode & 0777, 0600);
    start(MIB);
    assert_int_equal(count_in(client, 0, N + 1, KVSHM_TIER_DISK), N);
    assert_int_equal(get(CLIENT(.model_id = "another"), 0, N), 0);
    assert_gets(client, 0, N);
    assert_int_equal(count_in(client, 0, N, KVSHM_TIER_MEMORY), N);
    assert_eventually(report_of(test_name())->disk.reads == N);
    assert_int_equal(report_of(test_name())->disk.writes, 0);
}

TEST(what_was_waited_for_outlives_a_killed_server)
{
    start(MIB);
    put_in(client, 0, N, KVSHM_TIER_DISK);
    kill_child(server);
    assert_ok(kvshm_store_remove(test_name()));
    start(MIB);
    assert_gets(client, 0, N);
}

TEST(closing_server_finishes_its_writes_and_keeps_the_order_of_uses)
{
    start(MIB);
    put_in(client, 0, 60, KVSHM_TIER_MEMORY);
    put_in(client, 100, 60, KVSHM_TIER_DISK);
    put_in(client, 0, 60, KVSHM_TIER_MEMORY);
    put_in(client, 200, 5, KVSHM_TIER_MEMORY);
    shut_down();
    start(MIB);
    put_in(client, 300, 61, KVSHM_TIER_DISK); /* the disk has room for 125 */
    assert_int_equal(count_in(client, 100, 60, KVSHM_TIER_DISK), 0);
    assert_int_equal(count_in(client, 0, 59, KVSHM_TIER_DISK), 59);
    assert_int_equal(count_in(client, 200, 5, KVSHM_TIER_DISK), 5);
}

TEST(flipped_bit_in_data_costs_that_object)
{
    make_disk();
    flip_bit(DATA, 7 * SPAN + 7999);
    flip_bit(DATA, 9 * SPAN + 8000); /* only padding */
    start(MIB);
    assert_status(kvshm_store_check(test_name(), NULL), KVSHM_CORRUPT);
    assert_error_has("1 of the 20 objects");
    assert_lost_only(7, 1);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 1);
    assert_non_null(strstr(report_of(test_name())->warning, "checksum"));
    assert_heals();
}

TEST(flipped_bit_in_any_field_costs_that_entry)
{
    make_disk();
    for (uint32_t i = 0; i < 16; i++)
        flip_bit(INDEX, entry_offset(i + 3) + (off_t)4 * i);
    start(MIB);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 16);
    assert_lost_only(2, 16);
    assert_heals();
}

TEST(damaged_entry_is_reported_only_once)
{
    make_disk();
    flip_bit(INDEX, entry_offset(200) + (off_t)offsetof(struct kvs_disk_entry, bytes));
    start(MIB);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 1);
    assert_heals();
}

TEST(flipped_bit_in_the_header_costs_nothing)
{
    make_disk();
    for (off_t at = 0; at < entry_offset(1); at += 12) { /* the version is at 36 */
        flip_bit(INDEX, at);
        start(MIB);
        assert_gets(client, 0, N);
        shut_down();
        assert_int_equal(read_entry(0).name.label, KVS_DISK_VERSION);
    }
}

TEST(torn_writes_cost_only_their_objects)
{
    make_disk();
    transfer(DATA, 4 * SPAN, (char[SPAN]){0}, SPAN, true);
    transfer(DATA, 5 * SPAN + SPAN / 2, (char[SPAN]){0}, SPAN / 2, true);
    write_entry(6 + 1, (struct kvs_disk_entry){0});
    start(MIB);
    assert_lost_only(4, 3);
    assert_heals();
}

TEST(whole_bytes_of_another_object_are_never_served)
{
    make_disk();

    struct kvs_disk_object stale = read_entry(3 + 1);
    stale.name = read_entry(4 + 1).name;
    write_entry(3 + 1, kvs_disk_encode(&stale));
    write_entry(4 + 1, (struct kvs_disk_entry){0});
    start(MIB);
    assert_lost_only(3, 2);
}

TEST(stale_entries_lose_to_newer_ones)
{
    make_disk();

    struct kvs_disk_object overlapping = read_entry(5);
    overlapping.name.key.bytes[0] ^= 1;
    overlapping.first_unit++;
    overlapping.used_at = 0;
    write_entry(100, kvs_disk_encode(&overlapping));

    struct kvs_disk_object moved = read_entry(1);
    write_entry(101, kvs_disk_encode(&moved));
    moved.first_unit = 200;
    moved.used_at = 0;
    write_entry(1, kvs_disk_encode(&moved));
    start(MIB);
    assert_int_equal(report_of(test_name())->disk.objects, N);
    assert_gets(client, 0, N);
    assert_heals();
    assert_int_equal(read_entry(100).name.bytes, 0);
}

TEST(files_cut_short_keep_their_whole_objects)
{
    make_disk();
    assert_int_equal(truncate(DATA, 15 * SPAN + 5000), 0);
    start(MIB);
    assert_int_equal(count_in(client, 0, N, KVSHM_TIER_DISK), 15);
    shut_down();
    assert_int_equal(truncate(INDEX, entry_offset(17 + 1) + 30), 0);
    start(MIB);
    assert_int_equal(count_in(client, 0, N, KVSHM_TIER_DISK), 15);
    shut_down();
    assert_int_equal(truncate(INDEX, entry_offset(10 + 1) + 30), 0);
    start(MIB);
    assert_lost_only(10, 10);
    assert_heals();
}

TEST(deleted_file_gives_an_empty_disk)
{
    make_disk();
    for (int i = 0; i < 2; i++) {
        assert_int_equal(unlink(i ? INDEX : DATA), 0);
        start(MIB);
        assert_int_equal(count_in(client, 0, N, KVSHM_TIER_NONE), N);
        assert_heals();
        shut_down();
    }
}

TEST(files_cut_short_while_serving_give_misses)
{
    make_disk();
    start(MIB);
    assert_int_equal(truncate(DATA, 12 * SPAN), 0);
    assert_lost_only(12, 8);
    assert_int_equal(truncate(INDEX, 0), 0);
    assert_heals();
}

TEST(files_deleted_while_serving_last_until_the_server_ends)
{
    make_disk();
    start(MIB);
    assert_int_equal(system(TEXT("rm -r %s", DISK)), 0);
    assert_gets(client, 0, N);
    put_in(client, N, N, KVSHM_TIER_DISK);
    assert_int_not_equal(kvshm_store_check(test_name(), NULL), KVSHM_OK);
    assert_error_has(KVS_DISK_INDEX_FILE);
    shut_down();
    start(MIB);
    assert_int_equal(get(client, 0, N), 0);
}

static void assert_writes_are_dropped(const char *why)
{
    put_in(client, 100, N, KVSHM_TIER_MEMORY);
    assert_eventually(report_of(test_name())->disk.dropped_writes >= N);
    assert_int_equal(wait_for(client, 100, N, KVSHM_TIER_DISK), 0);
    assert_gets(client, 100, N);
    assert_true(report_of(test_name())->disk.errors > 0);
    assert_non_null(strstr(report_of(test_name())->warning, why));
}

TEST(file_size_limit_drops_writes_and_kills_nothing)
{
    make_disk();
    start(MIB);
    assert_int_equal(prlimit(server, RLIMIT_FSIZE, &(struct rlimit){0, 0}, NULL), 0);
    assert_writes_are_dropped("File too large");
    assert_gets(client, 0, N);
    shut_down();
    start(MIB);
    assert_gets(client, 0, N);
}

/* A limit that allows the first object's bytes, but not its entry, stands for a kill between them.
 */
TEST(evicted_object_is_overwritten_only_once_its_entry_is_gone)
{
    start(MIB);
    put_in(client, 0, 125, KVSHM_TIER_DISK);
    shut_down();

    struct kvs_disk_object oldest = read_entry(1);
    oldest.used_at = 0;
    write_entry(200, kvs_disk_encode(&oldest));
    write_entry(1, (struct kvs_disk_entry){0});
    start(MIB);
    assert_int_equal(prlimit(server, RLIMIT_FSIZE, &(struct rlimit){SPAN, SPAN}, NULL), 0);
    put_in(client, 1000, 1, KVSHM_TIER_MEMORY);
    assert_eventually(report_of(test_name())->disk.dropped_writes);
    shut_down();
    start(MIB);
    assert_ok(kvshm_store_check(test_name(), NULL));
    assert_gets(client, 0, 1);
}

TEST(full_file_system_drops_writes_until_it_has_room)
{
    if (unshare(CLONE_NEWNS) || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) ||
        mkdir(DISK, 0700) || mount("tmpfs", DISK, "tmpfs", 0, "size=2m"))
        skip();
    assert_status(refusal(SERVER(.disk_dir = DISK, .disk_bytes = 3 * MIB)), KVSHM_NO_MEMORY);
    assert_error_has("needs 3.0 MiB");
    assert_status(kvshm_store_remove(test_name()), KVSHM_STALE);

    /* The files have their room from the start, unless it is taken from them. */
    make_disk();
    start(MIB);
    assert_int_equal(truncate(DATA, N * SPAN), 0);
    assert_int_not_equal(system(TEXT("cat /dev/zero >%s/filler 2>/dev/null", DISK)), 0);
    assert_writes_are_dropped("No space left");
    shut_down();
    start(MIB);
    assert_gets(client, 0, N);
    assert_int_equal(unlink(TEXT("%s/filler", DISK)), 0);
    put_in(client, 100, N, KVSHM_TIER_DISK);
}

static int unmount_and_tear_down(void **state)
{
    umount2(DISK, MNT_DETACH);
    return tear_down_stores(state);
}

TEST(files_never_pass_their_size)
{
    const uint64_t disk_bytes = MIB + 12345;

    start(disk_bytes);

    const struct client *clients[] = {client, CLIENT(.object_bytes = 1),
                                      CLIENT(.object_bytes = 50000)};
    for (uint32_t i = 0; i < 60; i++) {
        put_in(clients[i % 3], 4 * i, 4, KVSHM_TIER_DISK);
        assert_true(file_bytes() <= disk_bytes);
    }
    assert_true(report_of(test_name())->disk.evictions > 0);
    assert_ok(kvshm_store_check(test_name(), NULL));
}

TEST(object_larger_than_the_disk_stays_in_memory_and_evicts_nothing)
{
    make_disk();
    serve(SERVER(.memory_bytes = 16 * MIB, .disk_dir = DISK, .disk_bytes = MIB));
    put_in(CLIENT(.object_bytes = 2 * MIB), 0, 1, KVSHM_TIER_MEMORY);
    assert_eventually(report_of(test_name())->disk.dropped_writes);
    assert_int_equal(report_of(test_name())->disk.objects, N);
}

TEST(grown_disk_keeps_all_and_shrunk_disk_keeps_what_fits)
{
    make_disk();
    start(2 * MIB);
    assert_gets(client, 0, N);
    put_in(client, N, 100, KVSHM_TIER_DISK);
    put_in(client, N + 100, 100, KVSHM_TIER_DISK);
    assert_int_equal(report_of(test_name())->disk.evictions, 0);
    shut_down();

    for (uint64_t bytes = MIB; bytes <= 2 * MIB; bytes += MIB) {
        start(bytes);
        assert_true(file_bytes() <= bytes);
        assert_int_equal(count_in(client, 0, N + 200, KVSHM_TIER_DISK), 125);
        assert_gets(client, 0, 125);
        assert_ok(kvshm_store_check(test_name(), NULL));
        shut_down();
    }
}

TEST(later_version_is_refused_with_nothing_changed)
{
    make_disk();

    struct kvs_disk_object header = read_entry(0);
    header.name.label++;
    write_entry(0, kvs_disk_encode(&header));
    assert_int_equal(system(TEXT("cp -r %s %s.before", DISK, DISK)), 0);
    assert_status(refusal(SERVER(.disk_dir = DISK, .disk_bytes = 2 * MIB)), KVSHM_INVALID);
    assert_error_has("it has disk format 2, and this release reads format 1");
    assert_int_equal(system(TEXT("diff -r %s %s.before", DISK, DISK)), 0);
    assert_status(kvshm_store_remove(test_name()), KVSHM_STALE);
}

TEST(folder_has_one_server_at_a_time)
{
    const struct kvshm_store_server_opts second =
        SERVER(.name = other_name(), .disk_dir = DISK, .disk_bytes = MIB);

    make_disk();
    start(MIB);
    assert_status(refusal(second), KVSHM_BUSY);
    assert_error_has("another server is using");
    kill_child(server);
    serve(second);
    client = CLIENT(.name = other_name());
    assert_gets(client, 0, N);
}

/* The fixture was made through the public calls, and its files were then cut to what they use. */
TEST(format_1_is_read)
{
    assert_int_equal(
        system(TEXT("cp -r '" TESTS_DIR "/disk-1' %s && chmod -R u=rwX,go= %s", DISK, DISK)), 0);
    start(MIB);
    assert_gets(client, 0, 2);
    client = CLIENT(.model_id = "another", .kv_format = "fp8", .object_bytes = 100);
    assert_gets(client, 70000, 1);
    assert_int_equal(report_of(test_name())->disk.objects, 3);
    assert_ok(kvshm_store_check(test_name(), NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_CASE(objects_outlive_the_shared_memory),
        STORE_CASE(what_was_waited_for_outlives_a_killed_server),
        STORE_CASE(closing_server_finishes_its_writes_and_keeps_the_order_of_uses),
        STORE_CASE(flipped_bit_in_data_costs_that_object),
        STORE_CASE(flipped_bit_in_any_field_costs_that_entry),
        STORE_CASE(damaged_entry_is_reported_only_once),
        STORE_CASE(flipped_bit_in_the_header_costs_nothing),
        STORE_CASE(torn_writes_cost_only_their_objects),
        STORE_CASE(whole_bytes_of_another_object_are_never_served),
        STORE_CASE(stale_entries_lose_to_newer_ones),
        STORE_CASE(files_cut_short_keep_their_whole_objects),
        STORE_CASE(deleted_file_gives_an_empty_disk),
        STORE_CASE(files_cut_short_while_serving_give_misses),
        STORE_CASE(files_deleted_while_serving_last_until_the_server_ends),
        STORE_CASE(file_size_limit_drops_writes_and_kills_nothing),
        cmocka_unit_test_setup_teardown(full_file_system_drops_writes_until_it_has_room,
                                        set_up_stores, unmount_and_tear_down),
        STORE_CASE(evicted_object_is_overwritten_only_once_its_entry_is_gone),
        STORE_CASE(files_never_pass_their_size),
        STORE_CASE(object_larger_than_the_disk_stays_in_memory_and_evicts_nothing),
        STORE_CASE(grown_disk_keeps_all_and_shrunk_disk_keeps_what_fits),
        STORE_CASE(later_version_is_refused_with_nothing_changed),
        STORE_CASE(folder_has_one_server_at_a_time),
        STORE_CASE(format_1_is_read),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

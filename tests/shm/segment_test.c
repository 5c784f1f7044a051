/* SPDX-License-Identifier: Apache-2.0 */
/* The shared-memory objects: their permissions, their names and their sizes. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "src/leader/leader.h"
#include "tests/support/support.h"

enum {
    SKIP = 77
};

static struct kvshm_leader *open_named(void)
{
    return open_group((struct kvshm_leader_opts){.n_ranks = 2, .name = test_name()},
                      (struct kvshm_pool_opts){.n_blocks = 8});
}

static const int32_t *first_table(void)
{
    struct kvshm_worker *worker;
    const struct kvshm_step *step;

    REQUIRE(!kvshm_worker_attach(test_name(), 0, NULL, PATIENCE_MS, &worker));
    REQUIRE(!kvshm_worker_next(worker, PATIENCE_MS, &step) && step->tables[0][0] == 1);
    return step->tables[0];
}

static void write_to_table(const void *argument)
{
    (void)argument;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    *(volatile int32_t *)first_table() = 7;
}

static void unprotect_table(const void *argument)
{
    const char *table = (const char *)first_table();
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);

    (void)argument;
    REQUIRE(mprotect((void *)(table - (uintptr_t)table % page_bytes), page_bytes,
                     PROT_READ | PROT_WRITE) == -1 &&
            errno == EACCES);
}

static int run_against_step(void (*body)(const void *))
{
    struct kvshm_leader *leader = open_named();

    admit(leader, new_seq(leader, 0, 16));
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    int status = join(spawn(body, NULL));
    assert_int_equal(leader->segment.frames[1].tables[0][0], 1);
    return status;
}

TEST(the_kernel_stops_a_rank_that_writes_to_the_tables)
{
    assert_int_equal(run_against_step(write_to_table), 128 + SIGSEGV);
}

TEST(the_kernel_refuses_a_rank_write_access)
{
    assert_int_equal(run_against_step(unprotect_table), 0);
}

TEST(a_live_name_and_a_taken_rank_are_refused)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name()};
    struct kvshm_leader *first = open_named();
    struct kvshm_worker *attached = attach(first, 0, NULL);
    struct kvshm_leader *leader;
    struct kvshm_worker *worker;

    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_BUSY);
    assert_error_has("a live group has that name");
    assert_status(kvshm_worker_attach(test_name(), 0, NULL, 0, &worker), KVSHM_BUSY);
    assert_status(kvshm_worker_attach(test_name(), 2, NULL, 0, &worker), KVSHM_INVALID);
    detach(attached);
    assert_status(kvshm_worker_attach(test_name(), 0, NULL, 0, &worker), KVSHM_BUSY);
    attach(first, 1, NULL);
}

TEST(a_name_cannot_reach_another_object)
{
    static const char *const names[] = {
        "",    "a/b",       "../x",
        "a b", "chat.sync", "0123456789012345678901234567890123456789012345678901234567890123x"};
    struct kvshm_leader *leader;

    for (size_t i = 0; i < COUNT(names); i++) {
        const struct kvshm_leader_opts opts = {sizeof(opts), .name = names[i]};

        assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
        assert_error_has("cannot name a group");
    }
}

TEST(an_object_of_another_user_is_refused_and_left_alone)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name()};
    struct kvshm_leader *leader;
    struct kvshm_worker *worker;
    int fd;

    assert_ok(kvs_object_open(test_name(), KVS_MAIN, O_RDWR | O_CREAT, &fd));

    bool given_away = fchown(fd, geteuid() + 1, (gid_t)-1) == 0;
    close(fd);
    if (!given_away)
        skip();

    enum kvshm_status as_leader = kvshm_leader_create(&opts, &leader);
    enum kvshm_status as_rank = kvshm_worker_attach(test_name(), 0, NULL, 0, &worker);
    bool left_alone = object_exists(test_name(), "");
    kvs_object_unlink(test_name(), KVS_MAIN);
    assert_true(as_leader && as_rank && left_alone);
    assert_error_has("belongs to another user");
}

TEST(a_segment_of_another_format_or_with_wild_sizes_is_refused)
{
    struct kvs_header *header = open_named()->segment.header;
    struct kvshm_worker *worker;

    header->format++;
    assert_status(kvshm_worker_attach(test_name(), 0, NULL, 0, &worker), KVSHM_CORRUPT);
    assert_error_has("has format 3");
    header->format--;
    header->params.message_bytes = 1 << 30;
    assert_status(kvshm_worker_attach(test_name(), 0, NULL, 0, &worker), KVSHM_CORRUPT);
    header->params.message_bytes = 1 << 20;

    worker = attach(NULL, 0, NULL);
    header->shape.groups[0].row_width *= 1024;
    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_CORRUPT);
    header->shape.pool.n_groups = 1000;
    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_CORRUPT);
}

TEST(objects_removed_from_outside_are_reported)
{
    struct kvshm_leader *orphan = open_named();

    kvs_name_unlink(test_name());
    assert_status(kvshm_leader_wait_ranks(orphan, 0), KVSHM_TIMED_OUT);
    assert_error_has("objects were removed");
    open_named();
    close_group(orphan);
    assert_true(object_exists(test_name(), ""));
}

/* About 32 MiB with 256 rows, and 240 MiB with 2,400. */
static enum kvshm_status create(const char *name, uint32_t max_seqs, struct kvshm_leader **leader)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 65536, .max_seqs = max_seqs,
                                         .max_seq_tokens = 131072};
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = name, .pool = &pool};

    return kvshm_leader_create(&opts, leader);
}

static void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);

    if (fd < 0 || write(fd, text, strlen(text)) < 0)
        _exit(SKIP);
    close(fd);
}

/* Give this process a /dev/shm of its own, of Docker's size. */
static void enter_small_shm(void)
{
    char users[32];
    char groups[32];

    snprintf(users, sizeof(users), "0 %u 1", geteuid());
    snprintf(groups, sizeof(groups), "0 %u 1", getegid());
    if (unshare(CLONE_NEWNS) != 0) {
        if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0)
            _exit(SKIP);
        write_file("/proc/self/setgroups", "deny");
        write_file("/proc/self/uid_map", users);
        write_file("/proc/self/gid_map", groups);
    }
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=64m") != 0)
        _exit(SKIP);
}

static void ask_for_too_much(const void *argument)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 1 << 22, .max_seq_tokens = 64};
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = "big"};
    struct kvshm_leader *leader;

    (void)argument;
    enter_small_shm();
    REQUIRE(create("big", 2400, &leader) == KVSHM_NO_MEMORY);
    REQUIRE(strstr(kvshm_last_error(), "needs 2") &&
            strstr(kvshm_last_error(), "MiB, /dev/shm has 64.0 MiB free"));
    REQUIRE(!object_exists("big", "") && !object_exists("big", ".sync"));

    REQUIRE(!kvshm_leader_create(&opts, &leader));
    REQUIRE(kvshm_leader_reserve(leader, &pool) == KVSHM_NO_MEMORY);
    pool.n_blocks = 1024;
    REQUIRE(!kvshm_leader_reserve(leader, &pool));
}

static void create_and_die(const void *name)
{
    struct kvshm_leader *leader;

    REQUIRE(!create(name, 300, &leader));
    raise(SIGKILL);
}

static void crash_again_and_again(const void *argument)
{
    struct kvshm_leader *live;

    (void)argument;
    enter_small_shm();
    REQUIRE(!create(NULL, 1, &live));
    for (int i = 0; i < 20; i++) /* two that were left behind would not fit */
        REQUIRE(join(spawn(create_and_die, NULL)) == 128 + SIGKILL);
    for (int i = 0; i < 20; i++)
        REQUIRE(join(spawn(create_and_die, "chat")) == 128 + SIGKILL);
    REQUIRE(object_exists(kvshm_leader_name(live), ""));
}

static void run_in_small_shm(void (*body)(const void *))
{
    int status = join(spawn(body, NULL));

    if (status == SKIP)
        skip();
    assert_int_equal(status, 0);
}

TEST(a_full_dev_shm_is_an_error_with_the_numbers_and_leaves_no_file)
{
    run_in_small_shm(ask_for_too_much);
}

TEST(dead_groups_make_way_and_live_ones_stay)
{
    run_in_small_shm(crash_again_and_again);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_kernel_stops_a_rank_that_writes_to_the_tables),
        CASE(the_kernel_refuses_a_rank_write_access),
        CASE(a_live_name_and_a_taken_rank_are_refused),
        CASE(a_name_cannot_reach_another_object),
        CASE(an_object_of_another_user_is_refused_and_left_alone),
        CASE(a_segment_of_another_format_or_with_wild_sizes_is_refused),
        CASE(objects_removed_from_outside_are_reported),
        CASE(a_full_dev_shm_is_an_error_with_the_numbers_and_leaves_no_file),
        CASE(dead_groups_make_way_and_live_ones_stay),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

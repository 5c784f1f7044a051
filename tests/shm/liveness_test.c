/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Deaths of processes that use CUDA and have forked. Each leaves an orphan, and with it its address
 * space, which stands for a GPU context that may still write to pinned memory.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/wait.h>

#include "shm/liveness.h"
#include "src/store/lease.h"
#include "tests/leader/stored_group.h"
#include "tests/support/kept_memory.h"

static int orphans[2] = {-1, -1}; /* a pipe; they live until the test closes it */

static void end_orphans(void)
{
    close(orphans[1]);
    orphans[1] = -1;
}

static int tear_down(void **state)
{
    end_orphans();
    close(orphans[0]);
    orphans[0] = -1;
    return tear_down_groups(state);
}

#define ORPHAN_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down)

/* The orphan has begun to run when the parent dies. */
static void die_with_orphan(void)
{
    int started[2];
    char byte;

    keep_memory();
    REQUIRE(pipe(started) == 0);
    if (fork() == 0) {
        close(started[1]);
        _exit((int)read(orphans[0], &byte, 1));
    }
    close(started[1]);
    REQUIRE(read(started[0], &byte, 1) == 0);
    raise(SIGKILL);
}

static void run_then_die(const void *body)
{
    end_orphans();
    (*(void (*const *)(void))body)();
    die_with_orphan();
}

/* Call it after serve(), or the server would hold the pipe open. */
static pid_t start(void (*body)(void))
{
    assert_int_equal(pipe(orphans), 0);
    return spawn(run_then_die, &body);
}

static void await_death(pid_t pid)
{
    assert_int_equal(join(pid), 128 + SIGKILL);
}

static void lead(void)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name()};
    struct kvshm_leader *leader;

    REQUIRE(!kvshm_leader_create(&opts, &leader));
    REQUIRE(!kvshm_leader_wait_ranks(leader, PATIENCE_MS));
}

TEST(a_dead_leader_is_noticed_and_its_name_is_free)
{
    pid_t pid = start(lead);
    struct kvshm_worker *worker = attach(NULL, 0, NULL);

    assert_ok(kvshm_worker_report(worker, 8));
    await_death(pid);
    assert_status(kvshm_worker_wait_pool(worker, 1000, NULL), KVSHM_PEER_DEAD);
    detach(worker);
    open_group((struct kvshm_leader_opts){.name = test_name()},
               (struct kvshm_pool_opts){.n_blocks = 8, .max_seq_tokens = 16});
}

static struct kvshm_worker *own_rank;

static void be_rank(void)
{
    REQUIRE(!kvshm_worker_attach(test_name(), 0, NULL, PATIENCE_MS, &own_rank));
}

TEST(a_dead_rank_is_noticed_and_can_be_replaced)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.name = test_name(), .recovery_ms = PATIENCE_MS},
                   (struct kvshm_pool_opts){.n_blocks = 8, .max_seq_tokens = 16});

    await_death(start(be_rank));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    attach(leader, 0, NULL);
}

static char driver_path[1024];

/* A leader may well come before CUDA in its process, and so have the lower descriptors. */
static void lead_then_open_a_driver(const void *argument)
{
    (void)argument;
    lead();
    REQUIRE(open(driver_path, O_RDWR) >= 0);
    keep_memory();
    raise(SIGSTOP);
}

TEST(the_lock_goes_before_any_driver_begins_to_tear_down)
{
    struct inotify_event first;
    int inotify = inotify_init1(IN_CLOEXEC);

    snprintf(driver_path, sizeof(driver_path), "%s/driver", test_folder());
    close(creat(driver_path, 0600));

    pid_t pid = spawn(lead_then_open_a_driver, NULL);
    assert_ok(kvshm_worker_report(attach(NULL, 0, NULL), 8));
    assert_int_equal(waitpid(pid, NULL, WUNTRACED), pid);

    int lock = inotify_add_watch(inotify, TEXT("/dev/shm/kvshm.%s", test_name()), IN_CLOSE_WRITE);
    assert_true(inotify_add_watch(inotify, driver_path, IN_CLOSE_WRITE) > lock);
    kill_child(pid);
    assert_int_equal(read(inotify, &first, sizeof(first)), sizeof(first));
    assert_int_equal(first.wd, lock);
    close(inotify);
}

static void wait_for_the_end(const void *argument)
{
    (void)argument;
    pause();
}

TEST(a_fork_neither_ends_a_lock_nor_prolongs_it)
{
    struct group *group = PRIVATE(.host_blocks = 8);
    int sync_fd = group->leader->segment.sync_fd;

    kill_child(spawn(wait_for_the_end, NULL));
    assert_true(kvs_liveness_is_held(sync_fd, 0));
    assert_int_equal(pipe(orphans), 0);

    /* This child runs no fork handler, like any child in its first moments. */
    pid_t pid = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (pid == 0) {
        end_orphans();
        _exit((int)read(orphans[0], &(char){0}, 1));
    }
    detach(group->ranks[0]);
    assert_false(kvs_liveness_is_held(sync_fd, 0));
    end_orphans();
    assert_int_equal(waitpid(pid, NULL, 0), pid);
}

static void watch_and_record(void)
{
    struct kvshm_events *events;
    struct kvshm_recorder *recorder;

    REQUIRE(!kvshm_events_open(test_name(), PATIENCE_MS, &events));
    REQUIRE(!kvshm_recorder_open(test_name(), PATIENCE_MS, &recorder));
}

TEST(a_dead_reader_and_a_dead_recorder_do_not_count)
{
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){.name = test_name(), .flags = KVSHM_LEADER_NO_RANKS},
        (struct kvshm_pool_opts){.n_blocks = 8, .max_seq_tokens = 16, .event_slots = 64});

    await_death(start(watch_and_record));
    assert_false(kvs_liveness_is_held(leader->segment.fd, KVS_LOCK_READERS));
    assert_false(kvs_liveness_is_held(leader->segment.sync_fd, KVS_LOCK_RECORDER));
}

static struct kvshm_store_server_opts with_disk(void)
{
    return SERVER(.disk_dir = test_folder(), .disk_bytes = 2 * MIB);
}

static void be_server(void)
{
    const struct kvshm_store_server_opts opts = with_disk();
    struct kvshm_store_server *server;

    REQUIRE(!kvshm_store_server_create(&opts, &server));
}

TEST(a_dead_server_gives_up_its_name_and_its_disk)
{
    const struct kvshm_store_server_opts opts = with_disk();
    struct kvshm_store_server *server;

    await_death(start(be_server));
    assert_ok(kvshm_store_server_create(&opts, &server));
    kvshm_store_server_close(server);
}

static void be_client(void)
{
    abort_on_failure();
    put_in(CLIENT(), 0, 1, KVSHM_TIER_MEMORY);
}

TEST(a_dead_client_gives_up_its_lease)
{
    serve(SERVER());
    await_death(start(be_client));
    assert_eventually(report_of(test_name())->n_clients == 0);
}

/* ---- A rank whose GPU may still write ---- */

static void *fork_orphans(void *is_done)
{
    char byte;

    for (int i = 0; i < 40; i++)
        if (fork() == 0)
            _exit((int)read(orphans[0], &byte, 1));
    atomic_store((atomic_bool *)is_done, true);
    return NULL;
}

static void join_and_leave_while_forking(void)
{
    struct kvs_lease leaders = {0};
    struct kvs_lease ranks = {0};
    atomic_bool is_done = false;
    struct kvs_store store;
    struct kvs_name name;
    pthread_t thread;
    int fd;

    REQUIRE(!kvs_name_choose(test_name(), &name));
    REQUIRE(!kvs_store_open(&store, &name, KVS_STORE_LEADER) && !kvs_lease_take(&leaders, &store));
    REQUIRE(!pthread_create(&thread, NULL, fork_orphans, &is_done));
    while (!atomic_load(&is_done)) {
        REQUIRE(!kvs_lease_join(&ranks, &store, leaders.number));
        kvs_lease_leave(&ranks);
    }
    pthread_join(thread, NULL);
    REQUIRE(!kvs_store_reopen(&store, &fd));
    REQUIRE(!kvs_liveness_is_held(fd, KVS_STORE_LOCK_DEVICES(kvs_lease_client(leaders.number))));
}

TEST(another_threads_fork_does_not_keep_a_devices_lock)
{
    serve(SERVER());
    await_death(start(join_and_leave_while_forking));
}

static void be_rank_with_buffers(void)
{
    static uint64_t pages[MAX_BLOCKS][PAGE_WORDS];
    const struct kvshm_buffer buffer = {pages, sizeof(pages[0])};

    be_rank();
    REQUIRE(!kvshm_worker_wait_pool(own_rank, PATIENCE_MS, NULL));
    REQUIRE(!kvshm_worker_register(own_rank, &buffer, 1));
}

static void run_one_step_and_take_another(void)
{
    const struct kvshm_step *step;

    be_rank_with_buffers();
    REQUIRE(!kvshm_worker_next(own_rank, PATIENCE_MS, &step));
    REQUIRE(!kvshm_worker_upload(own_rank, NULL));
    REQUIRE(!kvshm_worker_done(own_rank, NULL, 0, PATIENCE_MS));
    REQUIRE(!kvshm_worker_next(own_rank, PATIENCE_MS, &step));
}

static struct group *open_with_one_rank(struct kvshm_pool_opts pool)
{
    return open_engine(
        (struct kvshm_leader_opts){
            .name = test_name(), .n_ranks = 1, .model_id = "model", .recovery_ms = PATIENCE_MS},
        pool);
}

static pid_t move_rank_to_child(struct group *group, void (*body)(void))
{
    detach(group->ranks[0]);
    /* With the recovery begun, the child joins it as it attaches. */
    assert_status(kvshm_leader_wait_ranks(group->leader, 0), KVSHM_TIMED_OUT);

    pid_t pid = start(body);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
    return pid;
}

static void bring_rank_back(struct group *group)
{
    assert_status(kvshm_leader_wait_ranks(group->leader, 0), KVSHM_TIMED_OUT);
    attach_rank(group, 0);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
}

static struct group *lose_rank_with_saves_of(uint32_t n_blocks)
{
    serve(SERVER(.memory_bytes = 8 * MIB));

    struct group *group = open_with_one_rank((struct kvshm_pool_opts){.store = test_name()});
    struct kvshm_leader *leader = group->leader;
    close_sched(group);

    pid_t pid = move_rank_to_child(group, run_one_step_and_take_another);
    assert_eventually(atomic_load(&kvs_segment_rank(&leader->segment, 0)->part_digest));

    kvshm_seq seq = new_seq(leader, 0, 16 * n_blocks + 4);
    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    commit(leader);
    while (n_blocks && !kvshm_plan_batch(leader)->n_transfers)
        assert_ok(kvshm_transfer_wait(leader, PATIENCE_MS));
    assert_ok(extend_with_drafts(leader, seq, 0));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    await_death(pid);
    assert_int_equal(report_of(test_name())->reserved_objects, n_blocks);
    assert_ok(kvshm_seq_free(leader, seq));
    return group;
}

static bool first_lease_is_free(void)
{
    struct kvs_store store;
    struct kvs_name name;

    assert_ok(kvs_name_choose(test_name(), &name));
    assert_ok(kvs_store_open(&store, &name, KVS_STORE_COPIER));

    bool is_free = !atomic_load(&store.clients[0].lease);
    kvs_store_close(&store);
    return is_free;
}

/* A server takes reservations back a second after their lease, so this waits for longer. */
static void assert_reserved_until_the_orphan_ends(uint64_t n_objects)
{
    usleep(1500 * 1000);
    assert_int_equal(report_of(test_name())->reserved_objects, n_objects);
    end_orphans();
    assert_eventually(report_of(test_name())->reserved_objects == 0);
}

TEST(a_dead_group_keeps_only_what_its_gpu_may_write_to)
{
    close_group(lose_rank_with_saves_of(6)->leader);
    assert_eventually(report_of(test_name())->n_clients == 0);
    assert_reserved_until_the_orphan_ends(6);
}

TEST(a_dead_group_that_was_saving_nothing_gives_up_its_lease)
{
    close_group(lose_rank_with_saves_of(0)->leader);
    assert_eventually(first_lease_is_free());
}

TEST(a_group_goes_on_but_leaves_alone_what_its_dead_rank_was_saving)
{
    struct group *group = lose_rank_with_saves_of(6);

    bring_rank_back(group);
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    assert_int_equal(hand_over(group, 5000, 100, KVSHM_TIER_MEMORY), 96);
    assert_reserved_until_the_orphan_ends(6);
    assert_int_equal(hand_over(group, 0, 100, KVSHM_TIER_MEMORY), 96);
}

static void be_admitted_with_buffers(void)
{
    be_rank_with_buffers();
    raise(SIGSTOP);
}

TEST(a_replacement_does_not_take_host_blocks_that_a_gpu_may_write_to)
{
    struct group *group = open_with_one_rank((struct kvshm_pool_opts){.host_blocks = 200});

    ask(group, 0, 1025);

    pid_t pid = move_rank_to_child(group, be_admitted_with_buffers);
    assert_int_equal(waitpid(pid, NULL, WUNTRACED), pid);
    kill(pid, SIGCONT);
    await_death(pid);
    bring_rank_back(group);
    assert_int_equal(ask(group, 0, 1025), 0);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 1025), 1024);

    replace_rank(group, 0); /* the orphan is still there, but its GPU never had the new blocks */
    assert_int_equal(ask(group, 0, 1025), 1024);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ORPHAN_CASE(a_dead_leader_is_noticed_and_its_name_is_free),
        ORPHAN_CASE(a_dead_rank_is_noticed_and_can_be_replaced),
        ORPHAN_CASE(the_lock_goes_before_any_driver_begins_to_tear_down),
        ORPHAN_CASE(a_fork_neither_ends_a_lock_nor_prolongs_it),
        ORPHAN_CASE(a_dead_reader_and_a_dead_recorder_do_not_count),
        ORPHAN_CASE(a_dead_server_gives_up_its_name_and_its_disk),
        ORPHAN_CASE(a_dead_client_gives_up_its_lease),
        ORPHAN_CASE(a_dead_group_keeps_only_what_its_gpu_may_write_to),
        ORPHAN_CASE(a_dead_group_that_was_saving_nothing_gives_up_its_lease),
        ORPHAN_CASE(a_group_goes_on_but_leaves_alone_what_its_dead_rank_was_saving),
        ORPHAN_CASE(another_threads_fork_does_not_keep_a_devices_lock),
        ORPHAN_CASE(a_replacement_does_not_take_host_blocks_that_a_gpu_may_write_to),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

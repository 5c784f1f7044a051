/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The step ring, the messages and a recovery, with the leader and its ranks as threads, for
 * ThreadSanitizer (see scripts/check-protocol). It finds races by address, so this test wraps the
 * mapping calls to give every thread the same address for the same byte of an object.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shm/object.h"
#include "tests/support/support.h"

enum {
    N_RANKS = 3,
    N_STEPS = 6000,
    STEPS_PER_ATTACH = 1000, /* rank 0 detaches after this many, three times */
    WHOLE_BYTES = 1 << 24
};

static struct {
    ino_t inode;
    char *start;
} objects[2];
static pthread_mutex_t objects_lock = PTHREAD_MUTEX_INITIALIZER;

enum kvshm_status __real_kvs_object_map(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping);

/* A new leader also maps dead groups, to tidy them up. */
static bool is_ours(int fd)
{
    char link[32];
    char path[256] = "";

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, test_name());
}

/* The leader maps each object first, and its descriptors allow writing. */
enum kvshm_status __wrap_kvs_object_map(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping)
{
    struct stat file;

    if (protection == PROT_NONE || !is_ours(fd) || fstat(fd, &file) != 0)
        return __real_kvs_object_map(fd, offset, bytes, protection, mapping);

    pthread_mutex_lock(&objects_lock);
    size_t i = objects[0].inode && objects[0].inode != file.st_ino;
    if (!objects[i].inode) {
        objects[i].inode = file.st_ino;
        objects[i].start = mmap(NULL, WHOLE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    *mapping = (struct kvs_mapping){objects[i].start + offset, bytes};
    pthread_mutex_unlock(&objects_lock);
    return KVSHM_OK;
}

void __real_kvs_object_unmap(struct kvs_mapping *mapping);

void __wrap_kvs_object_unmap(struct kvs_mapping *mapping)
{
    if (mapping->bytes == 1) /* a lock's anchor */
        __real_kvs_object_unmap(mapping);
    *mapping = (struct kvs_mapping){0};
}

static enum kvshm_status run_one(struct kvshm_worker *worker)
{
    const struct kvshm_message *message;
    const struct kvshm_step *step;
    enum kvshm_status status = kvshm_worker_next(worker, PATIENCE_MS, &step);

    if (status == KVSHM_MESSAGE) {
        status = kvshm_worker_recv(worker, PATIENCE_MS, &message);
        return status == KVSHM_STEP_FAILED ? KVSHM_OK : status;
    }
    if (status)
        return status;

    uint64_t reply = *(const uint64_t *)step->payload + (uint64_t)step->tables[0][0];
    REQUIRE(!kvshm_worker_upload(worker, NULL));
    return kvshm_worker_done(worker, &reply, sizeof(reply), PATIENCE_MS);
}

static void *be_rank(void *argument)
{
    int rank = *(int *)argument;
    enum kvshm_status status = KVSHM_OK;

    for (int n_restarts = 0; !status; n_restarts++) {
        struct kvshm_worker *worker;

        REQUIRE(!kvshm_worker_attach(test_name(), rank, NULL, PATIENCE_MS, &worker));
        for (int n = 0; !status && (rank || n_restarts >= 3 || n < STEPS_PER_ATTACH); n++)
            status = run_one(worker);
        kvshm_worker_detach(worker);
    }
    REQUIRE(status == KVSHM_CLOSED);
    return NULL;
}

static enum kvshm_status commit_replies(struct kvshm_leader *leader)
{
    const struct kvshm_batch *batch;
    enum kvshm_status status = kvshm_step_wait(leader, PATIENCE_MS, &batch);

    for (uint32_t r = 0; !status && r < N_RANKS; r++) {
        const void *reply;
        size_t bytes;

        assert_ok(kvshm_step_reply(leader, r, &reply, &bytes));
        assert_in_range(*(const uint64_t *)reply, batch->step << 8, (batch->step << 8) + 63);
    }
    return status ? status : kvshm_step_commit(leader, NULL, 0);
}

TEST(threads_that_share_the_ring_agree_on_every_step)
{
    static const char text[700];
    static int ranks[N_RANKS] = {0, 1, 2};
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.n_ranks = N_RANKS,
                                              .message_bytes = 512,
                                              .spin_us = 5,
                                              .recovery_ms = PATIENCE_MS,
                                              .name = test_name()},
                   (struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 4, .max_seq_tokens = 128});
    pthread_t threads[N_RANKS];
    kvshm_seq seq = 0;

    for (int r = 0; r < N_RANKS; r++)
        assert_int_equal(pthread_create(&threads[r], NULL, be_rank, &ranks[r]), 0);
    for (uint64_t step; (step = kvshm_plan_batch(leader)->step) <= N_STEPS;) {
        kvshm_seq_free(leader, seq);
        seq = new_seq(leader, (uint32_t)(step % 7), 1 + step % 128);
        assert_ok(kvshm_seq_admit(leader, seq, 128, NULL, NULL));
        assert_ok(kvshm_step_publish(leader, &(uint64_t){step << 8}, sizeof(step)));

        enum kvshm_status status =
            step % 10 ? KVSHM_OK : kvshm_message_send(leader, text, sizeof(text), 0, PATIENCE_MS);
        if (!status && step - kvshm_leader_stats(leader)->committed == 2)
            status = commit_replies(leader);
        assert_ok(status == KVSHM_PEER_DEAD ? kvshm_leader_wait_ranks(leader, PATIENCE_MS)
                                            : status);
    }
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 3);
    close_group(leader);
    for (int r = 0; r < N_RANKS; r++)
        assert_int_equal(pthread_join(threads[r], NULL), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(threads_that_share_the_ring_agree_on_every_step),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

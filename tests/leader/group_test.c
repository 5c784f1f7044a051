/* SPDX-License-Identifier: Apache-2.0 */
/* Start-up, messages and closing. */
#include <sys/stat.h>

#include "tests/support/support.h"

static const struct kvshm_pool_opts later;

static struct kvshm_leader *open_ranks(uint32_t n_ranks, struct kvshm_pool_opts pool)
{
    return open_group((struct kvshm_leader_opts){.n_ranks = n_ranks, .name = test_name()}, pool);
}

static void assert_message(struct kvshm_worker *worker, const char *text)
{
    const struct kvshm_message *message;

    assert_ok(kvshm_worker_recv(worker, 0, &message));
    assert_int_equal(message->bytes, strlen(text));
    assert_memory_equal(message->data, text, message->bytes);
}

static void send_text(struct kvshm_leader *leader, const char *text, uint32_t flags)
{
    assert_ok(kvshm_message_send(leader, text, strlen(text), flags, 0));
}

/* Profiles when it is asked to, and then has room for 100 blocks less ten times its rank. */
static void profile_and_report(const void *argument)
{
    int rank = *(const int *)argument;
    const struct kvshm_message *message;
    const struct kvshm_pool_info *pool;
    struct kvshm_worker *worker;

    REQUIRE(!kvshm_worker_attach(test_name(), rank, NULL, PATIENCE_MS, &worker));
    REQUIRE(!kvshm_worker_recv(worker, PATIENCE_MS, &message) && message->wants_reply);
    REQUIRE(!kvshm_worker_reply(worker, &rank, sizeof(rank)));
    REQUIRE(!kvshm_worker_report(worker, 100 - 10 * rank));
    REQUIRE(!kvshm_worker_wait_pool(worker, PATIENCE_MS, &pool) && pool->n_blocks == 80);
    kvshm_worker_detach(worker);
}

TEST(the_pool_is_sized_from_the_ranks_reports)
{
    const struct kvshm_pool_opts opts = {.size = sizeof(opts), .max_seq_tokens = 4096};
    static const int ranks[] = {0, 1, 2};
    pid_t pids[3];

    for (int r = 0; r < 3; r++) /* before the group exists */
        pids[r] = spawn(profile_and_report, &ranks[r]);

    struct kvshm_leader *leader = open_ranks(3, later);
    assert_status(kvshm_leader_reserve(leader, &opts), KVSHM_INVALID);
    assert_error_has("0 of 3 ranks have reported");
    assert_status(kvshm_step_publish(leader, NULL, 0), KVSHM_INVALID);

    send_text(leader, "profile", KVSHM_MESSAGE_WANTS_REPLY);
    for (int r = 0; r < 3; r++) {
        const void *reply;
        size_t bytes;

        assert_ok(kvshm_message_reply(leader, r, PATIENCE_MS, &reply, &bytes));
        assert_int_equal(*(const int *)reply, r);
    }
    assert_ok(kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    assert_ok(kvshm_leader_reserve(leader, &opts));
    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 79 * 16);
    assert_status(kvshm_leader_reserve(leader, &opts), KVSHM_INVALID);
    for (int r = 0; r < 3; r++)
        assert_int_equal(join(pids[r]), 0);
}

TEST(a_rank_with_too_little_room_is_refused_by_name)
{
    struct kvshm_pool_opts opts = {.size = sizeof(opts), .n_blocks = 64, .max_seq_tokens = 64};
    struct kvshm_leader *leader = open_ranks(3, later);

    assert_ok(kvshm_worker_report(attach(leader, 0, NULL), 64));
    assert_ok(kvshm_worker_report(attach(leader, 1, NULL), 63));
    assert_status(kvshm_leader_reserve(leader, &opts), KVSHM_NEVER_FITS);
    assert_error_has("rank 1 of group");
    assert_error_has("has room for 63 blocks, not for a pool of 64");
    opts.n_blocks = 63;
    assert_ok(kvshm_leader_reserve(leader, &opts));

    struct kvshm_worker *late = attach(leader, 2, NULL);
    assert_ok(kvshm_worker_report(late, 0));
    assert_status(kvshm_worker_wait_pool(late, 0, NULL), KVSHM_NEVER_FITS);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_NEVER_FITS);
    assert_error_has("rank 2 of group");
}

TEST(the_reference_configuration_fits_in_40_mib_as_promised)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 65536, .max_seqs = 256,
                                         .max_seq_tokens = 131072};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 8, .pool = &pool};
    uint64_t promised;
    uint64_t taken = 0;

    assert_ok(kvshm_leader_shm_bytes(&opts, &promised));
    assert_in_range(promised, 1, 40 << 20);
    open_ranks(8, pool);
    for (int sync = 0; sync < 2; sync++) {
        struct stat file;
        char path[128];

        snprintf(path, sizeof(path), "/dev/shm/kvshm.%s%s", test_name(), sync ? ".sync" : "");
        assert_int_equal(stat(path, &file), 0);
        assert_int_equal(file.st_mode & 0777, 0600);
        assert_true(file.st_blocks * 512 >= file.st_size); /* reserved, not just sized */
        taken += file.st_size;
    }
    assert_int_equal(taken, promised);
}

TEST(messages_and_steps_arrive_in_the_order_they_were_sent)
{
    const struct kvshm_pool_opts opts = {sizeof(opts), .n_blocks = 8, .max_seq_tokens = 64};
    struct kvshm_leader *leader = open_ranks(1, later);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_step *step;

    send_text(leader, "before the pool", 0);
    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_MESSAGE);
    assert_ok(kvshm_leader_reserve(leader, &opts));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    send_text(leader, "", 0);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    send_text(leader, "with the ring full", 0);
    close_group(leader);

    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_MESSAGE);
    assert_message(worker, "before the pool");
    assert_int_equal(work(worker)->number, 1);
    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_MESSAGE);
    assert_message(worker, "");
    assert_int_equal(work(worker)->number, 2);
    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_MESSAGE);
    assert_message(worker, "with the ring full");
    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_CLOSED);
    assert_false(object_exists(test_name(), "") || object_exists(test_name(), ".sync"));
}

TEST(a_rank_in_mid_step_gets_a_message_ahead_of_later_steps)
{
    struct kvshm_leader *leader = open_ranks(1, (struct kvshm_pool_opts){.n_blocks = 8});
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_message *message;
    const struct kvshm_step *step;

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_status(kvshm_worker_recv(worker, 0, &message), KVSHM_TIMED_OUT);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    send_text(leader, "grammar mask", 0);
    assert_message(worker, "grammar mask");
    assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
    assert_int_equal(work(worker)->number, 2);
}

TEST(a_second_question_waits_for_the_replies_to_the_first)
{
    struct kvshm_leader *leader = open_ranks(1, later);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const void *reply;
    size_t bytes;

    assert_status(kvshm_message_reply(leader, 0, 0, &reply, &bytes), KVSHM_INVALID);
    send_text(leader, "one", KVSHM_MESSAGE_WANTS_REPLY);
    assert_status(kvshm_message_send(leader, "", 0, KVSHM_MESSAGE_WANTS_REPLY, 0), KVSHM_TIMED_OUT);
    assert_message(worker, "one");
    assert_ok(kvshm_worker_reply(worker, "1", 1));
    send_text(leader, "two", KVSHM_MESSAGE_WANTS_REPLY);
    assert_status(kvshm_message_reply(leader, 0, 0, &reply, &bytes), KVSHM_TIMED_OUT);
    assert_error_has("has not replied");
}

TEST(a_message_larger_than_its_ring_streams_on_one_thread)
{
    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.message_bytes = 257},
                                             (struct kvshm_pool_opts){.n_blocks = 8});
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_message *message;
    uint64_t random = 1;
    char data[5000];

    for (size_t i = 0; i < sizeof(data); i++)
        data[i] = (char)next_random(&random, 256);
    assert_status(kvshm_message_send(leader, data, sizeof(data), 0, 0), KVSHM_TIMED_OUT);
    assert_status(kvshm_step_publish(leader, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_message_send(leader, data, 1, 0, 0), KVSHM_INVALID);
    do
        assert_status(kvshm_worker_recv(worker, 0, &message), KVSHM_TIMED_OUT);
    while (kvshm_message_send(leader, data, sizeof(data), 0, 0) == KVSHM_TIMED_OUT);
    assert_ok(kvshm_worker_recv(worker, 0, &message));
    assert_int_equal(message->bytes, sizeof(data));
    assert_memory_equal(message->data, data, sizeof(data));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
}

enum {
    MILLION = 1000000,
    CHUNK_TOKENS = (1 << 20) / sizeof(uint32_t)
};

/* Gets the prompt whole as a message, and again in the payloads of its chunks. */
static void receive_million(const void *argument)
{
    const struct kvshm_message *prompt;
    const struct kvshm_step *step;
    const struct kvshm_view *view;
    struct kvshm_worker *worker;
    uint32_t position = 0;

    REQUIRE(!kvshm_worker_attach(test_name(), *(const int *)argument, NULL, PATIENCE_MS, &worker));
    REQUIRE(kvshm_worker_next(worker, PATIENCE_MS, &step) == KVSHM_MESSAGE);
    REQUIRE(!kvshm_worker_recv(worker, PATIENCE_MS, &prompt) && prompt->bytes == 4UL * MILLION);
    while (kvshm_worker_next(worker, PATIENCE_MS, &step) == KVSHM_OK) {
        REQUIRE(!kvshm_worker_upload(worker, NULL) && !kvshm_worker_view(worker, 0, &view));
        for (uint32_t i = 0; i < step->n_tokens; i++, position++)
            REQUIRE(((const uint32_t *)prompt->data)[position] == position + 7 &&
                    ((const uint32_t *)step->payload)[i] == position + 7 &&
                    view->positions[i] == position && view->slots[i] == position + 16);
        REQUIRE(!kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    }
    REQUIRE(position == MILLION);
    kvshm_worker_detach(worker);
}

TEST(a_million_token_prompt_passes_through_areas_of_1_mib)
{
    static const int ranks[] = {0, 1};
    static uint32_t chunk[CHUNK_TOKENS];
    pid_t pids[] = {spawn(receive_million, &ranks[0]), spawn(receive_million, &ranks[1])};
    struct kvshm_leader *leader = open_ranks(2, (struct kvshm_pool_opts){
                                                    .n_blocks = 65536,
                                                    .max_seqs = 2,
                                                    .max_seq_tokens = MILLION,
                                                    .max_step_tokens = CHUNK_TOKENS,
                                                });
    kvshm_seq seq = new_seq(leader, 7, MILLION);
    const struct kvshm_seq_info *info = info_of(leader, seq);

    assert_status(kvshm_step_publish(leader, info->tokens, 4UL * MILLION), KVSHM_TOO_LARGE);
    assert_ok(kvshm_message_send(leader, info->tokens, 4UL * MILLION, 0, PATIENCE_MS));
    admit(leader, seq);
    for (;;) {
        uint32_t left = MILLION - info->planned_tokens;

        assert_ok(kvshm_plan_tokens(leader, chunk, CHUNK_TOKENS));
        assert_ok(kvshm_step_publish(leader, chunk, 4UL * kvshm_plan_batch(leader)->n_tokens));
        commit(leader);
        if (!left)
            break;
        assert_ok(kvshm_seq_extend(leader, seq, left < CHUNK_TOKENS ? left : CHUNK_TOKENS, NULL));
    }
    assert_int_equal(probe(leader, 7, MILLION), MILLION - 16);
    close_group(leader);
    assert_int_equal(join(pids[0]), 0);
    assert_int_equal(join(pids[1]), 0);
}

TEST(a_group_finds_itself_in_the_environment)
{
    struct kvshm_worker *worker;

    assert_status(kvshm_worker_attach(NULL, 0, NULL, 0, &worker), KVSHM_INVALID);
    assert_error_has("$KVSHM_NAME is not set");
    setenv("KVSHM_NAME", test_name(), 1);
    setenv("KVSHM_RANKS", "3", 1);
    setenv("KVSHM_RANK", "2", 1);

    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){0}, later);
    enum kvshm_status status = kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, 0, &worker);
    unsetenv("KVSHM_NAME");
    unsetenv("KVSHM_RANKS");
    assert_ok(status);
    assert_string_equal(kvshm_leader_name(leader), test_name());
    assert_int_equal(kvshm_worker_get(worker)->rank, 2);
    assert_int_equal(kvshm_worker_get(worker)->n_ranks, 3);
    kvshm_worker_detach(worker);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_pool_is_sized_from_the_ranks_reports),
        CASE(a_rank_with_too_little_room_is_refused_by_name),
        CASE(the_reference_configuration_fits_in_40_mib_as_promised),
        CASE(messages_and_steps_arrive_in_the_order_they_were_sent),
        CASE(a_rank_in_mid_step_gets_a_message_ahead_of_later_steps),
        CASE(a_second_question_waits_for_the_replies_to_the_first),
        CASE(a_message_larger_than_its_ring_streams_on_one_thread),
        CASE(a_million_token_prompt_passes_through_areas_of_1_mib),
        CASE(a_group_finds_itself_in_the_environment),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

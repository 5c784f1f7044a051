/* SPDX-License-Identifier: Apache-2.0 */
/* The engine's bytes stay in /dev/shm no longer than their use, however the group ends. */
#include <signal.h>
#include <sys/wait.h>

#include "tests/support/support.h"

#define MARKER "a user's secret."

static char secret[4096]; /* ends with the marker, so that shorter bytes leave it there */

static struct kvshm_leader *lead(uint32_t recovery_ms)
{
    memset(secret, '-', sizeof(secret));
    memcpy(secret + sizeof(secret) - sizeof(MARKER), MARKER, sizeof(MARKER));
    return open_group(
        (struct kvshm_leader_opts){.name = test_name(), .recovery_ms = recovery_ms, .n_ranks = 1},
        (struct kvshm_pool_opts){.n_blocks = 8, .event_slots = 8});
}

static bool is_in_shm(void)
{
    return objects_contain(test_name(), MARKER);
}

static void finish_with(struct kvshm_worker *worker, const void *reply, size_t bytes)
{
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_next(worker, PATIENCE_MS, &step));
    assert_ok(kvshm_worker_done(worker, reply, bytes, 0));
}

TEST(a_payload_goes_when_its_step_is_committed_or_discarded)
{
    struct kvshm_leader *leader = lead(0);
    struct kvshm_worker *worker = attach(leader, 0, NULL);

    for (int discards = 0; discards < 2; discards++) {
        assert_ok(kvshm_step_publish(leader, secret, sizeof(secret)));
        work(worker);
        assert_true(is_in_shm());
        assert_ok(discards ? kvshm_step_discard(leader, 0) : kvshm_step_commit(leader, NULL, 0));
        assert_false(is_in_shm());
    }
}

TEST(a_sequences_data_goes_when_its_step_is_committed)
{
    struct kvshm_leader *leader = lead(0);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = (uint32_t[]){1}, .n_tokens = 1,
                                        .data = secret, .data_bytes = sizeof(secret)};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_memory_equal(work(worker)->started_data[0].data, secret, sizeof(secret));
    commit(leader);
    assert_false(is_in_shm());
}

TEST(a_reply_lasts_until_the_next_publication_and_can_be_its_payload)
{
    struct kvshm_leader *leader = lead(0);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_step *step;
    const void *reply;
    size_t bytes;

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    finish_with(worker, secret, sizeof(secret));
    assert_ok(kvshm_step_reply(leader, 0, &reply, &bytes));
    commit(leader);
    assert_ok(kvshm_step_publish(leader, reply, bytes));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_memory_equal(step->payload, secret, sizeof(secret));
    assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
    commit(leader);
    assert_false(is_in_shm());
}

TEST(a_message_goes_once_it_is_read_and_its_reply_with_the_next_question)
{
    struct kvshm_leader *leader = lead(0);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvshm_message *message;
    const void *reply = secret;
    size_t bytes = sizeof(secret);

    assert_ok(kvshm_message_send(leader, secret, sizeof(secret), 0, 0));
    assert_ok(kvshm_worker_recv(worker, 0, &message));
    run_step(leader, worker);
    assert_false(is_in_shm());

    assert_ok(kvshm_message_send(leader, secret, sizeof(secret), 0, 0));
    assert_ok(kvshm_worker_recv(worker, 0, &message));
    kvshm_leader_stats(leader); /* as the scheduler does in an idle group */
    assert_false(is_in_shm());

    /* The second question is the first's reply, passed on from where it lies. */
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_message_send(leader, reply, bytes, KVSHM_MESSAGE_WANTS_REPLY, 0));
        assert_ok(kvshm_worker_recv(worker, 0, &message));
        assert_memory_equal(message->data, secret, sizeof(secret));
        assert_ok(kvshm_worker_reply(worker, secret, i ? 1 : sizeof(secret)));
        assert_ok(kvshm_message_reply(leader, 0, 0, &reply, &bytes));
    }
    assert_false(is_in_shm());
}

/* It dies with the marker in a payload, a message, and the tokens of an event. */
static void lead_and_die(const void *recovery_ms)
{
    uint32_t tokens[17] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 17};
    kvshm_seq seq;

    setenv("CMOCKA_TEST_ABORT", "1", 1);

    struct kvshm_leader *leader = lead(*(const uint32_t *)recovery_ms);
    memcpy(tokens, MARKER, sizeof(MARKER));
    assert_ok(kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    if (!*(const uint32_t *)recovery_ms) /* a successor keeps the events */
        admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, secret, sizeof(secret)));
    assert_ok(kvshm_message_send(leader, secret, sizeof(secret), 0, 0));
    raise(SIGKILL);
}

/* The rank adds a reply with the marker. */
static struct kvshm_worker *outlive_leader(uint32_t recovery_ms)
{
    const struct kvshm_message *message;
    pid_t pid = spawn(lead_and_die, &recovery_ms);
    struct kvshm_worker *worker = attach(NULL, 0, NULL);

    assert_ok(kvshm_worker_report(worker, 8));
    assert_int_equal(join(pid), 128 + SIGKILL);
    finish_with(worker, MARKER, sizeof(MARKER));
    assert_ok(kvshm_worker_recv(worker, 0, &message));
    assert_true(is_in_shm());
    return worker;
}

TEST(the_last_member_of_a_crashed_group_erases_it_and_leaves_the_post_mortem)
{
    struct kvshm_inspector *inspector;
    const struct kvshm_report *report;

    detach(outlive_leader(0));
    assert_false(is_in_shm());
    assert_ok(kvshm_inspector_open(test_name(), &inspector));
    assert_ok(kvshm_inspector_report(inspector, KVSHM_REPORT_WHOLE, 0, &report));
    assert_true(report->n_rows == 1 && report->published == 1 && !report->n_findings);
    kvshm_report_free(report);
    kvshm_inspector_close(inspector);
}

TEST(a_successor_erases_what_its_predecessor_left)
{
    struct kvshm_worker *worker = outlive_leader(PATIENCE_MS);
    struct kvshm_leader *leader = lead(PATIENCE_MS);

    assert_status(kvshm_worker_next(worker, 0, &(const struct kvshm_step *){0}), KVSHM_TIMED_OUT);
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_false(is_in_shm());
}

static void be_the_whole_group_and_die(const void *argument)
{
    uint32_t tokens[17] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 17};
    struct kvshm_leader *leader = lead(0);
    kvshm_seq seq;

    (void)argument;
    memcpy(tokens, MARKER, sizeof(MARKER));
    attach(leader, 0, NULL);
    REQUIRE(!kvshm_seq_create(leader, &opts, &seq) &&
            !kvshm_seq_admit(leader, seq, 17, NULL, NULL));
    REQUIRE(!kvshm_step_publish(leader, secret, sizeof(secret)));
    raise(SIGSTOP);
}

static pid_t start_whole_group(void)
{
    pid_t pid = spawn(be_the_whole_group_and_die, NULL);

    assert_int_equal(waitpid(pid, NULL, WUNTRACED), pid);
    assert_true(is_in_shm());
    return pid;
}

TEST(where_all_died_at_once_the_next_group_to_start_erases_them)
{
    pid_t pid = start_whole_group();

    kill(pid, SIGKILL);
    join(pid);
    open_pool(8);
    assert_false(is_in_shm());
}

TEST(a_reader_gets_a_crashed_groups_last_events_and_erases_them_as_it_goes)
{
    pid_t pid = start_whole_group();
    const struct kvshm_event *event;
    struct kvshm_events *events;

    assert_ok(kvshm_events_open(test_name(), 0, &events));
    kill(pid, SIGKILL);
    join(pid);
    open_pool(8);
    assert_ok(kvshm_events_next(events, 0, &event));
    assert_ok(kvshm_events_next(events, 0, &event));
    assert_memory_equal(event->tokens, MARKER, sizeof(MARKER));
    kvshm_events_close(events);
    assert_false(is_in_shm());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_payload_goes_when_its_step_is_committed_or_discarded),
        CASE(a_sequences_data_goes_when_its_step_is_committed),
        CASE(a_reply_lasts_until_the_next_publication_and_can_be_its_payload),
        CASE(a_message_goes_once_it_is_read_and_its_reply_with_the_next_question),
        CASE(the_last_member_of_a_crashed_group_erases_it_and_leaves_the_post_mortem),
        CASE(a_successor_erases_what_its_predecessor_left),
        CASE(where_all_died_at_once_the_next_group_to_start_erases_them),
        CASE(a_reader_gets_a_crashed_groups_last_events_and_erases_them_as_it_goes),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

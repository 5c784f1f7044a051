/* SPDX-License-Identifier: Apache-2.0 */
/* Two relays in processes of their own, on a link of sockets that can damage what it carries. */
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

#include "src/relay/records.h"
#include "src/relay/relay.h"
#include "tests/support/support.h"

static int sockets[2];
static uint64_t damage_seed; /* zero for none */
static bool raises_version;  /* of the protocol, in the hub's first record */
static pid_t relays[2];

static const char *far_name(void)
{
    static char name[KVSHM_MAX_NAME + 1];

    snprintf(name, sizeof(name), "%s.far", test_name());
    return name;
}

static enum kvshm_status send_message(void *context, uint32_t host, const void *data, size_t bytes)
{
    (void)context;
    send(sockets[!host], data, bytes, MSG_NOSIGNAL);
    return KVSHM_OK;
}

static enum kvshm_status receive_message(void *context, uint32_t host, struct kvs_reader *message)
{
    static char buffer[1 << 17];
    ssize_t bytes = recv(sockets[!host], buffer, sizeof(buffer), MSG_DONTWAIT);

    (void)context;
    if (bytes <= 0)
        return KVSHM_WAIT;
    if (raises_version && bytes > 16 && buffer[8] == KVS_RECORD_GROUP)
        buffer[16]++;
    if (damage_seed && bytes > 16 &&
        (buffer[8] == KVS_RECORD_FRAME || buffer[8] == KVS_RECORD_REPLY) &&
        !next_random(&damage_seed, 3))
        buffer[8 + next_random(&damage_seed, (uint32_t)bytes - 8)] =
            (char)next_random(&damage_seed, 256);
    *message = (struct kvs_reader){buffer, (size_t)bytes};
    return KVSHM_OK;
}

static void run_relay(const void *host)
{
    static const char names[2][KVS_HOST_BYTES] = {"near", "far"};
    static const sig_atomic_t stop;
    struct kvs_relay_opts opts = {{send_message, receive_message, NULL},
                                  .host = host != NULL,
                                  .n_hosts = 2,
                                  .host_ranks = 1,
                                  .link_ms = PATIENCE_MS,
                                  .host_names = names,
                                  .stop = &stop};

    REQUIRE(!kvs_name_choose(host ? far_name() : test_name(), &opts.name));
    _exit(kvs_relay_run(&opts));
}

static void start_relays(void)
{
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    relays[0] = spawn(run_relay, NULL);
    relays[1] = spawn(run_relay, "far");
    close(sockets[0]);
    close(sockets[1]);
}

static struct kvshm_leader *open_hosts(uint32_t steps_in_flight, struct kvshm_worker **near,
                                       struct kvshm_worker **far)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.n_ranks = 2,
                                              .steps_in_flight = steps_in_flight,
                                              .message_bytes = 256,
                                              .payload_bytes = 64,
                                              .name = test_name()},
                   (struct kvshm_pool_opts){.n_blocks = 64,
                                            .block_tokens = 2,
                                            .max_seqs = 4,
                                            .max_seq_tokens = 256,
                                            .max_step_tokens = 27,
                                            GROUPS(GROUP("full", .block_tokens = 16),
                                                   GROUP("window", .span_tokens = 4))});

    start_relays();
    *near = attach(leader, 0, NULL);
    assert_ok(kvshm_worker_attach(far_name(), 1, NULL, PATIENCE_MS, far));
    return leader;
}

static void plan_at_random(struct kvshm_leader *leader, kvshm_seq seqs[3], uint64_t *random)
{
    for (kvshm_seq *seq = seqs; seq < seqs + 3; seq++) {
        if (!*seq) {
            *seq = new_seq(leader, 100 * next_random(random, 3), 1 + next_random(random, 9));
            admit(leader, *seq);
        } else if (!next_random(random, seq == seqs ? 200 : 6) ||
                   kvshm_seq_extend(leader, *seq, 1, NULL)) {
            assert_ok(kvshm_seq_free(leader, *seq));
            *seq = 0;
        }
    }
}

static void assert_has_rows(const struct kvshm_view *view, struct kvshm_leader *leader,
                            const kvshm_seq seqs[3])
{
    for (const kvshm_seq *seq = seqs; seq < seqs + 3; seq++)
        if (*seq) {
            const int32_t *ids;

            assert_ok(kvshm_seq_blocks(leader, *seq, 1, &ids, &(uint32_t){0}));
            assert_memory_equal(view->table + (size_t)info_of(leader, *seq)->row * view->row_width,
                                ids, view->row_width * sizeof(*ids));
        }
}

TEST(a_far_rank_sees_the_tables_of_a_near_one_whatever_the_rings_length)
{
    for (uint32_t steps_in_flight = 1; steps_in_flight <= 3; steps_in_flight++) {
        struct kvshm_worker *near;
        struct kvshm_worker *far;
        struct kvshm_leader *leader = open_hosts(steps_in_flight, &near, &far);
        kvshm_seq seqs[3] = {0};
        uint64_t random = steps_in_flight;

        for (uint64_t i = 0; i < 200; i++) {
            const struct kvshm_step *ours;
            const struct kvshm_step *theirs;
            const struct kvshm_view *view;
            const void *reply;
            size_t bytes;

            plan_at_random(leader, seqs, &random);
            assert_ok(kvshm_step_publish(leader, &i, sizeof(i)));
            assert_ok(kvshm_worker_next(near, 0, &ours));
            assert_ok(kvshm_worker_next(far, PATIENCE_MS, &theirs));
            assert_ok(kvshm_worker_view(far, 0, &view));
            assert_memory_equal(ours->tables[0], theirs->tables[0],
                                sizeof(int32_t) * 4 * view->row_width);
            assert_null(theirs->tables[1]); /* it is folded */
            assert_ok(kvshm_worker_view(far, 1, &view));
            if (next_random(&random, 4)) { /* or else the next upload is of whole rows */
                assert_ok(kvshm_worker_upload(far, NULL));
                assert_has_rows(view, leader, seqs);
            }
            assert_ok(kvshm_worker_done(near, NULL, 0, 0));
            assert_ok(kvshm_worker_done(far, theirs->payload, theirs->payload_bytes, 0));
            assert_ok(kvshm_step_wait(leader, PATIENCE_MS, NULL));
            assert_ok(kvshm_step_reply(leader, 1, &reply, &bytes));
            assert_true(bytes == sizeof(i) && memcmp(reply, &i, bytes) == 0);
            commit(leader);
        }
        close_group(leader);
        assert_status(kvshm_worker_next(far, PATIENCE_MS, &(const struct kvshm_step *){NULL}),
                      KVSHM_CLOSED);
        assert_int_equal(join(relays[0]) + join(relays[1]), 0);
        kvshm_worker_detach(far);
        assert_false(object_exists(far_name(), ""));
        close_all(NULL);
    }
}

TEST(a_sequences_data_and_its_end_cross_the_link_to_a_rank_that_polls)
{
    const struct kvshm_seq_opts opts = {sizeof(opts),  .request_id = 7, .tokens = (uint32_t[]){1},
                                        .n_tokens = 1, .data = "hello", .data_bytes = 6};
    struct kvshm_worker *near;
    struct kvshm_worker *far;
    struct kvshm_leader *leader = open_hosts(2, &near, &far);
    struct pollfd descriptor = {.events = POLLIN};
    const struct kvshm_step *step;
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    admit(leader, seq);
    assert_ok(kvshm_worker_fd(far, &descriptor.fd));
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        while (kvshm_worker_next(far, 0, &step) == KVSHM_TIMED_OUT) {
            assert_int_equal(poll(&descriptor, 1, PATIENCE_MS), 1);
            assert_ok(kvshm_worker_poll(far));
        }
        if (i == 0)
            assert_string_equal(step->started_data[0].data, "hello");
        else
            assert_true(step->n_finished == 1 && step->finished[0].request_id == 7);
        assert_ok(kvshm_worker_done(far, NULL, 0, 0));
        work(near);
        assert_ok(kvshm_step_wait(leader, PATIENCE_MS, NULL));
        commit(leader);
        assert_ok(kvshm_seq_finish(leader, seq));
    }
    close_group(leader);
    kvshm_worker_detach(far);
    assert_int_equal(join(relays[0]) + join(relays[1]), 0);
}

TEST(messages_replies_failures_and_a_departure_cross_the_link)
{
    struct kvshm_worker *near;
    struct kvshm_worker *far;
    struct kvshm_leader *leader = open_hosts(2, &near, &far);
    const struct kvshm_message *message;
    const struct kvshm_step *step;
    char text[1001] = "";
    const void *reply;
    size_t bytes;

    memset(text, 'x', sizeof(text) - 1);
    while (kvshm_message_send(leader, text, sizeof(text), KVSHM_MESSAGE_WANTS_REPLY, 0)) {
        assert_status(kvshm_worker_recv(near, 0, &message), KVSHM_TIMED_OUT);
        assert_status(kvshm_worker_recv(far, 1, &message), KVSHM_TIMED_OUT);
    }
    assert_ok(kvshm_worker_recv(near, 0, &message));
    assert_ok(kvshm_worker_recv(far, PATIENCE_MS, &message));
    assert_string_equal(message->data, text);
    assert_ok(kvshm_worker_reply(far, "yes", 4));
    assert_ok(kvshm_message_reply(leader, 1, PATIENCE_MS, &reply, &bytes));
    assert_string_equal(reply, "yes");

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(near);
    assert_ok(kvshm_worker_next(far, PATIENCE_MS, &step));
    assert_ok(kvshm_worker_fail(far, "out of memory", 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_STEP_FAILED);
    assert_error_has(" on far, step 1, ");
    assert_error_has("failed step 1: out of memory");
    assert_ok(kvshm_step_discard(leader, PATIENCE_MS));

    kvshm_worker_detach(far);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
    assert_error_has("has left the group");
    close_group(leader);
    assert_int_equal(join(relays[0]) + join(relays[1]), 0);
}

TEST(damage_on_the_link_ends_a_relay_with_an_error_and_crashes_nobody)
{
    int n_refused = 0;

    for (uint64_t seed = 1; seed <= 40; seed++) {
        struct kvshm_worker *near;
        struct kvshm_worker *far;
        const struct kvshm_step *step;
        kvshm_seq seqs[3] = {0};
        uint64_t random = damage_seed = seed;
        struct kvshm_leader *leader = open_hosts(2, &near, &far);

        do {
            plan_at_random(leader, seqs, &random);
            assert_ok(kvshm_step_publish(leader, NULL, 0));
            work(near);
        } while (!kvshm_worker_next(far, 50, &step) && !kvshm_worker_upload(far, NULL) &&
                 !kvshm_worker_done(far, "reply", 5, 0) && !kvshm_step_wait(leader, 50, NULL) &&
                 !kvshm_step_commit(leader, NULL, 0));
        assert_ok(kvshm_leader_audit(leader));
        close_group(leader);
        kvshm_worker_detach(far);
        for (int host = 0; host < 2; host++) {
            kill(relays[host], SIGKILL);

            int status = join(relays[host]);
            assert_true(status != 1 && (status < 128 || status == 128 + SIGKILL));
            n_refused += status == KVSHM_CORRUPT;
        }
        kvshm_group_remove(far_name());
        close_all(NULL);
    }
    damage_seed = 0;
    assert_true(n_refused > 0);
}

TEST(neither_host_keeps_a_payload_a_message_or_a_reply_that_has_had_its_use)
{
    static const char secret[] = "a user's secret";
    struct kvshm_worker *ranks[2];
    struct kvshm_leader *leader = open_hosts(2, &ranks[0], &ranks[1]);
    const struct kvshm_message *message;
    const struct kvshm_step *step;

    for (size_t bytes = sizeof(secret), i = 0; i < 2; i++, bytes = 1) {
        assert_ok(
            kvshm_message_send(leader, secret, bytes, KVSHM_MESSAGE_WANTS_REPLY, PATIENCE_MS));
        assert_ok(kvshm_step_publish(leader, secret, bytes));
        for (int r = 0; r < 2; r++) {
            assert_ok(kvshm_worker_recv(ranks[r], PATIENCE_MS, &message));
            assert_ok(kvshm_worker_next(ranks[r], PATIENCE_MS, &step));
            assert_memory_equal(step->payload, secret, bytes);
            assert_ok(kvshm_worker_reply(ranks[r], secret, bytes));
            assert_ok(kvshm_worker_done(ranks[r], secret, bytes, PATIENCE_MS));
        }
        commit(leader);
    }
    assert_false(objects_contain(test_name(), secret + 1));
    assert_false(objects_contain(far_name(), secret + 1));
    assert_status(kvshm_leader_hand_over(leader), KVSHM_INVALID);
    close_group(leader);
    kvshm_worker_detach(ranks[1]);
    assert_int_equal(join(relays[0]) + join(relays[1]), 0);
}

TEST(a_relay_of_another_protocol_version_is_refused_and_both_relays_end)
{
    open_group((struct kvshm_leader_opts){.n_ranks = 2, .name = test_name()},
               (struct kvshm_pool_opts){.n_blocks = 64, .max_seq_tokens = 32});
    raises_version = true;
    start_relays();
    raises_version = false;
    assert_int_equal(join(relays[1]), KVSHM_INVALID);
    assert_int_equal(join(relays[0]), KVSHM_PEER_DEAD);
    assert_false(object_exists(far_name(), ""));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_far_rank_sees_the_tables_of_a_near_one_whatever_the_rings_length),
        CASE(a_sequences_data_and_its_end_cross_the_link_to_a_rank_that_polls),
        CASE(messages_replies_failures_and_a_departure_cross_the_link),
        CASE(damage_on_the_link_ends_a_relay_with_an_error_and_crashes_nobody),
        CASE(neither_host_keeps_a_payload_a_message_or_a_reply_that_has_had_its_use),
        CASE(a_relay_of_another_protocol_version_is_refused_and_both_relays_end),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

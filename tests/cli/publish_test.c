/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm events --zmq, from a subscriber's side. It runs in the build folder. */
#include <endian.h>
#include <msgpack.h>
#include <zmq.h>

#include "tests/support/support.h"

static void *context;

static const char *endpoint(const char *role)
{
    static char texts[2][128];
    char *text = texts[role[0] == 'r'];

    snprintf(text, sizeof(*texts), "ipc://@%s-%s", test_name(), role);
    return text;
}

static void publish(const void *name)
{
    execl("./kvshm", "kvshm", "events", name, "--endpoint", endpoint("live"), "--replay-endpoint",
          endpoint("replay"), "--topic", "kv@pod@model", "--dp-rank", "3", NULL);
    _exit(127);
}

static void *open_socket(int type, const char *role)
{
    void *socket = zmq_socket(context, type);

    zmq_setsockopt(socket, ZMQ_RCVTIMEO, &(int){PATIENCE_MS}, sizeof(int));
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    if (type == ZMQ_SUB)
        zmq_setsockopt(socket, ZMQ_SUBSCRIBE, "kv@", 3);
    assert_int_equal(zmq_connect(socket, endpoint(role)), 0);
    return socket;
}

/* Returns the batch's number. `text` gets its payload, as msgpack-c prints it. */
static uint64_t receive(void *socket, char text[static 4096])
{
    char frame[4096];
    uint64_t number;
    msgpack_unpacked batch;
    int topic_bytes = zmq_recv(socket, frame, sizeof(frame), 0);

    assert_int_equal(zmq_recv(socket, &number, sizeof(number), 0), sizeof(number));
    assert_int_equal(topic_bytes, number == UINT64_MAX ? 0 : strlen("kv@pod@model"));

    int bytes = zmq_recv(socket, frame, sizeof(frame), 0);
    assert_in_range(bytes, number != UINT64_MAX, number == UINT64_MAX ? 0 : sizeof(frame));
    msgpack_unpacked_init(&batch);
    if (bytes) {
        assert_int_equal(msgpack_unpack_next(&batch, frame, (size_t)bytes, NULL),
                         MSGPACK_UNPACK_SUCCESS);
        msgpack_object_print_buffer(text, 4096, batch.data);
    }
    msgpack_unpacked_destroy(&batch);
    return be64toh(number);
}

static void request(void *socket, uint64_t first)
{
    zmq_send(socket, "", 0, ZMQ_SNDMORE);
    zmq_send(socket, &(uint64_t){htobe64(first)}, sizeof(first), 0);
}

static uint64_t receive_replayed(void *socket, char text[static 4096])
{
    assert_int_equal(zmq_recv(socket, NULL, 0, 0), 0);
    return receive(socket, text);
}

TEST(a_late_subscriber_gets_the_snapshot_by_replay_and_the_end_live)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 4, .event_slots = 64);
    const uint8_t digest[KVSHM_KEY_BYTES] = {[30] = 1, [31] = 2};
    const struct kvshm_key_opts keys = {sizeof(keys), .adapter = "a\033\xc2\x9b\xff"};
    const uint32_t tokens[] = {5, 6, 7, 8};
    struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_OWN_KEYS, .tokens = tokens,
                                  .n_tokens = 4};
    kvshm_seq seq;
    char text[4096];

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    assert_ok(kvshm_seq_add_keys(leader, seq, digest, 1));
    prefill(leader, seq);
    opts = (struct kvshm_seq_opts){sizeof(opts), .tokens = tokens, .n_tokens = 4, .keys = &keys};
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    prefill(leader, seq);

    pid_t pid = spawn(publish, kvshm_leader_name(leader));
    context = zmq_ctx_new();

    void *live = open_socket(ZMQ_SUB, "live");
    void *replays = open_socket(ZMQ_DEALER, "replay");
    zmq_send(replays, "nonsense", 8, 0);
    request(replays, 0);
    assert_int_equal(receive_replayed(replays, text), 0);
    check_text(text, ", [{\"type\"=>\"AllBlocksCleared\"}, {", __FILE__, __LINE__);
    check_text(text,
               "{\"type\"=>\"BlockStored\", \"block_hashes\"=>[258], \"medium\"=>\"GPU\", "
               "\"group_idx\"=>0, \"parent_block_hash\"=>nil, \"token_ids\"=>[5, 6, 7, 8], "
               "\"block_size\"=>4, \"lora_id\"=>nil, \"lora_name\"=>nil, "
               "\"kv_cache_spec_kind\"=>\"full_attention\"}",
               __FILE__, __LINE__);
    check_text(text, "\"lora_name\"=>\"a????\"", __FILE__, __LINE__);
    check_text(text, "}], 3]", __FILE__, __LINE__);
    assert_int_equal(receive_replayed(replays, text), UINT64_MAX);

    /* A subscription takes effect a little after it is made. */
    for (uint64_t epoch = 1; zmq_poll(&(zmq_pollitem_t){live, .events = ZMQ_POLLIN}, 1, 50) < 1;
         epoch++) {
        assert_true(epoch < PATIENCE_MS / 50);
        assert_ok(kvshm_leader_set_epoch(leader, epoch));
    }
    receive(live, text);
    check_text(text, "AllBlocksCleared", __FILE__, __LINE__);
    close_group(leader);
    assert_int_equal(join(pid), 0);
    zmq_close(live);
    zmq_close(replays);
    zmq_ctx_term(context);
}

TEST(a_host_block_is_published_as_vllms_offloading_does)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){.n_blocks = 4, .host_blocks = 4, .event_slots = 64});
    struct kvshm_worker *worker = attach(leader, 0, "host");
    uint32_t kv[4] = {0};
    char text[4096];

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){kv, sizeof(*kv)}, 1));
    admit(leader, new_seq(leader, 0, 17));
    run_step(leader, worker);
    run_step(leader, worker);

    pid_t pid = spawn(publish, kvshm_leader_name(leader));
    context = zmq_ctx_new();

    void *replays = open_socket(ZMQ_DEALER, "replay");
    request(replays, 0);
    assert_int_equal(receive_replayed(replays, text), 0);
    check_text(text, "\"medium\"=>\"GPU\"", __FILE__, __LINE__);
    check_text(text,
               "\"medium\"=>\"CPU\", \"group_idx\"=>0, \"parent_block_hash\"=>nil, "
               "\"token_ids\"=>[], \"block_size\"=>0, \"lora_id\"=>nil, \"lora_name\"=>nil, ",
               __FILE__, __LINE__);
    close_group(leader);
    assert_int_equal(join(pid), 0);
    zmq_close(replays);
    zmq_ctx_term(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_late_subscriber_gets_the_snapshot_by_replay_and_the_end_live),
        CASE(a_host_block_is_published_as_vllms_offloading_does),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

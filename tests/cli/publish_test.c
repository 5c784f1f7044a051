/* SPDX-License-Identifier: Apache-2.0 */
/* The bytes that kvshm events --zmq sends. tests/routers/ checks what routers make of them. */
#include <msgpack.h>

#include "tests/routers/sockets.h"

static struct batch batch;
static char text[4096];

#define assert_batch_has(part) check_text(text, part, __FILE__, __LINE__)

/* Receive batches until one has `part`. `text` gets its payload, as msgpack-c prints it. */
static void receive_until(void *socket, const char *part)
{
    text[0] = '\0';
    for (int i = 0; !strstr(text, part); i++) {
        msgpack_unpacked unpacked;

        assert_true(i < PATIENCE_MS / 1000); /* an idle publisher sends a batch each second */
        receive(socket, &batch);
        msgpack_unpacked_init(&unpacked);
        assert_int_equal(msgpack_unpack_next(&unpacked, batch.payload, batch.bytes, NULL),
                         MSGPACK_UNPACK_SUCCESS);
        msgpack_object_print_buffer(text, sizeof(text), unpacked.data);
        msgpack_unpacked_destroy(&unpacked);
    }
}

TEST(a_late_subscriber_gets_a_snapshot_and_the_end)
{
    struct kvshm_leader *leader = OPEN(.block_tokens = 4, .event_slots = 64);
    const uint8_t digest[KVSHM_KEY_BYTES] = {[30] = 1, [31] = 2};
    const struct kvshm_key_opts keys = {sizeof(keys), .adapter = "a\033\xc2\x9b\xff"};
    const uint32_t tokens[] = {5, 6, 7, 8};
    struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_OWN_KEYS, .tokens = tokens,
                                  .n_tokens = 4};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    assert_ok(kvshm_seq_add_keys(leader, seq, digest, 1));
    prefill(leader, seq);
    opts = (struct kvshm_seq_opts){sizeof(opts), .tokens = tokens, .n_tokens = 4, .keys = &keys};
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    prefill(leader, seq);

    pid_t pid = spawn(publish, kvshm_leader_name(leader));
    void *context = zmq_ctx_new();
    void *live = open_socket(context, ZMQ_SUB, zmq_connect);

    receive_until(live, "BlockStored");
    assert_batch_has(", [{\"type\"=>\"AllBlocksCleared\"}, {");
    assert_batch_has("{\"type\"=>\"BlockStored\", \"block_hashes\"=>[258], \"medium\"=>\"GPU\", "
                     "\"group_idx\"=>0, \"parent_block_hash\"=>nil, \"block_size\"=>4, "
                     "\"lora_id\"=>nil, \"lora_name\"=>nil, "
                     "\"kv_cache_spec_kind\"=>\"full_attention\", \"token_ids\"=>[5, 6, 7, 8]}");
    assert_batch_has("\"lora_name\"=>\"a????\"");
    assert_batch_has("}], 3]");
    /* llm-d takes a hash only as a uint64. */
    assert_non_null(memmem(batch.payload, batch.bytes, "\xcf\0\0\0\0\0\0\1\2", 9));

    close_group(leader);
    receive_until(live, ", [{\"type\"=>\"AllBlocksCleared\"}], 3]");
    assert_int_equal(join(pid), 0);
    zmq_close(live);
    zmq_ctx_term(context);
}

TEST(a_replay_from_one_has_the_kept_batches_and_one_from_zero_has_none)
{
    struct kvshm_leader *leader = OPEN(.event_slots = 64);
    void *context = zmq_ctx_new();
    void *replays = open_socket(context, ZMQ_DEALER, zmq_connect);

    cache_prompt(leader, 0, 17);
    spawn(publish, kvshm_leader_name(leader));
    zmq_send(replays, "nonsense", 8, 0);
    request(replays, 0);
    receive(replays, &batch);
    assert_int_equal(batch.number, UINT64_MAX);
    request(replays, 1);
    receive_until(replays, "BlockStored");
    zmq_close(replays);
    zmq_ctx_term(context);
}

/* The pool has room for three blocks, so the second prompt evicts the first. */
TEST(a_host_block_has_its_tokens_if_the_publisher_saw_it_in_the_pool)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){
                       .block_tokens = 4, .n_blocks = 4, .host_blocks = 8, .event_slots = 64});
    struct kvshm_worker *worker = attach(leader, 0, "host");
    uint32_t kv[4] = {0};

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){kv, sizeof(*kv)}, 1));
    for (uint32_t first = 100; first <= 200; first += 100) {
        kvshm_seq seq = new_seq(leader, first, 12);

        admit(leader, seq);
        run_step(leader, worker);
        assert_ok(kvshm_seq_free(leader, seq));
        run_step(leader, worker);
    }
    spawn(publish, kvshm_leader_name(leader));

    void *context = zmq_ctx_new();
    void *live = open_socket(context, ZMQ_SUB, zmq_connect);

    receive_until(live, "CPU");
    assert_batch_has("\"medium\"=>\"CPU\", \"group_idx\"=>0, \"parent_block_hash\"=>nil, "
                     "\"block_size\"=>4, \"lora_id\"=>nil, \"lora_name\"=>nil, "
                     "\"kv_cache_spec_kind\"=>\"full_attention\", \"token_ids\"=>[200, 201, ");
    assert_batch_has("\"medium\"=>\"CPU\", \"group_idx\"=>0, \"parent_block_hash\"=>nil, "
                     "\"block_size\"=>0, \"lora_id\"=>nil, \"lora_name\"=>nil, "
                     "\"kv_cache_spec_kind\"=>\"full_attention\", \"token_ids\"=>[]}");

    /* Loading the first prompt reveals its tokens. */
    admit(leader, new_seq(leader, 100, 12));
    run_step(leader, worker);
    receive_until(live, "\"medium\"=>\"CPU\", \"group_idx\"=>0, \"parent_block_hash\"=>nil, "
                        "\"block_size\"=>4, \"lora_id\"=>nil, \"lora_name\"=>nil, "
                        "\"kv_cache_spec_kind\"=>\"full_attention\", \"token_ids\"=>[100, 101, ");
    assert_batch_has("\"medium\"=>\"CPU\", \"group_idx\"=>0}");
    zmq_close(live);
    zmq_ctx_term(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_late_subscriber_gets_a_snapshot_and_the_end),
        CASE(a_replay_from_one_has_the_kept_batches_and_one_from_zero_has_none),
        CASE(a_host_block_has_its_tokens_if_the_publisher_saw_it_in_the_pool),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

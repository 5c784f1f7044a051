/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The relays' records, byte for byte. Each struct is filled by name with 1, 2, 3, ... in the order
 * of the wire. If a test here has to change, so does KVS_WIRE_VERSION.
 */
#include <stdlib.h>

#include "shm/model.h"
#include "src/relay/part.h"
#include "src/relay/rank_state.h"
#include "tests/support/support.h"

static struct kvs_writer writer;

static void begin_record(void)
{
    kvs_writer_reset(&writer);
    kvs_writer_record(&writer, 0, 0);
}

static struct kvs_reader record_content(void)
{
    struct kvs_reader message = {writer.data + sizeof(uint64_t), writer.bytes - sizeof(uint64_t)};
    struct kvs_reader content;

    assert_true(kvs_reader_record(&message, &(struct kvs_record){0}, &content));
    return content;
}

/* A field's value as a number. For a text, that is its first byte. */
static uint64_t number_at(const char *at, uint32_t bytes)
{
    uint64_t wide;
    uint32_t narrow;

    if (bytes == sizeof(wide))
        return *(uint64_t *)memcpy(&wide, at, bytes);
    return bytes == sizeof(narrow) ? *(uint32_t *)memcpy(&narrow, at, bytes) : (uint8_t)*at;
}

/* The fields come as 1, 2, 3, ... in `bytes`, read back the same, and are refused if cut short. */
static void check_wire(const struct kvs_fields *fields, const void *sent, size_t bytes)
{
    void *received = calloc(1, fields->struct_bytes);

    begin_record();
    kvs_writer_put_structs(&writer, fields, sent, 1);

    struct kvs_reader content = record_content();
    const char *at = content.at;
    assert_int_equal(content.left, bytes);
    for (uint32_t i = 0; i < fields->count; at += fields->list[i++].bytes)
        assert_int_equal(number_at(at, fields->list[i].bytes), i + 1);
    assert_false(
        kvs_reader_get_structs(&(struct kvs_reader){content.at, bytes - 1}, fields, received, 1));
    assert_true(kvs_reader_get_structs(&content, fields, received, 1));
    assert_int_equal(kvs_fields_compare(fields, sent, received), 0);
    free(received);
}

/* For a struct that is sent whole, so that a member which its list lacks fails the test. */
#define CHECK_WHOLE(name, ...)                                                                     \
    check_wire(&name##_fields, &(struct name){__VA_ARGS__}, sizeof(struct name))

TEST(each_struct_goes_whole_and_in_the_order_of_wire_version_4)
{
    assert_int_equal(KVS_WIRE_VERSION, 4);
    CHECK_WHOLE(kvs_params, .n_ranks = 1, .steps_in_flight = 2, .payload_bytes = 3,
                .reply_bytes = 4, .message_bytes = 5, .stall_ms = 6, .recovery_ms = 7,
                .n_stages = 8, .n_beacons = 9);
    CHECK_WHOLE(kvs_group_shape, .content = 1, .n_blocks = 2, .row_width = 3, .fold_cells = 4,
                .kernel_block_tokens = 5, .split = 6, .cp_ranks = 7, .cp_interleave = 8,
                .tokens_per_slot = 9, .checkpoint_align = 10, .stages = 11, .span_tokens = 12,
                .flags = 13, .kind = {14});
    CHECK_WHOLE(kvs_frame_head, .step = 1, .n_entries = 2, .n_released = 3, .n_started = 4,
                .n_edits = 5, .n_copies = 6, .n_clears = 7, .n_transfers = 8, .n_moves = 9,
                .payload_bytes = 10, .model_id_bytes = 11, .n_finished = 12, .data_bytes = 13,
                .n_store_transfers = 14, .n_store_moves = 15, .store_lease = 16);
    CHECK_WHOLE(kvs_edit, .group = 1, .row = 2, .start = 3, .n_cells = 4, .n_ids = 5);
    CHECK_WHOLE(kvs_piece, .after_step = 1, .message_bytes = 2, .offset = 3, .piece_bytes = 4,
                .wants_reply = 5, .sent_ns = 6);
    CHECK_WHOLE(kvs_counters, .published = 1, .message_head = 2, .aborted = 3, .committed = 4,
                .reserved = 5, .closed = 6);
    CHECK_WHOLE(kvs_reply_head, .failed_step = 1, .ring_entry = 2, .bytes = 3);
    CHECK_WHOLE(kvs_report, .ticket = 1, .valid_tokens = 2);
}

TEST(a_shape_goes_whole_but_for_its_events_and_cache_groups)
{
    const struct kvs_shape shape = {.pool = {.n_blocks = 1,
                                             .n_groups = 2,
                                             .max_seqs = 3,
                                             .max_seq_tokens = 4,
                                             .max_step_tokens = 5,
                                             .steps_in_flight = 6,
                                             .hash_tokens = 7,
                                             .align_tokens = 8,
                                             .draft_tokens = 9,
                                             .peek_tokens = 10,
                                             .n_stages = 11,
                                             .checkpoint_margin = 12},
                                    .model_tokens = 13,
                                    .max_clears = 14,
                                    .max_moves = 15,
                                    .has_connector = 16,
                                    .host_blocks = 17,
                                    .store = {18},
                                    .kv_format = 19,
                                    .n_partial_keys = 20,
                                    .caching = 21,
                                    .eviction = {22}};

    check_wire(&kvs_shape_fields, &shape,
               sizeof(shape) - sizeof(shape.events) - sizeof(shape.groups));
}

static struct kvs_rank_state load_numbered_rank(void)
{
    static struct kvs_rank rank = {.done = 2,
                                   .message_tail = 3,
                                   .answered = 4,
                                   .n_reports = 5,
                                   .capacity = 6,
                                   .recovery_generation = 7,
                                   .n_orphans = 8,
                                   .step = 9,
                                   .phase_since_ns = 10,
                                   .worked_ns = 11,
                                   .mailed_ns = 12,
                                   .declared_until_ns = 13,
                                   .declared_since_ns = 14,
                                   .failed_step = 15,
                                   .phase = 16,
                                   .pid = 17,
                                   .restarts = 18,
                                   .declared = {19},
                                   .failure = {20},
                                   .gpu_node = 21,
                                   .staging_node = 22,
                                   .tier_node = 23,
                                   .part_digest = 24,
                                   .part_bytes = 25,
                                   .cpus = {26},
                                   .warning = {27},
                                   .comm_request = 29,
                                   .comm_failure = 30,
                                   .comm_round = 31,
                                   .comm_id = {32}};
    struct kvs_rank_state state = {.is_alive = 1};

    kvs_model_write(&rank.model, &(struct kvs_model){.id = {28}});
    kvs_rank_state_load_progress(&state, &rank);
    kvs_rank_state_load_outline(&state, &rank);
    return state;
}

TEST(every_field_of_a_rank_is_loaded_sent_and_stored_and_its_times_are_shifted)
{
    static struct kvs_rank copy;
    struct kvs_rank_state sent = load_numbered_rank();
    struct kvs_rank_state stored = {.is_alive = 1};

    check_wire(&kvs_rank_state_fields, &sent, 1824);
    kvs_rank_state_store(&copy, &sent, &(struct kvs_rank_state){0}, 100);
    kvs_rank_state_load_progress(&stored, &copy);
    kvs_rank_state_load_outline(&stored, &copy);
    sent.phase_since_ns += 100;
    sent.worked_ns += 100;
    sent.mailed_ns += 100;
    sent.declared_until_ns += 100;
    sent.declared_since_ns += 100;
    assert_int_equal(kvs_fields_compare(&kvs_rank_state_fields, &sent, &stored), 0);
}

TEST(only_the_changed_fields_of_a_rank_are_sent_and_an_unknown_field_is_refused)
{
    const struct kvs_fields *fields = &kvs_rank_state_fields;
    struct kvs_rank_state received = load_numbered_rank();
    struct kvs_rank_state sent = received;

    sent.done++;
    sent.phase++;
    begin_record();
    kvs_writer_put_changes(&writer, fields, &sent, kvs_fields_compare(fields, &sent, &received));

    struct kvs_reader content = record_content();
    assert_int_equal(content.left, sizeof(uint32_t) + sizeof(sent.done) + sizeof(sent.phase));
    assert_true(kvs_reader_get_changes(&content, fields, &received));
    assert_int_equal(kvs_fields_compare(fields, &sent, &received), 0);

    begin_record();
    kvs_writer_put_changes(&writer, fields, &sent, 1U << (fields->count - 1));
    content = record_content();

    struct kvs_fields fewer = *fields;
    fewer.count--;
    assert_false(kvs_reader_get_changes(&content, &fewer, &received));
}

/* Rank 0's part plays the rank's own host, and rank 1's the leader's host. */
TEST(numa_node_0_is_sent_though_the_rank_attached_before_the_relays_first_look)
{
    static struct kvs_part sender;
    static struct kvs_part receiver;
    struct kvs_segment segment = {.fd = -1, .sync_fd = -1};

    open_group((struct kvshm_leader_opts){.n_ranks = 2, .name = test_name()},
               (struct kvshm_pool_opts){.n_blocks = 64, .max_seq_tokens = 32});
    assert_ok(kvs_name_choose(test_name(), &segment.name));
    assert_ok(kvs_segment_open(&segment, true));
    kvs_part_init(&sender);
    kvs_part_init(&receiver);

    kvs_segment_rank(&segment, 0)->pid = 1;
    kvs_segment_rank(&segment, 0)->gpu_node = 0;
    kvs_writer_reset(&writer);
    kvs_part_write(&sender, &segment, 0, &writer);

    const struct kvs_record record = {.type = KVS_RECORD_RANK, .index = 1};
    struct kvs_reader content = record_content();
    assert_ok(kvs_part_read(&receiver, &segment, &record, &content, 0));
    assert_int_equal(kvs_segment_rank(&segment, 1)->gpu_node, 0);
    assert_int_equal(kvs_segment_rank(&segment, 1)->tier_node, KVSHM_NO_NODE);
    kvs_segment_close(&segment);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(each_struct_goes_whole_and_in_the_order_of_wire_version_4),
        CASE(a_shape_goes_whole_but_for_its_events_and_cache_groups),
        CASE(every_field_of_a_rank_is_loaded_sent_and_stored_and_its_times_are_shifted),
        CASE(only_the_changed_fields_of_a_rank_are_sent_and_an_unknown_field_is_refused),
        CASE(numa_node_0_is_sent_though_the_rank_attached_before_the_relays_first_look),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

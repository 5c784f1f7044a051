/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/leader.h"
#include "tests/support/support.h"
#include "workers/device/packet.h"

static struct kvshm_leader *open_small(void)
{
    return open_group((struct kvshm_leader_opts){.reply_bytes = 8},
                      (struct kvshm_pool_opts){.n_blocks = 16, .max_step_tokens = 64});
}

TEST(slots_do_not_wrap_at_32_bits)
{
    const int32_t row[] = {1 << 27, (1 << 28) - 1};
    const struct kvs_packet_group shifted = {.block_tokens = 16, .block_shift = 4};
    const struct kvs_packet_group divided = {.block_tokens = 48, .block_shift = KVS_NO_SHIFT};

    assert_int_equal(kvs_packet_token_slot(row, shifted, 0), INT64_C(2147483648));
    assert_int_equal(kvs_packet_token_slot(row, shifted, 31), INT64_C(4294967295));
    assert_int_equal(kvs_packet_token_slot(row, divided, 50), INT64_C(12884901842));
}

TEST(a_rank_can_upload_the_next_step_before_it_finishes_this_one)
{
    struct kvshm_leader *leader = open_small();
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    kvshm_seq seq = new_seq(leader, 0, 16);
    const struct kvshm_step *steps[2];
    const struct kvshm_view *view;

    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_worker_next(worker, 0, &steps[i]));
        assert_ok(kvshm_worker_upload(worker, NULL));
    }
    assert_ok(kvshm_worker_view(worker, 0, &view));
    assert_int_equal(view->positions[0], 16);
    assert_int_equal(view->slots[0], 32);
    assert_int_equal(steps[0]->tables[0][1], KVSHM_NULL_BLOCK);
    assert_int_equal(steps[1]->tables[0][1], 2);

    assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
    commit(leader);
    assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_TIMED_OUT);
    assert_error_has("step 2, running for");
}

TEST(a_download_stays_inside_the_views)
{
    struct kvshm_worker *worker = attach(open_small(), 0, NULL);
    const struct kvshm_view *view;
    int64_t copy[65];

    assert_status(kvshm_worker_view(worker, 0, &view), KVSHM_INVALID);
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_status(kvshm_worker_view(worker, 1, &view), KVSHM_INVALID);
    assert_ok(kvshm_worker_view(worker, 0, &view));
    assert_ok(kvshm_worker_download(worker, copy, view->slots, 64 * sizeof(*copy), 0));
    assert_status(kvshm_worker_download(worker, copy, view->slots, sizeof(copy), 0), KVSHM_INVALID);
    assert_status(kvshm_worker_download(worker, copy, copy, 8, 0), KVSHM_INVALID);
}

TEST(a_frame_out_of_bounds_is_refused_before_it_is_used)
{
    struct kvshm_leader *leader = open_small();
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    const struct kvs_frame *frame = &leader->segment.frames[1];
    uint32_t *const fields[] = {
        &frame->head->n_entries,     &frame->head->n_released,
        &frame->head->n_started,     &frame->head->n_edits,
        &frame->head->payload_bytes, &frame->entries->row,
        &frame->entries->n_tokens,   &frame->started->row,
        &frame->edits->group,        &frame->edits->row,
        &frame->edits->start,        &frame->edits->n_cells,
        &frame->edits->n_ids,        &frame->entries->computed_tokens,
        &frame->head->n_finished,    &frame->head->data_bytes,
        frame->data_sizes,
    };
    const struct kvshm_step *step;

    admit(leader, new_seq(leader, 0, 20));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (size_t i = 0; i < COUNT(fields); i++) {
        uint32_t sound = *fields[i];

        *fields[i] = UINT32_MAX;
        assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_CORRUPT);
        *fields[i] = sound;
    }
    assert_ok(kvshm_worker_next(worker, 0, &step));
    frame->tables[0][1] = -1;
    assert_status(kvshm_worker_upload(worker, NULL), KVSHM_CORRUPT);
    assert_error_has("holds block -1 of 16");
}

TEST(a_message_or_a_reply_out_of_bounds_is_refused)
{
    struct kvshm_leader *leader = open_small();
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    struct kvs_segment *segment = &leader->segment;
    const struct kvshm_message *message;
    const void *reply;
    size_t bytes;

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(worker);
    kvs_layout_reply(&segment->params, kvs_segment_rank(segment, 0), 1)->bytes = 9;
    assert_status(kvshm_step_reply(leader, 0, &reply, &bytes), KVSHM_CORRUPT);

    assert_ok(kvshm_message_send(leader, "text", 4, 0, 0));
    ((struct kvs_piece *)(segment->control.start + KVS_REGION_BYTES))->piece_bytes = 5;
    assert_status(kvshm_worker_recv(worker, 0, &message), KVSHM_CORRUPT);
}

TEST(an_unknown_device_is_refused_with_the_known_ones)
{
    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = "tpu"};
    struct kvshm_worker *worker;

    assert_status(kvshm_worker_attach(test_name(), 0, &opts, 0, &worker), KVSHM_INVALID);
    assert_error_has("\"tpu\"; choose from: auto cuda host");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(slots_do_not_wrap_at_32_bits),
        CASE(a_rank_can_upload_the_next_step_before_it_finishes_this_one),
        CASE(a_download_stays_inside_the_views),
        CASE(a_frame_out_of_bounds_is_refused_before_it_is_used),
        CASE(a_message_or_a_reply_out_of_bounds_is_refused),
        CASE(an_unknown_device_is_refused_with_the_known_ones),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

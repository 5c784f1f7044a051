/* SPDX-License-Identifier: Apache-2.0 */
/* Pipeline stages, as the leader, the scheduler and each rank see them. */
#include <dlfcn.h>

#include "src/leader/leader.h"
#include "tests/support/support.h"

static struct kvshm_worker *ranks[4];

/* Two stages of two ranks. Each has a cache group of its own, and both have the window. */
static struct kvshm_leader *open_pipeline(const char *device)
{
    const struct kvshm_tables_opts tables = {sizeof(tables), .flags = KVSHM_TABLES_DENSE};
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.n_ranks = 4, .n_stages = 2},
                   (struct kvshm_pool_opts){
                       .n_blocks = 32,
                       .max_seqs = 2,
                       .max_seq_tokens = 64,
                       GROUPS(GROUP("full", .stages = 1), GROUP("window", .span_tokens = 20),
                              GROUP("full", .stages = 2, .block_tokens = 32))});

    for (int r = 0; r < 4; r++) {
        ranks[r] =
            attach_with(leader, r, (struct kvshm_worker_opts){.device = device, .tables = &tables});
        assert_ok(kvshm_worker_wait_pool(ranks[r], 0, NULL));
    }
    return leader;
}

static void assert_has_row(struct kvshm_leader *leader, kvshm_seq seq, int r, uint32_t group)
{
    const struct kvshm_view *view;
    const struct kvshm_tables *tables;
    const int32_t *ids;
    int32_t found[4];
    int64_t slot;
    uint32_t n_ids;

    assert_ok(kvshm_seq_blocks(leader, seq, group, &ids, &n_ids));
    assert_ok(kvshm_worker_view(ranks[r], group, &view));
    assert_ok(kvshm_worker_tables(ranks[r], group, &tables));
    assert_ok(
        kvshm_worker_download(ranks[r], found, view->table, n_ids * sizeof(*ids), PATIENCE_MS));
    assert_memory_equal(found, ids, n_ids * sizeof(*ids));
    assert_ok(
        kvshm_worker_download(ranks[r], found, tables->dense, n_ids * sizeof(*ids), PATIENCE_MS));
    assert_memory_equal(found, ids, n_ids * sizeof(*ids));
    assert_ok(kvshm_worker_download(ranks[r], &slot, view->slots, sizeof(slot), PATIENCE_MS));
    assert_int_equal(slot, ids[0] * view->block_tokens);
}

static void upload_own_groups(const char *device)
{
    struct kvshm_leader *leader = open_pipeline(device);

    for (uint32_t first = 0; first <= 100; first += 100) { /* a whole upload, and then edits */
        kvshm_seq seq = new_seq(leader, first, 40);

        admit(leader, seq);
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        for (int r = 0; r < 4; r++) {
            work(ranks[r]);
            assert_has_row(leader, seq, r, r < 2 ? 0 : 2);
            assert_has_row(leader, seq, r, 1);
        }
        commit(leader);
        assert_ok(kvshm_seq_free(leader, seq));
    }
    assert_status(kvshm_worker_view(ranks[1], 2, &(const struct kvshm_view *){0}), KVSHM_INVALID);
    assert_error_has("its stage has no layers in cache group 2");
    assert_status(kvshm_worker_tables(ranks[2], 0, &(const struct kvshm_tables *){0}),
                  KVSHM_INVALID);
    assert_true(kvshm_worker_get(ranks[2])->upload_bytes <
                kvshm_worker_get(ranks[0])->upload_bytes);
}

TEST(a_rank_uploads_the_cache_groups_of_its_stage_and_no_others)
{
    upload_own_groups("host");
    close_all(NULL);
    assert_non_null(dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW));
    upload_own_groups("cuda");
}

TEST(each_rank_knows_its_place_and_the_last_stage_replies)
{
    struct kvshm_leader *leader = open_pipeline("host");
    const void *reply;
    size_t bytes;

    assert_int_equal(kvshm_leader_pool(leader)->steps_in_flight, 3);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (uint32_t r = 0; r < 4; r++) {
        const struct kvshm_worker_info *info = kvshm_worker_get(ranks[r]);

        assert_true(info->stage == r / 2 && info->stage_rank == r % 2);
        assert_true(info->n_stages == 2 && info->stage_ranks == 2);
        assert_ok(kvshm_worker_next(ranks[r], 0, &(const struct kvshm_step *){0}));
        assert_ok(kvshm_worker_done(ranks[r], &r, sizeof(r), 0));
    }
    assert_ok(kvshm_step_wait(leader, 0, NULL));
    assert_ok(kvshm_step_reply(leader, KVSHM_LAST_STAGE, &reply, &bytes));
    assert_int_equal(*(const uint32_t *)reply, 2);
}

TEST(a_rank_that_waits_for_its_input_learns_that_the_step_is_discarded)
{
    struct kvshm_leader *leader = open_pipeline("host");

    assert_status(kvshm_worker_check_step(ranks[2]), KVSHM_INVALID);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (int r = 0; r < 4; r++)
        assert_ok(kvshm_worker_next(ranks[r], 0, &(const struct kvshm_step *){0}));
    assert_ok(kvshm_worker_check_step(ranks[2]));
    assert_ok(kvshm_worker_fail(ranks[0], "no output", 0));
    assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_STEP_FAILED);
    assert_status(kvshm_step_discard(leader, 0), KVSHM_TIMED_OUT);
    assert_status(kvshm_worker_check_step(ranks[2]), KVSHM_STEP_FAILED);
    close_group(leader);
    assert_int_not_equal(kvshm_worker_check_step(ranks[3]), KVSHM_OK);
}

static const uint32_t tokens[8];

/* Eight requests on four stages. */
static struct kvshm_sched *open_sched(struct kvshm_leader **leader)
{
    struct kvshm_sched *sched;

    *leader = open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS, .n_stages = 4},
                         (struct kvshm_pool_opts){.n_blocks = 64});
    assert_ok(kvshm_sched_create(*leader, NULL, &sched));
    for (uint64_t id = 0; id < 8; id++) {
        const struct kvshm_request_opts opts = {sizeof(opts), .request_id = id, .tokens = tokens,
                                                .n_tokens = 3, .output_tokens = 99};

        assert_ok(kvshm_sched_submit(sched, &opts, NULL));
    }
    return sched;
}

TEST(no_request_starves_if_the_engine_runs_one_step_at_a_time)
{
    struct kvshm_leader *leader;
    struct kvshm_sched *sched = open_sched(&leader);
    const struct kvshm_output *outputs;
    uint32_t n_outputs;
    uint32_t n_generated[8] = {0};

    for (int step = 0; step <= 40; step++) {
        assert_ok(kvshm_sched_plan(sched));

        uint32_t n_samples = kvshm_plan_batch(leader)->n_samples;
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_ok(kvshm_sched_commit(sched, tokens, n_samples, &outputs, &n_outputs));
        while (n_outputs)
            n_generated[outputs[--n_outputs].request_id]++;
    }
    for (int id = 0; id < 8; id++)
        assert_in_range(n_generated[id], 1 + 40 / 4, 1 + 40);
    kvshm_sched_close(sched);
}

TEST(the_scheduler_spreads_decoding_requests_over_the_stages_and_plans_no_unknown_token)
{
    struct kvshm_leader *leader;
    struct kvshm_sched *sched = open_sched(&leader);
    const struct kvshm_output *outputs;
    uint32_t n_outputs;

    assert_ok(kvshm_sched_plan(sched));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_sched_plan(sched), KVSHM_WAIT);
    assert_ok(kvshm_sched_commit(sched, tokens, 8, &outputs, &n_outputs));
    for (int step = 0; step < 12; step++) {
        if (step >= 4) {
            assert_status(kvshm_sched_plan(sched), KVSHM_WAIT);
            assert_ok(kvshm_sched_commit(sched, tokens, 2, &outputs, &n_outputs));
            assert_int_equal(outputs[0].request_id, step % 4 * 2);
        }
        assert_ok(kvshm_sched_plan(sched));
        assert_int_equal(kvshm_plan_batch(leader)->n_entries, 2);
        assert_ok(kvshm_step_publish(leader, NULL, 0));
    }
    kvshm_sched_close(sched);
}

static void assert_refused(uint32_t n_ranks, uint32_t n_stages, struct kvshm_group_opts group,
                           const char *text)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 8, .max_seq_tokens = 64,
                                         .groups = &group, .n_groups = 1};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = n_ranks, .n_stages = n_stages,
                                           .pool = &pool};

    assert_status(kvshm_leader_shm_bytes(&opts, &(uint64_t){0}), KVSHM_INVALID);
    assert_error_has(text);
}

TEST(stages_that_do_not_add_up_are_refused)
{
    assert_refused(3, 2, (struct kvshm_group_opts)GROUP("full"),
                   "n_stages is 2, which does not divide 3 ranks");
    assert_refused(17, 17, (struct kvshm_group_opts)GROUP("full"), "n_stages is 17");
    assert_refused(64, 64, (struct kvshm_group_opts)GROUP("full"), "n_stages is 64");
    assert_refused(2, 2, (struct kvshm_group_opts)GROUP("full", .stages = 1),
                   "stage 1 has no cache group");
    assert_refused(2, 2, (struct kvshm_group_opts)GROUP("full", .stages = 7),
                   "it is in stage 2, but there are only 2");
    assert_refused(4, 2, (struct kvshm_group_opts)GROUP("full", .cp_ranks = 4),
                   "does not divide 2 ranks");
}

TEST(a_damaged_frame_cannot_overfill_the_packet_of_a_stage_with_few_cells)
{
    struct kvshm_leader *leader = open_pipeline("host");
    const struct kvs_frame *frame = &leader->segment.frames[2];

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[2]);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (frame->head->n_edits = 0; frame->head->n_edits < 4; frame->head->n_edits++)
        frame->edits[frame->head->n_edits] =
            (struct kvs_edit){.group = 1, .n_cells = 8, .n_ids = 8};
    assert_ok(kvshm_worker_next(ranks[2], 0, &(const struct kvshm_step *){0}));
    assert_status(kvshm_worker_upload(ranks[2], NULL), KVSHM_CORRUPT);
    assert_error_has("edits more cells than there are");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_rank_uploads_the_cache_groups_of_its_stage_and_no_others),
        CASE(each_rank_knows_its_place_and_the_last_stage_replies),
        CASE(a_rank_that_waits_for_its_input_learns_that_the_step_is_discarded),
        CASE(the_scheduler_spreads_decoding_requests_over_the_stages_and_plans_no_unknown_token),
        CASE(no_request_starves_if_the_engine_runs_one_step_at_a_time),
        CASE(stages_that_do_not_add_up_are_refused),
        CASE(a_damaged_frame_cannot_overfill_the_packet_of_a_stage_with_few_cells),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

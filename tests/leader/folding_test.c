/* SPDX-License-Identifier: Apache-2.0 */
/* Rows that shared memory keeps folded: how much that saves, and that the ranks miss nothing. */
#include "shm/table_versions.h"
#include "src/leader/leader.h"
#include "tests/support/reports.h"

enum {
    WIDTH = 40,
    N_SLOTS = 7,
    N_ROWS = 2,
    WORDS = N_ROWS * (N_SLOTS + 2)
};

#define DRAW(below) next_random(random, below)

static void change_at_random(struct kvs_table *table, uint32_t row, uint64_t *random)
{
    const struct kvs_row *record = &table->rows[row];
    uint32_t n_held = record->length - record->first;
    int32_t ids[12];

    for (size_t i = 0; i < COUNT(ids); i++)
        ids[i] = 1 + (int32_t)DRAW(1000);
    switch (DRAW(7)) {
    case 0:
        kvs_table_pad(table, row, record->length + DRAW(12));
        break;
    case 1:
        kvs_table_trim(table, row, record->first + DRAW(n_held + 1));
        break;
    case 2:
        kvs_table_cut(table, row, DRAW(3) ? DRAW(record->length + 1) : 0);
        break;
    case 3:
        if (n_held)
            kvs_table_set(table, row, record->first + DRAW(n_held), DRAW(2) ? ids[0] : 0);
        break;
    default:
        kvs_table_append(table, row, ids, 1 + DRAW(DRAW(4) ? 2 : COUNT(ids)));
    }
}

/* Each change goes into a version, and from there onto a device. */
static void publish_changes(struct kvs_table *table, int32_t *version, int32_t device[][WIDTH])
{
    const struct kvs_group_shape shape = {.row_width = WIDTH, .fold_cells = N_SLOTS};

    for (struct kvs_change c; kvs_table_pop_change(table, &c);) {
        const struct kvs_edit edit = {0, c.row, c.start, c.n_cells, c.n_ids};

        kvs_edit_copy(&shape, version, table->shared, &edit);
        memset(&device[c.row][c.start], 0, c.n_cells * sizeof(int32_t));
        for (struct kvs_cells ids = kvs_edit_ids(&shape, version, &edit); ids.start < ids.end;
             ids.start++)
            device[c.row][ids.start] = *kvs_version_cell(&shape, version, c.row, ids.start);
    }
}

TEST(a_device_has_the_last_cells_of_each_row_and_never_a_wrong_one)
{
    static int32_t memory[1024];
    int32_t version[WORDS] = {0};
    int32_t device[N_ROWS][WIDTH] = {0};
    uint64_t *random = &(uint64_t){1};
    uint32_t n_hidden = 0;
    struct kvs_table table;

    kvs_table_carve(&table, &(struct kvs_arena){.base = (char *)memory}, 0, N_ROWS, WIDTH, N_SLOTS);
    assert_ok(kvs_table_unfold(&table));
    for (int step = 0; step < 50000; step++) {
        for (uint32_t n = DRAW(6); n--;)
            change_at_random(&table, DRAW(N_ROWS), random);
        publish_changes(&table, version, device);
        for (uint32_t i = 0; i < N_ROWS * WIDTH; i++) {
            uint32_t row = i / WIDTH;
            uint32_t cell = i % WIDTH;
            bool may_hide = cell + N_SLOTS < table.rows[row].length;

            if (may_hide && !device[row][cell])
                n_hidden += table.cells[i] != 0;
            else
                assert_int_equal(device[row][cell], table.cells[i]);
        }
    }
    assert_true(n_hidden > 0);
    kvs_table_close(&table);
}

static struct kvshm_leader *open_window(void)
{
    return open_group((struct kvshm_leader_opts){.name = test_name()},
                      (struct kvshm_pool_opts){.n_blocks = 64,
                                               .max_seqs = 2,
                                               .max_seq_tokens = 4096,
                                               .max_step_tokens = 64,
                                               GROUPS(GROUP("window", .span_tokens = 32))});
}

/* The rank's device and an inspector both have the leader's row. */
static void assert_row_is_whole(struct kvshm_leader *leader, struct kvshm_worker *worker,
                                kvshm_seq seq)
{
    const struct kvshm_report *report = report_on(test_name());
    const struct kvshm_view *view;
    const int32_t *ids;
    uint32_t n_ids;

    assert_ok(kvshm_worker_view(worker, 0, &view));
    assert_ok(kvshm_seq_blocks(leader, seq, 0, &ids, &n_ids));
    assert_memory_equal(view->table + (size_t)info_of(leader, seq)->row * view->row_width, ids,
                        view->row_width * sizeof(*ids));
    assert_int_equal(report->n_findings, 0);
    assert_int_equal(report->rows[0].n_blocks, n_ids);
    assert_memory_equal(report->rows[0].blocks, ids, n_ids * sizeof(*ids));
    kvshm_report_free(report);
}

TEST(a_window_goes_round_its_row_many_times_with_the_longest_lookahead)
{
    struct kvshm_leader *leader = open_window();
    struct kvshm_worker *worker = attach(leader, 0, "host");
    struct kvshm_slot_opts opts = {sizeof(opts), .lookahead_tokens = 65};
    kvshm_seq seq = new_seq(leader, 0, 4000);

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_status(kvshm_seq_admit(leader, seq, 64, &opts, NULL), KVSHM_INVALID);
    assert_error_has("a lookahead of 65 tokens is impossible: the pool allows 64");
    opts.lookahead_tokens = 64;
    assert_ok(kvshm_seq_admit(leader, seq, 63, &opts, NULL));
    for (int step = 0; step < 60; step++) {
        const struct kvshm_step *taken;

        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_ok(kvshm_worker_next(worker, 0, &taken));
        assert_null(taken->tables[0]);
        if (step % 7 != 5) { /* after a step that it skips, a rank uploads whole rows */
            assert_ok(kvshm_worker_upload(worker, NULL));
            assert_row_is_whole(leader, worker, seq);
        }
        assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
        commit(leader);
        assert_ok(kvshm_seq_extend(leader, seq, 64 - step % 2, &opts));
    }
}

TEST(a_lookahead_hides_only_cells_that_its_step_does_not_read_and_fails_no_audit)
{
    struct kvshm_leader *leader = open_window();
    struct kvshm_worker *worker = attach(leader, 0, "host");
    const struct kvshm_slot_opts far = {sizeof(far), .lookahead_tokens = 64};
    kvshm_seq seq = new_seq(leader, 0, 4000);

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_seq_admit(leader, seq, 64, NULL, NULL));
    run_step(leader, worker);
    assert_ok(kvshm_seq_extend(leader, seq, 64, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, seq, 64, &far));

    const struct kvshm_report *report = report_on(test_name());
    assert_int_equal(report->n_findings, 0);
    assert_true(leader->cache.tables[0].cells[2] && !report->rows[0].blocks[2]);
    assert_true(report->rows[0].blocks[(128 - 31) / 16]);
    kvshm_report_free(report);

    assert_ok(kvshm_seq_withdraw(leader, seq));
    work(worker);
    assert_row_is_whole(leader, worker, seq);
}

static uint64_t shm_mib(uint32_t flags, struct kvshm_pool_opts pool)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), flags, .pool = &pool};
    uint64_t bytes;

    pool.size = sizeof(pool);
    pool.max_seqs = 1024;
    pool.max_step_tokens = 8192;
    assert_ok(kvshm_leader_shm_bytes(&opts, &bytes));
    print_message("%lu MiB\n", bytes >> 20);
    return bytes >> 20;
}

TEST(shared_memory_follows_what_gemma_3_and_llama_4_need)
{
    const struct kvshm_group_opts full = GROUP("full");
    const struct kvshm_group_opts window = GROUP("window", .span_tokens = 1024);
    const struct kvshm_group_opts chunked = GROUP("chunked", .span_tokens = 8192);
    const struct kvshm_pool_opts gemma = {
        .n_blocks = 1 << 16,
        .max_seq_tokens = 1 << 17,
        GROUPS(full, window, window, window, window, window, window)};
    const struct kvshm_pool_opts llama = {
        .n_blocks = 1 << 20, .max_seq_tokens = 10 << 20, GROUPS(full, chunked, chunked, chunked)};

    /* The full rows alone take 32 MiB and 2,560 MiB, in the leader's table and in each version. */
    assert_in_range(shm_mib(KVSHM_LEADER_NO_RANKS, gemma), 32, 70);
    assert_in_range(shm_mib(0, gemma), 3 * 32, 200);
    assert_in_range(shm_mib(KVSHM_LEADER_NO_RANKS, llama), 2560, 2750);
    assert_in_range(shm_mib(0, llama), 3 * 2560, 7950);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_device_has_the_last_cells_of_each_row_and_never_a_wrong_one),
        CASE(a_window_goes_round_its_row_many_times_with_the_longest_lookahead),
        CASE(a_lookahead_hides_only_cells_that_its_step_does_not_read_and_fails_no_audit),
        CASE(shared_memory_follows_what_gemma_3_and_llama_4_need),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The tables in batch order, against what the view and the step imply. */
#include <dlfcn.h>

#include "tests/support/support.h"

#define BOTH (KVSHM_TABLES_DENSE | KVSHM_TABLES_COMPRESSED)

#define assert_array(array, ...)                                                                   \
    assert_memory_equal(array, ((const int32_t[]){__VA_ARGS__}),                                   \
                        sizeof((const int32_t[]){__VA_ARGS__}))

enum {
    MAX_SEQS = 6,
    MAX_CELLS = 1024,
    STEP_TOKENS = 64
};

static struct kvshm_worker *attach_tables(struct kvshm_leader *leader, int rank, const char *device,
                                          struct kvshm_tables_opts tables)
{
    tables.size = sizeof(tables);

    struct kvshm_worker *worker =
        attach_with(leader, rank, (struct kvshm_worker_opts){.device = device, .tables = &tables});
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    return worker;
}

static const struct kvshm_tables *tables_of(struct kvshm_worker *worker, uint32_t group)
{
    const struct kvshm_tables *tables;

    assert_ok(kvshm_worker_tables(worker, group, &tables));
    return tables;
}

static struct kvshm_leader *open_small(void)
{
    return open_group(
        (struct kvshm_leader_opts){0},
        (struct kvshm_pool_opts){
            .n_blocks = 16, .max_seqs = 3, .max_seq_tokens = 128, .max_step_tokens = 64});
}

TEST(two_sequences_are_laid_out_as_flashattention_and_flashinfer_take_them)
{
    struct kvshm_leader *leader = open_small();
    struct kvshm_worker *worker = attach_tables(
        leader, 0, "host", (struct kvshm_tables_opts){.flags = BOTH, .pad_block = -1});
    const struct kvshm_tables *tables = tables_of(worker, 0);
    kvshm_seq second = new_seq(leader, 100, 16);

    admit(leader, new_seq(leader, 0, 40));
    admit(leader, second);
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    const struct kvshm_step *step = work(worker);
    assert_true(step->max_query_tokens == 40 && step->max_key_tokens == 40);
    assert_array(tables->dense, 1, 2, 3, -1, -1, -1, -1, -1, 4, -1, -1, -1, -1, -1, -1, -1);
    assert_array(tables->lengths, 40, 16, 0);
    assert_array(tables->query_offsets, 0, 40, 56, 56);
    assert_array(tables->key_offsets, 0, 40, 56, 56);
    assert_array(tables->indptr, 0, 3, 4, 4);
    assert_array(tables->indices, 1, 2, 3, 4, -1);
    assert_array(tables->last_lengths, 8, 16, 0);
    commit(leader);

    assert_ok(kvshm_seq_extend(leader, second, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    step = work(worker);
    assert_true(step->max_query_tokens == 1 && step->max_key_tokens == 17);
    assert_array(tables->dense, 4, 5, -1, -1, -1, -1, -1, -1, -1, -1);
    assert_array(tables->indices, 4, 5, -1, -1);
    assert_array(tables->last_lengths, 1, 0, 0);
}

TEST(an_inert_batch_needs_no_step_and_names_no_sequences_block)
{
    struct kvshm_leader *leader = open_small();
    struct kvshm_worker *worker = attach_tables(
        leader, 0, "host", (struct kvshm_tables_opts){.flags = BOTH, .pad_length = 1});
    const struct kvshm_tables *tables = tables_of(worker, 0);
    const struct kvshm_step *step;
    const struct kvshm_view *view;

    assert_ok(kvshm_worker_view(worker, 0, &view));
    for (int round = 0; round < 2; round++) {
        assert_ok(kvshm_worker_upload_inert(worker, 2, 3, 20, NULL, 0));
        assert_array(tables->dense, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
        assert_array(tables->lengths, 20, 20, 1);
        assert_array(tables->query_offsets, 0, 3, 6, 6);
        assert_array(tables->key_offsets, 0, 20, 40, 41);
        assert_array(tables->indptr, 0, 2, 4, 5);
        assert_array(tables->indices, 0, 0, 0, 0, 0);
        assert_array(tables->last_lengths, 4, 4, 1);
        for (int i = 0; i < 64; i++)
            assert_true(view->slots[i] == KVSHM_NO_SLOT && view->positions[i] == 0);
        admit(leader, new_seq(leader, 100 * (uint32_t)round, 40));
        run_step(leader, worker);
        assert_array(tables->indices, 1 + 3 * round, 2 + 3 * round, 3 + 3 * round, 0);
    }

    assert_status(kvshm_worker_upload_inert(worker, 4, 1, 1, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_upload_inert(worker, 1, 1, 129, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_upload_inert(worker, 1, 2, 1, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_upload_inert(worker, 3, 30, 30, NULL, 0), KVSHM_INVALID);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_status(kvshm_worker_upload_inert(worker, 1, 1, 1, NULL, 0), KVSHM_INVALID);
}

static uint32_t max_keys_of(struct kvshm_worker *worker, uint32_t group)
{
    const struct kvshm_host_tables *tables;

    assert_ok(kvshm_worker_host_tables(worker, group, &tables));
    return tables->max_key_tokens;
}

/* Whisper's sizes: the encoder's output is longer than the decoder can ever be. */
TEST(cross_attention_has_its_own_longest_key)
{
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){0},
        (struct kvshm_pool_opts){.flags = KVSHM_POOL_NO_CACHING,
                                 .n_blocks = 200,
                                 .max_seq_tokens = 440,
                                 GROUPS(GROUP("full"), GROUP("cross", .span_tokens = 1500))});
    struct kvshm_worker *worker =
        attach_tables(leader, 0, "host", (struct kvshm_tables_opts){.flags = BOTH});
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = (uint32_t[]){1, 2, 3, 4},
                                        .n_tokens = 4, .encoder_tokens = 1500};
    kvshm_seq seq;

    assert_ok(kvshm_worker_upload_inert(worker, 2, 1, 1500, NULL, 0));
    assert_array(tables_of(worker, 0)->lengths, 440, 440, 0);
    assert_array(tables_of(worker, 1)->lengths, 1500, 1500, 0);
    assert_status(kvshm_worker_upload_inert(worker, 1, 1, 1501, NULL, 0), KVSHM_INVALID);
    assert_status(kvshm_worker_upload_inert(worker, 1, 441, 1500, NULL, 0), KVSHM_INVALID);

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    admit(leader, seq);
    for (uint32_t length = 4; length < 6; length++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_int_equal(work(worker)->max_key_tokens, 1500);
        assert_int_equal(max_keys_of(worker, 0), length);
        assert_int_equal(max_keys_of(worker, 1), 1500);
        commit(leader);
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    }
}

TEST(options_that_make_no_sense_are_refused_and_leave_the_rank_free)
{
    const uint32_t size = sizeof(struct kvshm_tables_opts);
    const struct kvshm_tables_opts bad[] = {
        {size, .flags = 0},
        {size, .flags = BOTH | 0x80},
        {size, BOTH, .id_bytes = 2},
        {size, BOTH, .pad_length = 2},
        {size, BOTH, .pad_block = -1, .pad_length = 1},
    };
    struct kvshm_leader *leader = open_small();
    const struct kvshm_tables *tables;
    struct kvshm_worker *worker;

    for (size_t i = 0; i < COUNT(bad); i++)
        assert_status(kvshm_worker_attach(kvshm_leader_name(leader), 0,
                                          &(struct kvshm_worker_opts){
                                              sizeof(struct kvshm_worker_opts), .tables = &bad[i]},
                                          0, &worker),
                      KVSHM_INVALID);
    assert_status(kvshm_worker_tables(attach(leader, 0, NULL), 0, &tables), KVSHM_INVALID);
    assert_error_has("did not ask for tables");
}

struct expected {
    int64_t keys[MAX_SEQS + 1];
    int64_t offsets[MAX_SEQS + 1], lengths[MAX_SEQS], indptr[MAX_SEQS + 1], last[MAX_SEQS];
    int64_t dense[MAX_CELLS], indices[MAX_CELLS];
};

static void download(struct kvshm_worker *worker, const void *array, uint32_t bytes, size_t n,
                     int64_t *to)
{
    int32_t narrow[MAX_CELLS];

    assert_ok(kvshm_worker_download(worker, bytes == 8 ? (void *)to : narrow, array, n * bytes,
                                    PATIENCE_MS));
    for (size_t i = 0; bytes == 4 && i < n; i++)
        to[i] = narrow[i];
}

static void compare(struct kvshm_worker *worker, const void *array, uint32_t bytes, size_t n,
                    const int64_t *expected)
{
    int64_t got[MAX_CELLS];

    download(worker, array, bytes, n, got);
    assert_memory_equal(got, expected, n * sizeof(*got));
}

/* Compute the expected tables token by token, with nothing carried over from the last step. */
static void expect(struct expected *e, const struct kvshm_view *view, const int64_t *table,
                   const struct kvshm_step *step, const struct kvshm_tables_opts *opts,
                   const uint32_t *encoder_tokens)
{
    for (size_t i = 0; i < MAX_CELLS; i++)
        e->dense[i] = e->indices[i] = opts->pad_block;
    e->offsets[0] = e->keys[0] = e->indptr[0] = 0;
    for (uint32_t i = 0; i < MAX_SEQS; i++) {
        const struct kvshm_entry entry =
            i < step->n_entries ? step->entries[i] : (struct kvshm_entry){0};
        const int64_t *row = table + (size_t)entry.row * view->row_width;
        uint32_t end = view->content == KVSHM_CONTENT_ENCODER
                           ? encoder_tokens[entry.row]
                           : entry.computed_tokens + entry.n_tokens;
        int64_t n_pages = 0;

        e->lengths[i] = i < step->n_entries ? 0 : opts->pad_length;
        for (uint32_t p = 0; i < step->n_entries && p < end; p++)
            e->lengths[i] += p / view->cp_interleave % view->cp_ranks == view->cp_rank;
        for (e->last[i] = e->lengths[i], n_pages = e->last[i] > 0; e->last[i] > view->block_tokens;
             n_pages++)
            e->last[i] -= view->block_tokens;
        e->offsets[i + 1] = e->offsets[i] + entry.n_tokens;
        e->keys[i + 1] = e->keys[i] + e->lengths[i];
        e->indptr[i + 1] = e->indptr[i] + n_pages;
        for (int64_t cell = 0;
             i < step->n_entries && cell < view->row_width && (cell < n_pages || row[cell]);
             cell++) {
            e->dense[(size_t)i * view->row_width + (size_t)cell] = row[cell];
            if (cell < n_pages)
                e->indices[e->indptr[i] + cell] = row[cell];
        }
    }
}

static void compare_on_host(const void *array, uint32_t bytes, size_t n, const int64_t *expected)
{
    for (size_t i = 0; i < n; i++)
        assert_int_equal(bytes == 8 ? ((const int64_t *)array)[i] : ((const int32_t *)array)[i],
                         expected[i]);
}

static void check_host_tables(struct kvshm_worker *worker, uint32_t g,
                              const struct kvshm_step *step, const struct expected *e)
{
    const uint32_t bytes = tables_of(worker, g)->length_bytes;
    const struct kvshm_host_tables *host;
    int64_t longest = 0;

    assert_ok(kvshm_worker_host_tables(worker, g, &host));
    compare_on_host(host->query_offsets, bytes, MAX_SEQS + 1, e->offsets);
    compare_on_host(host->key_offsets, bytes, MAX_SEQS + 1, e->keys);
    compare_on_host(host->lengths, bytes, MAX_SEQS, e->lengths);
    assert_true(!host->indptr == !tables_of(worker, g)->indptr);
    if (host->indptr) {
        compare_on_host(host->indptr, bytes, MAX_SEQS + 1, e->indptr);
        compare_on_host(host->last_lengths, bytes, MAX_SEQS, e->last);
    }
    for (uint32_t i = 0; i < step->n_entries; i++)
        longest = e->lengths[i] > longest ? e->lengths[i] : longest;
    assert_int_equal(host->max_key_tokens, longest);
    assert_true(step->max_key_tokens >= longest);
    assert_int_equal(host->n_indices, e->indptr[step->n_entries]);
}

static void check_group(struct kvshm_worker *worker, uint32_t g, const struct kvshm_step *step,
                        const struct kvshm_tables_opts *opts, const uint32_t *encoder_tokens)
{
    const struct kvshm_tables *tables = tables_of(worker, g);
    const struct kvshm_view *view;
    int64_t values[MAX_CELLS];
    struct expected e;

    assert_ok(kvshm_worker_view(worker, g, &view));

    size_t n_cells = (size_t)MAX_SEQS * view->row_width;
    assert_true(n_cells <= MAX_CELLS);
    download(worker, view->table, 4, n_cells, values);
    expect(&e, view, values, step, opts, encoder_tokens);
    check_host_tables(worker, g, step, &e);
    compare(worker, tables->query_offsets, tables->length_bytes, MAX_SEQS + 1, e.offsets);
    compare(worker, tables->key_offsets, tables->length_bytes, MAX_SEQS + 1, e.keys);
    compare(worker, tables->lengths, tables->length_bytes, MAX_SEQS, e.lengths);
    assert_true(!tables->dense == !(opts->flags & KVSHM_TABLES_DENSE));
    assert_true(!tables->indices == !(opts->flags & KVSHM_TABLES_COMPRESSED));
    if (tables->dense)
        compare(worker, tables->dense, tables->id_bytes, n_cells, e.dense);
    if (tables->indices) {
        compare(worker, tables->indptr, tables->length_bytes, MAX_SEQS + 1, e.indptr);
        compare(worker, tables->indices, tables->id_bytes, n_cells, e.indices);
        compare(worker, tables->last_lengths, tables->length_bytes, MAX_SEQS, e.last);
    }
    download(worker, view->slots, 8, STEP_TOKENS, values);
    for (uint32_t i = step->n_tokens; i < STEP_TOKENS; i++)
        assert_int_equal(values[i], opts->flags & KVSHM_TABLES_PAD_SLOT_0 ? 0 : KVSHM_NO_SLOT);
}

static void submit_requests(struct kvshm_sched *sched, bool has_encoder, uint64_t *random)
{
    uint32_t prompt[100] = {0};

    for (int i = 0; i < 20; i++) {
        prompt[0] = next_random(random, 4);
        assert_ok(kvshm_sched_submit(
            sched,
            &(struct kvshm_request_opts){
                sizeof(struct kvshm_request_opts), .tokens = prompt,
                .n_tokens = 1 + next_random(random, 100), .output_tokens = next_random(random, 12),
                .encoder_tokens = has_encoder ? 1 + next_random(random, 30) : 0},
            NULL));
    }
}

static void check_workload(struct kvshm_pool_opts pool, struct kvshm_tables_opts opts,
                           uint64_t random)
{
    pool.n_blocks = 400;
    pool.max_seqs = MAX_SEQS;
    pool.max_seq_tokens = 128;
    pool.max_step_tokens = STEP_TOKENS;

    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.n_ranks = 2}, pool);
    struct kvshm_worker *workers[] = {attach_tables(leader, 0, random % 2 ? "host" : "cuda", opts),
                                      attach_tables(leader, 1, random % 2 ? "cuda" : "host", opts)};
    uint32_t encoder_tokens[MAX_SEQS] = {0};
    struct kvshm_sched *sched;

    assert_ok(kvshm_sched_create(leader,
                                 &(struct kvshm_sched_opts){sizeof(struct kvshm_sched_opts),
                                                            .lookahead_tokens = pool.draft_tokens},
                                 &sched));
    submit_requests(sched, pool.flags, &random);
    while (kvshm_sched_stats(sched)->n_waiting || kvshm_sched_stats(sched)->n_running) {
        const struct kvshm_batch *batch = kvshm_plan_batch(leader);
        const struct kvshm_output *outputs;
        const struct kvshm_step *step;
        uint32_t n_outputs;

        assert_ok(kvshm_sched_plan(sched));
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        for (struct kvshm_worker **worker = workers; worker < workers + 2; worker++) {
            bool uploads = next_random(&random, 10);

            if (!next_random(&random, 10))
                assert_ok(kvshm_worker_upload_inert(*worker, next_random(&random, MAX_SEQS + 1), 2,
                                                    128, NULL, PATIENCE_MS));
            assert_ok(kvshm_worker_next(*worker, 0, &step));
            for (uint32_t i = 0; i < step->n_started; i++)
                encoder_tokens[step->started[i].row] = step->started[i].encoder_tokens;
            if (uploads)
                assert_ok(kvshm_worker_upload(*worker, NULL));
            for (uint32_t g = 0; uploads && g < pool.n_groups; g++)
                check_group(*worker, g, step, &opts, encoder_tokens);
            assert_ok(kvshm_worker_done(*worker, NULL, 0, PATIENCE_MS));
        }
        assert_ok(kvshm_sched_commit(sched, (uint32_t[4 * MAX_SEQS]){0}, batch->n_samples, &outputs,
                                     &n_outputs));
    }
    assert_true(kvshm_leader_stats(leader)->committed > 10);
    kvshm_sched_close(sched);
    close_all(NULL);
}

TEST(every_array_is_right_in_every_step_on_both_back_ends)
{
    const struct kvshm_pool_opts pools[] = {
        {.block_tokens = 6,
         GROUPS(GROUP("full", .kernel_block_tokens = 3), GROUP("window", .span_tokens = 9))},
        {.block_tokens = 4,
         .draft_tokens = 3,
         GROUPS(GROUP("full", .cp_ranks = 2, .cp_interleave = 2),
                GROUP("mamba", .block_tokens = 16))},
        {.flags = KVSHM_POOL_NO_CACHING,
         .block_tokens = 8,
         GROUPS(GROUP("full"), GROUP("cross", .span_tokens = 30))},
    };
    const struct kvshm_tables_opts opts[] = {
        {.flags = BOTH, .pad_block = -1},
        {.flags = KVSHM_TABLES_DENSE | KVSHM_TABLES_PAD_SLOT_0, .id_bytes = 8},
        {.flags = KVSHM_TABLES_COMPRESSED, .length_bytes = 8, .pad_length = 1},
    };

    assert_non_null(dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW));
    for (size_t i = 0; i < COUNT(pools) * COUNT(opts); i++)
        check_workload(pools[i / COUNT(opts)], opts[i % COUNT(opts)], i + 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(two_sequences_are_laid_out_as_flashattention_and_flashinfer_take_them),
        CASE(an_inert_batch_needs_no_step_and_names_no_sequences_block),
        CASE(cross_attention_has_its_own_longest_key),
        CASE(options_that_make_no_sense_are_refused_and_leave_the_rank_free),
        CASE(every_array_is_right_in_every_step_on_both_back_ends),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Transfers, case by case. tests/leader/connector_test.c has them at random. */
#include "src/leader/leader.h"
#include "src/leader/store/hits.h"
#include "tests/support/reports.h"

/* A connector that promises what it is told to. */
static struct {
    uint32_t promised_tokens;
    uint32_t flags;
    bool saves;
    uint64_t tickets[512];
    uint32_t n_begun;
    uint32_t n_ended;
    uint32_t valid_tokens; /* at the last end */
    uint32_t n_resets;
} source;

static uint32_t match(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                      uint32_t *flags)
{
    (void)context, (void)seq, (void)local_tokens;
    *flags = source.flags;
    return source.promised_tokens;
}

static void begin(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context, (void)seq;
    if (transfer->type == KVSHM_TRANSFER_SAVE && !source.saves)
        return;
    source.tickets[source.n_begun++] = transfer->ticket;
    for (uint32_t i = 0; i < transfer->n_moves; i++)
        moves[i] = (struct kvshm_move){.place = i, .block = -1}; /* only the place may count */
}

static void end(void *context, const struct kvshm_transfer *transfer,
                const struct kvshm_move *moves, uint32_t valid_tokens)
{
    (void)context, (void)transfer, (void)moves;
    source.n_ended++;
    source.valid_tokens = valid_tokens;
}

static void reset(void *context)
{
    (void)context;
    source.n_resets++;
}

static const struct kvshm_connector connector = {
    sizeof(connector), 0, NULL, match, begin, end, reset};

static struct kvshm_leader *open_with(uint32_t n_ranks, struct kvshm_pool_opts pool,
                                      uint32_t promised_tokens, uint32_t flags)
{
    memset(&source, 0, sizeof(source));
    source.promised_tokens = promised_tokens;
    source.flags = flags;
    pool.connector = &connector;
    return open_group((struct kvshm_leader_opts){.n_ranks = n_ranks,
                                                 .flags = n_ranks ? 0 : KVSHM_LEADER_NO_RANKS},
                      pool);
}

#define POOL(usable, ...) ((struct kvshm_pool_opts){.n_blocks = (usable) + 1, __VA_ARGS__})

TEST(blocks_of_an_aborted_request_wait_for_its_load)
{
    struct kvshm_leader *leader = open_with(0, POOL(32, ), 496, KVSHM_MATCH_ASYNC);
    kvshm_seq a = new_seq(leader, 0, 497);
    kvshm_seq b = new_seq(leader, 1000, 128);

    assert_int_equal(admit(leader, a), 496);
    run_step(leader, NULL);
    assert_ok(kvshm_seq_free(leader, a));
    assert_int_equal(free_blocks(leader), 1);
    source.promised_tokens = 0;
    assert_status(kvshm_seq_admit(leader, b, 128, NULL, NULL), KVSHM_WAIT);
    assert_error_has("wait for the connector or a transfer");

    assert_ok(kvshm_transfer_end(leader, source.tickets[0], KVSHM_ALL_TOKENS));
    assert_int_equal(free_blocks(leader), 32);
    assert_status(kvshm_transfer_end(leader, source.tickets[0], 0), KVSHM_STALE);
    assert_int_equal(source.n_ended, 1);
    admit(leader, b);
}

TEST(the_valid_length_is_the_least_of_all_ranks_in_whole_blocks)
{
    struct kvshm_leader *leader = open_with(2, POOL(64, ), 768, KVSHM_MATCH_ASYNC);
    struct kvshm_worker *ranks[] = {attach(leader, 0, "host"), attach(leader, 1, "host")};
    kvshm_seq seq = new_seq(leader, 0, 769);

    assert_int_equal(admit(leader, seq), 768);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_int_equal(work(ranks[0])->n_moves, 48);
    work(ranks[1]);
    commit(leader);
    assert_ok(kvshm_worker_end_transfer(ranks[0], source.tickets[0], 768));
    assert_status(kvshm_transfer_wait(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("rank 1 of group");
    assert_status(kvshm_seq_extend(leader, seq, 1, NULL), KVSHM_WAIT);
    assert_int_equal(probe(leader, 0, 769), 0);

    assert_ok(kvshm_worker_end_transfer(ranks[1], source.tickets[0], 651));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_int_equal(source.valid_tokens, 651);
    assert_int_equal(info_of(leader, seq)->committed_tokens, 640);
    assert_int_equal(probe(leader, 0, 769), 640);
    assert_ok(kvshm_seq_extend(leader, seq, 129, NULL));
    assert_int_equal(probe(leader, 0, 769), 768);
}

static void assert_counted(struct kvshm_leader *leader, uint64_t n_looked_up, uint64_t n_hit)
{
    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));

    assert_int_equal(report->prompt_tokens, n_looked_up);
    assert_int_equal(report->hit_tokens, n_hit);
    assert_int_equal(report->rows[report->n_rows - 1].hit_tokens, n_hit);
    kvshm_report_free(report);
}

TEST(only_what_a_load_delivers_counts_as_hit)
{
    static const uint32_t delivered[] = {0, 32, 64};

    for (size_t i = 0; i < COUNT(delivered); i++) {
        struct kvshm_leader *leader = open_with(0, POOL(32, ), 64, KVSHM_MATCH_ASYNC);
        kvshm_seq seq = new_seq(leader, 0, 65);

        admit(leader, seq);
        run_step(leader, NULL);
        assert_ok(kvshm_transfer_end(leader, source.tickets[0], delivered[i]));
        if (!delivered[i])
            compute_to(leader, seq, 65);
        assert_counted(leader, 65, delivered[i]);
    }
}

TEST(a_prompt_that_is_not_looked_up_counts_as_neither_hit_nor_missed)
{
    static const uint32_t prompt[401];
    struct kvshm_leader *leader = open_pool(64);
    struct kvshm_seq_opts opts = {sizeof(opts), .tokens = prompt, .n_tokens = COUNT(prompt)};
    kvshm_seq seq;

    for (; opts.flags <= KVSHM_SEQ_NO_LOOKUP; opts.flags++) {
        assert_ok(kvshm_seq_create(leader, &opts, &seq));
        prefill(leader, seq);
    }
    assert_counted(leader, 401, 0);
}

TEST(another_groups_ticket_is_stale)
{
    struct kvshm_leader *leaders[2];
    uint64_t ticket = 0;

    for (size_t i = 0; i < COUNT(leaders); i++) {
        ticket = source.tickets[0];
        leaders[i] = open_with(0, POOL(32, ), 64, KVSHM_MATCH_ASYNC);
        admit(leaders[i], new_seq(leaders[i], 0, 65));
        run_step(leaders[i], NULL);
    }
    assert_status(kvshm_transfer_end(leaders[1], ticket, 64), KVSHM_STALE);
}

/* Its next token is a sum over all KV that it reads. Gives a hash of the output. */
static uint32_t generate(uint32_t steps_in_flight, uint32_t promised_tokens)
{
    static const uint32_t prompt[70] = {3, 1, 4, 1, 5};
    const struct kvshm_request_opts request = {sizeof(request), .tokens = prompt, .n_tokens = 70,
                                               .output_tokens = 5};
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.steps_in_flight = steps_in_flight},
                   POOL(8, .connector = &connector));
    struct kvshm_worker *worker = attach(leader, 0, "host");
    uint32_t kv[9 * 16] = {0};
    uint32_t samples[2] = {0};
    uint32_t sample = 0;
    uint32_t hash = 0;
    struct kvshm_sched *sched;

    memset(&source, 0, sizeof(source));
    source.promised_tokens = promised_tokens;
    assert_ok(kvshm_sched_create(leader, NULL, &sched));
    assert_ok(kvshm_sched_submit(sched, &request, NULL));
    for (bool is_over = false; !is_over;) {
        const struct kvshm_output *outputs;
        const struct kvshm_batch *batch;
        const struct kvshm_step *step;
        const struct kvshm_view *view;
        uint32_t tokens[70];
        uint32_t n;

        while (kvshm_sched_plan(sched) == KVSHM_OK) {
            assert_ok(kvshm_plan_tokens(leader, tokens, 70));
            assert_ok(kvshm_step_publish(leader, NULL, 0));
            assert_ok(kvshm_worker_next(worker, 0, &step));
            assert_ok(kvshm_worker_upload(worker, NULL));
            assert_ok(kvshm_worker_view(worker, 0, &view));
            if (step->n_transfers) {
                assert_status(kvshm_worker_done(worker, NULL, 0, 0), KVSHM_INVALID);
                assert_ok(kvshm_worker_end_transfer(worker, step->transfers->ticket, 0));
            }
            for (uint32_t i = 0; i < step->n_tokens; i++)
                kv[view->slots[i]] = 1 + (tokens[i] == KVSHM_NO_TOKEN ? sample : tokens[i]);
            sample = 0;
            for (uint32_t p = 0; p < step->entries->computed_tokens + step->n_tokens; p++)
                sample =
                    (sample * 31 +
                     kv[view->table[step->entries->row * view->row_width + p / 16] * 16 + p % 16]) %
                    50021;
            samples[step->number % 2] = sample;
            assert_ok(kvshm_worker_done(worker, NULL, 0, 0));
        }
        assert_ok(kvshm_step_wait(leader, 0, &batch));
        assert_ok(kvshm_sched_commit(sched, &samples[batch->step % 2], 1, &outputs, &n));
        hash = n ? hash * 50021 + outputs->token + outputs->hit_tokens : hash;
        is_over = n && outputs->finish;
    }
    assert_int_equal(source.n_ended, promised_tokens > 0);
    kvshm_sched_close(sched);
    return hash;
}

TEST(a_load_that_fails_in_its_own_step_changes_no_output)
{
    assert_int_equal(generate(1, 64), generate(1, 0));
    assert_int_equal(generate(2, 64), generate(1, 0));
}

TEST(saves_outlive_their_requests_and_end_in_any_order)
{
    struct kvshm_leader *leader = open_with(4, POOL(400, ), 0, 0);
    struct kvshm_worker *ranks[4];
    uint32_t order[4 * 300];
    uint64_t random = 1;

    source.saves = true;
    for (int rank = 0; rank < 4; rank++)
        ranks[rank] = attach(leader, rank, "host");
    for (uint32_t request = 0; request <= 100; request++) {
        kvshm_seq seq = new_seq(leader, 100 * request, 49);

        for (int chunk = 0; chunk < 3; chunk++) {
            if (request < 100)
                assert_ok(chunk ? kvshm_seq_extend(leader, seq, 16, NULL)
                                : kvshm_seq_admit(leader, seq, 16, NULL, NULL));
            assert_ok(kvshm_step_publish(leader, NULL, 0));
            for (int rank = 0; rank < 4; rank++)
                work(ranks[rank]);
            commit(leader);
        }
        assert_ok(kvshm_seq_free(leader, seq));
    }
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 300);
    assert_int_equal(free_blocks(leader), 100);
    assert_status(kvshm_leader_reset(leader), KVSHM_BUSY);

    for (uint32_t i = 0; i < COUNT(order); i++) {
        uint32_t other = next_random(&random, i + 1);

        order[i] = i == other ? i : order[other];
        order[other] = i;
    }
    for (uint32_t i = 0; i < COUNT(order); i++) {
        assert_ok(kvshm_worker_end_transfer(ranks[order[i] % 4], source.tickets[order[i] / 4],
                                            KVSHM_ALL_TOKENS));
        kvshm_transfer_wait(leader, 0);
    }
    assert_status(kvshm_worker_end_transfer(ranks[0], source.tickets[0], 0), KVSHM_STALE);
    assert_int_equal(source.n_ended, 300);
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 0);
    assert_int_equal(free_blocks(leader), 400);
    assert_ok(kvshm_leader_reset(leader));
    assert_int_equal(source.n_resets, 1);
}

TEST(a_load_starts_only_if_its_request_can_then_run)
{
    struct kvshm_leader *leader = open_with(0, POOL(7, .draft_tokens = 3), 64, KVSHM_MATCH_ASYNC);
    kvshm_seq a = new_seq(leader, 0, 65);
    kvshm_seq b = new_seq(leader, 100, 49);

    assert_int_equal(admit(leader, a), 64);
    assert_status(kvshm_seq_admit(leader, b, 49, NULL, NULL), KVSHM_NO_ROOM);
    assert_error_has("needs 5 blocks with the watermark and what others have reserved, 3 are free");
    assert_int_equal(free_blocks(leader), 3);

    const kvshm_seq seqs[] = {a, b};
    for (int i = 0; i < 2; i++) {
        run_step(leader, NULL);
        assert_ok(kvshm_transfer_end(leader, source.tickets[i], KVSHM_ALL_TOKENS));
        assert_ok(extend_with_drafts(leader, seqs[i], 3));
        run_step(leader, NULL);
        assert_ok(kvshm_seq_free(leader, seqs[i]));
        if (i == 0)
            assert_int_equal(admit(leader, b), 48);
    }
    assert_int_equal(free_blocks(leader), 7);
}

TEST(a_promise_that_is_short_absurd_or_late_takes_nothing_extra)
{
    struct kvshm_leader *leader = open_with(0, POOL(9, ), 0, 0);

    cache_prompt(leader, 0, 48);

    kvshm_seq seq = new_seq(leader, 0, 70);
    uint64_t before = cache_digest(leader);
    source.flags = KVSHM_MATCH_LATER;
    assert_status(kvshm_seq_admit(leader, seq, 70, NULL, NULL), KVSHM_WAIT);
    assert_int_equal(cache_digest(leader), before);

    source.flags = 0;
    source.promised_tokens = 16;
    assert_int_equal(admit(leader, seq), 48);
    assert_int_equal(source.n_begun, 0);
    assert_ok(kvshm_plan_cancel(leader));

    source.promised_tokens = (uint32_t)-32;
    assert_int_equal(admit(leader, seq), 64);
    assert_int_equal(free_blocks(leader), 4);
    assert_status(kvshm_transfer_end(leader, source.tickets[0], 64), KVSHM_STALE);
    assert_ok(kvshm_seq_withdraw(leader, seq));
    assert_int_equal(source.n_ended, 1);
    assert_int_equal(free_blocks(leader), 9);
}

TEST(a_save_that_is_not_published_asks_to_be_and_gives_way_to_a_reset)
{
    struct kvshm_leader *leader = open_with(0, POOL(4, ), 0, 0);

    source.saves = true;
    cache_prompt(leader, 0, 49);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 100, 49), 49, NULL, NULL), KVSHM_WAIT);
    assert_error_has("publish step 2");
    assert_int_equal(kvshm_leader_stats(leader)->wait_step, 2);
    assert_ok(kvshm_leader_reset(leader));
    assert_int_equal(source.n_ended, 1);
    assert_int_equal(free_blocks(leader), 4);
}

TEST(what_a_load_reserves_lasts_through_the_chunks_of_its_prompt)
{
    struct kvshm_leader *leader = open_with(0, POOL(10, ), 32, KVSHM_MATCH_ASYNC);
    kvshm_seq seq = new_seq(leader, 0, 150);

    admit(leader, seq);
    assert_status(kvshm_seq_truncate(leader, seq, 100, NULL, 0), KVSHM_WAIT);
    assert_int_equal(kvshm_leader_stats(leader)->wait_step, 1);
    run_step(leader, NULL);
    assert_ok(kvshm_transfer_end(leader, source.tickets[0], KVSHM_ALL_TOKENS));
    compute_to(leader, seq, 48);
    source.promised_tokens = 0;
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 1000, 100), 100, NULL, NULL),
                  KVSHM_NO_ROOM);
    compute_to(leader, seq, 150);
    assert_int_equal(leader->seqs.rows.reserved_blocks, 0);
}

TEST(only_blocks_with_keys_move_and_late_keys_are_offered_too)
{
    static const uint32_t tokens[49];
    static const uint8_t digests[3][KVSHM_KEY_BYTES] = {{1}, {2}, {3}};
    const struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_OWN_KEYS, .tokens = tokens,
                                        .n_tokens = 49};
    struct kvshm_leader *leader = open_with(0, POOL(9, ), 48, 0);
    kvshm_seq seq;

    source.saves = true;
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    assert_int_equal(prefill(leader, seq), 0);
    assert_ok(kvshm_seq_add_keys(leader, seq, digests[0], 3));
    assert_int_equal(source.n_begun, 1);
}

TEST(closing_ends_what_is_open_as_failed)
{
    struct kvshm_leader *leader = open_with(0, POOL(9, ), 32, KVSHM_MATCH_ASYNC);

    source.valid_tokens = 1;
    admit(leader, new_seq(leader, 0, 70));
    run_step(leader, NULL);
    close_group(leader);
    assert_int_equal(source.n_ended, 1);
    assert_int_equal(source.valid_tokens, 0);
}

TEST(a_report_of_no_open_transfer_names_its_rank)
{
    struct kvshm_leader *leader = open_with(1, POOL(9, ), 32, KVSHM_MATCH_ASYNC);
    struct kvs_rank *rank = kvs_segment_rank(&leader->segment, 0);

    admit(leader, new_seq(leader, 0, 70));
    run_step(leader, attach(leader, 0, "host"));
    rank->reports[0].ticket = 12345;
    rank->n_reports = UINT64_MAX;
    assert_status(kvshm_transfer_wait(leader, 0), KVSHM_CORRUPT);
    assert_error_has("reports a transfer that is not open for it");
    assert_int_equal(free_blocks(leader), 7);
}

static uint32_t walk_free_list(const struct kvs_pool *pool)
{
    uint32_t n = 0;

    for (uint32_t id = pool->blocks[0].next; id; id = pool->blocks[id].next)
        assert_true(++n <= 4);
    return n;
}

TEST(both_tiers_count_their_own_blocks_through_a_thousand_demotions)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0}, POOL(4, .host_blocks = 4));
    struct kvshm_worker *worker = attach(leader, 0, "host");
    const struct kvs_pool *pool = &leader->cache.pool;
    uint32_t n_used;
    uint32_t kv[5];
    uint64_t random = 1;

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){kv, sizeof(*kv)}, 1));
    for (int i = 0; i < 1000; i++) {
        uint32_t first = 100 * next_random(&random, 5);
        kvshm_seq seq = new_seq(leader, first, first % 200 ? 17 : 49);
        uint32_t n_hit = admit(leader, seq) / 16;
        const int32_t *ids;
        uint32_t n_ids;

        assert_ok(kvshm_seq_blocks(leader, seq, 0, &ids, &n_ids));
        run_step(leader, worker);
        for (uint32_t cell = 0; cell < n_ids; cell++) {
            assert_true(cell >= n_hit || kv[ids[cell]] == first + cell);
            kv[ids[cell]] = first + cell;
        }
        assert_ok(kvshm_seq_free(leader, seq));
        n_used = 0;
        for (uint32_t id = 1; id <= 4; id++)
            n_used += pool->blocks[id].refs > 0;
        assert_int_equal(free_blocks(leader), 4 - n_used); /* which audits the tier too */
        assert_int_equal(walk_free_list(pool), 4 - n_used);
        run_step(leader, worker);
    }
    assert_true(kvshm_leader_stats(leader)->loaded_tokens > 0 &&
                leader->store.private_tier.index.head->evictions > 100);
}

TEST(a_host_block_is_not_hit_before_its_save_has_ended)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0}, POOL(8, .host_blocks = 8));
    struct kvshm_worker *worker = attach(leader, 0, "host");
    kvshm_seq seq = new_seq(leader, 0, 40);
    uint32_t kv[9] = {0};
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){kv, sizeof(*kv)}, 1));
    admit(leader, seq);
    run_step(leader, worker);
    assert_int_equal(kvs_store_lookup_only(&leader->store, leader->seqs.records, KVSHM_TIER_MEMORY),
                     0);
    run_step(leader, worker);
    assert_int_equal(kvs_store_lookup_only(&leader->store, leader->seqs.records, KVSHM_TIER_MEMORY),
                     32);
}

TEST(a_rank_that_registers_no_buffers_saves_nothing)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0}, POOL(4, .host_blocks = 8));
    struct kvshm_worker *worker = attach(leader, 0, "host");

    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_status(kvshm_worker_register(worker, &(struct kvshm_buffer){NULL, 4}, 1), KVSHM_INVALID);
    assert_error_has("buffer 0 cannot have pages of 4 bytes");
    admit(leader, new_seq(leader, 0, 40));
    run_step(leader, worker);
    run_step(leader, worker);
    assert_string_equal(kvshm_leader_stats(leader)->store_trouble,
                        "a rank has not registered its buffers");
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 0);
    assert_int_equal(kvshm_leader_stats(leader)->saved_blocks, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(blocks_of_an_aborted_request_wait_for_its_load),
        CASE(the_valid_length_is_the_least_of_all_ranks_in_whole_blocks),
        CASE(only_what_a_load_delivers_counts_as_hit),
        CASE(a_prompt_that_is_not_looked_up_counts_as_neither_hit_nor_missed),
        CASE(another_groups_ticket_is_stale),
        CASE(a_load_that_fails_in_its_own_step_changes_no_output),
        CASE(saves_outlive_their_requests_and_end_in_any_order),
        CASE(a_load_starts_only_if_its_request_can_then_run),
        CASE(a_promise_that_is_short_absurd_or_late_takes_nothing_extra),
        CASE(a_save_that_is_not_published_asks_to_be_and_gives_way_to_a_reset),
        CASE(what_a_load_reserves_lasts_through_the_chunks_of_its_prompt),
        CASE(only_blocks_with_keys_move_and_late_keys_are_offered_too),
        CASE(closing_ends_what_is_open_as_failed),
        CASE(a_report_of_no_open_transfer_names_its_rank),
        CASE(both_tiers_count_their_own_blocks_through_a_thousand_demotions),
        CASE(a_host_block_is_not_hit_before_its_save_has_ended),
        CASE(a_rank_that_registers_no_buffers_saves_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

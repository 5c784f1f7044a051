/* SPDX-License-Identifier: Apache-2.0 */
/* The two faults that kvshm was founded to rule out: a negative block count, and a row overflow. */
#include "src/cache/allocate.h"
#include "src/leader/leader.h"
#include "tests/support/support.h"

static void assert_six_more_can_be_taken(struct kvshm_leader *leader, kvshm_seq holder)
{
    kvshm_seq rest = new_seq(leader, 1000, 96);

    assert_int_equal(free_blocks(leader), 6);
    assert_row(leader, holder, 0, 1, 2, 3);
    admit(leader, rest);
    assert_row(leader, rest, 0, 4, 5, 6, 7, 8, 9);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 2000, 1), 1, NULL, NULL), KVSHM_NO_ROOM);
}

TEST(short_external_hit_leaves_free_count_alone)
{
    const struct kvshm_slot_opts spare = {.size = sizeof(spare), .lookahead_tokens = 47};
    const struct kvshm_slot_opts hit = {.size = sizeof(hit), .external_tokens = 16};
    struct kvshm_leader *leader = open_pool(9);
    kvshm_seq seq = new_seq(leader, 0, 48);

    assert_ok(kvshm_seq_admit(leader, seq, 1, &spare, NULL));
    run_step(leader, NULL);
    assert_ok(kvshm_seq_extend(leader, seq, 0, &hit));
    assert_int_equal(info_of(leader, seq)->planned_tokens, 16);
    assert_six_more_can_be_taken(leader, seq);
}

TEST(external_hit_behind_the_computed_tokens_moves_nothing)
{
    const struct kvshm_slot_opts hit = {.size = sizeof(hit), .external_tokens = 16};
    struct kvshm_leader *leader = open_pool(9);
    kvshm_seq seq = new_seq(leader, 0, 48);

    assert_ok(kvshm_seq_admit(leader, seq, 40, NULL, NULL));
    run_step(leader, NULL);
    assert_ok(kvshm_seq_extend(leader, seq, 8, &hit));
    assert_int_equal(kvshm_plan_batch(leader)->entries[0].computed_tokens, 40);
    assert_six_more_can_be_taken(leader, seq);
}

TEST(negative_counts_are_refused_by_every_call)
{
    const struct kvshm_slot_opts external = {sizeof(external), .external_tokens = (uint32_t)-32};
    const struct kvshm_slot_opts spare = {sizeof(spare), .lookahead_tokens = (uint32_t)-32};
    struct kvshm_leader *leader = open_pool(9);
    kvshm_seq running = new_seq(leader, 0, 48);
    kvshm_seq waiting = new_seq(leader, 100, 48);

    admit(leader, running);
    run_step(leader, NULL);

    uint64_t before = cache_digest(leader);
    assert_status(kvshm_seq_extend(leader, running, (uint32_t)-32, NULL), KVSHM_ROW_FULL);
    assert_status(kvshm_seq_extend(leader, running, 1, &external), KVSHM_INVALID);
    assert_status(kvshm_seq_extend(leader, running, 1, &spare), KVSHM_INVALID);
    assert_status(kvshm_seq_admit(leader, waiting, 1, &external, NULL), KVSHM_INVALID);
    assert_status(kvshm_seq_admit(leader, waiting, 1, &spare, NULL), KVSHM_INVALID);
    assert_int_equal(cache_digest(leader), before);
}

/* Three rows of 8 cells, filled exactly with the blocks 1 to 24. */
static struct kvshm_leader *fill_rows(kvshm_seq seqs[3], struct kvshm_worker **worker)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 3, .max_seq_tokens = 128});

    *worker = attach(leader, 0, "host");
    for (uint32_t i = 0; i < 3; i++) {
        seqs[i] = new_seq(leader, 1000 * i, 128);
        admit(leader, seqs[i]);
    }
    run_step(leader, *worker);
    return leader;
}

static void assert_rows_intact(struct kvshm_leader *leader, struct kvshm_worker *worker)
{
    const struct kvshm_view *view;

    assert_ok(kvshm_step_publish(leader, NULL, 0));

    const struct kvshm_step *step = work(worker);
    assert_ok(kvshm_worker_view(worker, 0, &view));
    assert_int_equal(view->row_width, 8);
    for (int32_t cell = 0; cell < 24; cell++) {
        assert_int_equal(step->tables[0][cell], cell + 1);
        assert_int_equal(view->table[cell], cell + 1);
    }
    commit(leader);
}

TEST(a_full_row_refuses_one_more_token_and_spares_its_neighbour)
{
    struct kvshm_worker *worker;
    kvshm_seq seqs[3];
    struct kvshm_leader *leader = fill_rows(seqs, &worker);
    uint64_t before = cache_digest(leader);

    assert_status(kvshm_seq_extend(leader, seqs[1], 1, NULL), KVSHM_ROW_FULL);
    assert_error_has("request 1000: its row in group 0");
    assert_status(kvshm_seq_extend_many(leader, &seqs[2], NULL, 1, NULL, NULL), KVSHM_ROW_FULL);
    assert_error_has("request 2000: its row in group 0");
    assert_int_equal(cache_digest(leader), before);
    assert_rows_intact(leader, worker);
}

TEST(the_table_itself_refuses_whatever_its_callers_miss)
{
    struct kvshm_worker *worker;
    kvshm_seq seqs[3];
    struct kvshm_leader *leader = fill_rows(seqs, &worker);
    struct kvs_table *table = &leader->cache.tables[0];
    const int32_t ids[] = {109, 110};
    uint64_t before = cache_digest(leader);
    struct kvs_demand demand;

    for (uint32_t row = 1; row < 3; row++) {
        assert_status(kvs_table_append(table, row, ids, 1), KVSHM_ROW_FULL);
        assert_error_has("of group 0 holds 8 of 8 blocks");
        assert_status(kvs_table_append(table, row, ids, (uint32_t)-1), KVSHM_ROW_FULL);
        assert_status(
            kvs_cache_allocate(&leader->cache, &kvs_seq_record(&leader->seqs, seqs[row])->row_state,
                               &(struct kvs_alloc_request){.reach.slot_tokens = 129}, &demand),
            KVSHM_ROW_FULL);
    }
    assert_status(kvs_table_append(table, 3, ids, 1), KVSHM_INVALID);
    assert_int_equal(cache_digest(leader), before);
    assert_rows_intact(leader, worker);
}

TEST(lookahead_stops_at_the_maximum_length)
{
    const struct kvshm_slot_opts spare = {.size = sizeof(spare), .lookahead_tokens = 4};
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS},
                   (struct kvshm_pool_opts){.n_blocks = 16, .max_seq_tokens = 64});
    kvshm_seq seq = new_seq(leader, 0, 63);
    kvshm_seq next = new_seq(leader, 100, 20);

    admit(leader, seq);
    admit(leader, next);
    run_step(leader, NULL);
    assert_ok(kvshm_seq_extend(leader, seq, 1, &spare));
    assert_row(leader, seq, 0, 1, 2, 3, 4);
    assert_row(leader, next, 0, 5, 6);
}

TEST(a_short_external_hit_takes_nothing_in_any_kind)
{
    const struct kvshm_group_opts kinds[] = {GROUP("window", .span_tokens = 64),
                                             GROUP("chunked", .span_tokens = 64), GROUP("mamba")};
    const struct kvshm_slot_opts hit = {.size = sizeof(hit), .external_tokens = 16};

    for (size_t i = 0; i < COUNT(kinds); i++) {
        struct kvshm_leader *leader = OPEN(.n_blocks = 10, .n_groups = 1, .groups = &kinds[i]);
        kvshm_seq seq = new_seq(leader, 0, 48);

        compute_to(leader, seq, 40);

        uint32_t n_free = free_blocks(leader);
        assert_ok(kvshm_seq_extend(leader, seq, 1, &hit));
        assert_int_equal(free_blocks(leader), n_free);
        assert_int_equal(info_of(leader, seq)->planned_tokens, 41);
    }
}

TEST(a_state_with_eight_spares_fits_its_row_at_the_maximum_length)
{
    struct kvshm_leader *leader =
        OPEN(.max_seq_tokens = 128, .draft_tokens = 8, GROUPS(GROUP("mamba")));
    kvshm_seq seqs[] = {new_seq(leader, 0, 119), new_seq(leader, 1000, 3)};

    compute_to(leader, seqs[0], 119);
    compute_to(leader, seqs[1], 3);
    assert_ok(extend_with_drafts(leader, seqs[0], 8));
    assert_row(leader, seqs[0], 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9);
    assert_row(leader, seqs[1], 0, 10, 11, 12, 13, 14, 15, 16, 17, 18);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(short_external_hit_leaves_free_count_alone),
        CASE(external_hit_behind_the_computed_tokens_moves_nothing),
        CASE(negative_counts_are_refused_by_every_call),
        CASE(a_full_row_refuses_one_more_token_and_spares_its_neighbour),
        CASE(the_table_itself_refuses_whatever_its_callers_miss),
        CASE(lookahead_stops_at_the_maximum_length),
        CASE(a_short_external_hit_takes_nothing_in_any_kind),
        CASE(a_state_with_eight_spares_fits_its_row_at_the_maximum_length),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

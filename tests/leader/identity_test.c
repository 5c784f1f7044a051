/* SPDX-License-Identifier: Apache-2.0 */
/* The model's identity, and invalidating the cache. recovery_test.c has them across a restart. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "src/leader/leader.h"
#include "tests/support/reports.h"

static struct kvshm_leader *lead(uint32_t n_ranks, const char *model_id)
{
    return open_group((struct kvshm_leader_opts){.n_ranks = n_ranks, .model_id = model_id},
                      (struct kvshm_pool_opts){.n_blocks = 16});
}

static struct kvshm_worker *attach_as(struct kvshm_leader *leader, int rank, const char *model_id)
{
    struct kvshm_worker *worker =
        attach_with(leader, rank, (struct kvshm_worker_opts){.model_id = model_id});

    assert_ok(kvshm_worker_report(worker, 16));
    return worker;
}

static uint64_t first_key(struct kvshm_leader *leader)
{
    uint64_t word;

    memcpy(&word, info_of(leader, new_seq(leader, 0, 17))->keys, sizeof(word));
    return word;
}

TEST(keys_are_equal_exactly_where_the_models_are)
{
    struct kvshm_leader *changed = lead(1, "b");

    assert_true(first_key(lead(1, "a")) != first_key(changed));
    assert_true(first_key(lead(1, "a")) != first_key(lead(1, NULL)));
    assert_ok(kvshm_leader_set_model(changed, "a"));
    assert_int_equal(first_key(lead(1, "a")), first_key(changed));
}

TEST(a_rank_with_another_model_is_refused_and_leaves_its_place_free)
{
    struct kvshm_leader *leader = lead(2, "llama@1");
    const struct kvshm_worker_opts opts = {sizeof(opts), .model_id = "llama@2"};
    struct kvshm_worker *worker;

    assert_status(kvshm_worker_attach(kvshm_leader_name(leader), 0, &opts, 0, &worker),
                  KVSHM_INVALID);
    assert_error_has("its model is \"llama@1\", not \"llama@2\"");
    attach_as(leader, 0, "llama@1");
    worker = attach_as(leader, 1, NULL);
    assert_ok(kvshm_worker_set_model(worker, "llama@3"));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_INVALID);
    assert_error_has("has model \"llama@3\", but the leader has \"llama@1\"");
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 1);
}

TEST(a_leader_that_states_no_model_takes_the_one_that_its_ranks_agree_on)
{
    struct kvshm_leader *leader = lead(3, NULL);

    attach_as(leader, 0, NULL);
    attach_as(leader, 1, "a");

    struct kvshm_worker *last = attach_as(leader, 2, "b");
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_INVALID);
    assert_error_has("has model \"b\", but rank 1 has \"a\"");
    assert_string_equal(kvshm_leader_stats(leader)->model_id, "");
    assert_ok(kvshm_worker_set_model(last, "a"));
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_string_equal(kvshm_leader_stats(leader)->model_id, "a");
    assert_int_equal(first_key(leader), first_key(lead(1, "a")));
}

TEST(each_step_runs_on_the_model_that_it_was_published_for)
{
    struct kvshm_leader *leader = lead(1, "old");
    struct kvshm_worker *worker = attach_as(leader, 0, "old");
    kvshm_seq running = new_seq(leader, 0, 47);
    const struct kvshm_step *step;

    admit(leader, running);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_leader_set_model(leader, "new"));
    assert_ok(kvshm_seq_extend(leader, running, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));

    work(worker);
    assert_status(kvshm_worker_next(worker, 0, &step), KVSHM_INVALID);
    assert_error_has("it has model \"old\", but step 2 is for \"new\"");
    assert_ok(kvshm_worker_set_model(worker, "new"));
    assert_int_equal(work(worker)->number, 2);
    commit(leader);
    commit(leader);
    assert_int_equal(info_of(leader, running)->n_tokens, 49);
    assert_int_equal(probe(leader, 0, 49), 0);
}

TEST(a_rank_that_states_a_model_runs_no_step_that_names_none)
{
    struct kvshm_leader *leader = lead(1, NULL);
    const struct kvshm_step *step;

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_worker_next(attach_as(leader, 0, "a"), 0, &step), KVSHM_INVALID);
    assert_error_has("step 1 names none");
}

TEST(a_model_that_comes_back_hits_nothing_that_ran_across_the_changes)
{
    struct kvshm_leader *leader = open_pool(16);

    assert_ok(kvshm_leader_set_model(leader, "a"));

    kvshm_seq across = new_seq(leader, 0, 96);
    compute_to(leader, across, 32);
    assert_ok(kvshm_leader_set_model(leader, "a"));
    assert_int_equal(probe(leader, 0, 97), 32);
    assert_ok(kvshm_leader_set_model(leader, "b"));
    compute_to(leader, across, 64);
    assert_ok(kvshm_leader_set_model(leader, "a"));
    compute_to(leader, across, 96);
    assert_int_equal(probe(leader, 0, 97), 0);

    cache_prompt(leader, 0, 33);
    assert_ok(kvshm_seq_free(leader, across));
    assert_int_equal(probe(leader, 0, 97), 32);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 2);
    assert_int_equal(free_blocks(leader), 16);
}

TEST(an_id_has_up_to_its_limit_and_is_shown_as_text)
{
    static char id[KVSHM_MAX_MODEL_ID + 2];
    struct kvshm_leader *leader = lead(1, "m\033[2J");
    struct kvshm_worker *worker = attach_as(leader, 0, NULL);
    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));

    assert_string_equal(report->model_id, "m?[2J");
    kvshm_report_free(report);
    assert_status(kvshm_leader_set_model(leader, ""), KVSHM_INVALID);
    assert_status(kvshm_worker_set_model(worker, NULL), KVSHM_INVALID);
    memset(id, 'x', KVSHM_MAX_MODEL_ID + 1);
    assert_status(kvshm_leader_set_model(leader, id), KVSHM_INVALID);
    assert_error_has("1 to 1024 bytes");

    assert_ok(kvshm_leader_set_model(leader, id + 1));
    id[KVSHM_MAX_MODEL_ID] = 'y';
    assert_ok(kvshm_worker_set_model(worker, id + 1));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_INVALID);
    assert_error_has("xy\", but the leader has");
    assert_error_has("xx\"");
}

/* The pool's pages are unmapped first, so that each one that the call touches is a fault. */
static long count_faults(struct kvshm_leader *leader, bool resets)
{
    struct rusage before;
    struct rusage after;

    for (uint32_t i = 0; i < 16; i++)
        cache_prompt(leader, i << 16, 8192);
    assert_int_equal(madvise(leader->segment.pool.start, leader->segment.pool.bytes, MADV_DONTNEED),
                     0);
    getrusage(RUSAGE_SELF, &before);
    assert_ok(resets ? kvshm_leader_reset(leader) : kvshm_leader_set_epoch(leader, 1));
    getrusage(RUSAGE_SELF, &after);
    assert_int_equal(probe(leader, 0, 8192), 0);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 0);
    return after.ru_minflt - before.ru_minflt;
}

TEST(a_new_epoch_and_a_reset_visit_no_more_than_a_few_blocks)
{
    struct kvshm_leader *leader = OPEN(.n_blocks = 1 << 16, .block_tokens = 2, .max_seqs = 1,
                                       .max_seq_tokens = 8192, .event_slots = 16);

    assert_in_range(count_faults(leader, false), 1, 64);
    assert_in_range(count_faults(leader, true), 1, 64);
}

TEST(stale_blocks_count_as_empty_and_go_before_the_cached_ones)
{
    struct kvshm_leader *leader = OPEN(.n_blocks = 9, .max_pinned_blocks = 2);
    const struct kvshm_retain_opts pin = {sizeof(pin), .flags = KVSHM_RETAIN_PIN};

    cache_prompt(leader, 100, 64);
    cache_prompt(leader, 200, 32);
    assert_ok(kvshm_seq_retain(leader, new_seq(leader, 100, 64), NULL, NULL));
    assert_ok(kvshm_seq_retain(leader, new_seq(leader, 200, 32), &pin, NULL));
    assert_ok(kvshm_leader_set_epoch(leader, 1));

    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));
    assert_true(report->empty_blocks == 8 && !report->n_findings && !report->blocks[1].has_key);
    kvshm_report_free(report);
    cache_prompt(leader, 300, 32);
    cache_prompt(leader, 400, 96);
    assert_int_equal(probe(leader, 300, 33), 32);
    assert_int_equal(kvshm_leader_stats(leader)->evictions, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(keys_are_equal_exactly_where_the_models_are),
        CASE(a_rank_with_another_model_is_refused_and_leaves_its_place_free),
        CASE(a_leader_that_states_no_model_takes_the_one_that_its_ranks_agree_on),
        CASE(each_step_runs_on_the_model_that_it_was_published_for),
        CASE(a_rank_that_states_a_model_runs_no_step_that_names_none),
        CASE(a_model_that_comes_back_hits_nothing_that_ran_across_the_changes),
        CASE(an_id_has_up_to_its_limit_and_is_shown_as_text),
        CASE(a_new_epoch_and_a_reset_visit_no_more_than_a_few_blocks),
        CASE(stale_blocks_count_as_empty_and_go_before_the_cached_ones),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

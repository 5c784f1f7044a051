/* SPDX-License-Identifier: Apache-2.0 */
/* Reports of a group: what they show, what they find, and what they cost its leader. */
#include <fcntl.h>

#include "src/leader/leader.h"
#include "tests/support/reports.h"

/* Row 0 has the blocks 1 to 3 of 8 cells, row 1 shares two of them, and 5 and 6 are cached. */
static struct kvshm_leader *open_sample(void)
{
    struct kvshm_leader *leader = OPEN(.n_blocks = 12, .max_seqs = 3, .max_seq_tokens = 128);

    prefill(leader, new_seq(leader, 0, 40));
    prefill(leader, new_seq(leader, 0, 33));
    cache_prompt(leader, 100, 32);
    return leader;
}

TEST(a_report_shows_the_pool_its_rows_and_who_holds_what)
{
    struct kvshm_leader *leader = open_sample();
    uint64_t before = cache_digest(leader);
    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));

    assert_true(report->health == KVSHM_OK && report->leader_is_alive && report->n_findings == 0);
    assert_int_equal(report->leader_pid, getpid());
    assert_true(report->active_blocks == 4 && report->cached_blocks == 2 &&
                report->empty_blocks == 5);
    assert_true(report->admissions == 3 && report->prompt_tokens == 105 &&
                report->hit_tokens == 32);
    assert_true(report->n_rows == 2 && report->used_rows == 2 && report->rows[1].hit_tokens == 32);
    assert_memory_equal(report->rows[1].blocks, ((int32_t[]){1, 2, 4}), 12);
    assert_true(report->blocks[2].holds == 2 && report->blocks[2].has_key &&
                !report->blocks[3].has_key);
    assert_true(report->n_cells == 11 && report->map[3].active && report->map[4].cached &&
                report->map[6].empty);
    assert_int_equal(report->pauses, 0);
    assert_int_equal(cache_digest(leader), before);
    kvshm_report_free(report);
}

static void assert_findings(struct kvshm_leader *leader, const char *expected, const char *part)
{
    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));
    char found[256] = "";

    for (uint32_t i = 0; i < report->n_findings; i++)
        snprintf(found + strlen(found), sizeof(found) - strlen(found), "%s%s", i ? " " : "",
                 report->findings[i].invariant);
    assert_string_equal(found, expected);
    check_text(report->findings[0].text, part, __FILE__, __LINE__);
    kvshm_report_free(report);
}

TEST(each_planted_corruption_is_found_and_named)
{
    struct kvshm_leader *leader = open_sample();
    leader->cache.pool.counters->in_state[KVS_BLOCK_EMPTY] += 2;
    assert_findings(leader, "counters", "5 blocks are free, without a key, but the counter says 7");

    leader = open_sample(); /* a row of 10 blocks, whose last two land in its neighbour */
    for (int32_t cell = 3; cell < 10; cell++)
        leader->cache.tables[0].cells[cell] = 3;
    leader->cache.tables[0].rows[0].length = 10;
    assert_findings(leader, "rows holds", "row 0 of group 0 has 10 blocks in 8 cells");

    leader = open_sample();
    leader->cache.pool.blocks[2].refs++;
    assert_findings(leader, "holds", "block 2 counts 3 holds, but rows have 2");

    leader = open_sample();
    leader->cache.pool.blocks[9].next = 7;
    leader->cache.pool.blocks[7].prev = 9;
    assert_findings(leader, "free-queue", "the free queue is broken between blocks");

    leader = open_sample();
    leader->cache.pool.blocks[5].key.bytes[0]++;
    leader->cache.pool.blocks[4].refs = 0;
    leader->segment.header->committed += 5;
    assert_findings(leader, "steps states index holds", "step 3 is published and step 8 committed");
}

static const struct kvshm_group_opts hybrid[] = {GROUP("full"), GROUP("mamba", .block_tokens = 32)};

static void keep_busy(const void *argument)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.name = test_name()},
                   (struct kvshm_pool_opts){
                       .n_blocks = 2048, .n_groups = 2, .groups = hybrid, .host_blocks = 4096});
    struct kvshm_worker *worker = attach(leader, 0, "host");
    static char kv[2048];
    uint64_t random = 1;
    kvshm_seq seqs[8] = {0};

    (void)argument;
    REQUIRE(!kvshm_worker_wait_pool(worker, 0, NULL) &&
            !kvshm_worker_register(worker, &(struct kvshm_buffer){kv, 1}, 1));
    for (;;) {
        kvshm_seq *seq = &seqs[next_random(&random, COUNT(seqs))];

        kvshm_seq_free(leader, *seq);
        *seq = new_seq(leader, next_random(&random, 200), 1 + next_random(&random, 1000));
        REQUIRE(!kvshm_seq_admit(leader, *seq, 1000, NULL, NULL));
        run_step(leader, worker);
    }
}

TEST(a_busy_group_raises_no_false_alarm_and_starves_no_audit)
{
    const struct kvshm_report *report = NULL;
    uint64_t last_step = 0;
    int n_moved = 0;

    spawn(keep_busy, NULL);

    struct kvshm_inspector *inspector = inspect_when_serving();
    for (int i = 0; i < 1000; i++) {
        kvshm_report_free(report);
        assert_ok(kvshm_inspector_report(inspector, KVSHM_REPORT_WHOLE, PATIENCE_MS, &report));
        assert_int_equal(report->health, KVSHM_OK);
        if (report->n_findings)
            fail_msg("%s", report->findings->text);
        n_moved += report->published > last_step;
        last_step = report->published;
    }
    print_message("%lu pauses in %lu steps\n", report->pauses, report->published);
    assert_true(n_moved > 10);

    uint64_t pauses = report->pauses;
    for (int i = 0; i < 100; i++) {
        kvshm_report_free(report);
        assert_ok(kvshm_inspector_report(inspector, KVSHM_REPORT_MAP, 0, &report));
        assert_int_equal(report->active_blocks + report->cached_blocks + report->empty_blocks,
                         2047);
    }
    assert_in_range(report->pauses, pauses, pauses + 1); /* the last request may be seen late */
    kvshm_report_free(report);
    kvshm_inspector_close(inspector);
}

TEST(an_inspector_that_dies_in_its_pause_costs_one_pause)
{
    struct kvshm_leader *leader = open_sample();

    kvs_segment_requests(&leader->segment)->pause = 1;
    for (int i = 0; i < 3; i++)
        run_step(leader, NULL);
    assert_int_equal(leader->segment.header->totals.pauses, 1);
}

TEST(a_leader_that_is_stuck_in_a_call_is_reported_as_such)
{
    struct kvshm_leader *leader = open_sample();
    struct kvshm_inspector *inspector;
    const struct kvshm_report *report;

    assert_ok(kvshm_inspector_open(kvshm_leader_name(leader), &inspector));
    kvs_change_begin(&leader->changes);
    assert_status(kvshm_inspector_report(inspector, KVSHM_REPORT_WHOLE, 5, &report),
                  KVSHM_TIMED_OUT);
    assert_error_has("is stuck in a call");
    kvs_change_end(&(struct kvs_changes *){&leader->changes});
    kvshm_inspector_close(inspector);
}

static void scribble(const struct kvs_mapping *mapping, size_t bytes, uint64_t *random)
{
    uint32_t *word = (uint32_t *)mapping->start + next_random(random, bytes / sizeof(*word));
    const uint32_t values[] = {0,          *word + 1,
                               *word - 1,  next_random(random, 40),
                               UINT32_MAX, next_random(random, UINT32_MAX)};

    *word = values[next_random(random, COUNT(values))];
}

/* The leader is never called again, for it trusts its own segment. */
static void look_at_garbage(const void *argument)
{
    uint64_t random = *(const uint64_t *)argument;
    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.name = test_name()},
                                             (struct kvshm_pool_opts){.n_blocks = 16,
                                                                      .max_seqs = 2,
                                                                      .max_seq_tokens = 64,
                                                                      .n_groups = 2,
                                                                      .groups = hybrid,
                                                                      .hash_tokens = 4});
    const struct kvs_segment *segment = &leader->segment;
    const struct kvs_mapping parts[] = {
        {segment->control.start, offsetof(struct kvs_header, shape.groups[2])},
        {segment->cache, kvs_cache_bytes(&leader->cache.config)},
        {segment->sync.start, offsetof(struct kvs_rank, reports)}};
    char *sound[COUNT(parts)];

    admit(leader, new_seq(leader, 0, 45));
    run_step(leader, attach(leader, 0, "host"));
    for (size_t i = 0; i < COUNT(parts); i++)
        sound[i] = memcpy(malloc(parts[i].bytes), parts[i].start, parts[i].bytes);
    for (int round = 0; round < 3000; round++) {
        const struct kvshm_report *report = NULL;
        struct kvshm_inspector *inspector;

        for (uint32_t n = 1 + next_random(&random, 12); n--;) {
            const struct kvs_mapping *part = &parts[next_random(&random, COUNT(parts))];

            scribble(part, part->bytes, &random);
        }

        enum kvshm_status status = kvshm_inspector_open(test_name(), &inspector);
        if (!status)
            status = kvshm_inspector_report(inspector, KVSHM_REPORT_WHOLE | KVSHM_REPORT_MAP, 0,
                                            &report);
        REQUIRE(!status || status == KVSHM_CORRUPT || status == KVSHM_WAIT ||
                status == KVSHM_TIMED_OUT);
        kvshm_report_free(report);
        kvshm_inspector_close(inspector);
        for (size_t i = 0; i < COUNT(parts); i++)
            memcpy(parts[i].start, sound[i], parts[i].bytes);
    }
}

TEST(random_damage_to_a_segment_never_crashes_an_inspector)
{
    const char *seed = getenv("KVSHM_TEST_SEED");

    assert_int_equal(join(spawn(look_at_garbage, &(uint64_t){seed ? strtoull(seed, NULL, 10) : 1})),
                     0);
}

TEST(a_truncated_foreign_or_later_segment_is_explained_and_can_be_removed)
{
    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.name = test_name()},
                                             (struct kvshm_pool_opts){.n_blocks = 8});
    struct kvshm_inspector *inspector;
    const struct kvshm_report *report;
    int fd;

    leader->segment.header->format++;
    assert_status(kvshm_inspector_open(test_name(), &inspector), KVSHM_CORRUPT);
    assert_error_has("has format 3, and this library reads 2");
    leader->segment.header->format--;
    assert_int_equal(ftruncate(leader->segment.fd, (off_t)leader->segment.control.bytes + 100), 0);
    assert_ok(kvshm_inspector_open(test_name(), &inspector));
    assert_status(kvshm_inspector_report(inspector, 0, 0, &report), KVSHM_CORRUPT);
    assert_error_has("but should have");
    kvshm_inspector_close(inspector);
    close_group(leader);

    assert_status(kvshm_inspector_open(test_name(), &inspector), KVSHM_STALE);
    assert_ok(kvs_object_open(test_name(), KVS_MAIN, O_RDWR | O_CREAT, &fd));
    assert_int_equal(write(fd, "garbage!", 8), 8);
    assert_status(kvshm_inspector_open(test_name(), &inspector), KVSHM_CORRUPT);
    assert_error_has("an object has 8 bytes");
    assert_int_equal(ftruncate(fd, 1 << 20), 0);
    assert_status(kvshm_inspector_open(test_name(), &inspector), KVSHM_CORRUPT);
    assert_error_has("not a kvshm segment");
    close(fd);
    assert_ok(kvshm_group_remove(test_name()));
    assert_status(kvshm_group_remove(test_name()), KVSHM_STALE);
}

static FILE *start_kvshm(const char *command, const char *more)
{
    char line[256];

    snprintf(line, sizeof(line), "./kvshm %s %s %s 2>/dev/null", command, test_name(), more);

    FILE *output = popen(line, "r");
    assert_non_null(output);
    return output;
}

static int exit_code_of(FILE *command)
{
    return pclose(command) >> 8;
}

/*
 * As with a busy pool that is too large to copy in a pause. Each command tries for five seconds of
 * real time, so they run side by side.
 */
TEST(a_cache_that_cannot_be_copied_makes_the_commands_fail_and_leave_no_partial_result)
{
    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.name = test_name()},
                                             (struct kvshm_pool_opts){.n_blocks = 8});

    kvs_change_begin(&leader->changes);

    FILE *dump = start_kvshm("dump", test_name());
    FILE *whole = start_kvshm("inspect", "--json 2>/dev/null | grep -q .");
    FILE *brief = start_kvshm("inspect", "--json --brief | grep -q '\"findings\": null'");
    assert_int_equal(exit_code_of(dump), 1);
    assert_int_not_equal(unlink(test_name()), 0);
    assert_int_equal(exit_code_of(whole), 1);
    assert_int_equal(exit_code_of(brief), 0);
    kvs_change_end(&(struct kvs_changes *){&leader->changes});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_report_shows_the_pool_its_rows_and_who_holds_what),
        CASE(each_planted_corruption_is_found_and_named),
        CASE(a_busy_group_raises_no_false_alarm_and_starves_no_audit),
        CASE(an_inspector_that_dies_in_its_pause_costs_one_pause),
        CASE(a_leader_that_is_stuck_in_a_call_is_reported_as_such),
        CASE(random_damage_to_a_segment_never_crashes_an_inspector),
        CASE(a_truncated_foreign_or_later_segment_is_explained_and_can_be_removed),
        CASE(a_cache_that_cannot_be_copied_makes_the_commands_fail_and_leave_no_partial_result),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

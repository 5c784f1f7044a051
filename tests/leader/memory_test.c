/* SPDX-License-Identifier: Apache-2.0 */
/* A sequence's private memory follows its tokens, not its max_tokens. */
#include <sys/resource.h>

#include "tests/support/support.h"

enum {
    MILLION = 1 << 20
};

static struct kvshm_leader *open_long(void)
{
    return OPEN(.n_blocks = MILLION / 16 + 64, .max_seq_tokens = MILLION, .max_seqs = 8,
                .max_step_tokens = 32768);
}

static uint64_t mapped_bytes(void)
{
    FILE *file = fopen("/proc/self/statm", "r");
    char line[256];

    REQUIRE(file && fgets(line, sizeof(line), file));
    fclose(file);
    return strtoull(line, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static bool refuses_huge_pages(const void *address)
{
    FILE *file = fopen("/proc/self/smaps", "r");
    bool is_inside = false;
    char line[4096];
    char *rest;

    assert_non_null(file);
    while (fgets(line, sizeof(line), file) && !(is_inside && !strncmp(line, "VmFlags:", 8))) {
        uintptr_t start = strtoull(line, &rest, 16);

        if (*rest == '-')
            is_inside =
                start <= (uintptr_t)address && (uintptr_t)address < strtoull(rest + 1, NULL, 16);
    }
    fclose(file);
    return strstr(line, " nh");
}

static void assert_counts_up(const uint32_t *tokens, uint32_t first, uint32_t n_tokens)
{
    for (uint32_t i = 0; i < n_tokens; i++)
        assert_int_equal(tokens[i], first + i);
}

TEST(waiting_prompts_take_little_more_than_their_tokens)
{
    struct kvshm_leader *leader = open_long();
    uint64_t before = mapped_bytes();

    for (uint32_t i = 0; i < 20000; i++)
        new_seq(leader, i, 100);
    assert_in_range(mapped_bytes() - before, 20000 * 400, 20000 * 4096);
}

TEST(refused_admissions_and_freed_sequences_keep_no_room)
{
    struct kvshm_leader *leader = open_long();
    const struct kvshm_slot_opts greedy = {sizeof(greedy), .lookahead_tokens = MILLION};

    prefill(leader, new_seq(leader, 0, 2000));

    uint64_t before = mapped_bytes();
    for (uint32_t i = 1; i <= 200; i++) {
        assert_status(kvshm_seq_admit(leader, new_seq(leader, i, 100), 100, &greedy, NULL),
                      KVSHM_NO_ROOM);
        cache_prompt(leader, i, 100);
    }
    /* A mapping for each would be 1,200 MiB. ASan keeps up to 256 of freed memory. */
    assert_in_range(mapped_bytes(), 0, before + 400 * (uint64_t)MILLION);
}

TEST(tokens_move_at_most_at_the_first_admission_and_the_old_ones_stay_readable)
{
    struct kvshm_leader *leader = open_long();

    for (uint32_t n_tokens = 100; n_tokens < 20000; n_tokens *= 10) {
        kvshm_seq seq = new_seq(leader, n_tokens, n_tokens);
        const struct kvshm_seq_info waiting = *info_of(leader, seq);

        prefill(leader, seq);

        const struct kvshm_seq_info running = *info_of(leader, seq);
        assert_int_equal(running.tokens == waiting.tokens, n_tokens == 10000); /* no long copy */
        assert_true(access("/sys/kernel/mm/transparent_hugepage", F_OK) != 0 ||
                    refuses_huge_pages(running.tokens));
        for (uint32_t i = 1; i < 2000; i++) {
            assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
            run_step(leader, NULL);
        }
        assert_ok(kvshm_leader_audit(leader));
        assert_ok(kvshm_seq_preempt(leader, seq));
        prefill(leader, seq);

        assert_ptr_equal(info_of(leader, seq)->tokens, running.tokens);
        assert_counts_up(running.tokens, n_tokens, n_tokens + 2000);
        assert_counts_up(waiting.tokens, n_tokens, n_tokens);
        assert_memory_equal(waiting.keys, running.keys, (size_t)waiting.n_keys * KVSHM_KEY_BYTES);
        assert_int_equal(probe(leader, n_tokens, n_tokens + 1990), (n_tokens + 1989) / 16 * 16);
    }
}

TEST(a_waiting_sequence_can_be_given_more_tokens_even_its_own)
{
    struct kvshm_leader *leader = open_long();
    kvshm_seq seq = new_seq(leader, 0, 100);

    cache_prompt(leader, 0, 100);
    assert_ok(kvshm_seq_truncate(leader, seq, 100, info_of(leader, seq)->tokens, 100));
    assert_counts_up(info_of(leader, seq)->tokens, 0, 100);
    assert_counts_up(info_of(leader, seq)->tokens + 100, 0, 100);
    assert_int_equal(admit(leader, seq), 96);
}

TEST(an_admission_without_memory_changes_nothing)
{
    struct kvshm_leader *leader = open_long();
    kvshm_seq seq = new_seq(leader, 0, 100);
    uint64_t digest = cache_digest(leader);
    struct rlimit limit;

    assert_int_equal(getrlimit(RLIMIT_AS, &limit), 0);
    setrlimit(RLIMIT_AS, &(struct rlimit){mapped_bytes() + MILLION, limit.rlim_max});

    enum kvshm_status status = kvshm_seq_admit(leader, seq, 100, NULL, NULL);
    setrlimit(RLIMIT_AS, &limit);
    assert_status(status, KVSHM_NO_MEMORY);
    assert_int_equal(cache_digest(leader), digest);
    assert_int_equal(admit(leader, seq), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(waiting_prompts_take_little_more_than_their_tokens),
        CASE(refused_admissions_and_freed_sequences_keep_no_room),
        CASE(tokens_move_at_most_at_the_first_admission_and_the_old_ones_stay_readable),
        CASE(a_waiting_sequence_can_be_given_more_tokens_even_its_own),
        CASE(an_admission_without_memory_changes_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Replays recorded.txt: calls that were made on vLLM, each with its answers. lockstep.py writes the
 * lines. Each is a word and numbers, and the last number is the count of free blocks.
 */
#include "tests/support/support.h"

enum {
    MAX_NUMBERS = 512,
    MAX_SEQS = 16
};

struct replay {
    struct kvshm_leader *leader;
    kvshm_seq seqs[MAX_SEQS];
    uint32_t numbers[MAX_NUMBERS];
    uint32_t n_numbers;
    int line;
};

#define AGREE(ours, theirs)                                                                        \
    if ((uint32_t)(ours) != (theirs))                                                              \
    fail_msg("recorded.txt:%d: %s is %u, but vLLM has %u", replay->line, #ours, (uint32_t)(ours),  \
             theirs)

static uint32_t mix(uint32_t digest, uint32_t number)
{
    return digest * 65599 + number + 1;
}

static uint32_t mix_rows(const struct replay *replay, uint32_t digest, kvshm_seq seq)
{
    for (uint32_t g = 0; g < kvshm_leader_pool(replay->leader)->n_groups; g++) {
        const int32_t *ids;
        uint32_t n_ids;

        assert_ok(kvshm_seq_blocks(replay->leader, seq, g, &ids, &n_ids));
        digest = mix(digest, n_ids);
        for (uint32_t i = 0; i < n_ids; i++)
            digest = mix(digest, (uint32_t)ids[i]);
    }
    return digest;
}

static void do_pool(struct replay *replay, const uint32_t *n)
{
    static const char *const kinds[] = {"full",  "window",     "chunked", "mamba",
                                        "cross", "compressed", "circular"};
    struct kvshm_group_opts groups[16];
    uint32_t n_groups = 0;

    for (const uint32_t *g = n + 10; g < n + replay->n_numbers; g += 6)
        groups[n_groups++] = (struct kvshm_group_opts){
            sizeof(*groups),         g[1], kinds[g[0]], g[2], g[3], .cp_ranks = g[4],
            .checkpoint_align = g[5]};
    close_all(NULL);
    replay->leader =
        open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS, .steps_in_flight = 1},
                   (struct kvshm_pool_opts){
                       .eviction = "lru",
                       .flags = n[0],
                       .n_blocks = n[1],
                       .max_seqs = n[2],
                       .max_seq_tokens = n[3],
                       .max_step_tokens = n[4],
                       .watermark = n[5] / 16.0,
                       .hash_tokens = n[6],
                       .keep_every_tokens = n[7],
                       .draft_tokens = n[8],
                       .peek_tokens = n[9],
                       .n_groups = n_groups,
                       .groups = groups,
                   });
}

/* The prompt comes as runs: a token, and how often it repeats. */
static void do_create(struct replay *replay, const uint32_t *n)
{
    static uint32_t tokens[4096];
    char encoder_id[16];
    const struct kvshm_key_opts keys = {sizeof(keys), .salt = n[1] ? "tenant" : NULL,
                                        .encoder_id = n[3] ? encoder_id : NULL};
    struct kvshm_seq_opts opts = {sizeof(opts), n[2] ? 0 : KVSHM_SEQ_NO_LOOKUP, .tokens = tokens,
                                  .keys = &keys, .encoder_tokens = n[3]};

    snprintf(encoder_id, sizeof(encoder_id), "%u", n[3]);
    for (const uint32_t *run = n + 4; run + 1 < n + replay->n_numbers; run += 2)
        for (uint32_t i = 0; i < run[1]; i++)
            tokens[opts.n_tokens++] = run[0];
    assert_ok(kvshm_seq_create(replay->leader, &opts, &replay->seqs[n[0]]));
}

static void do_lookup(struct replay *replay, const uint32_t *n)
{
    uint32_t hit;

    assert_ok(kvshm_seq_lookup(replay->leader, replay->seqs[n[0]], &hit, NULL));
    AGREE(hit, n[1]);
}

static void check_entry(struct replay *replay, const uint32_t *n, enum kvshm_status status)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(replay->leader);
    struct kvshm_entry entry = {0};

    if (status != KVSHM_NO_ROOM && status != KVSHM_WAIT) {
        assert_ok(status);
        entry = plan->entries[plan->n_entries - 1];
    }
    AGREE(entry.computed_tokens, n[5]);
    AGREE(entry.n_tokens, n[6]);
    AGREE(mix_rows(replay, 1, replay->seqs[n[0]]), n[7]);
}

static void do_admit(struct replay *replay, const uint32_t *n)
{
    const struct kvshm_slot_opts opts = {sizeof(opts), n[4], .external_tokens = n[2],
                                         .lookahead_tokens = n[3]};

    check_entry(replay, n, kvshm_seq_admit(replay->leader, replay->seqs[n[0]], n[1], &opts, NULL));
}

static void do_extend(struct replay *replay, const uint32_t *n)
{
    const struct kvshm_slot_opts opts = {sizeof(opts), n[4], .lookahead_tokens = n[3],
                                         .draft_tokens = n[2]};

    check_entry(replay, n, kvshm_seq_extend(replay->leader, replay->seqs[n[0]], n[1], &opts));
}

/* Token 0 stands for none. */
static void do_step(struct replay *replay, const uint32_t *n)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(replay->leader);
    uint32_t tokens[MAX_NUMBERS];
    uint32_t copies = 0;
    uint32_t clears = 0;
    uint32_t rows = 1;

    for (uint32_t i = 0; i < batch->n_copies; i++)
        copies += mix(mix(1, (uint32_t)batch->copies[i].from), (uint32_t)batch->copies[i].to);
    for (uint32_t i = 0; i < batch->n_clears; i++)
        clears += (uint32_t)batch->clears[i];
    AGREE(copies, n[0]);
    AGREE(clears, n[1]);

    for (uint32_t i = 0; i < batch->n_samples; i++)
        tokens[i] = n[4 + i] ? n[4 + i] : KVSHM_NO_TOKEN;
    assert_ok(kvshm_step_publish(replay->leader, NULL, 0));
    assert_ok(kvshm_step_commit(replay->leader, tokens, replay->n_numbers - 5));
    for (uint32_t i = 0; i < batch->n_entries; i++)
        rows = mix_rows(replay, rows, batch->seqs[i]);
    AGREE(rows, n[2]);
    AGREE(kvshm_leader_stats(replay->leader)->cached_blocks, n[3]);
}

static void do_preempt(struct replay *replay, const uint32_t *n)
{
    assert_ok(kvshm_seq_preempt(replay->leader, replay->seqs[n[0]]));
}

static void do_free(struct replay *replay, const uint32_t *n)
{
    assert_ok(kvshm_seq_free(replay->leader, replay->seqs[n[0]]));
}

static void do_reset(struct replay *replay, const uint32_t *n)
{
    AGREE(kvshm_leader_reset(replay->leader) == KVSHM_OK, n[0]);
}

static void replay_line(struct replay *replay, char *line)
{
    static const struct {
        const char *word;
        void (*call)(struct replay *replay, const uint32_t *numbers);
    } calls[] = {{"pool", do_pool},       {"create", do_create}, {"lookup", do_lookup},
                 {"admit", do_admit},     {"extend", do_extend}, {"step", do_step},
                 {"preempt", do_preempt}, {"free", do_free},     {"reset", do_reset}};
    const char *word = strsep(&line, " ");
    size_t i = 0;

    for (replay->n_numbers = 0; line && replay->n_numbers < MAX_NUMBERS;)
        replay->numbers[replay->n_numbers++] = (uint32_t)strtoul(strsep(&line, " "), NULL, 10);
    while (i < COUNT(calls) - 1 && strcmp(word, calls[i].word) != 0)
        i++;
    assert_string_equal(word, calls[i].word);
    calls[i].call(replay, replay->numbers);
    if (calls[i].call != do_pool)
        AGREE(free_blocks(replay->leader), replay->numbers[replay->n_numbers - 1]);
}

TEST(every_recorded_call_gets_the_answer_that_vllm_gave)
{
    static struct replay replay;
    static char line[8192];
    FILE *file = fopen(RECORDED_PATH, "r");

    assert_non_null(file);
    while (fgets(line, sizeof(line), file)) {
        replay.line++;
        if (line[0] != '#')
            replay_line(&replay, line);
    }
    fclose(file);
    assert_true(replay.line > 5000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_recorded_call_gets_the_answer_that_vllm_gave),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

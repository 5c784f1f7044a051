/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Random calls on every mix of kinds, with steps that overlap, fail and are withdrawn, and with
 * drafts, forks, truncations, loads and epochs. The model says what each sequence has computed,
 * which cells it must and must not hold, and how long its hit is; a lagging device checks all that
 * is read. A refusal must change nothing, and must have a reason that can go away.
 *
 * $KVSHM_TEST_SEEDS runs more seeds.
 */
#include <inttypes.h>

#include "src/leader/leader.h"
#include "tests/leader/mixes.h"

enum {
    DEFAULT_SEEDS = 504,
    CALLS_PER_SEED = 1500,
    N_SEQS = 8,
    N_STEPS = 4
};

struct seq {
    kvshm_seq handle; /* zero once it is freed */
    struct text text;
    uint32_t known;
    bool own_keys;
    bool is_fork;
};

struct run {
    uint64_t n_weight_changes;
    uint64_t random;
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    struct kvshm_group_opts groups[DEVICE_GROUPS];
    struct seq seqs[N_SEQS];
    struct work work[N_STEPS][DEVICE_ROWS]; /* by step and row */
    struct device device;
    uint64_t worked;
};

/* What the runs must have met, or they show nothing. */
enum {
    HITS,
    HITS_IN_BLOCKS,
    SHARED_FORKS,
    STATE_FORKS,
    ROLLBACKS,
    MOVED_TAILS,
    CHECKPOINTS,
    CIRCULAR_FORKS,
    ENCODED_HITS,
    REJECTED_DRAFTS,
    WITHDRAWALS,
    DISCARDS,
    WAITS,
    SHORTAGES,
    RETAINED,
    FORGOTTEN,
    N_EVENTS
};

static uint64_t seed;
static uint64_t events[N_EVENTS];

#define DRAW(below) next_random(&run->random, below)
#define CONFIG      (&run->leader->cache.config)

static void open_run(struct run *run)
{
    const struct kvshm_leader_opts opts = {.steps_in_flight = 1 + DRAW(N_STEPS - 1)};
    struct kvshm_pool_opts pool = draw_pool(seed, &run->random, &opts, run->groups);

    pool.eviction = DRAW(4) ? "adaptive" : "lru";
    pool.max_pinned_blocks = DRAW(2) ? 4 : 0;
    pool.n_blocks += pool.max_pinned_blocks;
    run->leader = open_group(opts, pool);
    run->pool = kvshm_leader_pool(run->leader);
    device_open(&run->device, run->leader, 0, run->groups);
    assert_int_equal(run->pool->max_seq_tokens, DEVICE_TOKENS);
}

/* Mostly one token, so that prefixes are shared. Returns those that become known. */
static uint32_t *draw_tokens(struct run *run, struct seq *seq, uint32_t n_kept, uint32_t known)
{
    static uint32_t tokens[DEVICE_TOKENS + 2];

    for (uint32_t i = n_kept; i < COUNT(tokens); i++)
        tokens[i - n_kept] = seq->text.tokens[i] = DRAW(24) == 0;
    seq->text.media = n_kept > 5 || !n_kept ? seq->text.media : 0;
    seq->known = known;
    return tokens;
}

/* Not inside the media item. */
static uint32_t draw_cut(struct run *run, const struct seq *seq)
{
    uint32_t n_kept = DRAW(2) ? seq->known - (DRAW(3) > 0) : DRAW(seq->known + 1);

    return kvs_min(n_kept - (n_kept == 6 || n_kept == 5), DEVICE_TOKENS - 1);
}

static void add_own_keys(struct run *run, const struct seq *seq, uint32_t n_tokens)
{
    uint32_t peek = kvs_config_hashed_peek(CONFIG);

    for (uint32_t n = info_of(run->leader, seq->handle)->n_keys;
         seq->own_keys && n < kvs_keys_within(CONFIG, n_tokens) && DRAW(50); n++) {
        const uint64_t digest[4] = {
            text_digest(&seq->text, (n + 1) * run->pool->hash_tokens + peek)};

        assert_ok(kvshm_seq_add_keys(run->leader, seq->handle, (const uint8_t *)digest, 1));
    }
}

static void create(struct run *run, struct seq *seq)
{
    const struct seq *parent = &run->seqs[DRAW(N_SEQS)];
    const struct kvshm_media media = {5, 2, DRAW(2) ? "a" : "b"};
    struct kvshm_key_opts keys = {sizeof(keys), .media = &media};
    struct kvshm_seq_opts opts = {sizeof(opts), .n_tokens = 1 + DRAW(DRAW(4) ? 28 : DEVICE_TOKENS)};

    if (parent->handle && DRAW(2)) {
        *seq = *parent;
        seq->is_fork = true;
        opts.parent = parent->handle;
        opts.parent_tokens = draw_cut(run, parent);
        opts.n_tokens = !opts.parent_tokens || DRAW(4);
        seq->text.media = opts.parent_tokens ? seq->text.media : 0;
    } else {
        *seq = (struct seq){.own_keys = DRAW(8) == 0, .text.salt = DRAW(10) == 0};
        keys.salt = seq->text.salt ? "tenant" : NULL;
        keys.n_media = !seq->own_keys && opts.n_tokens >= 7 && DRAW(8) == 0;
        seq->text.media = keys.n_media ? (uint32_t)media.id[0] : 0;
        seq->text.encoder = CONFIG->encoder_tokens ? DRAW(4) : 0;
        seq->text.encoder_tokens = opts.encoder_tokens =
            CONFIG->encoder_tokens * seq->text.encoder / 3;
        keys.encoder_id = (const char *[]){NULL, "x", "y", "z"}[seq->text.encoder];
        opts.keys = &keys;
    }
    opts.flags = seq->own_keys ? KVSHM_SEQ_OWN_KEYS : 0;
    opts.tokens = draw_tokens(run, seq, opts.parent_tokens, opts.parent_tokens + opts.n_tokens);
    assert_ok(kvshm_seq_create(run->leader, &opts, &seq->handle));
    add_own_keys(run, seq, seq->known);
}

static bool is_cached(struct run *run, const struct seq *seq, uint32_t group, uint32_t n_tokens)
{
    const struct kvs_seq *record = kvs_seq_record(&run->leader->seqs, seq->handle);
    uint32_t n_keys = n_tokens / run->pool->hash_tokens;

    return n_keys <= record->info.n_keys &&
           kvs_pool_find(&run->leader->cache.pool, &record->keys[n_keys - 1], group);
}

static bool group_can_resume(struct run *run, const struct seq *seq, uint32_t g, uint32_t n_tokens)
{
    uint32_t block_tokens = run->groups[g].block_tokens;
    uint32_t end = (first_read(&run->groups[g], n_tokens) / block_tokens + 1) * block_tokens;

    if (strcmp(run->groups[g].kind, "circular") == 0)
        return n_tokens % run->groups[g].span_tokens == 0;
    if (strcmp(run->groups[g].kind, "cross") == 0)
        return true;
    if (strcmp(run->groups[g].kind, "mamba") == 0)
        return is_cached(run, seq, g, n_tokens);
    for (; end <= n_tokens; end += block_tokens)
        if (!is_cached(run, seq, g, end))
            return false;
    /* The rest may come from any longer prefix in the same block. */
    for (uint32_t longer = n_tokens;
         n_tokens % block_tokens && longer <= end && longer < seq->known;
         longer += run->pool->hash_tokens)
        if (is_cached(run, seq, g, longer))
            return true;
    return n_tokens % block_tokens == 0;
}

/* By trying every length. */
static uint32_t longest_hit(struct run *run, const struct seq *seq)
{
    uint32_t hit = CONFIG->caching ? kvs_round_down(seq->known - 1, run->pool->align_tokens) : 0;

    for (uint32_t g = 0; hit && g < run->pool->n_groups;) {
        if (group_can_resume(run, seq, g++, hit))
            continue;
        hit -= run->pool->align_tokens;
        g = 0;
    }
    return hit;
}

static enum kvshm_status admit_seq(struct run *run, struct seq *seq, struct kvshm_slot_opts *opts,
                                   struct work *work)
{
    assert_ok(kvshm_seq_lookup(run->leader, seq->handle, &work->loaded_from, NULL));
    if (seq->is_fork && !CONFIG->drops)
        assert_true(work->loaded_from >= longest_hit(run, seq));
    else if (!CONFIG->drops)
        assert_int_equal(work->loaded_from, longest_hit(run, seq));

    bool idles = (work->loaded_from || opts->external_tokens) && DRAW(16) == 0;
    enum kvshm_status status = kvshm_seq_admit(run->leader, seq->handle,
                                               idles ? 0 : 1 + DRAW(DRAW(2) ? 8 : 64), opts, NULL);
    if (status)
        return status;

    bool shares = kvs_seq_record(&run->leader->seqs, seq->handle)->parent_row != KVSHM_NO_ROW;
    seq->text.epoch = run->n_weight_changes;
    events[shares ? SHARED_FORKS : HITS] += work->loaded_from > 0;
    events[STATE_FORKS] += shares && CONFIG->has_state;
    events[CIRCULAR_FORKS] += shares && work->loaded_from % CONFIG->run_tokens;
    events[ENCODED_HITS] += !shares && work->loaded_from && seq->text.encoder;
    events[HITS_IN_BLOCKS] += !shares && work->loaded_from % CONFIG->common_tokens;
    return KVSHM_OK;
}

static enum kvshm_status extend_seq(struct run *run, struct seq *seq, struct kvshm_slot_opts *opts,
                                    struct work *work, uint32_t room)
{
    const struct kvshm_seq_info *info = info_of(run->leader, seq->handle);
    uint32_t n_copies = kvshm_plan_batch(run->leader)->n_copies;

    opts->external_tokens = CONFIG->has_state ? 0 : opts->external_tokens;
    work->loaded_from = info->planned_tokens;

    uint32_t start = kvs_max(info->planned_tokens, opts->external_tokens);
    uint32_t left = kvs_max(kvs_excess(seq->known, start), 1);
    if (left == 1 && start < DEVICE_TOKENS)
        opts->draft_tokens =
            DRAW(1 + kvs_min(run->pool->draft_tokens, kvs_min(room, DEVICE_TOKENS - start) - 1));
    work->n_accepted = DRAW(opts->draft_tokens + 1);

    enum kvshm_status status = kvshm_seq_extend(
        run->leader, seq->handle, kvs_min(DRAW(2) ? left : 1 + DRAW(left), room), opts);
    if (info->n_drafts && status)
        assert_status(status, KVSHM_WAIT);
    else if (start >= DEVICE_TOKENS || info->committed_tokens >= seq->known)
        assert_status(status, start >= DEVICE_TOKENS ? KVSHM_ROW_FULL : KVSHM_INVALID);
    else if (status != KVSHM_WAIT && status != KVSHM_NO_ROOM)
        assert_ok(status);
    events[MOVED_TAILS] += kvshm_plan_batch(run->leader)->n_copies - n_copies;
    return status;
}

static enum kvshm_status plan_seq(struct run *run, struct seq *seq)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(run->leader);
    const struct kvshm_seq_info *info = info_of(run->leader, seq->handle);
    uint32_t room = run->pool->max_step_tokens - plan->n_tokens;
    bool runs = info->state == KVSHM_SEQ_RUNNING;
    struct work work = {0};
    struct kvshm_slot_opts opts = {sizeof(opts), DRAW(4) ? KVSHM_SLOT_ALIGN : 0,
                                   .external_tokens = DRAW(12) ? 0 : DRAW(seq->known),
                                   .lookahead_tokens = DRAW(run->pool->draft_tokens + 1)};

    if (!room || info->state == KVSHM_SEQ_DRAINING || (!runs && seq->known > DEVICE_TOKENS) ||
        kvs_seq_record(&run->leader->seqs, seq->handle)->last_step == plan->step)
        return KVSHM_OK;

    enum kvshm_status status =
        runs ? extend_seq(run, seq, &opts, &work, room) : admit_seq(run, seq, &opts, &work);
    const struct kvshm_stats *stats = kvshm_leader_stats(run->leader);
    if (status == KVSHM_WAIT)
        assert_in_range(stats->wait_step, stats->committed + 1,
                        stats->published + (plan->n_entries > 0));
    else if (status == KVSHM_NO_ROOM && !(runs && opts.external_tokens)) /* alone, it always fits */
        assert_true(stats->used_rows > runs);
    else if (!runs)
        assert_ok(status);
    events[WAITS] += status == KVSHM_WAIT;
    events[SHORTAGES] += status == KVSHM_NO_ROOM;

    work.text = seq->text;
    if (!status)
        run->work[plan->step % N_STEPS][info->row] = work;
    return status;
}

static enum kvshm_status truncate_seq(struct run *run, struct seq *seq)
{
    const struct kvshm_seq_info *info = info_of(run->leader, seq->handle);
    uint32_t committed = info->committed_tokens;
    uint32_t n_kept = draw_cut(run, seq);
    uint32_t n_new = kvs_min(!n_kept + DRAW(4), DEVICE_TOKENS - n_kept);
    struct seq cut = *seq;

    cut.text.media = n_kept ? cut.text.media : 0;

    enum kvshm_status status = kvshm_seq_truncate(
        run->leader, seq->handle, n_kept, draw_tokens(run, &cut, n_kept, n_kept + n_new), n_new);
    if (kvs_seq_record(&run->leader->seqs, seq->handle)->last_step >
        run->leader->steps.timeline.committed) {
        assert_status(status, KVSHM_WAIT);
        return status;
    }
    assert_ok(status);
    assert_true(info->committed_tokens <= n_kept && info->committed_tokens < cut.known);
    events[ROLLBACKS] += info->committed_tokens && info->committed_tokens < committed;
    *seq = cut;
    add_own_keys(run, seq, seq->known);
    return KVSHM_OK;
}

static enum kvshm_status call_on_seq(struct run *run, struct seq *seq, uint32_t choice)
{
    enum kvshm_status status = KVSHM_OK;

    if (!seq->handle) {
        create(run, seq);
    } else if (choice < 46) {
        status = plan_seq(run, seq);
    } else if (choice < 49) {
        status = truncate_seq(run, seq);
    } else if (choice < 54) {
        status = kvshm_seq_withdraw(run->leader, seq->handle);
        events[WITHDRAWALS] += !status;
    } else if (choice < 55) {
        status = kvshm_seq_preempt(run->leader, seq->handle);
    } else {
        status = kvshm_seq_free(run->leader, seq->handle);
        seq->handle = status ? seq->handle : 0;
    }
    return status;
}

static void work_on_step(struct run *run)
{
    struct kvshm_worker *worker = run->device.worker;
    struct work work[DEVICE_ROWS];
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_next(worker, 0, &step));
    run->worked++;
    run->device.failed |= DRAW(60) == 0;
    for (uint32_t i = 0; i < step->n_entries; i++)
        work[i] = run->work[step->number % N_STEPS][step->entries[i].row];
    if (!run->device.failed || DRAW(2)) {
        assert_ok(kvshm_worker_upload(worker, NULL));
        device_run(&run->device, step, work);
    }
    assert_ok(run->device.failed ? kvshm_worker_fail(worker, "as planned", 0)
                                 : kvshm_worker_done(worker, NULL, 0, 0));
}

static struct seq *seq_of(struct run *run, kvshm_seq handle)
{
    for (struct seq *seq = run->seqs; seq < run->seqs + N_SEQS; seq++)
        if (seq->handle == handle)
            return seq;
    return NULL;
}

static void commit_batch(struct run *run, const struct kvshm_batch *batch)
{
    uint32_t tokens[DEVICE_ROWS * 4];
    uint32_t ends[DEVICE_ROWS];
    uint32_t n = 0;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        const struct work *work = &run->work[batch->step % N_STEPS][entry->row];
        struct seq *seq = seq_of(run, batch->seqs[i]);
        uint32_t end = entry->computed_tokens + entry->n_tokens - entry->n_drafts;
        uint32_t n_sampled = entry->n_drafts || DRAW(60) ? 1 + work->n_accepted : 0;

        for (uint32_t j = 0; j <= entry->n_drafts; j++)
            tokens[n++] = j < n_sampled ? work->text.tokens[end + j] : KVSHM_NO_TOKEN;
        if (seq && entry->n_tokens && end == seq->known) {
            seq->known += n_sampled;
            add_own_keys(run, seq, seq->known);
        }
        events[CHECKPOINTS] += (entry->flags & KVSHM_ENTRY_CHECKPOINT) != 0;
        ends[i] = end + work->n_accepted;
        events[REJECTED_DRAFTS] += entry->n_drafts - work->n_accepted;
    }
    assert_ok(kvshm_step_commit(run->leader, tokens, n));
    for (uint32_t i = 0; i < batch->n_entries; i++)
        if (seq_of(run, batch->seqs[i]) && info_of(run->leader, batch->seqs[i])->state)
            assert_int_equal(info_of(run->leader, batch->seqs[i])->committed_tokens, ends[i]);
}

static void end_step(struct run *run)
{
    const struct kvshm_batch *batch;
    enum kvshm_status status = kvshm_step_wait(run->leader, 0, &batch);

    if (status == KVSHM_OK && DRAW(100)) {
        commit_batch(run, batch);
    } else if (status == KVSHM_OK || status == KVSHM_STEP_FAILED) {
        while (run->worked < run->leader->steps.timeline.published)
            work_on_step(run);
        assert_ok(kvshm_step_discard(run->leader, 0));
        run->device.failed = false;
        events[DISCARDS]++;
    }
}

static enum kvshm_status retain_or_forget(struct run *run, const struct seq *seq)
{
    const struct kvshm_retain_opts opts = {sizeof(opts), DRAW(3), DRAW(12), DRAW(24),
                                           .level = DRAW(4)};
    bool retains = DRAW(2);
    uint32_t n = 0;
    enum kvshm_status status = retains ? kvshm_seq_retain(run->leader, seq->handle, &opts, &n)
                                       : kvshm_seq_forget(run->leader, seq->handle, DRAW(12), &n);

    if (status && seq->handle && (retains || status != KVSHM_WAIT))
        assert_status(status, retains ? KVSHM_TOO_LARGE : KVSHM_BUSY);
    events[retains ? RETAINED : FORGOTTEN] += n;
    return status;
}

static enum kvshm_status call(struct run *run)
{
    uint32_t choice = DRAW(100);

    if (DRAW(20) == 0)
        return retain_or_forget(run, &run->seqs[DRAW(N_SEQS)]);
    if (choice < 58)
        return call_on_seq(run, &run->seqs[DRAW(N_SEQS)], choice);
    if (choice < 70)
        return kvshm_step_publish(run->leader, NULL, 0);
    if (choice < 84 && run->worked < run->leader->steps.timeline.published)
        work_on_step(run);
    else if (choice < 99)
        end_step(run);
    else if (DRAW(2))
        assert_ok(kvshm_plan_cancel(run->leader));
    else if (++run->n_weight_changes % 5 == 0)
        assert_ok(kvshm_leader_set_epoch(run->leader, run->n_weight_changes));
    else /* the same keys come back, and the device must not find the old KV under them */
        assert_ok(kvshm_leader_set_model(
            run->leader, *kvshm_leader_stats(run->leader)->model_id == 'a' ? "b" : "a"));
    return KVSHM_OK;
}

/* What a commit has passed goes back at once, but for a window's lag. That the rest is there, the
 * device finds out. */
static void check_nothing_lingers(struct run *run, const struct seq *seq, uint32_t g)
{
    uint32_t committed = info_of(run->leader, seq->handle)->committed_tokens;
    uint32_t first =
        first_kept(&run->device, g, kvs_excess(committed, CONFIG->groups[g].lag_tokens));
    const int32_t *ids;
    uint32_t n_ids;

    if (strcmp(run->groups[g].kind, "mamba") == 0 && CONFIG->caching)
        first = kvs_excess(committed, 1);
    if (strcmp(run->groups[g].kind, "circular") == 0)
        return;
    assert_ok(kvshm_seq_blocks(run->leader, seq->handle, g, &ids, &n_ids));
    for (uint32_t cell = 0; first && cell < first / run->groups[g].block_tokens; cell++)
        assert_int_equal(ids[cell], KVSHM_NULL_BLOCK);
}

static void compare(struct run *run)
{
    assert_ok(kvshm_leader_audit(run->leader));
    for (const struct seq *seq = run->seqs; seq < run->seqs + N_SEQS; seq++) {
        if (!seq->handle)
            continue;

        const struct kvshm_seq_info *info = info_of(run->leader, seq->handle);
        assert_int_equal(info->n_tokens, seq->known);
        assert_int_equal(info->tokens[seq->known - 1], seq->text.tokens[seq->known - 1]);
        for (uint32_t g = 0; info->state == KVSHM_SEQ_RUNNING && g < run->pool->n_groups; g++)
            check_nothing_lingers(run, seq, g);
    }
}

static void close_run(struct run *run)
{
    assert_ok(kvshm_plan_cancel(run->leader));
    for (const struct seq *seq = run->seqs; seq < run->seqs + N_SEQS; seq++)
        if (seq->handle)
            assert_ok(kvshm_seq_free(run->leader, seq->handle));
    while (run->worked < run->leader->steps.timeline.published)
        work_on_step(run);
    if (run->leader->steps.timeline.committed < run->leader->steps.timeline.published)
        assert_ok(kvshm_step_discard(run->leader, 0));
    assert_in_range(run->pool->n_blocks - 1 - free_blocks(run->leader), 0,
                    CONFIG->max_pinned_blocks);
    assert_ok(kvshm_leader_reset(run->leader));
    assert_int_equal(free_blocks(run->leader), run->pool->n_blocks - 1);
    close_all(NULL);
}

TEST(every_read_gives_the_sequences_own_kv_and_no_block_lingers)
{
    const char *more = getenv("KVSHM_TEST_SEEDS");
    uint64_t n_seeds = more ? strtoull(more, NULL, 10) : DEFAULT_SEEDS;
    static struct run run;

    for (seed = 1; seed <= n_seeds; seed++) {
        run = (struct run){.random = seed * UINT64_C(0x9e3779b97f4a7c15)};
        open_run(&run);
        for (int i = 0; i < CALLS_PER_SEED; i++) {
            uint64_t before = cache_digest(run.leader);

            if (call(&run))
                assert_int_equal(cache_digest(run.leader), before);
            compare(&run);
        }
        close_run(&run);
    }
    seed = 0;
}

TEST(those_calls_met_every_sort_of_event)
{
    if (seed)
        fail_msg("seed %" PRIu64 " failed", seed);
    for (int event = 0; event < N_EVENTS; event++)
        if (events[event] < 10)
            fail_msg("event %d came about %" PRIu64 " times", event, events[event]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_read_gives_the_sequences_own_kv_and_no_block_lingers),
        CASE(those_calls_met_every_sort_of_event),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

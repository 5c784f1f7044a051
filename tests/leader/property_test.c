/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Random calls, bad ones included, against the model. After each, the library must pass its audit
 * and agree with the model on the status, every row and the whole eviction order; after a refusal
 * its memory must be unchanged. A rank that lags at random keeps real KV, and reads all of it.
 *
 * $KVSHM_TEST_SEEDS runs more seeds.
 */
#include <inttypes.h>

#include "src/leader/leader.h"
#include "tests/leader/model.h"

enum {
    DEFAULT_SEEDS = 150,
    CALLS_PER_SEED = 2000,
    PAGE_TOKENS = 6
};

struct run {
    uint64_t random;
    struct model model;
    struct kvshm_leader *leader;
    struct kvshm_worker *worker;
    uint64_t worked;
    uint64_t failed_step; /* zero if none has */
    bool discarding;
    uint64_t kv[MODEL_BLOCKS][PAGE_TOKENS];
};

static uint64_t seed;
static uint64_t outcomes[KVSHM_SYSTEM + 1];
static uint64_t hit_tokens;

#define DRAW(below) next_random(&run->random, below)

static void open_run(struct run *run)
{
    static const uint32_t sizes[][3] = {{4, 0, 4}, {1, 0, 1}, {3, 3, 3}, {2, 4, 4}, {6, 4, 12}};
    struct model *model = &run->model;
    const uint32_t *size = sizes[DRAW(COUNT(sizes))];

    model->n_groups = size[1] ? 2 : 1;
    model->block_tokens[0] = size[0];
    model->block_tokens[1] = size[1];
    model->align = size[2];
    model->n_blocks = 8 + DRAW(MODEL_BLOCKS - 8);
    model->n_rows = 2 + DRAW(5);
    model->step_tokens = 8 + DRAW(64);
    model->in_flight = 1 + DRAW(MODEL_STEPS - 1);
    model->overcommit = DRAW(2);
    model->watermark = DRAW(2) ? model->n_blocks / 8 : 0;
    while (model->n_free + 1 < model->n_blocks) {
        model->queue[model->n_free] = (int32_t)model->n_free + 1;
        model->n_free++;
    }

    const struct kvshm_group_opts groups[] = {{sizeof(*groups), .block_tokens = size[0]},
                                              {sizeof(*groups), .block_tokens = size[1]}};
    run->leader = open_group((struct kvshm_leader_opts){.steps_in_flight = model->in_flight},
                             (struct kvshm_pool_opts){
                                 .eviction = "lru",
                                 .flags = model->overcommit ? KVSHM_POOL_OVERCOMMIT : 0,
                                 .n_blocks = model->n_blocks,
                                 .max_seqs = model->n_rows,
                                 .max_seq_tokens = MODEL_TOKENS,
                                 .max_step_tokens = model->step_tokens,
                                 .n_groups = model->n_groups,
                                 .groups = groups,
                                 .watermark = model->watermark ? 0.125 : 0,
                             });
    run->worker = attach(run->leader, 0, "host");
    model->max_tokens = kvshm_leader_pool(run->leader)->max_seq_tokens;
}

/* Mostly one token, so that prefixes are shared and keys have copies. */
static enum kvshm_status create(struct run *run, struct model_seq *seq)
{
    struct model_seq made = {.exists = true, .known = DRAW(DRAW(4) ? 24 : MODEL_TOKENS + 2)};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = made.tokens, made.known};
    enum kvshm_status expected = made.known ? KVSHM_OK : KVSHM_INVALID;

    for (size_t i = 0; i < COUNT(made.tokens); i++)
        made.tokens[i] = DRAW(12) == 0;
    if (made.known > run->model.max_tokens)
        expected = KVSHM_NEVER_FITS;
    assert_status(kvshm_seq_create(run->leader, &opts, &made.handle), expected);
    if (!expected)
        *seq = made;
    return expected;
}

static uint32_t draw_count(struct run *run, uint32_t below)
{
    return DRAW(40) ? DRAW(below) : UINT32_MAX - DRAW(64);
}

static enum kvshm_status call_on_seq(struct run *run, struct model_seq *seq, uint32_t choice)
{
    struct model *model = &run->model;
    const struct kvshm_slot_opts opts = {sizeof(opts),
                                         .external_tokens = DRAW(6) ? 0 : draw_count(run, 26),
                                         .lookahead_tokens = DRAW(6) ? 0 : draw_count(run, 10)};
    uint32_t left = seq->known > seq->now.planned ? seq->known - seq->now.planned : 1;
    uint32_t count = DRAW(3) ? left : draw_count(run, 12);
    bool stale = !seq->exists || seq->freed;
    enum kvshm_status got;
    enum kvshm_status expected = KVSHM_STALE;

    if (choice < 50 && (seq->state == KVSHM_SEQ_WAITING) == (choice < 46)) {
        got = kvshm_seq_admit(run->leader, seq->handle, count, &opts, NULL);
        expected = stale ? expected : model_admit(model, seq, count, opts);
    } else if (choice < 50) {
        got = kvshm_seq_extend(run->leader, seq->handle, count, &opts);
        expected = stale ? expected : model_extend(model, seq, count, opts);
    } else if (choice < 54) {
        got = kvshm_seq_withdraw(run->leader, seq->handle);
        expected = stale ? expected : model_withdraw(model, seq);
    } else {
        got = (choice < 57 ? kvshm_seq_preempt : kvshm_seq_free)(run->leader, seq->handle);
        expected = stale ? expected : model_stop(model, seq, choice >= 57);
    }
    assert_status(got, expected);
    return got;
}

static uint64_t *kv_at(struct run *run, const struct kvshm_view *view, uint32_t row,
                       uint32_t position)
{
    int32_t block = view->table[row * view->row_width + position / view->block_tokens];

    assert_in_range(block, 1, run->model.n_blocks - 1);
    return &run->kv[block][position % view->block_tokens];
}

/* A failed step, and each one after it, leaves garbage. */
static void work_on_group(struct run *run, const struct kvshm_step *step, uint32_t group)
{
    const struct model_entry *entries = model_step(&run->model, step->number)->entries;
    const struct kvshm_view *view;
    uint32_t token = 0;

    assert_ok(kvshm_worker_view(run->worker, group, &view));
    assert_memory_equal(view->table, step->tables[group],
                        sizeof(int32_t) * run->model.n_rows * view->row_width);
    for (uint32_t i = 0; i < step->n_entries; i++) {
        const struct model_entry *entry = &entries[i];

        assert_int_equal(step->entries[i].computed_tokens, entry->start);
        assert_int_equal(step->entries[i].n_tokens, entry->n_tokens);
        for (uint32_t p = entry->load_from; p < entry->start + entry->n_tokens; p++) {
            uint64_t *slot = kv_at(run, view, step->entries[i].row, p);

            *slot = run->failed_step ? 0 : model_prefix(entry->seq, p + 1, group);
            if (p < entry->start)
                continue;

            int64_t mapped = view->slots[token];
            assert_ptr_equal(slot,
                             &run->kv[mapped / view->block_tokens][mapped % view->block_tokens]);
            assert_int_equal(view->positions[token++], p);
        }
    }
    for (uint32_t i = 0; !run->failed_step && i < step->n_entries; i++) {
        hit_tokens += entries[i].admits ? entries[i].load_from : 0;
        for (uint32_t p = 0; p < entries[i].start + entries[i].n_tokens; p++)
            assert_int_equal(*kv_at(run, view, step->entries[i].row, p),
                             model_prefix(entries[i].seq, p + 1, group));
    }
}

static void work_on_step(struct run *run)
{
    const struct kvshm_step *step;
    bool fails = !run->failed_step && DRAW(40) == 0;

    assert_ok(kvshm_worker_next(run->worker, 0, &step));
    assert_int_equal(step->number, ++run->worked);
    assert_int_equal(step->n_entries, model_step(&run->model, step->number)->n_entries);
    if (fails) {
        run->failed_step = step->number;
        if (DRAW(2)) { /* before its upload, so that the next is a full one */
            assert_ok(kvshm_worker_fail(run->worker, "as planned", 0));
            return;
        }
    }
    assert_ok(kvshm_worker_upload(run->worker, NULL));
    for (uint32_t g = 0; g < run->model.n_groups; g++)
        work_on_group(run, step, g);
    assert_ok(fails ? kvshm_worker_fail(run->worker, "as planned", 0)
                    : kvshm_worker_done(run->worker, NULL, 0, 0));
}

static enum kvshm_status commit_step(struct run *run)
{
    struct model *model = &run->model;
    const struct model_step *step = model_step(model, model->committed + 1);
    enum kvshm_status expected = KVSHM_OK;
    uint32_t tokens[MODEL_SEQS] = {0};

    for (uint32_t i = 0; i < step->n_entries; i++) {
        const struct model_entry *entry = &step->entries[i];

        tokens[i] = DRAW(50) ? entry->seq->tokens[entry->start + entry->n_tokens] : KVSHM_NO_TOKEN;
    }
    if (model->committed == model->published)
        expected = KVSHM_INVALID;
    else if (run->discarding || run->failed_step == model->committed + 1)
        expected = KVSHM_STEP_FAILED;
    else if (run->worked == model->committed)
        expected = KVSHM_WAIT;
    assert_status(kvshm_step_commit(run->leader, tokens, step->n_entries), expected);
    if (!expected)
        model_commit(model, tokens);
    return expected;
}

static enum kvshm_status discard_steps(struct run *run)
{
    struct model *model = &run->model;
    enum kvshm_status expected = run->worked < model->published ? KVSHM_TIMED_OUT : KVSHM_OK;

    if (model->committed == model->published)
        expected = KVSHM_INVALID;
    assert_status(kvshm_step_discard(run->leader, 0), expected);
    run->discarding = expected == KVSHM_TIMED_OUT;
    if (!expected) {
        model_discard(model);
        run->failed_step = 0;
    }
    return expected;
}

static enum kvshm_status call(struct run *run)
{
    struct model *model = &run->model;
    struct model_seq *seq = &model->seqs[DRAW(MODEL_SEQS)];
    uint32_t choice = DRAW(100);
    enum kvshm_status status = KVSHM_OK;

    if (choice < 63)
        return seq->exists || DRAW(8) == 0 ? call_on_seq(run, seq, choice) : create(run, seq);
    if (choice < 73) {
        status = model_publish(model);
        assert_status(kvshm_step_publish(run->leader, NULL, 0), status);
    } else if (choice < 85) {
        if (run->worked < model->published)
            work_on_step(run);
    } else if (choice < 98) {
        status = DRAW(run->failed_step || run->discarding ? 2 : 60) ? commit_step(run)
                                                                    : discard_steps(run);
    } else if (choice < 99) {
        model_cancel(model);
        assert_ok(kvshm_plan_cancel(run->leader));
    } else {
        status = model_reset(model);
        assert_status(kvshm_leader_reset(run->leader), status);
    }
    return status;
}

static void compare(struct run *run)
{
    const struct model *model = &run->model;
    const struct kvs_block *blocks = run->leader->cache.pool.blocks;
    const struct kvs_lane *lanes = run->leader->cache.pool.lanes;
    uint32_t id = KVSHM_NULL_BLOCK;

    assert_int_equal(free_blocks(run->leader), model->n_free);
    for (uint32_t i = 0; i < model->n_free; i++) {
        if (id == lanes[KVS_LANE_EMPTY].last)
            id = lanes[KVS_LANE_POLICY].first;
        else
            id = i ? blocks[id].next : lanes[KVS_LANE_EMPTY].first;
        assert_int_equal(id, model->queue[i]);
        assert_int_equal((blocks[id].state & KVS_BLOCK_KEYED) &&
                             !kvs_pool_is_stale(&run->leader->cache.pool, id),
                         model->blocks[id].key != 0);
    }
    for (const struct model_seq *seq = model->seqs; seq < model->seqs + MODEL_SEQS; seq++) {
        if (!seq->exists || seq->freed)
            continue;

        const struct kvshm_seq_info *info = info_of(run->leader, seq->handle);
        assert_int_equal(info->state, seq->state);
        assert_int_equal(info->n_tokens, seq->known);
        assert_int_equal(info->planned_tokens, seq->now.planned);
        assert_int_equal(info->committed_tokens, seq->committed);
        for (uint32_t g = 0; g < model->n_groups; g++)
            check_row(run->leader, seq->handle, g, seq->now.ids[g],
                      seq->now.length[g] * sizeof(int32_t));
    }
}

TEST(random_calls_agree_with_the_model)
{
    const char *more = getenv("KVSHM_TEST_SEEDS");
    uint64_t n_seeds = more ? strtoull(more, NULL, 10) : DEFAULT_SEEDS;

    for (seed = 1; seed <= n_seeds; seed++) {
        struct run run = {.random = seed * UINT64_C(0x9e3779b97f4a7c15)};

        open_run(&run);
        for (int i = 0; i < CALLS_PER_SEED; i++) {
            uint64_t before = cache_digest(run.leader);
            enum kvshm_status status = call(&run);

            outcomes[status]++;
            if (status)
                assert_int_equal(cache_digest(run.leader), before);
            compare(&run);
        }
        close_all(NULL);
    }
    seed = 0;
}

TEST(those_calls_met_every_refusal)
{
    if (seed)
        fail_msg("seed %" PRIu64 " failed", seed);
    for (int status = KVSHM_OK; status <= KVSHM_TIMED_OUT; status++)
        assert_true(outcomes[status] > 0);
    assert_true(outcomes[KVSHM_STEP_FAILED] > 0 && outcomes[KVSHM_BUSY] > 0 && hit_tokens > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(random_calls_agree_with_the_model),
        CASE(those_calls_met_every_refusal),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

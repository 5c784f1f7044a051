/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/leader/stored_group.h"

static struct group groups[3];
static uint32_t n_groups;

void attach_rank(struct group *group, uint32_t r)
{
    const struct kvshm_buffer buffer = {group->pages[r], sizeof(group->pages[r][0])};

    memset(group->pages[r], 0, sizeof(group->pages[r]));
    group->ranks[r] = attach(group->leader, (int)r, "host");
    kvshm_worker_wait_pool(group->ranks[r], 0, NULL);
    kvshm_leader_wait_ranks(group->leader, 0);
    assert_ok(kvshm_worker_wait_pool(group->ranks[r], 0, NULL));
    assert_ok(kvshm_worker_register(group->ranks[r], &buffer, 1));
}

struct group *open_engine(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    struct group *group = &groups[n_groups++ % COUNT(groups)];

    opts.n_ranks = opts.n_ranks ? opts.n_ranks : MAX_RANKS;
    opts.model_id = opts.model_id || !pool.store ? opts.model_id : "model";
    pool.kv_format = pool.kv_format ? pool.kv_format : "u64";
    pool.n_blocks = pool.n_blocks ? pool.n_blocks : 71;
    pool.max_seq_tokens = 1100;
    pool.max_step_tokens = 256;
    pool.store_timeout_ms = pool.store_timeout_ms ? pool.store_timeout_ms : PATIENCE_MS;
    *group = (struct group){.leader = open_group(opts, pool), .opts = opts, .pool = pool};
    group->is_replicated = pool.n_groups && (pool.groups[0].flags & KVSHM_GROUP_REPLICATED);
    for (uint32_t r = 0; r < opts.n_ranks; r++)
        attach_rank(group, r);
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    return group;
}

void close_sched(struct group *group)
{
    kvshm_sched_close(group->sched);
    group->sched = NULL;
}

void close_engine(struct group *group)
{
    close_sched(group);
    for (uint32_t r = 0; r < group->opts.n_ranks; r++)
        detach(group->ranks[r]);
    close_group(group->leader);
}

int tear_down_groups(void **state)
{
    for (size_t i = 0; i < COUNT(groups); i++)
        close_sched(&groups[i]);
    return tear_down_stores(state);
}

static uint64_t content(const struct group *group, uint32_t r, uint32_t g, uint32_t first_token,
                        uint32_t n_tokens)
{
    return (uint64_t)group->weights << 56 | (uint64_t)(group->is_replicated ? 0 : r) << 52 |
           (uint64_t)g << 48 | (uint64_t)first_token << 16 | n_tokens;
}

static void run_entry(struct group *group, uint32_t r, const struct kvshm_entry *entry,
                      uint32_t first_token)
{
    const struct kvshm_view *view;
    uint32_t start = entry->computed_tokens;
    uint32_t end = start + entry->n_tokens;

    for (uint32_t g = 0; entry->n_tokens && !kvshm_worker_view(group->ranks[r], g, &view); g++) {
        const int32_t *row = view->table + (size_t)entry->row * view->row_width;
        uint32_t span = group->pool.n_groups ? group->pool.groups[g].span_tokens : 0;
        uint32_t size = view->block_tokens;

        if (view->content == KVSHM_CONTENT_STATE) {
            if (start)
                assert_int_equal(group->pages[r][row[(start - 1) / size]][0],
                                 content(group, r, g, first_token, start));
            group->pages[r][row[(end - 1) / size]][0] = content(group, r, g, first_token, end);
            continue;
        }
        uint32_t first = !span                                ? 0
                         : *group->pool.groups[g].kind == 'c' ? start - start % span
                                                              : kvs_excess(start + 1, span);
        for (uint32_t cell = first / size; cell * size < end; cell++) {
            if (cell * size < start)
                assert_int_equal(group->pages[r][row[cell]][0],
                                 content(group, r, g, first_token, cell));
            group->pages[r][row[cell]][0] = content(group, r, g, first_token, cell);
        }
    }
}

void run_on_ranks(struct group *group, const struct kvshm_batch *batch)
{
    for (uint32_t r = 0; r < group->opts.n_ranks; r++) {
        const struct kvshm_step *step;

        assert_ok(kvshm_worker_next(group->ranks[r], 0, &step));
        assert_int_equal(step->n_transfers, 0);
        assert_ok(kvshm_worker_upload(group->ranks[r], NULL));
        for (const struct kvshm_copy *c = step->copies; c < step->copies + step->n_copies; c++)
            memcpy(group->pages[r][c->to], group->pages[r][c->from], sizeof(group->pages[r][0]));
        for (uint32_t i = 0; i < step->n_entries; i++)
            run_entry(group, r, &step->entries[i],
                      info_of(group->leader, batch->seqs[i])->tokens[0]);
        assert_ok(kvshm_worker_done(group->ranks[r], NULL, 0, 0));
    }
}

bool try_step(struct group *group)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(group->leader);
    const struct kvshm_output *outputs;
    uint32_t tokens[16] = {0};
    uint32_t n;
    enum kvshm_status status = kvshm_sched_plan(group->sched);

    if (status == KVSHM_WAIT)
        return false;
    assert_ok(status);
    group->most_active = kvs_max(group->most_active, STATS(group)->active_blocks);
    assert_ok(kvshm_step_publish(group->leader, NULL, 0));
    run_on_ranks(group, batch);
    for (uint32_t i = 0; i < batch->n_entries; i++)
        tokens[i] = info_of(group->leader, batch->seqs[i])->tokens[0] +
                    batch->entries[i].computed_tokens + batch->entries[i].n_tokens;
    assert_ok(kvshm_sched_commit(group->sched, tokens, batch->n_samples, &outputs, &n));
    for (const struct kvshm_output *output = outputs; output < outputs + n; output++) {
        group->n_open -= output->finish != KVSHM_FINISH_NONE;
        group->last_hit = output->hit_tokens;
    }
    assert_ok(kvshm_leader_audit(group->leader));
    return true;
}

void run_until_idle(struct group *group)
{
    for (;;) {
        if (try_step(group))
            continue;
        if (!STATS(group)->open_transfers)
            break;
        assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    }
    assert_int_equal(group->n_open, 0);
}

static void request(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t flags,
                    uint32_t n_output)
{
    uint32_t tokens[1100];
    const struct kvshm_request_opts opts = {sizeof(opts),         flags,
                                            .request_id = first,  .tokens = tokens,
                                            .n_tokens = n_tokens, .output_tokens = n_output};

    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = first + i;
    assert_ok(kvshm_sched_submit(group->sched, &opts, &group->last_seq));
    group->n_open++;
}

void submit(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t flags)
{
    request(group, first, n_tokens, flags, 1);
}

void answer(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t n_output)
{
    request(group, first, n_tokens, 0, n_output);
    run_until_idle(group);
}

uint32_t ask(struct group *group, uint32_t first, uint32_t n_tokens)
{
    submit(group, first, n_tokens, 0);
    run_until_idle(group);
    return group->last_hit;
}

uint32_t hand_over(struct group *group, uint32_t first, uint32_t n_tokens, enum kvshm_tier tier)
{
    enum kvshm_status status;
    uint32_t n_stored;

    submit(group, first, n_tokens, KVSHM_REQUEST_HOLD);
    while (group->n_open)
        if (!try_step(group))
            assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    assert_ok(kvshm_seq_finish(group->leader, group->last_seq));
    while ((status = kvshm_seq_wait_stored(group->leader, group->last_seq, tier, PATIENCE_MS,
                                           &n_stored)) == KVSHM_WAIT)
        assert_true(try_step(group));
    assert_ok(status);
    assert_ok(kvshm_seq_free(group->leader, group->last_seq));
    return n_stored;
}

uint32_t look_up(struct group *group, uint32_t first, uint32_t n_tokens, enum kvshm_tier tier)
{
    uint32_t tokens[1100];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_tokens};
    uint32_t hit;
    kvshm_seq seq;

    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = first + i;
    assert_ok(kvshm_seq_create(group->leader, &opts, &seq));
    assert_ok(kvshm_seq_lookup_tier(group->leader, seq, tier, &hit));
    assert_ok(kvshm_seq_free(group->leader, seq));
    return hit;
}

void flush_pool(struct group *group)
{
    static uint32_t first = 1000000;

    for (uint32_t n_blocks = 0; n_blocks < group->pool.n_blocks; n_blocks += 64)
        ask(group, first += 2000, 1025);
}

void replace_rank(struct group *group, uint32_t r)
{
    detach(group->ranks[r]);
    assert_status(kvshm_leader_wait_ranks(group->leader, 0), KVSHM_TIMED_OUT);
    for (uint32_t other = 0; other < MAX_RANKS; other++)
        if (other != r)
            kvshm_worker_next(group->ranks[other], 0, &(const struct kvshm_step *){0});
    attach_rank(group, r);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/leader/device.h"

#include "src/leader/leader.h"

/* What a state leaves in the rest of its page. Attention must never meet it. */
#define NOT_A_NUMBER UINT64_MAX

/* One entry in one group. */
struct job {
    struct device *device;
    const struct kvshm_entry *entry;
    const struct work *work;
    const struct kvshm_view *view;
    const int64_t *slots;
    uint32_t group;
    uint32_t n_valid; /* the sequence's length once the step is over */
};

void device_open(struct device *device, struct kvshm_leader *leader, int rank,
                 const struct kvshm_group_opts *groups)
{
    const struct kvs_config *config = &leader->cache.config;

    *device = (struct device){attach(leader, rank, "host"), groups, config->n_groups,
                              .peeks = config->peek_tokens && !config->drops,
                              .rewritten_tokens = kvs_excess(config->peek_tokens, 1)};
    assert_ok(kvshm_worker_wait_pool(device->worker, 0, NULL));
}

static bool is_garbage(const struct job *job)
{
    return job->device->failed || job->work->is_void;
}

static uint64_t stir(uint64_t hash, uint64_t value)
{
    return ((hash ^ hash >> 31) + value + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

uint64_t text_digest(const struct text *text, uint32_t n_tokens)
{
    uint64_t hash = stir(stir(stir(7, text->salt), text->encoder), n_tokens > 5 ? text->media : 0);

    for (uint32_t i = 0; i < n_tokens; i++)
        hash = stir(hash, text->tokens[i]);
    return hash;
}

uint32_t first_read(const struct kvshm_group_opts *group, uint32_t position)
{
    if (strcmp(group->kind, "window") == 0)
        return position < group->span_tokens ? 0 : position + 1 - group->span_tokens;
    if (strcmp(group->kind, "chunked") == 0 || strcmp(group->kind, "circular") == 0)
        return position / group->span_tokens * group->span_tokens;
    return 0;
}

uint32_t first_kept(const struct device *device, uint32_t group, uint32_t n_tokens)
{
    uint32_t first = first_read(&device->groups[group], n_tokens);

    if (strcmp(device->groups[group].kind, "window") != 0)
        return first;
    return first > device->rewritten_tokens ? first - device->rewritten_tokens : 0;
}

static uint64_t value_at(const struct job *job, uint32_t position)
{
    const struct text *text = &job->work->text;
    bool peeks =
        job->device->peeks && job->group == 0 && job->view->content == KVSHM_CONTENT_TOKENS;

    if (is_garbage(job))
        return 1;
    if (job->view->content == KVSHM_CONTENT_ENCODER)
        return stir(stir(stir(text->encoder, position), text->epoch), job->group);
    if (position >= job->n_valid)
        return 2;
    return stir(stir(text_digest(text, position + 1 + peeks), text->epoch), job->group);
}

static uint64_t *page_of(struct device *device, uint32_t group, int64_t id)
{
    assert_in_range(id, 1, DEVICE_BLOCKS - 1);
    return device->pages[device->groups[group].flags & KVSHM_GROUP_COMPACT ? 1 + group : 0][id];
}

static uint64_t *block_in(const struct job *job, uint32_t cell)
{
    const struct kvshm_view *view = job->view;

    assert_in_range(cell, 0, view->row_width - 1);

    int32_t id = view->table[job->entry->row * view->row_width + cell];
    return page_of(job->device, job->group, id / view->split) +
           (view->content == KVSHM_CONTENT_STATE ? 0
                                                 : (size_t)(id % view->split) * view->block_tokens);
}

static uint64_t *kv_at(const struct job *job, uint32_t position)
{
    uint32_t slot = position / job->view->tokens_per_slot;
    uint32_t cell =
        job->view->content == KVSHM_CONTENT_CIRCULAR ? 0 : slot / job->view->block_tokens;

    return block_in(job, cell) + slot % job->view->block_tokens;
}

static bool has_slot(const struct job *job, uint32_t position)
{
    return (position + 1) % job->view->tokens_per_slot == 0;
}

static void put_state(const struct job *job, uint64_t *page, uint32_t n_tokens)
{
    for (uint32_t i = 0; i < DEVICE_PAGE_TOKENS; i++)
        page[i] = i ? NOT_A_NUMBER : value_at(job, n_tokens - 1);
}

static void load(const struct job *job)
{
    uint32_t start = job->entry->computed_tokens;
    uint32_t first = first_kept(job->device, job->group, start);
    uint32_t page_tokens = job->device->groups[job->group].block_tokens;

    if (job->view->content == KVSHM_CONTENT_STATE && (job->entry->flags & KVSHM_ENTRY_STARTS) &&
        start) {
        uint32_t cell = (start - 1) / job->view->block_tokens;

        job->device->state_cells[job->entry->row][job->group] = cell;
        if (job->work->loaded_from < start)
            put_state(job, block_in(job, cell), start);
    }
    bool refills = job->view->content == KVSHM_CONTENT_CIRCULAR && job->work->loaded_from < start;
    for (uint32_t p = refills ? first : job->work->loaded_from; p < start; p++)
        if (job->view->content == KVSHM_CONTENT_TOKENS
                ? p / page_tokens >= first / page_tokens && has_slot(job, p)
                : job->view->content == KVSHM_CONTENT_CIRCULAR)
            *kv_at(job, p) = value_at(job, p);
}

static void read_state(const struct job *job)
{
    uint32_t start = job->entry->computed_tokens;

    if (job->view->content == KVSHM_CONTENT_STATE && start && !is_garbage(job))
        assert_int_equal(*block_in(job, job->device->state_cells[job->entry->row][job->group]),
                         value_at(job, start - 1));
    for (uint32_t p = first_read(&job->device->groups[job->group], start); p < start; p++)
        if (job->view->content == KVSHM_CONTENT_CIRCULAR && !is_garbage(job))
            assert_int_equal(*kv_at(job, p), value_at(job, p));
}

static void write_states(const struct job *job)
{
    const struct kvshm_entry *entry = job->entry;
    uint32_t block_tokens = job->view->block_tokens;
    uint32_t end = entry->computed_tokens + entry->n_tokens;
    uint32_t boundary = job->n_valid / block_tokens * block_tokens;
    const struct kvshm_pool_info *pool;
    uint32_t checkpoint = 0;

    assert_ok(kvshm_worker_wait_pool(job->device->worker, 0, &pool));
    if ((entry->flags & KVSHM_ENTRY_CHECKPOINT) &&
        job->device->groups[job->group].checkpoint_align) {
        checkpoint = kvs_round_down(end - pool->checkpoint_margin, pool->align_tokens);
        assert_in_range(checkpoint, entry->computed_tokens + 1, end - 1);
        assert_int_equal((checkpoint - entry->computed_tokens) %
                             job->device->groups[job->group].checkpoint_align,
                         0);
    }
    for (uint32_t i = 0; i < entry->n_tokens; i++) {
        if (i + 1 + entry->n_drafts < entry->n_tokens &&
            entry->computed_tokens + i + 1 != checkpoint)
            assert_int_equal(job->slots[i], KVSHM_NO_SLOT);
        else
            put_state(job, page_of(job->device, job->group, job->slots[i]),
                      entry->computed_tokens + i + 1);
    }
    if (entry->n_tokens)
        job->device->state_cells[entry->row][job->group] =
            (end - 1) / block_tokens + job->work->n_accepted;
    if (entry->n_drafts && boundary > entry->computed_tokens)
        put_state(job, block_in(job, boundary / block_tokens - 1), boundary);
}

static void write_step(const struct job *job)
{
    uint32_t page_tokens = job->view->block_tokens * job->view->split;

    if (job->view->content == KVSHM_CONTENT_STATE) {
        write_states(job);
        return;
    }
    for (uint32_t i = 0; i < job->entry->n_tokens; i++) {
        uint32_t position = job->entry->computed_tokens + i;
        int64_t slot = job->slots[i];

        if (job->view->content == KVSHM_CONTENT_ENCODER || !has_slot(job, position) ||
            (job->view->content == KVSHM_CONTENT_CIRCULAR &&
             i + page_tokens < job->entry->n_tokens)) {
            assert_int_equal(slot, KVSHM_NO_SLOT);
            continue;
        }
        assert_ptr_equal(kv_at(job, position),
                         page_of(job->device, job->group, slot / page_tokens) + slot % page_tokens);
        *kv_at(job, position) = value_at(job, position);
    }
}

static void read_step(const struct job *job)
{
    bool encoded = job->view->content == KVSHM_CONTENT_ENCODER;
    uint32_t end = encoded ? job->work->text.encoder_tokens : job->n_valid;

    if (job->view->content == KVSHM_CONTENT_STATE || job->view->content == KVSHM_CONTENT_CIRCULAR ||
        is_garbage(job))
        return;
    for (uint32_t p = first_read(&job->device->groups[job->group], job->entry->computed_tokens);
         p < end; p++) {
        if (has_slot(job, p))
            assert_int_equal(*kv_at(job, p), value_at(job, p));
        assert_true(block_in(job, p / job->view->tokens_per_slot /
                                      job->view->block_tokens)[job->view->block_tokens - 1] !=
                    NOT_A_NUMBER);
    }
}

static void write_encoder(const struct job *job, const struct kvshm_step *step)
{
    for (const struct kvshm_row_event *e = step->started; e < step->started + step->n_started;
         e++) {
        if (e->row != job->entry->row || job->view->content != KVSHM_CONTENT_ENCODER)
            continue;
        assert_int_equal(e->encoder_tokens, job->work->text.encoder_tokens);
        for (uint32_t p = 0; e->parent_row == KVSHM_NO_ROW && p < e->encoder_tokens; p++)
            *kv_at(job, p) = value_at(job, p);
    }
}

static void for_each_job(struct device *device, const struct kvshm_step *step,
                         const struct work *work, void (*phase)(const struct job *job))
{
    for (uint32_t g = 0; g < device->n_groups; g++) {
        struct job job = {device, .group = g};

        assert_ok(kvshm_worker_view(device->worker, g, &job.view));
        job.slots = job.view->slots;
        for (uint32_t i = 0; i < step->n_entries; job.slots += step->entries[i++].n_tokens) {
            job.entry = &step->entries[i];
            job.work = &work[i];
            job.n_valid = job.entry->computed_tokens + job.entry->n_tokens - job.entry->n_drafts +
                          job.work->n_accepted;
            phase(&job);
            if (phase == write_step)
                write_encoder(&job, step);
        }
    }
}

static void check_tables(const struct device *device, const struct kvshm_step *step)
{
    const struct kvshm_pool_info *pool;

    assert_ok(kvshm_worker_wait_pool(device->worker, 0, &pool));
    for (uint32_t g = 0; g < device->n_groups; g++) {
        const struct kvshm_view *view;

        assert_ok(kvshm_worker_view(device->worker, g, &view));
        for (uint32_t cell = 0; step->tables[g] && cell < pool->max_seqs * view->row_width;
             cell++) {
            uint32_t id = (uint32_t)step->tables[g][cell / view->split];

            if ((uint32_t)view->table[cell] != (id ? id * view->split + cell % view->split : 0))
                fail_msg("the device has %d in cell %u of group %u", view->table[cell], cell, g);
        }
        assert_memory_equal(view->copies, step->copies, step->n_copies * sizeof(*step->copies));
        assert_memory_equal(view->clears, step->clears, step->n_clears * sizeof(*step->clears));
    }
}

/* The order is the worst that a device might choose: last copy first, and the clears after them. */
static void copy_and_clear(struct device *device, const struct kvshm_step *step)
{
    for (const struct kvshm_copy *copy = step->copies + step->n_copies; copy-- > step->copies;) {
        uint64_t *to = page_of(device, copy->group, copy->to);

        for (const struct kvshm_copy *other = step->copies; other < copy; other++)
            assert_ptr_not_equal(page_of(device, other->group, other->from), to);
        memcpy(to, page_of(device, copy->group, copy->from), sizeof(device->pages[0][0]));
        to[0] = device->failed ? 1 : to[0];
    }
    for (uint32_t i = 0; i < step->n_clears; i++) {
        memset(device->pages[0][step->clears[i]], 0, sizeof(device->pages[0][0]));
        for (uint32_t j = 0; j < i; j++)
            assert_int_not_equal(step->clears[i], step->clears[j]);
    }
}

void device_run(struct device *device, const struct kvshm_step *step, const struct work *work)
{
    check_tables(device, step);
    copy_and_clear(device, step);
    for_each_job(device, step, work, load);
    for_each_job(device, step, work, read_state);
    for_each_job(device, step, work, write_step);
    for_each_job(device, step, work, read_step);
}

uint32_t device_expect(struct device *device, const struct text *text,
                       const struct kvshm_move *move, uint64_t *page)
{
    const struct work work = {.text = *text};
    struct job job = {device, .work = &work, .group = move->group, .n_valid = move->end_tokens};
    uint32_t n_words = device->groups[move->group].block_tokens;
    bool failed = device->failed;

    assert_ok(kvshm_worker_view(device->worker, move->group, &job.view));
    device->failed = false;
    if (job.view->content == KVSHM_CONTENT_STATE) {
        n_words = DEVICE_PAGE_TOKENS;
        put_state(&job, page, move->end_tokens);
    } else {
        uint32_t run = job.view->tokens_per_slot;

        n_words /= run;
        for (uint32_t i = 0; i < n_words; i++)
            page[i] = value_at(&job, move->end_tokens - 1 - (n_words - 1 - i) * run);
    }
    device->failed = failed;
    return n_words;
}

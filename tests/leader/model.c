/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/leader/model.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

uint64_t model_prefix(const struct model_seq *seq, uint32_t n_tokens, uint32_t group)
{
    uint64_t hash = (uint64_t)(group + 1) << 40;

    for (uint32_t i = 0; i < n_tokens; i++)
        hash = ((hash ^ hash >> 31) + seq->tokens[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
    return hash | 1;
}

struct model_step *model_step(struct model *model, uint64_t step)
{
    return &model->steps[step % MODEL_STEPS];
}

static struct model_step *plan_of(struct model *model)
{
    return model_step(model, model->published + 1);
}

static uint32_t blocks_for(const struct model *model, uint32_t group, uint32_t n_tokens)
{
    return (n_tokens + model->block_tokens[group] - 1) / model->block_tokens[group];
}

static int32_t find(const struct model *model, const struct model_seq *seq, uint32_t group,
                    uint32_t cell)
{
    uint64_t key = model_prefix(seq, (cell + 1) * model->block_tokens[group], group);
    int32_t found = 0;

    for (int32_t id = 1; id < (int32_t)model->n_blocks; id++)
        if (model->blocks[id].key == key &&
            (!found || model->blocks[id].keyed_at < model->blocks[found].keyed_at))
            found = id;
    return found;
}

uint32_t model_lookup(const struct model *model, const struct model_seq *seq)
{
    for (uint32_t hit = 0;; hit += model->align) {
        if (hit + model->align >= seq->known)
            return hit;
        for (uint32_t g = 0; g < model->n_groups; g++)
            for (uint32_t i = 0; i < blocks_for(model, g, hit + model->align); i++)
                if (!find(model, seq, g, i))
                    return hit;
    }
}

static void row_state(struct model *model, struct model_seq *seq, uint32_t group, int32_t id)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < model->n_free; i++)
        if (model->queue[i] != id)
            model->queue[n++] = model->queue[i];
    model->n_free = n;
    model->blocks[id].refs++;
    seq->now.ids[group][seq->now.length[group]++] = id;
}

static void grow(struct model *model, struct model_seq *seq, uint32_t n_tokens)
{
    for (uint32_t g = 0; g < model->n_groups; g++) {
        while (seq->now.length[g] < blocks_for(model, g, n_tokens)) {
            model->blocks[model->queue[0]].key = 0;
            row_state(model, seq, g, model->queue[0]);
        }
    }
}

static void shrink(struct model *model, struct model_seq *seq, uint32_t group, uint32_t length)
{
    uint32_t n_at_head = 0;

    while (seq->now.length[group] > length) {
        int32_t id = seq->now.ids[group][--seq->now.length[group]];

        if (--model->blocks[id].refs)
            continue;

        uint32_t at = model->blocks[id].key ? model->n_free : n_at_head++;
        memmove(&model->queue[at + 1], &model->queue[at], (model->n_free++ - at) * sizeof(id));
        model->queue[at] = id;
    }
}

static void give_keys(struct model *model, struct model_seq *seq, uint32_t computed, uint64_t step)
{
    uint32_t end = MIN(computed, seq->known) / model->align * model->align;

    for (uint32_t g = 0; g < model->n_groups; g++) {
        for (uint32_t i = blocks_for(model, g, seq->now.keyed); i < blocks_for(model, g, end);
             i++) {
            struct model_block *block = &model->blocks[seq->now.ids[g][i]];

            block->key = model_prefix(seq, (i + 1) * model->block_tokens[g], g);
            block->keyed_at = ++model->clock;
            block->step = step;
        }
    }
    seq->now.keyed = MAX(seq->now.keyed, end);
}

static uint32_t count_state(const struct model *model, enum kvshm_seq_state state, uint32_t *blocks)
{
    uint32_t n = 0;

    *blocks = 0;
    for (const struct model_seq *seq = model->seqs; seq < model->seqs + MODEL_SEQS; seq++) {
        n += seq->state == state;
        *blocks += seq->state == state ? seq->now.length[0] + seq->now.length[1] : 0;
    }
    return n;
}

static uint32_t step_room(struct model *model)
{
    uint32_t room = model->step_tokens;

    for (uint32_t i = 0; i < plan_of(model)->n_entries; i++)
        room -= plan_of(model)->entries[i].n_tokens;
    return room;
}

static enum kvshm_status schedule(struct model *model, struct model_entry entry, uint32_t lookahead)
{
    struct model_seq *seq = entry.seq;
    uint32_t end = entry.start + entry.n_tokens;
    uint32_t slots = MIN(end + lookahead, model->max_tokens);
    uint32_t hit = entry.admits ? entry.load_from : 0;
    uint32_t checked = entry.admits && !model->overcommit ? MAX(slots, seq->known) : slots;
    uint32_t blocks;
    uint32_t need =
        entry.admits && count_state(model, KVSHM_SEQ_RUNNING, &blocks) ? model->watermark : 0;

    for (uint32_t g = 0; g < model->n_groups; g++)
        for (uint32_t i = seq->now.length[g]; i < blocks_for(model, g, checked); i++)
            need += i >= blocks_for(model, g, hit) || !model->blocks[find(model, seq, g, i)].refs;
    count_state(model, KVSHM_SEQ_DRAINING, &blocks);
    if (need > model->n_free)
        return need > model->n_free + blocks ? KVSHM_NO_ROOM : KVSHM_WAIT;

    seq->now.keyed = MAX(seq->now.keyed, hit);
    seq->before = seq->now;
    for (uint32_t g = 0; g < model->n_groups; g++)
        for (uint32_t i = 0; i < blocks_for(model, g, hit); i++)
            row_state(model, seq, g, find(model, seq, g, i));
    grow(model, seq, entry.start);
    grow(model, seq, slots);
    give_keys(model, seq, end, model->published + 1);
    seq->state = KVSHM_SEQ_RUNNING;
    seq->now.planned = end;
    seq->now.last_step = model->published + 1;
    entry.samples = entry.n_tokens && end >= seq->known;
    plan_of(model)->entries[plan_of(model)->n_entries++] = entry;
    return KVSHM_OK;
}

static bool is_absurd(const struct model_seq *seq, struct kvshm_slot_opts opts)
{
    return opts.external_tokens > seq->known || opts.lookahead_tokens > KVSHM_MAX_TOKENS;
}

static enum kvshm_status too_long(uint64_t n_tokens)
{
    return n_tokens > MODEL_TOKENS ? KVSHM_ROW_FULL : KVSHM_NEVER_FITS;
}

enum kvshm_status model_admit(struct model *model, struct model_seq *seq, uint32_t max_tokens,
                              struct kvshm_slot_opts opts)
{
    uint32_t blocks;
    uint32_t n_draining = count_state(model, KVSHM_SEQ_DRAINING, &blocks);

    if (is_absurd(seq, opts) || seq->state == KVSHM_SEQ_RUNNING)
        return KVSHM_INVALID;
    if (seq->state == KVSHM_SEQ_DRAINING)
        return KVSHM_WAIT;
    if (seq->known > model->max_tokens)
        return too_long(seq->known);
    if (max_tokens && !step_room(model))
        return KVSHM_TOO_LARGE;
    if (count_state(model, KVSHM_SEQ_RUNNING, &blocks) + n_draining == model->n_rows)
        return n_draining ? KVSHM_WAIT : KVSHM_NO_ROOM;

    uint32_t hit = model_lookup(model, seq);
    uint32_t start = MAX(hit, MIN(opts.external_tokens, seq->known - 1));
    uint32_t n_tokens = MIN(MIN(max_tokens, step_room(model)), seq->known - start);
    if (start + n_tokens == 0)
        return KVSHM_INVALID;
    return schedule(model, (struct model_entry){seq, hit, start, n_tokens, .admits = true},
                    opts.lookahead_tokens);
}

enum kvshm_status model_extend(struct model *model, struct model_seq *seq, uint32_t n_tokens,
                               struct kvshm_slot_opts opts)
{
    uint32_t external = MIN(opts.external_tokens, seq->known - 1);
    uint32_t start = MAX(seq->now.planned, external);
    bool sampling = start >= seq->known && seq->committed < seq->known;

    if (is_absurd(seq, opts) || seq->state != KVSHM_SEQ_RUNNING ||
        seq->now.last_step > model->published)
        return KVSHM_INVALID;
    if ((uint64_t)start + n_tokens > model->max_tokens)
        return too_long((uint64_t)start + n_tokens);
    if (sampling ? n_tokens > 1 : start + n_tokens > seq->known)
        return KVSHM_INVALID;
    if (n_tokens > step_room(model))
        return KVSHM_TOO_LARGE;
    if (!n_tokens && !external)
        return KVSHM_INVALID;
    return schedule(model, (struct model_entry){seq, seq->now.planned, start, .n_tokens = n_tokens},
                    opts.lookahead_tokens);
}

static void release(struct model *model, struct model_seq *seq)
{
    for (uint32_t g = 0; g < model->n_groups; g++)
        shrink(model, seq, g, 0);
    seq->now = (struct model_hold){0};
    seq->state = KVSHM_SEQ_WAITING;
    seq->committed = 0;
    seq->exists = !seq->freed;
}

enum kvshm_status model_withdraw(struct model *model, struct model_seq *seq)
{
    struct model_step *plan = plan_of(model);
    struct model_entry *entry = plan->entries;

    if (seq->now.last_step <= model->published)
        return KVSHM_INVALID;
    for (int dropping = 0; dropping < 2; dropping++) {
        for (uint32_t g = 0; g < model->n_groups; g++) {
            for (uint32_t i = blocks_for(model, g, seq->before.keyed);
                 i < blocks_for(model, g, seq->now.keyed); i++) {
                if (dropping)
                    model->blocks[seq->now.ids[g][i]].key = 0;
                else if (model->blocks[seq->now.ids[g][i]].refs > 1)
                    return KVSHM_BUSY;
            }
        }
    }
    for (uint32_t g = 0; g < model->n_groups; g++)
        shrink(model, seq, g, seq->before.length[g]);
    seq->now = seq->before;

    while (entry->seq != seq)
        entry++;
    if (entry->admits)
        release(model, seq);
    else
        give_keys(model, seq, seq->committed, model->committed);
    memmove(entry, entry + 1, (plan->entries + --plan->n_entries - entry) * sizeof(*entry));
    return KVSHM_OK;
}

enum kvshm_status model_stop(struct model *model, struct model_seq *seq, bool frees)
{
    if (model_withdraw(model, seq) == KVSHM_BUSY)
        return KVSHM_BUSY;
    seq->freed = frees;
    if (seq->now.last_step > model->committed)
        seq->state = KVSHM_SEQ_DRAINING;
    else
        release(model, seq);
    return KVSHM_OK;
}

void model_cancel(struct model *model)
{
    for (struct model_step *plan = plan_of(model); plan->n_entries;)
        assert_ok(model_withdraw(model, plan->entries[plan->n_entries - 1].seq));
}

enum kvshm_status model_publish(struct model *model)
{
    if (model->published - model->committed == model->in_flight)
        return KVSHM_WAIT;
    model->published++;
    plan_of(model)->n_entries = 0;
    return KVSHM_OK;
}

void model_commit(struct model *model, const uint32_t *tokens)
{
    const struct model_step *step = model_step(model, ++model->committed);

    for (uint32_t i = 0; i < step->n_entries; i++) {
        struct model_seq *seq = step->entries[i].seq;

        seq->committed = step->entries[i].start + step->entries[i].n_tokens;
        seq->known += step->entries[i].samples && seq->committed == seq->known && !seq->freed &&
                      tokens[i] != KVSHM_NO_TOKEN;
        if (seq->now.last_step <= model->published)
            give_keys(model, seq, seq->committed, model->committed);
        if (seq->state == KVSHM_SEQ_DRAINING && seq->now.last_step == model->committed)
            release(model, seq);
    }
}

void model_discard(struct model *model)
{
    model_cancel(model);
    for (uint32_t id = 1; id < model->n_blocks; id++)
        if (model->blocks[id].step > model->committed)
            model->blocks[id].key = 0;
    while (model->committed < model->published) {
        const struct model_step *step = model_step(model, ++model->committed);

        for (uint32_t i = 0; i < step->n_entries; i++)
            if (step->entries[i].seq->now.last_step == model->committed)
                release(model, step->entries[i].seq);
    }
}

enum kvshm_status model_reset(struct model *model)
{
    if (model->n_free < model->n_blocks - 1)
        return KVSHM_BUSY;
    for (uint32_t id = 1; id < model->n_blocks; id++)
        model->blocks[id].key = 0;
    return KVSHM_OK;
}

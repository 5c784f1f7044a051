/* SPDX-License-Identifier: Apache-2.0 */
/* Planning: adding sequences to the next step, and taking them out again. */
#include "src/base/opts.h"
#include "src/leader/leader.h"

void kvs_plan_open(struct kvshm_leader *leader)
{
    uint64_t step = leader->published + 1;
    struct kvs_batch *plan = &leader->batches[kvs_leader_batch_index(leader, step)];

    plan->view = (struct kvshm_batch){.step = step, .entries = plan->entries, .seqs = plan->seqs};
    plan->n_admitted = 0;
    leader->plan = plan;
}

static uint32_t step_room(const struct kvshm_leader *leader)
{
    return leader->cache.config.max_step_tokens - leader->plan->view.n_tokens;
}

/* Put a step to wait for in front of the reason that is already in the message. */
static enum kvshm_status fail_wait(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                   uint64_t step)
{
    leader->stats.wait_step = step;
    return KVS_FAIL_SEQ(KVSHM_WAIT, seq, "%s; wait for step %" PRIu64, kvshm_last_error(), step);
}

static enum kvshm_status fail_too_long(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                       uint64_t n_tokens)
{
    const struct kvs_config *config = &leader->cache.config;
    const struct kvs_group *tightest = config->groups;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++)
        if ((uint64_t)g->row_width * g->block_tokens <
            (uint64_t)tightest->row_width * tightest->block_tokens)
            tightest = g;

    if (n_tokens > config->model_tokens)
        return KVS_FAIL_SEQ(KVSHM_ROW_FULL, seq,
                            "its row in group %u is for %u tokens, not %" PRIu64, tightest->id,
                            config->model_tokens, n_tokens);
    if (n_tokens > config->max_seq_tokens)
        return KVS_FAIL_SEQ(KVSHM_NEVER_FITS, seq, "the whole pool holds %u tokens, not %" PRIu64,
                            config->max_seq_tokens, n_tokens);
    return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "its max_tokens is %u, not %" PRIu64, seq->max_tokens,
                        n_tokens);
}

static enum kvshm_status fail_step_full(const struct kvshm_leader *leader,
                                        const struct kvs_seq *seq, uint32_t n_tokens)
{
    return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "the step has room for %u more tokens of %u, not %u",
                        step_room(leader), leader->cache.config.max_step_tokens, n_tokens);
}

/* Also leaves the last token out of the external ones. */
static enum kvshm_status read_slot_opts(struct kvshm_slot_opts *opts,
                                        const struct kvshm_slot_opts *given,
                                        const struct kvs_seq *seq)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_slot_opts");

    if (status)
        return status;
    if (opts->external_tokens > seq->info.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%u external tokens are more than its %u",
                            opts->external_tokens, seq->info.n_tokens);
    if (opts->lookahead_tokens > KVSHM_MAX_TOKENS)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "a lookahead of %u tokens is impossible",
                            opts->lookahead_tokens);
    opts->external_tokens = kvs_min(opts->external_tokens, seq->info.n_tokens - 1);
    return KVSHM_OK;
}

/* ask comes with whatever is particular to an admission. */
static enum kvshm_status allocate(struct kvshm_leader *leader, struct kvs_seq *seq,
                                  uint32_t end_tokens, const struct kvshm_slot_opts *opts,
                                  struct kvs_ask *ask)
{
    uint64_t missing = 0;

    ask->keys = seq->keys;
    ask->step = leader->plan->view.step;
    ask->external_tokens = opts->external_tokens;
    ask->slot_tokens =
        kvs_min(end_tokens + opts->lookahead_tokens, leader->cache.config.max_seq_tokens);
    ask->key_tokens = kvs_min(end_tokens, seq->info.n_tokens);

    enum kvshm_status status = kvs_cache_allocate(&leader->cache, &seq->hold, ask, &missing);
    /* Shared blocks make this count too high, never too low, so nobody is preempted in vain. */
    if (status == KVSHM_NO_ROOM && missing <= leader->draining_blocks)
        return fail_wait(leader, seq, leader->drain_step);
    return status ? KVS_FAIL_SEQ(status, seq, "%s", kvshm_last_error()) : KVSHM_OK;
}

/* The plan has room: it names a sequence once, and each has a row. */
static inline void add_entry(struct kvshm_leader *leader, struct kvs_seq *seq, kvshm_seq handle,
                             uint32_t start, uint32_t n_tokens, uint32_t flags)
{
    struct kvs_batch *plan = leader->plan;
    uint32_t end = start + n_tokens;

    if (n_tokens && end >= seq->info.n_tokens)
        flags |= KVSHM_ENTRY_SAMPLES | (end > seq->info.n_tokens ? KVSHM_ENTRY_PENDING : 0);
    plan->entries[plan->view.n_entries] =
        (struct kvshm_entry){seq->hold.row, start, n_tokens, flags};
    plan->seqs[plan->view.n_entries++] = handle;
    plan->view.n_tokens += n_tokens;

    seq->undo.planned_tokens = seq->info.planned_tokens;
    seq->undo.last_step = seq->last_step;
    seq->info.planned_tokens = end;
    seq->last_step = plan->view.step;
}

static enum kvshm_status check_admissible(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                          uint32_t max_tokens)
{
    if (seq->info.state == KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is admitted already, in row %u", seq->hold.row);
    if (seq->info.state == KVSHM_SEQ_DRAINING) {
        kvs_set_error("it was preempted, and its old blocks are still in use");
        return fail_wait(leader, seq, seq->last_step);
    }
    if (seq->info.n_tokens > seq->max_tokens)
        return fail_too_long(leader, seq, seq->info.n_tokens);
    if (max_tokens && !step_room(leader))
        return fail_step_full(leader, seq, 1);
    if (leader->n_free_rows)
        return KVSHM_OK;

    kvs_set_error("all %u rows are in use", leader->cache.config.n_rows);
    if (leader->n_draining)
        return fail_wait(leader, seq, leader->drain_step);
    return KVS_FAIL_SEQ(KVSHM_NO_ROOM, seq, "%s", kvshm_last_error());
}

static enum kvshm_status admit(struct kvshm_leader *leader, struct kvs_seq *seq, kvshm_seq handle,
                               uint32_t max_tokens, const struct kvshm_slot_opts *opts)
{
    const struct kvs_config *config = &leader->cache.config;
    bool others_run = config->n_rows - leader->n_free_rows > leader->n_draining;
    struct kvs_ask ask = {
        .hit_tokens = kvs_seq_lookup(leader, seq),
        .whole_tokens = config->overcommit ? 0 : seq->info.n_tokens,
        .watermark_blocks = others_run ? config->watermark_blocks : 0,
    };
    uint32_t start = kvs_max(ask.hit_tokens, opts->external_tokens);
    uint32_t n_tokens = kvs_min(kvs_min(max_tokens, step_room(leader)), seq->info.n_tokens - start);

    if (start + n_tokens == 0)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "it has no hit, and no token to compute");

    seq->hold.row = leader->free_rows[leader->n_free_rows - 1];
    enum kvshm_status status = allocate(leader, seq, start + n_tokens, opts, &ask);
    if (status)
        return status;

    leader->n_free_rows--;
    leader->plan->n_admitted++;
    seq->info.state = KVSHM_SEQ_RUNNING;
    seq->info.row = seq->hold.row;
    seq->undo.hold = (struct kvs_hold){.row = seq->hold.row, .keyed_tokens = ask.hit_tokens};
    add_entry(leader, seq, handle, start, n_tokens, KVSHM_ENTRY_STARTS);
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_admit(struct kvshm_leader *leader, kvshm_seq seq, uint32_t max_tokens,
                                  const struct kvshm_slot_opts *opts, struct kvshm_entry *entry)
{
    struct kvshm_slot_opts own;
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (!status)
        status = read_slot_opts(&own, opts, record);
    if (!status)
        status = check_admissible(leader, record, max_tokens);
    if (!status)
        status = admit(leader, record, seq, max_tokens, &own);
    if (!status && entry)
        *entry = leader->plan->entries[leader->plan->view.n_entries - 1];
    return status;
}

static inline enum kvshm_status check_extension(const struct kvshm_leader *leader,
                                                const struct kvs_seq *seq, uint32_t start,
                                                uint32_t n_tokens)
{
    const struct kvshm_seq_info *info = &seq->info;
    uint64_t end = (uint64_t)start + n_tokens;

    if (info->state != KVSHM_SEQ_RUNNING || seq->last_step > leader->published)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is %s",
                            info->state == KVSHM_SEQ_RUNNING ? "in the plan already"
                                                             : "not admitted");
    if (end > seq->max_tokens)
        return fail_too_long(leader, seq, end);

    /* If all known tokens are planned, its newest step samples one more, unless that is over. */
    bool pending = start >= info->n_tokens && info->committed_tokens < info->n_tokens;
    if (end > (pending ? start + 1 : info->n_tokens))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it has %u tokens left to compute, not %u",
                            pending ? 1 : kvs_excess(info->n_tokens, start), n_tokens);
    if (n_tokens > step_room(leader))
        return fail_step_full(leader, seq, n_tokens);
    return KVSHM_OK;
}

static inline enum kvshm_status extend(struct kvshm_leader *leader, struct kvs_seq *seq,
                                       kvshm_seq handle, uint32_t n_tokens,
                                       const struct kvshm_slot_opts *opts)
{
    uint32_t start = kvs_max(seq->info.planned_tokens, opts->external_tokens);
    enum kvshm_status status = check_extension(leader, seq, start, n_tokens);

    if (status)
        return status;
    if (!n_tokens && !opts->external_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "cannot extend it by %u tokens", n_tokens);

    uint32_t end = start + n_tokens;
    seq->undo.hold = seq->hold;
    if (end + opts->lookahead_tokens > seq->hold.room_tokens ||
        kvs_cache_keys_due(&leader->cache, &seq->hold, kvs_min(end, seq->info.n_tokens))) {
        status = allocate(leader, seq, end, opts, &(struct kvs_ask){0});
        if (status)
            return status;
    }
    add_entry(leader, seq, handle, start, n_tokens, 0);
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_extend(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens,
                                   const struct kvshm_slot_opts *opts)
{
    struct kvshm_slot_opts own = {0};
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (!status && opts)
        status = read_slot_opts(&own, opts, record);
    return status ? status : extend(leader, record, seq, n_tokens, &own);
}

enum kvshm_status kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                        const uint32_t *n_tokens, uint32_t n_seqs, uint32_t *n_done)
{
    static const struct kvshm_slot_opts plain;
    enum kvshm_status status = kvs_leader_check(leader);
    uint32_t i = 0;

    if (!status && n_seqs && !seqs)
        status = KVS_FAIL_NULL("seqs");
    while (!status && i < n_seqs) {
        struct kvs_seq *record;

        status = kvs_seq_find(leader, seqs[i], &record);
        if (!status)
            status = extend(leader, record, seqs[i], n_tokens ? n_tokens[i] : 1, &plain);
        i += !status;
    }
    if (n_done)
        *n_done = i;
    return status;
}

static void remove_entry(struct kvshm_leader *leader, uint32_t at)
{
    struct kvs_batch *plan = leader->plan;
    struct kvs_seq *seq = kvs_seq_record(leader, plan->seqs[at]);
    bool admitted = plan->entries[at].flags & KVSHM_ENTRY_STARTS;
    uint32_t n_after = --plan->view.n_entries - at;

    plan->view.n_tokens -= plan->entries[at].n_tokens;
    memmove(&plan->entries[at], &plan->entries[at + 1], n_after * sizeof(*plan->entries));
    memmove(&plan->seqs[at], &plan->seqs[at + 1], n_after * sizeof(*plan->seqs));

    kvs_cache_undo(&leader->cache, &seq->hold, &seq->undo.hold);
    seq->info.planned_tokens = seq->undo.planned_tokens;
    seq->last_step = seq->undo.last_step;
    if (admitted) {
        plan->n_admitted--;
        kvs_seq_vacate(leader, seq);
    } else {
        kvs_cache_give_keys(&leader->cache, &seq->hold, seq->keys,
                            kvs_min(seq->info.committed_tokens, seq->info.n_tokens),
                            leader->committed);
    }
}

enum kvshm_status kvshm_seq_withdraw(struct kvshm_leader *leader, kvshm_seq seq)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (record->last_step <= leader->published)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "it is not in the plan of step %" PRIu64,
                            leader->plan->view.step);
    if (kvs_cache_keys_were_hit(&leader->cache, &record->hold, record->undo.hold.keyed_tokens))
        return KVS_FAIL_SEQ(KVSHM_BUSY, record,
                            "a later admission in step %" PRIu64 " has hit blocks that it is to "
                            "write: withdraw that one first, or publish the step",
                            leader->plan->view.step);

    uint32_t at = leader->plan->view.n_entries - 1;
    while (leader->plan->seqs[at] != seq)
        at--;
    remove_entry(leader, at);
    return KVSHM_OK;
}

/* Last first, since an entry can only have hit the keys of those before it. */
enum kvshm_status kvshm_plan_cancel(struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    while (!status && leader->plan->view.n_entries)
        remove_entry(leader, leader->plan->view.n_entries - 1);
    return status;
}

const struct kvshm_batch *kvshm_plan_batch(const struct kvshm_leader *leader)
{
    return kvs_leader_check(leader) ? NULL : &leader->plan->view;
}

enum kvshm_status kvshm_plan_tokens(const struct kvshm_leader *leader, uint32_t *tokens,
                                    uint32_t capacity)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;
    if (!tokens)
        return KVS_FAIL_NULL("tokens");

    const struct kvshm_batch *plan = &leader->plan->view;
    if (plan->n_tokens > capacity)
        return KVS_FAIL(KVSHM_TOO_LARGE, "the plan has %u tokens, and the array room for %u",
                        plan->n_tokens, capacity);
    for (uint32_t i = 0; i < plan->n_entries; i++) {
        const struct kvshm_entry *entry = &plan->entries[i];

        if (entry->flags & KVSHM_ENTRY_PENDING)
            *tokens = KVSHM_NO_TOKEN;
        else if (entry->n_tokens)
            memcpy(tokens, kvs_seq_record(leader, plan->seqs[i])->tokens + entry->computed_tokens,
                   entry->n_tokens * sizeof(*tokens));
        tokens += entry->n_tokens;
    }
    return KVSHM_OK;
}

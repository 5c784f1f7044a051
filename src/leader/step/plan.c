/* SPDX-License-Identifier: Apache-2.0 */
/* Planning: adding sequences to the next step. */
#include "src/base/opts.h"
#include "src/leader/leader.h"

void kvs_plan_open(struct kvshm_leader *leader)
{
    uint64_t step = leader->published + 1;
    struct kvs_batch *plan = &leader->batches[kvs_leader_batch_index(leader, step)];

    plan->view = (struct kvshm_batch){
        .step = step,
        .entries = plan->entries,
        .seqs = plan->seqs,
        .copies = plan->ops.copies,
        .clears = plan->ops.clears,
        .transfers = plan->transfers,
        .moves = plan->moves,
    };
    plan->ops.n_copies = 0;
    plan->ops.n_clears = 0;
    plan->n_admitted = 0;
    leader->plan = plan;
}

static uint32_t step_room(const struct kvshm_leader *leader)
{
    return leader->cache.config.max_step_tokens - leader->plan->view.n_tokens;
}

enum kvshm_status kvs_plan_fail_wait(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                     uint64_t step)
{
    const struct kvshm_batch *plan = &leader->plan->view;

    if (step <= leader->committed) /* a transfer cannot end before it is published */
        step = plan->n_transfers ? plan->step : 0;
    leader->stats.wait_step = step;
    if (!step)
        return KVS_FAIL_SEQ(KVSHM_WAIT, seq, "%s; wait for the connector or a transfer",
                            kvshm_last_error());
    return KVS_FAIL_SEQ(KVSHM_WAIT, seq, "%s; %s step %" PRIu64, kvshm_last_error(),
                        step == plan->step ? "publish" : "wait for", step);
}

static uint64_t row_tokens(const struct kvs_group *group)
{
    if (group->kind->content == KVSHM_CONTENT_ENCODER)
        return UINT64_MAX;
    return (uint64_t)(group->row_width - group->spare_cells) * group->block_tokens;
}

static enum kvshm_status fail_too_long(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                       uint64_t n_tokens)
{
    const struct kvs_config *config = &leader->cache.config;
    const struct kvs_group *tightest = config->groups;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++)
        if (row_tokens(g) < row_tokens(tightest))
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

static enum kvshm_status read_slot_opts(struct kvshm_slot_opts *opts,
                                        const struct kvshm_slot_opts *given,
                                        const struct kvs_seq *seq)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_slot_opts");

    if (!status)
        status = kvs_opts_flags(opts->flags, KVSHM_SLOT_ALIGN, "kvshm_slot_opts");
    if (status)
        return status;
    if (opts->unused)
        return KVS_FAIL(KVSHM_INVALID, "kvshm_slot_opts has an `unused` that is not zero");
    if (opts->external_tokens > seq->info.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%u external tokens are more than its %u",
                            opts->external_tokens, seq->info.n_tokens);
    if (opts->lookahead_tokens > KVSHM_MAX_TOKENS)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "a lookahead of %u tokens is impossible",
                            opts->lookahead_tokens);
    /* The last token is always computed, for its logits. */
    opts->external_tokens = kvs_min(opts->external_tokens, seq->info.n_tokens - 1);
    return KVSHM_OK;
}

/*
 * Whether the steps and transfers in flight may release that many blocks. Shared ones make the
 * count too high, never too low, so nobody is preempted in vain.
 */
static bool are_due_back(const struct kvshm_leader *leader, uint64_t n_blocks)
{
    uint64_t due = leader->draining_blocks;

    for (uint64_t step = leader->committed + 1; step <= leader->published; step++) {
        const struct kvshm_batch *batch =
            &leader->batches[kvs_leader_batch_index(leader, step)].view;

        due += batch->n_copies;
        for (uint32_t i = 0; leader->cache.config.trims && due < n_blocks && i < batch->n_entries;
             i++) {
            const struct kvshm_entry *entry = &batch->entries[i];

            due += kvs_cache_passed_blocks(&leader->cache, entry->row,
                                           entry->computed_tokens + entry->n_tokens);
        }
    }
    return due >= n_blocks || kvs_tickets_hold_alone(leader, n_blocks - due);
}

/* The message has the numbers. */
static enum kvshm_status fail_short(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                    const struct kvshm_slot_opts *opts, uint64_t missing)
{
    const struct kvs_config *config = &leader->cache.config;
    bool is_alone = config->n_rows - leader->n_free_rows == (seq->info.state == KVSHM_SEQ_RUNNING);

    if (missing <= leader->draining_blocks)
        return kvs_plan_fail_wait(leader, seq, leader->drain_step);
    if (are_due_back(leader, missing) || (is_alone && kvs_tickets_count(&leader->tickets)))
        return kvs_plan_fail_wait(leader, seq, leader->published);
    /* The footprints allow for no more lookahead than this. */
    if (is_alone && opts->lookahead_tokens > config->draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_NEVER_FITS, seq, "with a lookahead of %u it %s",
                            opts->lookahead_tokens, kvshm_last_error());
    return KVS_FAIL_SEQ(KVSHM_NO_ROOM, seq, "%s", kvshm_last_error());
}

/* ask comes with the step's reach, and with whatever is particular to an admission. */
static enum kvshm_status allocate(struct kvshm_leader *leader, struct kvs_seq *seq,
                                  const struct kvshm_slot_opts *opts,
                                  struct kvs_alloc_request *request, struct kvs_demand *demand)
{
    const struct kvs_row_state before = seq->row_state;

    if (leader->cache.pool.retention)
        kvs_leader_expire_retention(leader);
    request->ops = &leader->plan->ops;
    request->step = leader->plan->view.step;
    request->reach.slot_tokens = kvs_min(request->reach.end_tokens + opts->lookahead_tokens,
                                         leader->cache.config.max_seq_tokens);
    request->reach.encoder_tokens = seq->encoder_tokens;

    enum kvshm_status status = kvs_cache_allocate(&leader->cache, &seq->row_state, request, demand);
    if (status == KVSHM_WAIT)
        return kvs_plan_fail_wait(leader, seq,
                                  leader->plan->view.n_entries ? request->step : leader->published);
    if (status == KVSHM_NO_ROOM)
        return fail_short(leader, seq, opts, demand->missing);
    if (status)
        return KVS_FAIL_SEQ(status, seq, "%s", kvshm_last_error());

    seq->undo.row_state = before;
    seq->info.load = KVSHM_LOAD_NONE;
    kvs_plan_count_block_ops(leader->plan);
    return KVSHM_OK;
}

/* The plan has room: it names a sequence once, and each has a row. */
static inline void add_entry(struct kvshm_leader *leader, struct kvs_seq *seq, kvshm_seq handle,
                             struct kvshm_entry entry, bool allocated)
{
    struct kvs_batch *plan = leader->plan;
    uint32_t end = entry.computed_tokens + entry.n_tokens;

    if (entry.n_tokens && end >= seq->info.n_tokens)
        entry.flags |= KVSHM_ENTRY_SAMPLES;
    if (entry.n_tokens && entry.computed_tokens >= seq->info.n_tokens)
        entry.flags |= KVSHM_ENTRY_PENDING;
    plan->entries[plan->view.n_entries] = entry;
    plan->seqs[plan->view.n_entries++] = handle;
    plan->view.n_tokens += entry.n_tokens;
    plan->view.n_samples += 1U + entry.n_drafts;

    seq->undo.allocated = allocated;
    seq->undo.planned_tokens = seq->info.planned_tokens;
    seq->undo.last_step = seq->last_step;
    seq->info.planned_tokens = end;
    seq->last_step = plan->view.step;
    seq->info.n_drafts = entry.n_drafts;
}

static enum kvshm_status check_admissible(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                          uint32_t max_tokens)
{
    if (seq->info.state == KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is admitted already, in row %u",
                            seq->row_state.row);
    if (seq->info.state == KVSHM_SEQ_DRAINING) {
        kvs_set_error("it was preempted, and its old blocks are still in use");
        return kvs_plan_fail_wait(leader, seq, seq->last_step);
    }
    if (seq->info.n_tokens > seq->max_tokens)
        return fail_too_long(leader, seq, seq->info.n_tokens);
    if (max_tokens && !step_room(leader))
        return fail_step_full(leader, seq, 1);
    if (leader->n_free_rows)
        return KVSHM_OK;

    kvs_set_error("all %u rows are in use", leader->cache.config.n_rows);
    if (leader->n_draining)
        return kvs_plan_fail_wait(leader, seq, leader->drain_step);
    return KVS_FAIL_SEQ(KVSHM_NO_ROOM, seq, "%s", kvshm_last_error());
}

/* What has to fit for a sequence to be admitted, beyond its first chunk. */
static uint32_t whole_tokens(const struct kvs_config *config, const struct kvs_seq *seq,
                             const struct kvshm_slot_opts *opts, struct kvs_load load)
{
    /* It holds blocks long before it runs, so it must be sure to reach its first decode step. */
    if (load.is_async)
        return kvs_min(seq->info.n_tokens + 1 + config->draft_tokens + opts->lookahead_tokens,
                       seq->max_tokens);
    return config->overcommit ? 0 : seq->info.n_tokens;
}

static void take_row(struct kvshm_leader *leader, struct kvs_seq *seq, struct kvs_hit hit,
                     uint32_t start)
{
    struct kvs_pool *pool = &leader->cache.pool;

    if (pool->eviction->meet)
        seq->eviction_class =
            pool->eviction->meet(pool, seq->keys, seq->info.n_keys,
                                 leader->cache.config.hash_tokens, seq->eviction_class);
    leader->cache.owners[seq->row_state.row] = (struct kvs_owner){
        seq->info.request_id, leader->plan->view.step, KVSHM_SEQ_RUNNING, seq->info.n_tokens, start,
        seq->eviction_class};
    atomic_store_explicit(&leader->segment.header->totals.used_rows,
                          leader->cache.config.n_rows - --leader->n_free_rows,
                          memory_order_relaxed);
    leader->plan->n_admitted++;
    seq->info.state = KVSHM_SEQ_RUNNING;
    seq->info.row = seq->row_state.row;
    seq->junction_tokens = hit.junction_tokens;
    seq->parent_row =
        hit.forked ? kvs_seq_record(leader, seq->parent)->row_state.row : KVSHM_NO_ROW;
}

static enum kvshm_status admit(struct kvshm_leader *leader, struct kvs_seq *seq, kvshm_seq handle,
                               uint32_t max_tokens, const struct kvshm_slot_opts *opts)
{
    const struct kvs_config *config = &leader->cache.config;
    struct kvs_hit hit = kvs_seq_lookup(leader, seq);
    struct kvs_prefix prefix = kvs_seq_prefix(leader, seq);
    struct kvs_load load = {0};

    if (opts->draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "only an extension can have drafts");
    if (!opts->external_tokens && kvs_seq_match(leader, seq, &hit, &load))
        return kvs_plan_fail_wait(leader, seq, 0);

    bool others_run = config->n_rows - leader->n_free_rows > leader->n_draining;
    uint32_t start = kvs_max(hit.n_tokens, kvs_max(opts->external_tokens, load.n_tokens));
    uint32_t end = start;
    prefix.junction_tokens = hit.junction_tokens;
    if (!load.is_async)
        end += kvs_min(kvs_min(max_tokens, step_room(leader)), prefix.n_tokens - start);
    if (opts->flags & KVSHM_SLOT_ALIGN)
        end = kvs_cache_chunk_end(&leader->cache, &prefix, start, end);
    if (!end)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "it has no hit, and no token to compute");

    bool grows = seq->memory.capacity_tokens <= seq->max_tokens;
    if (grows && kvs_seq_memory_reserve(leader))
        return KVS_FAIL_SEQ(KVSHM_NO_MEMORY, seq, "%s", kvshm_last_error());

    struct kvs_demand demand;
    struct kvs_alloc_request request = {
        .prefix = &prefix,
        .reach = {.start_tokens = start, .end_tokens = end},
        .local_tokens = hit.n_tokens,
        .hit = hit,
        .whole_tokens = whole_tokens(config, seq, opts, load),
        .kept_blocks =
            (others_run ? config->watermark_blocks : 0) + leader->tickets.reserved_blocks,
        .transfers = load.n_tokens,
    };
    seq->row_state.row = leader->free_rows[leader->n_free_rows - 1];
    enum kvshm_status status = allocate(leader, seq, opts, &request, &demand);
    if (status)
        return status;

    if (grows)
        kvs_seq_memory_grow(leader, seq);
    take_row(leader, seq, hit, start);
    add_entry(leader, seq, handle,
              (struct kvshm_entry){seq->row_state.row, start, end - start, KVSHM_ENTRY_STARTS, 0},
              true);
    if (load.n_tokens)
        kvs_seq_begin_load(leader, handle, hit.n_tokens, load);
    if (load.is_async && demand.for_whole > demand.for_step) {
        seq->load.reserved_blocks = demand.for_whole - demand.for_step;
        leader->tickets.reserved_blocks += seq->load.reserved_blocks;
    }
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_admit(struct kvshm_leader *leader, kvshm_seq seq, uint32_t max_tokens,
                                  const struct kvshm_slot_opts *opts, struct kvshm_entry *entry)
{
    KVS_CHANGING(leader);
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

static enum kvshm_status check_drafts(const struct kvshm_leader *leader, const struct kvs_seq *seq,
                                      uint32_t start, uint32_t n_tokens, uint32_t n_drafts)
{
    if (n_drafts > leader->cache.config.draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "the pool's draft_tokens is %u, not %u",
                            leader->cache.config.draft_tokens, n_drafts);
    if (n_tokens != 1 || start + 1 < seq->info.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq,
                            "drafts follow its last token alone, not %u tokens from %u of %u",
                            n_tokens, start, seq->info.n_tokens);
    return KVSHM_OK;
}

static enum kvshm_status check_extension(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                         uint32_t start, uint32_t n_tokens, uint32_t n_drafts)
{
    const struct kvshm_seq_info *info = &seq->info;
    uint64_t end = (uint64_t)start + n_tokens;

    if (info->state != KVSHM_SEQ_RUNNING || seq->last_step > leader->published)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is %s",
                            info->state == KVSHM_SEQ_RUNNING ? "in the plan already"
                                                             : "not admitted");
    if (info->load == KVSHM_LOAD_OPEN) {
        kvs_set_error("where it goes on depends on its load");
        return kvs_plan_fail_wait(leader, seq, seq->last_step);
    }
    if (seq->info.n_drafts) {
        kvs_set_error("where it goes on depends on the drafts that it has in flight");
        return kvs_plan_fail_wait(leader, seq, seq->last_step);
    }
    if (end + n_drafts > seq->max_tokens)
        return fail_too_long(leader, seq, end + n_drafts);

    /* If all known tokens are planned, its newest step samples one more, unless that is over. */
    bool pending = start >= info->n_tokens && info->committed_tokens < info->n_tokens;
    if (end > (pending ? start + 1 : info->n_tokens))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it has %u tokens left to compute, not %u",
                            pending ? 1 : kvs_excess(info->n_tokens, start), n_tokens);
    if (n_tokens + n_drafts > step_room(leader))
        return fail_step_full(leader, seq, n_tokens + n_drafts);
    if (start > info->planned_tokens && leader->cache.config.has_state)
        return KVS_FAIL_SEQ(
            KVSHM_INVALID, seq,
            "its state is at %u tokens, and one at %u can be loaded only at admission",
            info->planned_tokens, start);
    return n_drafts ? check_drafts(leader, seq, start, n_tokens, n_drafts) : KVSHM_OK;
}

/* It may shorten the entry. */
static enum kvshm_status allocate_entry(struct kvshm_leader *leader, struct kvs_seq *seq,
                                        const struct kvshm_slot_opts *opts,
                                        struct kvshm_entry *entry)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(leader, seq);
    uint32_t start = entry->computed_tokens;

    if ((opts->flags & KVSHM_SLOT_ALIGN) && !entry->n_drafts)
        entry->n_tokens =
            kvs_cache_chunk_end(&leader->cache, &prefix, start, start + entry->n_tokens) - start;

    struct kvs_alloc_request request = {
        .prefix = &prefix,
        .reach = {.start_tokens = start, .end_tokens = start + entry->n_tokens},
        .local_tokens = seq->info.planned_tokens,
        .n_drafts = entry->n_drafts,
    };
    struct kvs_demand demand;
    enum kvshm_status status = allocate(leader, seq, opts, &request, &demand);
    if (!status)
        kvs_seq_lower_reservation(leader, seq,
                                  request.reach.end_tokens < seq->info.n_tokens ? demand.for_step
                                                                                : UINT64_MAX);
    return status;
}

/*
 * Most extensions are by one token that passes every check, into a slot that is there already.
 * Plans sequences until one is not such, and returns their count.
 */
__attribute__((noinline)) static uint32_t decode_in_place(struct kvshm_leader *leader,
                                                          const kvshm_seq *handles, uint32_t n_seqs)
{
    struct kvs_batch *plan = leader->plan;
    struct kvshm_entry *entries = plan->entries + plan->view.n_entries;
    kvshm_seq *planned = plan->seqs + plan->view.n_entries;
    struct kvs_seq *records = leader->seqs;
    const uint32_t n_records = leader->n_seqs;
    const uint64_t step = plan->view.step;
    uint32_t i = 0;

    for (n_seqs = kvs_min(n_seqs, step_room(leader));
         i < n_seqs && (uint32_t)handles[i] < n_records; i++) {
        struct kvs_seq *seq = &records[(uint32_t)handles[i]];
        uint32_t start = seq->info.planned_tokens;
        uint32_t known = seq->info.n_tokens;

        /* A freed sequence is never running. */
        if (seq->generation != handles[i] >> 32 || seq->info.state != KVSHM_SEQ_RUNNING ||
            start >= kvs_min(seq->row_state.room_tokens, seq->max_tokens) || start + 1 < known ||
            known >= seq->row_state.due_tokens || seq->info.committed_tokens >= known ||
            seq->info.n_drafts || seq->last_step == step)
            break;
        entries[i] = (struct kvshm_entry){
            seq->row_state.row, start, 1,
            KVSHM_ENTRY_SAMPLES | (start >= known ? KVSHM_ENTRY_PENDING : 0), 0};
        planned[i] = handles[i];
        seq->undo.allocated = false;
        seq->undo.planned_tokens = start;
        seq->undo.last_step = seq->last_step;
        seq->info.planned_tokens = start + 1;
        seq->last_step = step;
        __builtin_prefetch(&seq->tokens[known], 1); /* for the commit */
    }
    plan->view.n_entries += i;
    plan->view.n_tokens += i;
    plan->view.n_samples += i;
    return i;
}

static enum kvshm_status extend(struct kvshm_leader *leader, struct kvs_seq *seq, kvshm_seq handle,
                                uint32_t n_tokens, const struct kvshm_slot_opts *given)
{
    struct kvshm_slot_opts opts = {0};
    enum kvshm_status status = given ? read_slot_opts(&opts, given, seq) : KVSHM_OK;
    uint32_t start = kvs_max(seq->info.planned_tokens, opts.external_tokens);

    if (!status)
        status = check_extension(leader, seq, start, n_tokens, opts.draft_tokens);
    if (status)
        return status;
    if (!n_tokens && !opts.external_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "cannot extend it by %u tokens", n_tokens);

    struct kvshm_entry entry = {seq->row_state.row, start, n_tokens + opts.draft_tokens, 0,
                                (uint16_t)opts.draft_tokens};
    bool allocates = start + entry.n_tokens + opts.lookahead_tokens > seq->row_state.room_tokens ||
                     kvs_min(start + n_tokens, seq->info.n_tokens) >= seq->row_state.due_tokens;
    if (allocates)
        status = allocate_entry(leader, seq, &opts, &entry);
    if (!status)
        add_entry(leader, seq, handle, entry, allocates);
    return status;
}

enum kvshm_status kvshm_seq_extend(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens,
                                   const struct kvshm_slot_opts *opts)
{
    return kvshm_seq_extend_many(leader, &seq, &n_tokens, 1, opts, NULL);
}

enum kvshm_status kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                        const uint32_t *n_tokens, uint32_t n_seqs,
                                        const struct kvshm_slot_opts *opts, uint32_t *n_done)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);
    uint32_t ones_end = n_tokens ? 0 : n_seqs; /* from i up to here, each is by one token */
    uint32_t i = 0;

    if (!status && n_seqs && !seqs)
        status = KVS_FAIL_NULL("seqs");
    while (!status && i < n_seqs) {
        struct kvs_seq *seq;

        while (n_tokens && ones_end < n_seqs && (ones_end < i || n_tokens[ones_end] == 1))
            ones_end++;
        if (!opts && (i += decode_in_place(leader, seqs + i, ones_end - i)) == n_seqs)
            break;
        status = kvs_seq_find(leader, seqs[i], &seq);
        if (!status)
            status = extend(leader, seq, seqs[i], n_tokens ? n_tokens[i] : 1, opts);
        i += !status;
    }
    if (n_done)
        *n_done = i;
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
    for (uint32_t i = 0, n_entries = plan->n_entries; i < n_entries; i++) {
        const struct kvshm_entry *entry = &plan->entries[i];
        uint32_t n_known =
            entry->flags & KVSHM_ENTRY_PENDING ? 0 : entry->n_tokens - entry->n_drafts;
        const uint32_t *known =
            kvs_seq_record(leader, plan->seqs[i])->tokens + entry->computed_tokens;

        if (entry->n_tokens == 1) {
            *tokens++ = n_known ? *known : KVSHM_NO_TOKEN;
            continue;
        }
        memcpy(tokens, known, n_known * sizeof(*tokens));
        for (uint32_t at = n_known; at < entry->n_tokens; at++)
            tokens[at] = KVSHM_NO_TOKEN;
        tokens += entry->n_tokens;
    }
    return KVSHM_OK;
}

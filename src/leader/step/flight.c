/* SPDX-License-Identifier: Apache-2.0 */
/* Steps in flight: publishing, waiting, committing and discarding. */
#include "shm/erase.h"
#include "src/base/clock.h"
#include "src/leader/peers/ranks.h"

static struct kvs_batch *batch_of(struct kvshm_leader *leader, uint64_t step)
{
    return &leader->batches[kvs_leader_batch_index(leader, step)];
}

static enum kvshm_status check_in_flight(const struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status && leader->committed == leader->published)
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no step in flight",
                        leader->segment.name.text);
    return status;
}

/* The oldest step is in flight, and can still commit as far as the leader is concerned. */
static enum kvshm_status check_not_aborted(const struct kvshm_leader *leader)
{
    enum kvshm_status status = check_in_flight(leader);

    if (!status)
        status = kvs_recover_check(leader);
    if (!status && leader->aborted > leader->committed)
        return KVS_FAIL(KVSHM_STEP_FAILED,
                        "step %" PRIu64 " is being discarded: call kvshm_step_discard again",
                        leader->committed + 1);
    return status;
}

static struct kvs_goal all_done(const struct kvshm_leader *leader, uint64_t step)
{
    return (struct kvs_goal){KVS_GOAL_DONE, step, .end_rank = leader->segment.params.n_ranks};
}

static void set_committed(struct kvshm_leader *leader, uint64_t step)
{
    for (uint64_t over = leader->committed; leader->segment.params.n_ranks && over++ < step;)
        kvs_erase_payload(&leader->segment, over);
    kvs_mail_erase(leader);
    leader->committed = step;
    leader->saw_stall = false;
    leader->segment.header->trouble[0] = '\0';
    atomic_store_explicit(&leader->segment.header->committed, step, memory_order_release);
}

/* The engine may read a reply until the first publication after its step's commit. */
static void erase_replies(struct kvshm_leader *leader)
{
    const struct kvs_segment *segment = &leader->segment;

    while (leader->replies_erased < leader->committed) {
        uint32_t ring_entry = kvs_segment_ring_entry(segment, ++leader->replies_erased);

        for (uint32_t r = 0; r < segment->params.n_ranks; r++)
            kvs_erase_reply(segment, r, ring_entry);
    }
}

static void count_admissions(struct kvshm_leader *leader)
{
    struct kvs_totals *totals = &leader->segment.header->totals;
    const struct kvs_batch *plan = leader->plan;

    for (uint32_t i = plan->view.n_entries, n_left = plan->n_admitted; n_left;) {
        if (!(plan->entries[--i].flags & KVSHM_ENTRY_STARTS))
            continue;

        struct kvs_seq *seq = kvs_seq_record(leader, plan->seqs[i]);
        kvs_total_add(seq->was_counted ? &totals->readmissions : &totals->admissions, 1);
        if (!seq->was_counted && !(seq->flags & KVSHM_SEQ_NO_LOOKUP)) {
            /* What a load adds is counted once it has arrived. */
            kvs_total_add(&totals->prompt_tokens, seq->info.n_tokens);
            kvs_total_add(&totals->hit_tokens, seq->info.load == KVSHM_LOAD_OPEN
                                                   ? seq->load.local_tokens
                                                   : plan->entries[i].computed_tokens);
        }
        seq->was_counted = true;
        n_left--;
    }
}

enum kvshm_status kvshm_step_publish(struct kvshm_leader *leader, const void *payload,
                                     size_t payload_bytes)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_recover_check(leader);
    if (status)
        return status;

    const struct kvs_params *params = &leader->segment.params;
    uint64_t step = leader->published + 1;
    if (payload_bytes && !payload)
        return KVS_FAIL_NULL("payload");
    if (payload_bytes > params->payload_bytes)
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "cannot publish step %" PRIu64 ": its payload has %zu bytes and "
                        "payload_bytes is %u (raise it, or send a message)",
                        step, payload_bytes, params->payload_bytes);
    if (leader->mail.piece.offset)
        return KVS_FAIL(KVSHM_INVALID, "cannot publish step %" PRIu64 ": a message is half sent",
                        step);
    if (step - leader->committed > params->steps_in_flight) {
        leader->stats.wait_step = leader->committed + 1;
        return KVS_FAIL(KVSHM_WAIT, "cannot publish step %" PRIu64 " until %" PRIu64 " commits",
                        step, leader->committed + 1);
    }

    kvs_tickets_send(leader);
    if (params->n_ranks) {
        kvs_frame_write(leader, payload, (uint32_t)payload_bytes);
        erase_replies(leader); /* only now, for the payload may have been one of them */
        atomic_store_explicit(
            &leader->segment.header->published_ns[kvs_segment_ring_entry(&leader->segment, step)],
            kvs_now_ns(), memory_order_relaxed);
    }
    /* A rank that sees the number must see the frame and the tables. */
    atomic_store_explicit(&leader->segment.header->published, step, memory_order_release);
    kvs_ranks_wake(leader);

    count_admissions(leader);
    leader->published = step;
    leader->n_released = 0;
    kvs_plan_open(leader);
    return KVSHM_OK;
}

enum kvshm_status kvshm_step_wait(struct kvshm_leader *leader, uint32_t timeout_ms,
                                  const struct kvshm_batch **batch)
{
    enum kvshm_status status = check_not_aborted(leader);

    if (status)
        return status;

    struct kvs_goal goal = all_done(leader, leader->committed + 1);
    goal.heed_failure = true;
    if (batch)
        *batch = &batch_of(leader, goal.value)->view;
    return kvs_ranks_wait(leader, &goal, kvs_deadline_ns(timeout_ms));
}

enum kvshm_status kvshm_step_reply(struct kvshm_leader *leader, uint32_t rank, const void **data,
                                   size_t *bytes)
{
    enum kvshm_status status = check_not_aborted(leader);

    if (!status && (!data || !bytes))
        status = KVS_FAIL_NULL("data or bytes");
    if (!status)
        status = kvs_ranks_check_index(leader, rank);
    if (!status)
        status = kvs_ranks_poll_step(leader, leader->committed + 1);
    if (status)
        return status;
    return kvs_ranks_reply(
        leader, rank, kvs_segment_ring_entry(&leader->segment, leader->committed + 1), data, bytes);
}

static inline void append_output(struct kvshm_leader *leader, struct kvs_seq *seq,
                                 const uint32_t *tokens, uint32_t n_tokens)
{
    const struct kvs_config *config = &leader->cache.config;
    struct kvshm_seq_info *info = &seq->info;

    for (uint32_t i = 0; i < n_tokens; i++)
        seq->tokens[info->n_tokens++] = tokens[i];
    if (seq->flags & KVSHM_SEQ_OWN_KEYS) {
        kvs_seq_update_keys(leader, seq);
    } else if (config->caching && info->n_tokens >= (info->n_keys + 1) * config->hash_tokens +
                                                        kvs_config_hashed_peek(config)) {
        kvs_seq_update_keys(leader, seq);
        /* The next plan gives this key, and the index is too large for the CPU's caches. */
        kvs_index_prefetch(&leader->cache.pool.index, &seq->keys[info->n_keys - 1], 0);
    }
}

/*
 * Most entries only append one token, which completes no key. That is all there is to do unless the
 * pool trims or has a connector. Commits entries from i on until one is not such, and returns its
 * index. `tokens` starts with entry i's.
 */
__attribute__((noinline)) static uint32_t commit_in_place(struct kvshm_leader *leader,
                                                          const struct kvshm_batch *batch,
                                                          uint32_t i, const uint32_t *tokens)
{
    const struct kvshm_entry *entries = batch->entries;
    const kvshm_seq *handles = batch->seqs;
    const uint32_t n_entries = batch->n_entries;
    const uint32_t hash_tokens =
        leader->cache.config.caching ? leader->cache.config.hash_tokens : UINT32_MAX;
    struct kvs_seq *records = leader->seqs;

    for (; i < n_entries; i++, tokens++) {
        struct kvs_seq *seq = &records[(uint32_t)handles[i]];
        struct kvshm_seq_info *info = &seq->info;
        uint32_t end = entries[i].computed_tokens + 1;

        if (entries[i].n_tokens != 1 || end != info->n_tokens || *tokens == KVSHM_NO_TOKEN ||
            end + 1 >= (info->n_keys + 1) * hash_tokens || end >= seq->row_state.due_tokens ||
            info->state != KVSHM_SEQ_RUNNING || (seq->flags & KVSHM_SEQ_OWN_KEYS) || seq->drafted)
            break;
        info->committed_tokens = end;
        info->n_tokens = end + 1;
        seq->tokens[end] = *tokens;
    }
    return i;
}

/* tokens may be NULL. */
static inline void commit_entry(struct kvshm_leader *leader, kvshm_seq handle,
                                const struct kvshm_entry *entry, const uint32_t *tokens)
{
    struct kvs_seq *seq = kvs_seq_record(leader, handle);
    struct kvshm_seq_info *info = &seq->info;
    uint32_t end = entry->computed_tokens + entry->n_tokens - entry->n_drafts;
    uint32_t n_sampled = tokens && *tokens != KVSHM_NO_TOKEN;

    info->committed_tokens = end;
    if (entry->n_drafts) {
        while (n_sampled && n_sampled <= entry->n_drafts && tokens[n_sampled] != KVSHM_NO_TOKEN)
            n_sampled++;
        info->planned_tokens = info->committed_tokens += kvs_excess(n_sampled, 1);
        info->n_drafts = 0;
    }
    if (entry->n_tokens)
        seq->drafted = entry->n_drafts;
    if (info->load == KVSHM_LOAD_OPEN &&
        (!kvs_seq_settle_load(leader, seq) || info->load == KVSHM_LOAD_OPEN)) {
        if (info->state == KVSHM_SEQ_DRAINING)
            kvs_seq_drained(leader, seq);
        return;
    }

    /* Once a token was left out, the later ones follow a gap and `end` is past the known ones. */
    if (end == info->n_tokens && (entry->flags & KVSHM_ENTRY_SAMPLES) && !seq->freed)
        append_output(leader, seq, tokens, n_sampled);

    /*
     * A block that was planned with a pending token has no key yet. While the sequence is in the
     * open plan it stays so, for a withdrawal takes back every key given since, and then catches
     * up.
     */
    if (info->committed_tokens >= seq->row_state.due_tokens && seq->last_step <= leader->published)
        kvs_seq_key_committed(leader, seq);

    if (leader->cache.config.has_connector)
        kvs_seq_offer_saves(leader, handle);
    if (info->state == KVSHM_SEQ_RUNNING && leader->cache.config.trims)
        kvs_cache_trim(&leader->cache, seq->row_state.row, info->committed_tokens,
                       leader->committed);
    else if (info->state == KVSHM_SEQ_DRAINING && seq->last_step == leader->committed)
        kvs_seq_drained(leader, seq);
}

static void commit_entries(struct kvshm_leader *leader, struct kvshm_batch batch,
                           const uint32_t *tokens)
{
    const struct kvs_config *config = &leader->cache.config;
    bool is_plain = tokens && !config->trims && !config->has_connector;

    for (uint32_t i = 0; i < batch.n_entries; i++) {
        if (is_plain) {
            uint32_t first = i;

            if ((i = commit_in_place(leader, &batch, i, tokens)) == batch.n_entries)
                break;
            tokens += i - first;
        }
        commit_entry(leader, batch.seqs[i], &batch.entries[i], tokens);
        if (tokens)
            tokens += 1 + batch.entries[i].n_drafts;
    }
}

enum kvshm_status kvshm_step_commit(struct kvshm_leader *leader, const uint32_t *tokens,
                                    uint32_t n_tokens)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = check_not_aborted(leader);

    if (status)
        return status;

    const struct kvshm_batch *batch = &batch_of(leader, leader->committed + 1)->view;
    if (n_tokens != (tokens ? batch->n_samples : 0))
        return KVS_FAIL(KVSHM_INVALID,
                        "step %" PRIu64 " has %u entries and %u drafts, but got %u tokens%s",
                        batch->step, batch->n_entries, batch->n_samples - batch->n_entries,
                        n_tokens, tokens ? "" : " at NULL");
    status = kvs_ranks_poll_step(leader, batch->step);
    if (!status)
        status = kvs_tickets_collect(leader);
    if (status)
        return status;

    set_committed(leader, batch->step);
    kvs_cache_end_copies(&leader->cache, &batch_of(leader, batch->step)->ops);
    commit_entries(leader, *batch, tokens);
    return KVSHM_OK;
}

/*
 * Whoever gave or hit a key of these steps is named by one of them, so their rows and copies hold
 * every such key. Those are gone before `committed` moves and would vouch for them.
 */
void kvs_steps_drop(struct kvshm_leader *leader)
{
    KVS_CHANGING(leader);

    kvshm_plan_cancel(leader);
    for (uint64_t step = leader->committed + 1; step <= leader->published; step++) {
        const struct kvshm_batch *batch = &batch_of(leader, step)->view;
        const struct kvs_block_ops *ops = &batch_of(leader, step)->ops;

        kvs_cache_drop_uncopied(&leader->cache, ops, leader->committed + 1);
        kvs_cache_end_copies(&leader->cache, ops);
        for (uint32_t i = 0; i < batch->n_entries; i++) {
            struct kvs_seq *seq = kvs_seq_record(leader, batch->seqs[i]);

            if (seq->last_step != step)
                continue;
            kvs_cache_drop_unwritten(&leader->cache, seq->row_state.row, leader->committed + 1);
            if (seq->info.state == KVSHM_SEQ_RUNNING)
                kvs_seq_stop(leader, seq);
            kvs_seq_drained(leader, seq);
        }
    }
    set_committed(leader, leader->published);
}

/* A rank may be waiting in one of these steps for a message that will now never come. */
void kvs_steps_abort(struct kvshm_leader *leader)
{
    leader->aborted = leader->published;
    atomic_store_explicit(&leader->segment.header->aborted, leader->aborted, memory_order_release);
    kvs_ranks_wake(leader);
}

enum kvshm_status kvshm_step_discard(struct kvshm_leader *leader, uint32_t timeout_ms)
{
    enum kvshm_status status = check_in_flight(leader);

    if (status)
        return status;

    kvs_steps_abort(leader);

    const struct kvs_goal goal = all_done(leader, leader->published);
    status = kvs_ranks_wait(leader, &goal, kvs_deadline_ns(timeout_ms));
    if (!status)
        kvs_steps_drop(leader);
    return status;
}

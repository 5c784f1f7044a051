/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/admit.h"

#include "src/leader/seq/hit.h"
#include "src/leader/seq/memory.h"
#include "src/leader/step/slots.h"
#include "src/leader/store/loads.h"
#include "src/leader/store/progress.h"
#include "src/leader/transfer/connector.h"

static enum kvshm_status check_admissible(struct kvs_steps *steps, const struct kvs_seq *seq,
                                          uint32_t max_tokens)
{
    if (seq->is_finished)
        return KVS_FAIL_SEQ(KVSHM_STALE, seq, "%s", "it has finished");
    if (seq->info.state == KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is admitted already, in row %u",
                            seq->row_state.row);
    if (seq->info.state == KVSHM_SEQ_DRAINING) {
        kvs_set_error("it was preempted, and its old blocks are still in use");
        return kvs_plan_fail_wait(steps, seq, seq->last_step);
    }
    if (seq->info.n_tokens > seq->max_tokens)
        return kvs_plan_fail_too_long(steps, seq, seq->info.n_tokens);
    if (max_tokens && !kvs_plan_room(steps))
        return kvs_plan_fail_full(steps, seq, 1);
    if (seq->data_bytes > kvs_layout_data_room(&steps->segment->params) - steps->plan->data_bytes)
        return KVS_FAIL_SEQ(
            KVSHM_TOO_LARGE, seq,
            "the step has %u bytes of other sequences' data, and no room for %u more",
            steps->plan->data_bytes, seq->data_bytes);
    return KVSHM_OK;
}

static enum kvshm_status check_row(struct kvs_steps *steps, const struct kvs_seq *seq)
{
    if (steps->seqs->rows.n_free)
        return KVSHM_OK;

    kvs_set_error("all %u rows are in use", steps->cache->config.n_rows);
    if (steps->seqs->rows.n_draining)
        return kvs_plan_fail_wait(steps, seq, steps->seqs->rows.drain_step);
    return KVS_BLAME_SEQ(KVSHM_NO_ROOM, seq);
}

/* The length that must fit for a sequence to be admitted; or zero if its first chunk is enough. */
static uint32_t whole_tokens(const struct kvs_config *config, const struct kvs_seq *seq,
                             const struct kvshm_slot_opts *opts, struct kvs_load load)
{
    /* It holds blocks long before it runs, so it must be sure to reach its first decode step. */
    if (load.is_async)
        return kvs_min(seq->info.n_tokens + 1 + config->draft_tokens + opts->lookahead_tokens,
                       seq->max_tokens);
    return config->overcommit ? 0 : seq->info.n_tokens;
}

/* The free blocks that an admission must leave. The watermark protects only running sequences. */
static uint64_t kept_blocks(const struct kvs_seqs *seqs)
{
    bool others_run = kvs_seqs_used_rows(seqs) > seqs->rows.n_draining;

    return (others_run ? seqs->cache->config.watermark_blocks : 0) + seqs->rows.reserved_blocks;
}

/* What admitting a sequence now would take. */
struct admission {
    struct kvs_prefix prefix;
    struct kvs_load load;
    struct kvs_alloc_request request;
};

/*
 * Take the longer of what the store and the connector have beyond *hit. If there is any, *hit is
 * cut back to whole blocks, since a copy of part of a block would race with the load of all of it.
 */
static enum kvshm_status match(struct kvs_steps *steps, struct kvs_seq *seq, struct kvs_hit *hit,
                               struct kvs_load *load)
{
    uint32_t local = kvs_round_down(hit->n_tokens, steps->cache->config.common_tokens);

    /* After a short load it computes its tokens, or a source that keeps failing would starve it. */
    if (!steps->cache->config.has_transfers || hit->forked || seq->info.load == KVSHM_LOAD_SHORT ||
        (seq->flags & KVSHM_SEQ_NO_LOOKUP))
        return KVSHM_OK;

    struct kvs_load found = {local, hit->n_tokens, .is_async = true, .is_from_store = true};
    if (kvs_store_match(steps->store, seq, &found.n_tokens)) {
        kvs_store_flush(steps->store);
        return KVSHM_WAIT;
    }
    if (kvs_connector_match(steps->tickets, seq, &found))
        return KVSHM_WAIT;
    if (found.n_tokens == hit->n_tokens)
        return KVSHM_OK;
    if (steps->tickets->n_open == KVSHM_MAX_TRANSFERS)
        return KVS_FAIL(KVSHM_WAIT, "all %u transfers are open", KVSHM_MAX_TRANSFERS);
    hit->n_tokens = local;
    *load = found;
    return KVSHM_OK;
}

/* The load of KVSHM_SLOT_OWN_LOAD. As in match(), *hit is cut back to whole blocks. */
static struct kvs_load own_load(const struct kvs_config *config, const struct kvs_seq *seq,
                                uint32_t max_tokens, const struct kvshm_slot_opts *opts,
                                struct kvs_hit *hit)
{
    uint32_t n_tokens = kvs_slots_external_tokens(opts, seq);

    if (opts->external_tokens > hit->n_tokens)
        hit->n_tokens = kvs_round_down(hit->n_tokens, config->common_tokens);
    return (struct kvs_load){hit->n_tokens, kvs_max(n_tokens, hit->n_tokens),
                             .is_async = !max_tokens, .is_own = true};
}

static enum kvshm_status prepare(struct kvs_steps *steps, struct kvs_seq *seq, uint32_t max_tokens,
                                 const struct kvshm_slot_opts *opts, struct admission *admission)
{
    struct kvs_seqs *seqs = steps->seqs;
    bool loads_state = opts->flags & KVSHM_SLOT_LOADS_STATE;
    struct kvs_hit hit = (loads_state ? kvs_seq_lookup_attention : kvs_seq_lookup)(seqs, seq);
    struct kvs_prefix *prefix = &admission->prefix;
    struct kvs_load load = {0};

    *prefix = kvs_seq_prefix(seqs, seq);
    if (opts->draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "only an extension can have drafts");
    if (loads_state && kvs_slots_external_tokens(opts, seq) <= hit.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "a load of its state must end after its hit of %u",
                            hit.n_tokens);
    if (opts->flags & KVSHM_SLOT_OWN_LOAD)
        load = own_load(&steps->cache->config, seq, max_tokens, opts, &hit);
    else if (!opts->external_tokens && match(steps, seq, &hit, &load))
        return kvs_plan_fail_wait(steps, seq, 0);

    bool transfers = load.n_tokens && !load.is_own;
    uint32_t start =
        kvs_max(hit.n_tokens, kvs_max(kvs_slots_external_tokens(opts, seq), load.n_tokens));
    uint32_t end = start;
    /* A drafter computes the block after its hit again, and it must not be spare from now on. */
    if (steps->cache->config.drops && steps->cache->config.eviction->keeps_more &&
        !hit.junction_tokens)
        hit.junction_tokens = hit.n_tokens;
    prefix->junction_tokens = hit.junction_tokens;
    prefix->is_loading = transfers;
    prefix->gets_no_keys |= load.is_own;
    if (!load.is_async)
        end += kvs_min(kvs_min(max_tokens, kvs_plan_room(steps)), prefix->n_tokens - start);
    if (opts->flags & KVSHM_SLOT_ALIGN)
        end = kvs_cache_chunk_end(steps->cache, prefix, start, end);
    if (!end && !load.is_own)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "it has no hit, and no token to compute");

    admission->load = load;
    admission->request = (struct kvs_alloc_request){
        .prefix = prefix,
        .reach = {.start_tokens = start, .end_tokens = end},
        .local_tokens = hit.n_tokens,
        .hit = hit,
        .whole_tokens = whole_tokens(&steps->cache->config, seq, opts, load),
        .kept_blocks = kept_blocks(seqs),
        .transfers = transfers,
        .loads_all = load.is_own && opts->external_tokens == seq->info.n_tokens,
    };
    return KVSHM_OK;
}

static enum kvshm_status admit(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle,
                               uint32_t max_tokens, const struct kvshm_slot_opts *opts)
{
    struct kvs_seqs *seqs = steps->seqs;
    struct admission admission;
    struct kvs_demand demand;
    enum kvshm_status status = prepare(steps, seq, max_tokens, opts, &admission);

    if (status)
        return status;

    bool must_grow = kvs_seq_memory_is_short(seq);
    if (must_grow && kvs_seq_memory_reserve(seqs))
        return KVS_BLAME_SEQ(KVSHM_NO_MEMORY, seq);
    kvs_seq_pick_row(seqs, seq);
    if ((status = kvs_slots_allocate(steps, seq, opts, &admission.request, &demand)))
        return status;

    const struct kvs_hit hit = admission.request.hit;
    const struct kvs_load load = admission.load;
    const uint32_t start = admission.request.reach.start_tokens;
    const uint32_t end = admission.request.reach.end_tokens - admission.request.n_drafts;

    /* Nothing fails from here on. */
    if (must_grow)
        kvs_seq_memory_grow(seqs, seq);
    kvs_seq_take_row(seqs, seq, hit, start);
    steps->plan->n_admitted++;
    steps->plan->data_bytes += (uint32_t)kvs_data_span(seq->data_bytes);
    kvs_plan_add(steps->plan, seq, handle,
                 (struct kvshm_entry){seq->row_state.row, start, end - start,
                                      KVSHM_ENTRY_STARTS | kvs_slots_flags(&admission.request), 0},
                 true);
    kvs_store_note_admission(steps->store, seq);
    seq->has_reached = admission.request.n_drafts;
    if (load.is_own)
        kvs_seq_open_load(seq, load);
    else if (load.is_from_store)
        kvs_store_load(steps->store, handle, load);
    else if (load.n_tokens)
        kvs_connector_load(steps->tickets, handle, load);
    if ((load.is_async || (opts->flags & KVSHM_SLOT_RESERVE)) && demand.for_whole > demand.for_step)
        kvs_seq_reserve_blocks(seqs, seq, demand.for_whole - demand.for_step);
    return KVSHM_OK;
}

enum kvshm_status kvs_plan_admit(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle,
                                 uint32_t max_tokens, const struct kvshm_slot_opts *given)
{
    struct kvshm_slot_opts opts;
    enum kvshm_status status = kvs_slots_read_opts(steps, &opts, given, seq);

    steps->missing_blocks = 0;
    kvs_store_begin_admission(steps->store);
    if (!status)
        status = check_admissible(steps, seq, max_tokens);
    if (!status)
        status = check_row(steps, seq);
    return status ? status : admit(steps, seq, handle, max_tokens, &opts);
}

enum kvshm_status kvs_plan_count_victims(struct kvs_steps *steps, struct kvs_seq *seq,
                                         uint32_t max_tokens, const struct kvshm_slot_opts *given,
                                         struct kvs_candidates candidates, uint32_t *n_victims)
{
    struct kvshm_slot_opts opts;
    struct admission admission;
    enum kvshm_status status = kvs_slots_read_opts(steps, &opts, given, seq);

    if (!status)
        status = check_admissible(steps, seq, max_tokens);
    if (status || (status = prepare(steps, seq, max_tokens, &opts, &admission)))
        return status;
    kvs_slots_complete(steps, seq, &opts, &admission.request);
    status = kvs_seqs_count_victims(steps->seqs, &admission.request, candidates, n_victims);
    return status ? KVS_BLAME_SEQ(status, seq) : KVSHM_OK;
}

/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/extend.h"

#include "src/leader/step/decode.h"
#include "src/leader/step/slots.h"

static enum kvshm_status check_drafts(const struct kvs_steps *steps, const struct kvs_seq *seq,
                                      uint32_t start, uint32_t n_tokens, uint32_t n_drafts)
{
    if (n_drafts > steps->cache->config.draft_tokens)
        return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "the pool's draft_tokens is %u, not %u",
                            steps->cache->config.draft_tokens, n_drafts);
    if (n_tokens != 1 || start + 1 < seq->info.n_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq,
                            "drafts follow its last token alone, not %u tokens from %u of %u",
                            n_tokens, start, seq->info.n_tokens);
    return KVSHM_OK;
}

static enum kvshm_status check_extension(struct kvs_steps *steps, const struct kvs_seq *seq,
                                         uint32_t start, uint32_t n_tokens, uint32_t n_drafts)
{
    const struct kvshm_seq_info *info = &seq->info;
    uint64_t end = (uint64_t)start + n_tokens;

    if (info->state != KVSHM_SEQ_RUNNING || kvs_seq_is_in_plan(steps->seqs, seq))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is %s",
                            info->state == KVSHM_SEQ_RUNNING ? "in the plan already"
                                                             : "not admitted");
    if (info->load == KVSHM_LOAD_OPEN) {
        kvs_set_error("where it goes on depends on its load");
        return kvs_plan_fail_wait(steps, seq, seq->last_step);
    }
    if (seq->info.n_drafts) {
        kvs_set_error("where it goes on depends on the drafts that it has in flight");
        return kvs_plan_fail_wait(steps, seq, seq->last_step);
    }
    if (end + n_drafts > seq->max_tokens)
        return kvs_plan_fail_too_long(steps, seq, end + n_drafts);

    /* If all its known tokens are in flight, it can plan one more: the token that they sample. */
    bool pending = start >= info->n_tokens && info->committed_tokens < info->n_tokens;
    if (end > (pending ? start + 1 : info->n_tokens))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it has %u tokens left to compute, not %u",
                            pending ? 1 : kvs_excess(info->n_tokens, start), n_tokens);
    if (n_tokens + n_drafts > kvs_plan_room(steps))
        return kvs_plan_fail_full(steps, seq, n_tokens + n_drafts);
    if (start > info->planned_tokens && steps->cache->config.has_state)
        return KVS_FAIL_SEQ(
            KVSHM_INVALID, seq,
            "its state is at %u tokens, and one at %u can be loaded only at admission",
            info->planned_tokens, start);
    return n_drafts ? check_drafts(steps, seq, start, n_tokens, n_drafts) : KVSHM_OK;
}

/* With KVSHM_SLOT_ALIGN, this may shorten the entry. */
static enum kvshm_status allocate_entry(struct kvs_steps *steps, struct kvs_seq *seq,
                                        const struct kvshm_slot_opts *opts,
                                        struct kvshm_entry *entry)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(steps->seqs, seq);
    uint32_t start = entry->computed_tokens;

    if ((opts->flags & KVSHM_SLOT_ALIGN) && !entry->n_drafts)
        entry->n_tokens =
            kvs_cache_chunk_end(steps->cache, &prefix, start, start + entry->n_tokens) - start;

    struct kvs_alloc_request request = {
        .prefix = &prefix,
        .reach = {.start_tokens = start, .end_tokens = start + entry->n_tokens},
        .local_tokens = seq->info.planned_tokens,
        .n_drafts = entry->n_drafts,
    };
    struct kvs_demand demand;
    enum kvshm_status status = kvs_slots_allocate(steps, seq, opts, &request, &demand);
    entry->flags = kvs_slots_flags(&request);
    if (!status)
        kvs_seq_lower_reservation(steps->seqs, seq,
                                  request.reach.end_tokens < seq->info.n_tokens ? demand.for_step
                                                                                : UINT64_MAX);
    return status;
}

static enum kvshm_status extend(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle,
                                uint32_t n_tokens, const struct kvshm_slot_opts *given)
{
    struct kvshm_slot_opts opts = {0};
    enum kvshm_status status = given ? kvs_slots_read_opts(steps, &opts, given, seq) : KVSHM_OK;
    uint32_t start = kvs_max(seq->info.planned_tokens, kvs_slots_external_tokens(&opts, seq));

    if (!status && (opts.flags & KVSHM_SLOT_OWN_LOAD))
        status = KVS_FAIL_SEQ(KVSHM_INVALID, seq, "%s", "KVSHM_SLOT_OWN_LOAD is for an admission");
    if (!status)
        status = check_extension(steps, seq, start, n_tokens, opts.draft_tokens);
    if (status)
        return status;
    if (!n_tokens && !opts.external_tokens)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "cannot extend it by %u tokens", n_tokens);

    struct kvshm_entry entry = {seq->row_state.row, start, n_tokens + opts.draft_tokens, 0,
                                (uint16_t)opts.draft_tokens};
    uint32_t end = kvs_max(start + entry.n_tokens, opts.reach_tokens);
    bool allocates = kvs_seq_needs_allocation(seq, end + opts.lookahead_tokens,
                                              kvs_min(start + n_tokens, seq->info.n_tokens));
    if (allocates)
        status = allocate_entry(steps, seq, &opts, &entry);
    if (status)
        return status;
    seq->has_reached |= opts.reach_tokens > start + entry.n_tokens;
    kvs_plan_add(steps->plan, seq, handle, entry, allocates);
    return KVSHM_OK;
}

/* Whether the options are good for any sequence that decodes. If not, extend() says why. */
static bool read_decode_opts(const struct kvs_steps *steps, const struct kvshm_slot_opts *given,
                             struct kvshm_slot_opts *opts)
{
    return !kvs_slots_check_opts(&steps->cache->config, opts, given) && !opts->external_tokens &&
           !opts->reach_tokens && opts->draft_tokens <= steps->cache->config.draft_tokens;
}

enum kvshm_status kvs_plan_extend(struct kvs_steps *steps, const kvshm_seq *handles,
                                  const uint32_t *n_tokens, uint32_t n_seqs,
                                  const struct kvshm_slot_opts *opts, uint32_t *n_done)
{
    enum kvshm_status status = KVSHM_OK;
    struct kvshm_slot_opts decode_opts;
    bool may_decode = read_decode_opts(steps, opts, &decode_opts);
    uint32_t ones_end =
        n_tokens ? 0 : n_seqs; /* the extensions from i up to here are by one token */
    uint32_t i = 0;

    while (!status && i < n_seqs) {
        struct kvs_seq *seq;

        while (n_tokens && ones_end < n_seqs && (ones_end < i || n_tokens[ones_end] == 1))
            ones_end++;
        if (may_decode &&
            (i += kvs_decode_plan(steps, handles + i, ones_end - i, &decode_opts)) == n_seqs)
            break;
        status = kvs_seq_find(steps->seqs, handles[i], &seq);
        if (!status)
            status = extend(steps, seq, handles[i], n_tokens ? n_tokens[i] : 1, opts);
        i += !status;
    }
    *n_done = i;
    return status;
}

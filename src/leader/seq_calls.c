/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that make, read, change and end a sequence. */
#include "src/base/opts.h"
#include "src/leader/leader.h"
#include "src/leader/seq/hit.h"
#include "src/leader/seq/prompt.h"
#include "src/leader/seq/truncate.h"
#include "src/leader/step/offers.h"
#include "src/leader/step/plan.h"
#include "src/leader/step/withdraw.h"
#include "src/leader/store/fetch.h"
#include "src/leader/store/hits.h"
#include "src/leader/store/progress.h"
#include "src/leader/store/saves.h"

enum kvshm_status kvshm_seq_create(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                   kvshm_seq *seq)
{
    struct kvshm_seq_opts own;
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_seq_opts");
    if (status)
        return status;
    if (!seq)
        return KVS_FAIL_NULL("seq");
    *seq = 0;
    status = kvs_seq_create(&leader->seqs, &own, seq);
    if (!status && kvs_store_fetch_ahead(&leader->store, *seq))
        kvs_store_send(&leader->store);
    return status;
}

enum kvshm_status kvshm_seq_get(const struct kvshm_leader *leader, kvshm_seq seq,
                                const struct kvshm_seq_info **info)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!info)
        return KVS_FAIL_NULL("info");
    *info = &record->info;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_blocks(const struct kvshm_leader *leader, kvshm_seq seq, uint32_t group,
                                   const int32_t **blocks, uint32_t *n_blocks)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!blocks || !n_blocks)
        return KVS_FAIL_NULL("blocks or n_blocks");
    if (group >= leader->cache.config.n_groups)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "there is no cache group %u", group);

    const struct kvs_row_view row =
        kvs_cache_row_view(&leader->cache, group, record->row_state.row);
    *blocks = row.ids;
    *n_blocks = record->info.state == KVSHM_SEQ_WAITING ? 0 : row.length;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_lookup(struct kvshm_leader *leader, kvshm_seq seq, uint32_t *hit_tokens,
                                   uint32_t *junction_tokens)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!hit_tokens)
        return KVS_FAIL_NULL("hit_tokens");

    const struct kvs_hit hit = kvs_seq_lookup(&leader->seqs, record);
    *hit_tokens = hit.n_tokens;
    if (junction_tokens)
        *junction_tokens = hit.junction_tokens;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_lookup_tier(struct kvshm_leader *leader, kvshm_seq seq,
                                        enum kvshm_tier tier, uint32_t *hit_tokens)
{
    if (tier < KVSHM_TIER_POOL || tier > KVSHM_TIER_DISK)
        return KVS_FAIL(KVSHM_INVALID, "a lookup can go down to tier %u, the disk, not to %u",
                        KVSHM_TIER_DISK, tier);

    enum kvshm_status status = kvshm_seq_lookup(leader, seq, hit_tokens, NULL);
    if (status || tier == KVSHM_TIER_POOL)
        return status;

    const struct kvs_seq *record = kvs_seq_record(&leader->seqs, seq);
    kvs_store_link_refresh(&leader->store);
    if (kvs_store_may_serve(&leader->store, record))
        *hit_tokens = kvs_store_lookup(&leader->store, record, *hit_tokens, tier);
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_find_longest_hit(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                             uint32_t n_seqs, uint32_t *index)
{
    enum kvshm_status status = kvs_leader_check(leader);
    struct kvs_hit_contest contest = {0};

    if (status)
        return status;
    if (!seqs || !index)
        return KVS_FAIL_NULL("seqs or index");
    if (!n_seqs)
        return KVS_FAIL(KVSHM_INVALID, "there is no sequence to choose from");
    *index = 0;
    for (uint32_t i = 0; i < n_seqs; i++) {
        struct kvs_seq *seq;

        if (!kvs_leader_find(leader, seqs[i], &seq) &&
            kvs_hit_contest_enter(&contest, &leader->seqs, seq))
            *index = i;
    }
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_add_keys(struct kvshm_leader *leader, kvshm_seq seq,
                                     const uint8_t *digests, uint32_t n_keys)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!(record->flags & KVSHM_SEQ_OWN_KEYS))
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "%s", "it was made without KVSHM_SEQ_OWN_KEYS");
    if (!n_keys || !leader->cache.config.caching)
        return KVSHM_OK;
    if (!digests)
        return KVS_FAIL_NULL("digests");
    status = kvs_seq_add_keys(&leader->seqs, record, digests, n_keys);
    if (status)
        return status;

    /* Blocks that are already committed may have lacked only these keys. */
    if (record->info.state != KVSHM_SEQ_WAITING && record->info.load != KVSHM_LOAD_OPEN &&
        !kvs_seq_is_in_plan(&leader->seqs, record)) {
        kvs_seq_key_committed(&leader->seqs, record);
        if (leader->cache.config.has_transfers)
            kvs_offer_saves(&leader->steps, seq);
        kvs_store_send(&leader->store);
    }
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_truncate(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_kept,
                                     const uint32_t *tokens, uint32_t n_tokens)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_truncation truncation = {.n_kept = n_kept, .tokens = tokens, .n_tokens = n_tokens};
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (!status)
        status = kvs_seq_check_truncation(record, &truncation);
    if (status)
        return status;
    if (record->info.load == KVSHM_LOAD_OPEN || kvs_seq_is_busy(&leader->seqs, record)) {
        kvs_set_error("it cannot change while it is being loaded or computed");
        return kvs_plan_fail_wait(&leader->steps, record, record->last_step);
    }
    return kvs_seq_truncate(&leader->seqs, record, &truncation);
}

/* Take a sequence out of the open plan, and then call one of the three ways to stop it. */
static enum kvshm_status stop(struct kvshm_leader *leader, kvshm_seq handle,
                              void (*how)(struct kvs_seqs *, struct kvs_seq *))
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *seq;
    enum kvshm_status status = kvs_leader_find(leader, handle, &seq);

    if (!status && kvs_seq_is_in_plan(&leader->seqs, seq))
        status = kvs_plan_withdraw(&leader->steps, seq, handle);
    if (status)
        return status;
    /* One that is busy leaves its row at a commit, which does this. */
    if (seq->info.state == KVSHM_SEQ_RUNNING && !kvs_seq_is_busy(&leader->seqs, seq))
        kvs_store_note_leaving(&leader->store, handle, how != kvs_seq_preempt);
    kvs_store_end_fetch_ahead(&leader->store, seq);
    if (how != kvs_seq_preempt && !seq->is_finished && seq->was_counted &&
        kvs_tape_writer_is_on(&leader->tape_writer))
        kvs_tape_writer_add_request(&leader->tape_writer, seq);
    how(&leader->seqs, seq);
    kvs_store_send(&leader->store);
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_preempt(struct kvshm_leader *leader, kvshm_seq seq)
{
    return stop(leader, seq, kvs_seq_preempt);
}

enum kvshm_status kvshm_seq_finish(struct kvshm_leader *leader, kvshm_seq seq)
{
    return stop(leader, seq, kvs_seq_finish);
}

enum kvshm_status kvshm_seq_free(struct kvshm_leader *leader, kvshm_seq seq)
{
    return stop(leader, seq, kvs_seq_free);
}

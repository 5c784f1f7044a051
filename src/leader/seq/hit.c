/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/hit.h"

#include "src/leader/seq/keys.h"

#define MAX_LOOKUPS_IN_VAIN 32U /* in one contest */

/*
 * A step in flight overwrites the state. An entry in the open plan does no harm, since the ranks
 * copy a fork's state before that step runs.
 */
bool kvs_seq_has_state_at(const struct kvs_seqs *seqs, const struct kvs_seq *seq, uint32_t n_tokens)
{
    uint64_t last_published = kvs_seq_is_in_plan(seqs, seq) ? seq->undo.last_step : seq->last_step;

    return n_tokens == seq->info.committed_tokens && !seq->drafted && !seq->has_reached &&
           last_published <= seqs->timeline->committed;
}

/*
 * How many tokens a fork can take from its parent's row. The parent may have been preempted,
 * truncated or freed since the fork. Only its last truncation is recorded, so after two of them
 * nothing is known to be in common.
 */
static uint32_t tokens_in_parent(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    const struct kvs_config *config = &seqs->cache->config;
    const struct kvs_seq *parent = kvs_seq_record(seqs, seq->parent);
    uint32_t n_cuts = parent->n_cuts - seq->parent_cuts;

    if (parent->freed || parent->generation != seq->parent >> 32 ||
        parent->info.state != KVSHM_SEQ_RUNNING || parent->info.load == KVSHM_LOAD_OPEN ||
        parent->has_own_load || parent->model_generation != seq->model_generation || n_cuts > 1)
        return 0;

    uint32_t n_common =
        n_cuts ? kvs_min(seq->parent_tokens, parent->last_cut_tokens) : seq->parent_tokens;
    uint32_t n_tokens =
        kvs_min(kvs_seq_unaffected_tokens(seqs, parent, n_common), seq->info.n_tokens - 1);
    if (!kvs_seq_has_state_at(seqs, parent, n_tokens))
        n_tokens = config->has_state ? 0 : kvs_round_down(n_tokens, config->run_tokens);
    return kvs_cache_can_resume(seqs->cache, parent->row_state.row, n_tokens) ? n_tokens : 0;
}

static bool may_hit(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    kvs_seq_renew_keys(seqs, seq);
    return !kvs_seq_is_stale(seqs, seq) && !(seq->flags & KVSHM_SEQ_NO_LOOKUP);
}

struct kvs_hit kvs_seq_lookup_attention(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (!may_hit(seqs, seq))
        return (struct kvs_hit){0};

    struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);
    prefix.loads_state = true;

    uint32_t n_tokens =
        kvs_min(kvs_cache_lookup(seqs->cache, &prefix).n_tokens, prefix.hashed_tokens);
    return (struct kvs_hit){.n_tokens =
                                kvs_round_down(n_tokens, seqs->cache->config.common_tokens)};
}

struct kvs_hit kvs_seq_lookup(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (!may_hit(seqs, seq))
        return (struct kvs_hit){0};

    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);
    const struct kvs_hit hit = kvs_cache_lookup(seqs->cache, &prefix);
    uint32_t shared = seq->parent ? tokens_in_parent(seqs, seq) : 0;
    if (!shared || shared < hit.n_tokens)
        return hit;
    return kvs_cache_fork(seqs->cache, kvs_seq_record(seqs, seq->parent)->row_state.row, shared);
}

/* False if its hit cannot be a block longer than n_tokens. Much quicker than a lookup. */
static bool may_hit_more(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t n_tokens)
{
    kvs_seq_renew_keys(seqs, seq);

    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);
    return seq->parent || kvs_cache_may_hit_more(seqs->cache, &prefix, n_tokens);
}

/*
 * The probe sees only full attention. If two in a row pass it in vain with one junction, that is a
 * shared prefix that lacks its window or state, and the others must get beyond it too.
 */
bool kvs_hit_contest_enter(struct kvs_hit_contest *contest, struct kvs_seqs *seqs,
                           struct kvs_seq *seq)
{
    if (contest->n_in_vain == MAX_LOOKUPS_IN_VAIN || seq->info.state != KVSHM_SEQ_WAITING ||
        !may_hit_more(seqs, seq, kvs_max(contest->longest_tokens, contest->futile_tokens)))
        return false;

    const struct kvs_hit hit = kvs_seq_lookup(seqs, seq);
    if (hit.n_tokens > contest->longest_tokens) {
        contest->longest_tokens = hit.n_tokens;
        return true;
    }
    if (hit.junction_tokens == contest->last_junction_tokens)
        contest->futile_tokens = kvs_max(contest->futile_tokens, hit.junction_tokens);
    contest->last_junction_tokens = hit.junction_tokens;
    contest->n_in_vain++;
    return false;
}

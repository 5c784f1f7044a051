/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that keep a sequence's cached blocks for longer, or evict them at once. */
#include "src/base/opts.h"
#include "src/leader/leader.h"
#include "src/leader/seq/expiry.h"
#include "src/leader/step/plan.h"

enum {
    DEFAULT_EXPIRY_MS = 300000
};

static enum kvshm_status read_opts(struct kvshm_retain_opts *opts,
                                   const struct kvshm_retain_opts *given)
{
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_retain_opts");

    if (!status)
        status =
            kvs_opts_flags(opts->flags, KVSHM_RETAIN_PIN | KVSHM_RETAIN_END, "kvshm_retain_opts");
    if (status)
        return status;
    if (opts->flags == (KVSHM_RETAIN_PIN | KVSHM_RETAIN_END))
        return KVS_FAIL(KVSHM_INVALID,
                        "KVSHM_RETAIN_END takes no KVSHM_RETAIN_PIN: it ends all claims");
    return kvs_opts_ranges(&(struct kvs_range){"level", opts->level, 0, KVSHM_MAX_LEVEL}, 1);
}

static struct kvs_retain_request request_of(const struct kvshm_retain_opts *opts,
                                            uint64_t committed)
{
    uint64_t until_ns = kvs_deadline_ns(kvs_or_default(opts->expiry_ms, DEFAULT_EXPIRY_MS));
    bool pins = opts->flags & KVSHM_RETAIN_PIN;

    if (opts->flags & KVSHM_RETAIN_END)
        return (struct kvs_retain_request){.level = 0};
    return (struct kvs_retain_request){
        .level = pins ? KVS_PIN_LEVEL : kvs_or_default(opts->level, 1),
        .until_tick = pins && !opts->expiry_ms ? KVS_NEVER : (uint32_t)(until_ns / KVS_TICK_NS + 1),
        .committed = committed,
    };
}

/*
 * The keys of the prefixes that end after first_token and at end_token or before. Returns their
 * count, which is zero for a stale sequence, since nobody can hit its blocks.
 */
static uint32_t find_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t first_token,
                          uint64_t end_token, const struct kvs_key **keys)
{
    uint32_t hash_tokens = seqs->cache->config.hash_tokens;

    kvs_seq_renew_keys(seqs, seq);

    uint32_t end = (uint32_t)kvs_min64(seq->info.n_keys, end_token / hash_tokens);
    uint32_t first = kvs_min(first_token / hash_tokens, end);
    *keys = seq->keys + first;
    return kvs_seq_is_stale(seqs, seq) ? 0 : end - first;
}

enum kvshm_status kvshm_seq_retain(struct kvshm_leader *leader, kvshm_seq seq,
                                   const struct kvshm_retain_opts *opts, uint32_t *n_blocks)
{
    KVS_LEADER_CHANGING(leader);
    struct kvshm_retain_opts own;
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (!status)
        status = read_opts(&own, opts);
    if (status)
        return status;

    const struct kvs_key *keys;
    uint64_t end_token = (uint64_t)own.first_token + kvs_or_default(own.n_tokens, UINT32_MAX);
    uint32_t n_keys = find_keys(&leader->seqs, record, own.first_token, end_token, &keys);
    kvs_expire_retention(&leader->cache, &leader->changes);

    const struct kvs_retain_request request = request_of(&own, leader->steps.timeline.committed);
    uint32_t n;
    status = kvs_cache_retain(&leader->cache, keys, n_keys, &request, &n);
    if (status)
        return KVS_BLAME_SEQ(status, record);
    if (n_blocks)
        *n_blocks = n;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_forget(struct kvshm_leader *leader, kvshm_seq seq, uint32_t first_token,
                                   uint32_t *n_blocks)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (record->info.state == KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_BUSY, record, "%s",
                            "it still holds its blocks: preempt it first");
    if (record->info.state == KVSHM_SEQ_DRAINING) {
        kvs_set_error("its blocks are still in use");
        return kvs_plan_fail_wait(&leader->steps, record, record->last_step);
    }

    const struct kvs_key *keys;
    uint32_t n_keys = find_keys(&leader->seqs, record, first_token, UINT64_MAX, &keys);
    uint32_t n = kvs_cache_forget(&leader->cache, keys, n_keys);
    if (n_blocks)
        *n_blocks = n;
    return KVSHM_OK;
}

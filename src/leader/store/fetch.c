/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/fetch.h"

#include "src/leader/seq/hit.h"
#include "src/leader/seq/keys.h"
#include "src/leader/store/hits.h"

/* What was fetched can be evicted while its sequence waits for room, and is then fetched again. */
#define MAX_FETCHES 4U

/* One sequence's fetch, while its commands are written. */
struct asking {
    struct kvs_key_set set; /* first, so that its address is this struct's */
    struct kvs_store_link *link;
    struct kvs_seq *seq;
    uint16_t tag;
    uint64_t needed_bytes; /* in memory, for the hit so far */
    uint64_t asked_bytes;
};

static const struct kvs_store *store_of(const struct kvs_store_link *link)
{
    return &link->channel.store;
}

static bool has_lower_tiers(const struct kvs_store_link *link)
{
    return link->is_served &&
           (store_of(link)->shape.disk.n_records || kvs_store_remote_is_up(store_of(link)));
}

/* A longer hit would evict its own start before it is loaded. */
static bool is_full(const struct asking *asking)
{
    return asking->needed_bytes >= 2 * kvs_store_quota_bytes(store_of(asking->link));
}

/* One that is in memory is touched, so that the others do not evict it. */
static void ask(struct asking *asking, const struct kvs_object_name *name, bool counts)
{
    const struct kvs_store *store = store_of(asking->link);
    bool is_here = kvs_store_has_down_to(store, KVSHM_TIER_MEMORY, name);
    const struct kvs_backlog_entry entry = {*name, is_here ? KVS_COMMAND_TOUCH : KVS_COMMAND_FETCH,
                                            asking->tag, KVSHM_NULL_BLOCK};
    uint64_t bytes = counts ? kvs_store_span(store, name->bytes) : 1;

    asking->needed_bytes += bytes;
    if (kvs_store_link_add(asking->link, asking->seq, &entry) && !is_here)
        asking->asked_bytes += bytes;
}

static bool ask_if_local(struct kvs_key_set *set, const struct kvs_key *key, uint32_t group)
{
    struct asking *asking = (struct asking *)set;
    const struct kvs_object_name name = kvs_store_link_name(asking->link, key, group);

    if (is_full(asking) || !kvs_store_has_down_to(store_of(asking->link), KVSHM_TIER_DISK, &name))
        return false;
    ask(asking, &name, true);
    return true;
}

/* Repeating the lookup with this limit meets just the objects that its hit needs, in every kind. */
static void ask_disk(struct asking *asking, uint32_t hit_tokens)
{
    const struct kvs_config *config = asking->link->config;
    struct kvs_prefix prefix = kvs_seq_prefix(asking->link->seqs, asking->seq);

    prefix.n_tokens =
        kvs_min(prefix.n_tokens, hit_tokens + 1 + (config->drops ? config->common_tokens : 0));
    kvs_cache_lookup_in(asking->link->seqs->cache, &prefix, &asking->set);
}

/* The longest prefix whose key a lookup could want. */
static uint32_t last_useful_tokens(const struct kvs_store_link *link, const struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(link->seqs, seq);

    return kvs_round_down(kvs_min(prefix.hashed_tokens, prefix.n_tokens - !link->config->drops),
                          link->config->drops ? link->config->hash_tokens
                                              : link->config->align_tokens);
}

/* Nobody knows what the remote has, so every later key is asked for. Few windows or states exist.
 */
static void ask_remote(struct asking *asking, uint32_t hit_tokens)
{
    const struct kvs_store_link *link = asking->link;
    const struct kvs_config *config = link->config;
    uint32_t last = last_useful_tokens(link, asking->seq);

    for (uint32_t end = hit_tokens + config->hash_tokens; end <= last && !is_full(asking);
         end += config->hash_tokens) {
        for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups;
             g++) {
            bool is_whole = end % g->block_tokens == 0;
            const struct kvs_object_name name =
                kvs_store_link_name(link, kvs_store_link_key(link, asking->seq, end), g->id);

            if (g->is_cached && (is_whole || config->partial_hits))
                ask(asking, &name, is_whole && g->kind->keeps_all);
        }
    }
}

static kvshm_seq handle_of(const struct kvs_store_link *link, const struct kvs_seq *seq)
{
    return (uint64_t)seq->generation << 32 | (uint64_t)(seq - link->seqs->records);
}

/* Returns the bytes that it has asked for. A tag must be unused. */
static uint64_t start(struct kvs_store_link *link, struct kvs_seq *seq, uint32_t pool_tokens,
                      uint32_t disk_tokens, bool asks_remote)
{
    while (link->fetches[link->next_tag].seq)
        link->next_tag = (link->next_tag + 1) % KVS_STORE_FETCH_TAGS;

    struct asking asking = {
        .set = {ask_if_local, kvs_round_down(pool_tokens, link->config->common_tokens)},
        .link = link,
        .seq = seq,
        .tag = (uint16_t)link->next_tag,
    };
    if (disk_tokens > pool_tokens)
        ask_disk(&asking, disk_tokens);
    if (asks_remote)
        ask_remote(&asking, disk_tokens);
    seq->store.n_fetches++;
    if (!asking.asked_bytes)
        return 0;

    link->fetches[link->next_tag] =
        (struct kvs_fetch){handle_of(link, seq), asking.asked_bytes,
                           link->now_ns + link->config->store_timeout_ms * KVS_MS};
    link->next_tag = (link->next_tag + 1) % KVS_STORE_FETCH_TAGS;
    link->n_fetches++;
    link->fetching_bytes += asking.asked_bytes;
    seq->store.is_fetching = true;
    kvs_total_add(&link->use->fetches, 1);
    return asking.asked_bytes;
}

static bool can_start(const struct kvs_store_link *link)
{
    return link->n_fetches < KVS_STORE_FETCH_TAGS &&
           link->fetching_bytes < kvs_store_quota_bytes(store_of(link));
}

/* Returns the bytes of the fetch that it has started. *must_wait: one is needed, but cannot start.
 */
static uint64_t fetch(struct kvs_store_link *link, struct kvs_seq *seq, uint32_t pool_tokens,
                      uint32_t memory_tokens, bool *must_wait)
{
    uint32_t disk_tokens = store_of(link)->shape.disk.n_records
                               ? kvs_store_lookup(link, seq, pool_tokens, KVSHM_TIER_DISK)
                               : memory_tokens;
    bool asks_remote = !seq->store.n_fetches && kvs_store_remote_is_up(store_of(link)) &&
                       disk_tokens < last_useful_tokens(link, seq);

    if (disk_tokens <= memory_tokens && !asks_remote)
        return 0;
    *must_wait = !can_start(link);
    return *must_wait ? 0 : start(link, seq, pool_tokens, disk_tokens, asks_remote);
}

enum kvshm_status kvs_store_fetch_for(struct kvs_store_link *link, struct kvs_seq *seq,
                                      uint32_t pool_tokens, uint32_t memory_tokens)
{
    bool must_wait = false;

    if (!has_lower_tiers(link) || seq->store.n_fetches >= MAX_FETCHES ||
        (!fetch(link, seq, pool_tokens, memory_tokens, &must_wait) && !must_wait))
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_WAIT, "its KV is being read from the store's disk or remote");
}

/* NULL if the sequence has been freed. */
static struct kvs_seq *find(const struct kvs_store_link *link, kvshm_seq handle)
{
    struct kvs_seq *seq = kvs_seq_record(link->seqs, handle);

    return !seq->freed && seq->generation == handle >> 32 ? seq : NULL;
}

static void read_ahead(struct kvs_store_link *link)
{
    while (link->n_ahead && has_lower_tiers(link) && can_start(link) &&
           link->ahead_bytes < kvs_store_quota_bytes(store_of(link))) {
        struct kvs_seq *seq = find(link, link->ahead[link->first_ahead]);

        link->first_ahead = (link->first_ahead + 1) % KVS_MAX_QUEUED_AHEAD;
        link->n_ahead--;
        if (!seq || seq->is_finished || seq->info.state != KVSHM_SEQ_WAITING || seq->was_counted ||
            seq->store.n_fetches)
            continue;

        const struct kvs_hit hit = kvs_seq_lookup(link->seqs, seq);
        if (hit.forked || !kvs_store_may_serve(link, seq))
            continue;
        seq->store.fetch_bytes =
            fetch(link, seq, hit.n_tokens,
                  kvs_store_lookup(link, seq, hit.n_tokens, KVSHM_TIER_MEMORY), &(bool){false});
        link->ahead_bytes += seq->store.fetch_bytes;
    }
}

bool kvs_store_fetch_ahead(struct kvs_store_link *link, kvshm_seq handle)
{
    uint32_t n_fetches = link->n_fetches;

    /* A fork will most likely share its parent's blocks. */
    if (!*link->name.text || kvs_seq_record(link->seqs, handle)->parent)
        return false;
    kvs_store_link_refresh(link);
    if (link->n_ahead < KVS_MAX_QUEUED_AHEAD && (has_lower_tiers(link) || link->lacks_ranks))
        link->ahead[(link->first_ahead + link->n_ahead++) % KVS_MAX_QUEUED_AHEAD] = handle;
    read_ahead(link);
    return link->n_fetches > n_fetches;
}

void kvs_store_end_fetch_ahead(struct kvs_store_link *link, struct kvs_seq *seq)
{
    if (!link->tickets)
        return;
    link->ahead_bytes -= seq->store.fetch_bytes;
    seq->store.fetch_bytes = 0;
}

bool kvs_store_has_fetched(void *context)
{
    const struct kvs_store_link *link = context;

    for (uint32_t tag = 0; link->n_fetches && tag < KVS_STORE_FETCH_TAGS; tag++)
        if (link->fetches[tag].seq && kvs_backlog_has_fetched(&link->backlog, &link->channel, tag))
            return true;
    return false;
}

static void end(struct kvs_store_link *link, struct kvs_fetch *ended, bool is_late)
{
    struct kvs_seq *seq = find(link, ended->seq);

    if (seq) {
        seq->store.is_fetching = false;
        seq->store.n_fetches = is_late ? MAX_FETCHES : seq->store.n_fetches;
    }
    kvs_total_add(&link->use->late_fetches, is_late);
    link->fetching_bytes -= ended->bytes;
    link->n_fetches--;
    ended->seq = 0;
}

bool kvs_store_advance_fetches(struct kvs_store_link *link)
{
    uint32_t n_fetches = link->n_fetches;

    for (uint32_t tag = 0; link->n_fetches && tag < KVS_STORE_FETCH_TAGS; tag++) {
        struct kvs_fetch *running = &link->fetches[tag];

        if (!running->seq)
            continue;
        if (link->is_served && kvs_backlog_has_fetched(&link->backlog, &link->channel, tag))
            end(link, running, false);
        else if (!link->is_served || link->now_ns >= running->deadline_ns)
            end(link, running, true);
    }

    bool has_ended = link->n_fetches < n_fetches;
    read_ahead(link);
    return has_ended;
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader's link to its pool's store, shared or private. Only this folder changes these structs.
 *
 *   store_link.c  attaching to the store, and deciding whether and under which keys it is used
 *   backlog.h     the commands on their way to it
 *   saves.h       offering blocks, and turning the answers into transfers
 *   hits.h        how much of a sequence a tier has
 *   fetch.h       having KV brought from the disk and the remote
 *   loads.h       what an admission takes from the store
 *   progress.h    moving all that along, and waiting for it
 *   stored.h      waiting until a sequence's KV is stored
 *
 * A link that is all zeros is that of a pool without a store, and every call accepts it.
 */
#ifndef KVS_LEADER_STORE_STORE_LINK_H
#define KVS_LEADER_STORE_STORE_LINK_H

#include "src/leader/store/backlog.h"
#include "src/leader/transfer/tickets.h"
#include "src/store/index/tier.h"
#include "src/store/space.h"

#define KVS_MAX_QUEUED_AHEAD 4096U

/* A partial key whose block cannot be saved yet. */
struct kvs_parked_save {
    struct kvs_key key;
    kvshm_seq seq;
    uint64_t model_generation;
    uint32_t group;
};

/* A sequence's fetch. Its index is its tag. */
struct kvs_fetch {
    kvshm_seq seq; /* zero if the tag is unused */
    uint64_t bytes;
    uint64_t deadline_ns;
};

struct kvs_store_link {
    struct kvs_tickets *tickets; /* NULL without a store */
    struct kvs_seqs *seqs;
    const struct kvs_config *config;
    const struct kvs_model *model;
    struct kvs_store_use *use;

    struct kvs_name name; /* empty for a private store */
    struct kvs_key kv_format;
    struct kvs_channel channel;
    struct kvs_tier private_tier;
    struct kvs_anonymous *arenas; /* each rank's, held only so that its replacement finds it */
    uint32_t n_tickets;

    /* As of the last kvs_store_link_refresh(). */
    uint64_t now_ns;
    bool is_settled; /* what follows is up to date with the model and the ranks */
    bool lacks_ranks;
    bool is_usable;  /* objects in memory can be loaded */
    bool is_served;  /* and commands are answered */
    bool is_leaving; /* the channel is opened anew once its transfers have ended */
    struct kvs_key masks[KVSHM_MAX_GROUPS];
    uint32_t labels[KVSHM_MAX_GROUPS];
    uint32_t object_bytes[KVSHM_MAX_GROUPS];

    struct kvs_backlog backlog;
    struct kvs_parked_save *parked;
    uint32_t n_parked;
    int32_t *answered; /* scratch, for the blocks of one batch of answers */

    struct kvs_fetch fetches[KVS_STORE_FETCH_TAGS];
    uint32_t n_fetches;
    uint32_t next_tag;
    uint64_t fetching_bytes;
    uint64_t ahead_bytes; /* read ahead for sequences that have yet to be admitted */
    kvshm_seq *ahead;     /* a ring of the sequences to read ahead for */
    uint32_t first_ahead;
    uint32_t n_ahead;

    kvshm_seq *loading; /* the sequences with a load, and some whose load is over */
    uint32_t n_loading;
    uint64_t ranks_deadline_ns; /* until which admissions wait for the ranks to register */
    bool awaits_ranks;
    bool has_deferred; /* the last admission waits for the store */
};

void kvs_store_link_carve(struct kvs_store_link *link, struct kvs_arena *arena,
                          const struct kvs_config *config);

/* Call this once the arrays are carved and the cache is open. A shared store may be absent. */
enum kvshm_status kvs_store_link_start(struct kvs_store_link *link, struct kvs_tickets *tickets,
                                       const struct kvs_model *model);

void kvs_store_link_close(struct kvs_store_link *link);

/* Look at the clock, the store and the ranks. While all is well, it makes no system call. */
void kvs_store_link_refresh(struct kvs_store_link *link);

/* The model or a rank has changed, so the store is not used until the next refresh. */
static inline void kvs_store_link_expire(struct kvs_store_link *link)
{
    link->is_settled = link->is_usable = link->is_served = false;
    link->ranks_deadline_ns = 0;
}

/* Drop the saves that have no transfer yet. */
void kvs_store_link_cancel(struct kvs_store_link *link);

/*
 * Call this before the transfers of a replaced rank are written off. If its GPU may still write to
 * a shared store, the leader does not give those objects back. It takes a new lease, and leaves
 * them to the server with the old one (src/store/lease.h).
 */
void kvs_store_link_lose_rank(struct kvs_store_link *link, uint32_t r, uint32_t old_restarts,
                              uint32_t restarts);

/* For kvshm_leader_reset(), and for the kvshm_leader_set_model() that follows it. */
void kvs_store_link_reset(struct kvs_store_link *link);
void kvs_store_link_resume(struct kvs_store_link *link, struct kvs_header *header);

/*
 * A rank has a new process. Weights without a name are known to be the same only while some rank
 * that had them lives, so a private store is emptied when the last of those is replaced.
 */
void kvs_store_use_replace_rank(struct kvs_store_use *use, const struct kvs_model *model,
                                uint32_t rank, uint32_t n_ranks);

/* The object for a prefix key in a cache group. The store must be usable. */
static inline struct kvs_object_name kvs_store_link_name(const struct kvs_store_link *link,
                                                         const struct kvs_key *key, uint32_t group)
{
    return (struct kvs_object_name){kvs_space_apply(&link->masks[group], key),
                                    link->object_bytes[group], link->labels[group]};
}

/* The key of a sequence's first n_tokens. */
static inline const struct kvs_key *kvs_store_link_key(const struct kvs_store_link *link,
                                                       const struct kvs_seq *seq, uint32_t n_tokens)
{
    return &seq->keys[n_tokens / link->config->hash_tokens - 1];
}

/* Queue a command for a sequence. */
static inline bool kvs_store_link_add(struct kvs_store_link *link, struct kvs_seq *seq,
                                      const struct kvs_backlog_entry *entry)
{
    bool is_added = kvs_backlog_add(&link->backlog, &link->channel, entry);

    seq->store.queued_end = link->backlog.n_added;
    seq->store.command_end = 0;
    return is_added;
}

/* Whether the leader has to come back for an answer. */
static inline bool kvs_store_link_is_busy(const struct kvs_store_link *link)
{
    return link->backlog.n_pinned || link->backlog.n_waiting || link->n_fetches ||
           link->awaits_ranks;
}

#endif

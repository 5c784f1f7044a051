/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's private state, shared by the files of this folder. */
#ifndef KVS_LEADER_LEADER_H
#define KVS_LEADER_LEADER_H

#include <kvshm/leader.h>

#include "shm/segment.h"
#include "src/base/error.h"
#include "src/cache/allocate.h"
#include "src/cache/config/options.h"
#include "src/cache/keying.h"
#include "src/cache/rebuild.h"
#include "src/leader/event_writer.h"
#include "src/leader/transfer/tickets.h"

#define KVS_NO_INDEX UINT32_MAX

/* A sequence. Its record outlives its handle until the last step that names it has committed. */
struct kvs_seq {
    _Alignas(64) struct kvshm_seq_info info; /* so that a decode step touches two cache lines */
    uint64_t last_step;                      /* the newest step, or the open plan, that names it */
    uint32_t *tokens;
    struct kvs_row_state row_state;
    uint32_t generation; /* the upper half of its handle */
    uint32_t max_tokens;
    uint32_t flags;
    bool freed;
    bool was_counted; /* an admission of it has been published */
    bool drafted;     /* its last committed step had drafts, so only the ranks can find its state */

    /* What a withdrawal restores. */
    struct {
        bool allocated;
        uint32_t planned_tokens;
        uint64_t last_step;
        struct kvs_row_state row_state;
    } undo;

    struct {
        void *heap;               /* the media and the adapter; at first the keys and tokens too */
        void *mapping;            /* the keys and tokens, unless it is NULL */
        uint32_t capacity_tokens; /* above max_tokens once it has been admitted */
    } memory;

    struct kvs_key *keys;
    char *adapter; /* KVS_ADAPTER_BYTES, for events */
    uint32_t prompt_tokens;
    uint32_t eviction_class; /* the eviction policy's, once it has met it */
    uint32_t junction_tokens;
    uint32_t encoder_tokens;
    uint32_t parent_tokens;
    kvshm_seq parent;
    uint32_t parent_cuts;     /* the parent's n_cuts at the fork */
    uint32_t n_cuts;          /* truncations that took tokens away */
    uint32_t last_cut_tokens; /* what the latest of them kept */
    uint32_t parent_row;      /* that its last admission took blocks from, or KVSHM_NO_ROW */
    uint32_t next_free;
    uint64_t draining_blocks;

    /* Its last load through the connector. */
    struct {
        uint64_t ticket; /* zero once that has ended, or the sequence has left its row */
        uint64_t reserved_blocks;
        uint32_t local_tokens;
        uint32_t n_tokens;
        uint32_t valid_tokens;
        bool is_async;
        bool counts_as_hit; /* it came with the first admission */
    } load;

    uint64_t model_generation; /* that its keys are of */
    struct kvs_key_context context;
};

/* The open plan, or a step in flight. */
struct kvs_batch {
    struct kvshm_batch view;
    struct kvshm_entry *entries;
    kvshm_seq *seqs;
    struct kvs_block_ops ops;
    struct kvshm_transfer *transfers;
    struct kvshm_move *moves;
    uint32_t n_admitted;
};

struct kvshm_leader {
    uint64_t published;
    uint64_t committed;
    uint64_t aborted;
    uint64_t replies_erased; /* the newest step whose replies are gone */
    uint32_t n_changes;      /* how many calls that change the cache we are in */
    bool is_recovering;
    bool has_adopted; /* and has yet to clear its predecessor's steps away */
    const struct kvs_requests *requests;
    struct kvs_batch *plan; /* NULL until the pool is reserved */

    struct kvs_seq *seqs;
    uint32_t n_seqs;
    uint32_t free_seq;

    /* Mappings for sequences' tokens, kept so that most admissions make no system call. */
    struct {
        void *mappings[16];
        uint32_t n;
    } spares;

    uint32_t *free_rows;
    uint32_t n_free_rows;
    struct kvshm_row_event *released; /* for the next frame */
    uint32_t n_released;

    /* Sequences that hold a row only because a step in flight names them. */
    uint32_t n_draining;
    uint64_t draining_blocks;
    uint64_t drain_step; /* by which all of them will have let go */

    struct {
        uint64_t head;
        uint64_t erased;        /* the ring is zero from head - message_bytes up to here */
        uint64_t n_questions;   /* messages that wanted a reply */
        struct kvs_piece piece; /* its offset is above zero while a message is partly sent */
    } mail;

    struct {
        uint64_t generation; /* moves with each change of the id or the epoch */
        uint32_t id_bytes;
        bool is_stated;   /* by this leader, which otherwise takes its ranks' word for the id */
        bool ranks_agree; /* as was checked since the start or the last recovery */
        struct kvs_key_origin origin;
        struct kvs_model now;
    } model;

    uint64_t spin_ns;
    uint64_t awake_since_ns; /* when we were last found to have been suspended */
    uint64_t next_pause_ns;
    bool saw_stall; /* and no step has committed since */
    struct kvshm_stats stats;
    void *arrays; /* one allocation, for all the arrays that are fixed in size */
    struct kvs_batch batches[KVSHM_MAX_IN_FLIGHT + 1];
    struct kvs_tickets tickets;
    struct kvs_event_writer event_writer;
    struct kvs_segment segment;
    struct kvs_cache cache;
};

/* The start of most calls. */
static inline enum kvshm_status kvs_leader_check(const struct kvshm_leader *leader)
{
    if (!leader)
        return KVS_FAIL(KVSHM_INVALID, "the leader is NULL");
    if (!leader->plan)
        return KVS_FAIL(KVSHM_INVALID, "group \"%s\" has no pool yet: call kvshm_leader_reserve",
                        leader->segment.name.text);
    return KVSHM_OK;
}

static inline uint32_t kvs_leader_batch_index(const struct kvshm_leader *leader, uint64_t step)
{
    return (uint32_t)(step % (leader->segment.params.steps_in_flight + 1));
}

/* The record behind a handle that the library itself has kept, stale or not. */
static inline struct kvs_seq *kvs_seq_record(const struct kvshm_leader *leader, kvshm_seq handle)
{
    return &leader->seqs[(uint32_t)handle];
}

/* The record behind a caller's handle. */
static inline enum kvshm_status kvs_seq_find(const struct kvshm_leader *leader, kvshm_seq handle,
                                             struct kvs_seq **seq)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;
    if ((uint32_t)handle >= leader->n_seqs || kvs_seq_record(leader, handle)->freed ||
        kvs_seq_record(leader, handle)->generation != handle >> 32)
        return KVS_FAIL(KVSHM_STALE, "sequence %#" PRIx64 " was freed, or is not of group \"%s\"",
                        handle, leader->segment.name.text);
    *seq = kvs_seq_record(leader, handle);
    return KVSHM_OK;
}

/* Fail with the request's id in front of the message. */
#define KVS_FAIL_SEQ(status, seq, format, ...)                                                     \
    KVS_FAIL(status, "request %" PRIu64 ": " format, (seq)->info.request_id, __VA_ARGS__)

/* Whether the model has changed since its keys were made. One that has blocks then stays stale. */
static inline bool kvs_seq_is_stale(const struct kvshm_leader *leader, const struct kvs_seq *seq)
{
    return seq->model_generation != leader->model.generation;
}

static inline struct kvs_prefix kvs_seq_prefix(const struct kvshm_leader *leader,
                                               const struct kvs_seq *seq)
{
    const struct kvs_config *config = &leader->cache.config;
    uint32_t n_keys = seq->info.n_keys;

    if (seq->flags & KVSHM_SEQ_OWN_KEYS) /* they may be ahead of its tokens */
        n_keys = kvs_min(n_keys, kvs_keys_within(config, seq->info.n_tokens));
    return (struct kvs_prefix){
        .owner = seq,
        .keys = seq->keys,
        .hashed_tokens = n_keys * config->hash_tokens,
        .n_tokens = seq->info.n_tokens,
        .prompt_tokens = seq->prompt_tokens,
        .junction_tokens = seq->junction_tokens,
        .is_stale = kvs_seq_is_stale(leader, seq),
    };
}

static inline void kvs_seq_lower_reservation(struct kvshm_leader *leader, struct kvs_seq *seq,
                                             uint64_t n_blocks)
{
    n_blocks = kvs_min64(n_blocks, seq->load.reserved_blocks);
    leader->tickets.reserved_blocks -= n_blocks;
    seq->load.reserved_blocks -= n_blocks;
}

/* pause.c */

/* Hold still until the inspector has its copy, or for KVS_PAUSE_MS. */
void kvs_leader_pause(struct kvshm_leader *leader, uint64_t request);

/* Between these two `changes` is odd. They nest, and nothing between them waits for a rank. */
static inline struct kvshm_leader *kvs_change_begin(struct kvshm_leader *leader)
{
    if (!leader || leader->n_changes++)
        return leader;

    struct kvs_header *header = leader->segment.header;
    uint64_t request = atomic_load_explicit(&leader->requests->pause, memory_order_relaxed);
    if (request % 2 && request != atomic_load_explicit(&header->paused_for, memory_order_relaxed))
        kvs_leader_pause(leader, request);

    /* An inspector that sees any change must then find the number changed. */
    atomic_store_explicit(&header->changes,
                          atomic_load_explicit(&header->changes, memory_order_relaxed) | 1,
                          memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    return leader;
}

static inline void kvs_change_end(struct kvshm_leader *const *changing)
{
    struct kvshm_leader *leader = *changing;

    if (!leader || --leader->n_changes)
        return;

    struct kvs_header *header = leader->segment.header;
    atomic_store_explicit(&header->changes,
                          atomic_load_explicit(&header->changes, memory_order_relaxed) + 1,
                          memory_order_release);
}

/* The rest of the block may change the cache. Accepts NULL. */
#define KVS_CHANGING(leader)                                                                       \
    struct kvshm_leader *const changing __attribute__((cleanup(kvs_change_end), unused)) =         \
        kvs_change_begin(leader)

/* identity.c */

/* Take up the header's model, and then this id unless it is NULL. There is no pool yet. */
void kvs_leader_start_model(struct kvshm_leader *leader, const char *id);

/*
 * All ranks have reported. KVSHM_INVALID names one that states another model than the leader or an
 * earlier rank. A leader that has stated none takes theirs.
 */
enum kvshm_status kvs_leader_agree_on_model(struct kvshm_leader *leader);

/* Make all keys in the pool stale, and tell the readers of events. */
void kvs_leader_invalidate(struct kvshm_leader *leader);

/* seq_retain.c */

/* End the claims whose time has come. The pool has a `retention`. */
void kvs_leader_expire_retention(struct kvshm_leader *leader);

/* recover.c */

/* Take over from a dead leader: first the group, and then its pool, once that is mapped. */
void kvs_recover_adopt(struct kvshm_leader *leader);
enum kvshm_status kvs_recover_rebuild(struct kvshm_leader *leader);

/* Bring the cache into line with a recovery, as soon as that is over and there is a pool. */
void kvs_recover_settle(struct kvshm_leader *leader);

/* Begin a recovery if a rank is gone, and see through the one that has begun. */
enum kvshm_status kvs_recover(struct kvshm_leader *leader, uint64_t deadline_ns);

/* KVSHM_PEER_DEAD during a recovery. */
enum kvshm_status kvs_recover_check(const struct kvshm_leader *leader);

/* message.c */

/* Erase the messages that all ranks have read. */
void kvs_mail_erase(struct kvshm_leader *leader);

/* step.c */

/* Tell the ranks that no step in flight will commit. */
void kvs_steps_abort(struct kvshm_leader *leader);

/* Drop the plan and those steps, which all ranks are through with. */
void kvs_steps_drop(struct kvshm_leader *leader);

/* seq_text.c */

/* KVSHM_INVALID unless they are all tokens. */
enum kvshm_status kvs_tokens_check(const uint32_t *tokens, uint32_t n_tokens);

/* Hash the units that the sequence's tokens have completed, or drop its own digests beyond them. */
void kvs_seq_update_keys(const struct kvshm_leader *leader, struct kvs_seq *seq);

/* Give keys to the blocks that committed steps have filled. It is not in the plan. */
void kvs_seq_key_committed(struct kvshm_leader *leader, struct kvs_seq *seq);

/*
 * The longer of its hits in the cache and in its parent's row. First brings a waiting sequence's
 * keys up to the present model.
 */
struct kvs_hit kvs_seq_lookup(struct kvshm_leader *leader, struct kvs_seq *seq);

/* seq_memory.c */

/* Give a new record, which has its n_tokens and max_tokens, room for its prompt and media. */
enum kvshm_status kvs_seq_memory_init(struct kvshm_leader *leader, struct kvs_seq *seq,
                                      uint32_t n_media, struct kvs_media **media);

/* Make room for max_tokens. Only the first of these two steps can fail. */
enum kvshm_status kvs_seq_memory_reserve(struct kvshm_leader *leader);
void kvs_seq_memory_grow(struct kvshm_leader *leader, struct kvs_seq *seq);

void kvs_seq_memory_free(struct kvshm_leader *leader, struct kvs_seq *seq);

/* Free the memory and the records of all sequences. */
void kvs_seq_memory_close(struct kvshm_leader *leader);

/* seq.c */

/* Reuse the record of a freed sequence that has no row. */
void kvs_seq_delete(struct kvshm_leader *leader, struct kvs_seq *seq);

/* seq_stop.c */

/* Make a running sequence that is not in the plan drain, or wait if no step in flight names it. */
void kvs_seq_stop(struct kvshm_leader *leader, struct kvs_seq *seq);

/* Release a draining sequence, now that the last step that names it is over. */
void kvs_seq_drained(struct kvshm_leader *leader, struct kvs_seq *seq);

/* Return the row and the blocks, without a word to the ranks. */
void kvs_seq_vacate(struct kvshm_leader *leader, struct kvs_seq *seq);

/* plan.c */

/* Open an empty plan for the step after the newest. */
void kvs_plan_open(struct kvshm_leader *leader);

/* KVSHM_WAIT for that step or, if it is over, for a transfer. The reason is in the message. */
enum kvshm_status kvs_plan_fail_wait(struct kvshm_leader *leader, const struct kvs_seq *seq,
                                     uint64_t step);

/* Show the plan's orders in its public view. */
static inline void kvs_plan_count_block_ops(struct kvs_batch *plan)
{
    plan->view.n_copies = plan->ops.n_copies;
    plan->view.n_clears = plan->ops.n_clears;
}

/* frame.c */

/* Write the plan's frame, and bring its slot's tables up to date. */
void kvs_frame_write(struct kvshm_leader *leader, const void *payload, uint32_t payload_bytes);

#endif

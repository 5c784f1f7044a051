/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader owns a worker group and its cache, and plans, publishes and commits steps.
 * Use a handle from one thread at a time, and never in a forked child.
 * Only calls that take a timeout block, except that an inspector can pause any call that changes
 * the cache for up to 50 ms.
 */
#ifndef KVSHM_LEADER_H
#define KVSHM_LEADER_H

#include <kvshm/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_leader;

/* ---- The worker group: kvshm_leader_create(3) ---- */

#define KVSHM_LEADER_NO_RANKS 0x1U /* no ranks attach: a step can commit at once */
#define KVSHM_LEADER_REPLACE  0x2U /* if the existing group cannot be adopted, create a new one */
/* Without ranks: the engine commits each step before it runs it, and then calls kvshm_step_ran().
 */
#define KVSHM_LEADER_COMMITS_EARLY 0x4U

struct kvshm_leader_opts {
    uint32_t size;
    uint32_t flags;           /* KVSHM_LEADER_* */
    uint32_t n_ranks;         /* default: from the launcher's variables, or else 1 */
    uint32_t steps_in_flight; /* default: one more than n_stages */
    uint32_t payload_bytes;   /* per step; default 1 MiB */
    uint32_t reply_bytes;     /* per rank and step; default 64 KiB */
    uint32_t message_bytes;   /* the buffer that messages stream through; default 1 MiB */
    uint32_t spin_us;         /* how long a wait spins; default 50, or 0 with few CPUs */
    /* How long a member may hold up the others. Default $KVSHM_STALL_MS, or else 5 min. */
    uint32_t stall_ms;
    /*
     * Allow members to be restarted, and have ranks wait this long for a new leader: see kvshm(7).
     * Default $KVSHM_RECOVERY_MS; without that, any death ends the group.
     */
    uint32_t recovery_ms;
    const char *name;                   /* default: from the launcher, or else generated */
    const struct kvshm_pool_opts *pool; /* default: given later, to kvshm_leader_reserve() */
    const char *numa; /* as in kvshm_worker_opts; default: the NUMA node of the caller */
    /* Names the weights and whatever else all KV depends on. Default: what the ranks state. */
    const char *model_id;
    /*
     * For pipeline parallelism: each stage has an equal share of the ranks, in their order, and
     * runs its own layers of every step. Default 1.
     */
    uint32_t n_stages;
    /*
     * With KVSHM_LEADER_COMMITS_EARLY: how many workers of the engine's own show their progress to
     * inspectors, as ranks do. See kvshm_beacon_open(3).
     */
    uint32_t n_beacons;
};

/* The bytes of /dev/shm that kvshm_leader_create() would take with these options. */
enum kvshm_status kvshm_leader_shm_bytes(const struct kvshm_leader_opts *opts, uint64_t *bytes);

/*
 * Create a worker group, without waiting for its ranks. A dead group of that name is replaced. A
 * group that waits for a new leader is adopted, with its cache.
 * KVSHM_INVALID: the group to adopt has another model or other options.
 * KVSHM_BUSY: a live group has the name.
 * KVSHM_NO_MEMORY: /dev/shm is too small.
 */
enum kvshm_status kvshm_leader_create(const struct kvshm_leader_opts *opts,
                                      struct kvshm_leader **leader);

/*
 * Wait until every rank has attached and has reported its capacity. With recovery_ms, also call it
 * after each KVSHM_PEER_DEAD: it discards the steps in flight, and waits until dead ranks have been
 * replaced and all ranks have rejoined.
 * KVSHM_NEVER_FITS: a rank has no room for the reserved pool.
 * KVSHM_INVALID: a rank has another model.
 */
enum kvshm_status kvshm_leader_wait_ranks(struct kvshm_leader *leader, uint32_t timeout_ms);

/*
 * Create the pool, once, if kvshm_leader_create() was given none.
 * KVSHM_NEVER_FITS: a rank reported room for fewer blocks.
 */
enum kvshm_status kvshm_leader_reserve(struct kvshm_leader *leader,
                                       const struct kvshm_pool_opts *opts);

/*
 * End the group. Attached ranks get what was sent, and then KVSHM_CLOSED. The shared memory is
 * removed, unless a rank has died or stalled. If a call has failed because a rank detached, a
 * launched leader leaves the removal to its launcher. After a kvshm_group_hand_over(), this call
 * hands the group over instead. Accepts NULL.
 */
void kvshm_leader_close(struct kvshm_leader *leader);

/*
 * Leave the ranks and the cache to a successor, and free the handle. The launcher starts the
 * successor when this process exits, and does not count that as a restart. Steps in flight are
 * lost, so commit them first.
 * KVSHM_WAIT: a rank has not attached.
 * KVSHM_INVALID: the group has no ranks, or is on several hosts.
 */
enum kvshm_status kvshm_leader_hand_over(struct kvshm_leader *leader);

/*
 * For a leader that fails: free the handle, and leave the group to a successor as a crash would. If
 * the group has no recovery_ms, or a rank has stalled, it is closed instead. It is also closed if
 * this process exits with status 0 before a successor has adopted it. Accepts NULL.
 */
void kvshm_leader_abandon(struct kvshm_leader *leader);

const char *kvshm_leader_name(const struct kvshm_leader *leader);

/* NULL until the pool is reserved. */
const struct kvshm_pool_info *kvshm_leader_pool(const struct kvshm_leader *leader);

struct kvshm_stats {
    uint64_t published; /* the newest published step; steps count from 1 */
    uint64_t committed; /* the newest step that was committed or discarded */
    uint64_t wait_step; /* the step that the last KVSHM_WAIT waits for; 0 for a transfer */
    uint64_t evictions;
    uint64_t epoch;
    uint64_t loaded_tokens; /* by transfers that have ended */
    uint64_t saved_blocks;
    uint32_t active_blocks; /* held by a sequence, a copy, a transfer or a pin */
    uint32_t pinned_blocks; /* those that KVSHM_RETAIN_PIN holds */
    uint32_t cached_blocks; /* free, and can be hit */
    uint32_t empty_blocks;  /* free, and hold nothing */
    uint32_t min_free_blocks;
    uint32_t used_rows;
    uint32_t open_transfers;
    uint32_t leader_restarts; /* above zero if this leader has adopted the group */
    uint32_t rank_restarts;
    uint32_t n_ranks;
    int32_t blamed_rank;       /* the rank that the last error about a rank named, or -1 */
    const char *warning;       /* why the segment's NUMA placement failed, or "" */
    const char *model_id;      /* "" if no member has stated one */
    uint64_t missing_blocks;   /* how many free blocks the last kvshm_seq_admit() lacked */
    uint64_t untold_events;    /* releases and ends that the ranks will learn of in the next step */
    const char *store_trouble; /* why the pool's store is not in full use, or "" */
    /* The last kvshm_seq_admit() waits for the store, and kvshm_transfer_wait() ends that wait. */
    uint64_t waits_for_store;
};

/* A snapshot, which the next call of this function overwrites. */
const struct kvshm_stats *kvshm_leader_stats(struct kvshm_leader *leader);

/*
 * Empty the prefix cache, and that of host_blocks. The weights may have changed, so a shared store
 * is not used again until kvshm_leader_set_model().
 * KVSHM_BUSY: a sequence or a transfer holds blocks.
 */
enum kvshm_status kvshm_leader_reset(struct kvshm_leader *leader);

/*
 * Declare that the steps published from now on run another model. Later admissions hit nothing from
 * before. Running sequences go on, but their new blocks are not cached. Passing the current id
 * changes nothing, except that it takes a shared store up again after a reset.
 */
enum kvshm_status kvshm_leader_set_model(struct kvshm_leader *leader, const char *model_id);

/*
 * Like kvshm_leader_set_model(), for weights without a name. An epoch may not be lower than this
 * leader's last one, and an equal one changes nothing. After a leader has adopted the group, its
 * first call takes effect whatever the number. A shared store is not used again until the model has
 * a new id.
 */
enum kvshm_status kvshm_leader_set_epoch(struct kvshm_leader *leader, uint64_t epoch);

/*
 * Check every invariant of the cache, in time linear in its size.
 * KVSHM_CORRUPT: one is broken, and the message names it.
 */
enum kvshm_status kvshm_leader_audit(const struct kvshm_leader *leader);

/* ---- Sequences: kvshm_seq_create(3) ---- */

/* A handle. Zero is never valid, and a freed one gives KVSHM_STALE. */
typedef uint64_t kvshm_seq;

#define KVSHM_SEQ_NO_LOOKUP 0x1U /* compute every token, as for prompt logprobs */
#define KVSHM_SEQ_OWN_KEYS  0x2U /* hash nothing: the digests come from kvshm_seq_add_keys() */

#define KVSHM_MAX_REQUEST_NAME 127U /* bytes */

/* Prompt tokens that are placeholders for an image, a sound or the like. */
struct kvshm_media {
    uint32_t first_token;
    uint32_t n_tokens;
    const char *id; /* identifies its content; use a full cryptographic digest */
};

/* What a sequence's KV depends on besides its tokens. A hit needs all of this to match too. */
struct kvshm_key_opts {
    uint32_t size;
    uint32_t n_media;
    const struct kvshm_media *media; /* in order, and not overlapping */
    const char *salt;                /* only sequences with the same salt share KV */
    const char *adapter;
    uint64_t adapter_version; /* raise it when the adapter's weights change */
    /*
     * Identifies the encoder's input; use a full cryptographic digest. A sequence that has
     * encoder_tokens needs it, unless the pool has no caching or the keys are its own.
     */
    const char *encoder_id;
};

struct kvshm_seq_opts {
    uint32_t size;
    uint32_t flags;         /* KVSHM_SEQ_* */
    uint64_t request_id;    /* your own id, which ranks and error messages show */
    const uint32_t *tokens; /* the prompt; copied */
    uint32_t n_tokens;
    uint32_t max_tokens; /* the most that get KV, with the prompt; default: max_seq_tokens */
    void *user;
    const struct kvshm_key_opts *keys; /* default: no salt, adapter or media */
    /*
     * For a fork. Its prompt is the parent's first parent_tokens, followed by `tokens`, which may
     * be empty. It inherits the parent's `keys` and encoder_tokens. If the parent is still running
     * when the fork is admitted, the two share the parent's committed blocks, provided that its
     * windows and Mamba states still have the KV at that length.
     */
    kvshm_seq parent;
    uint32_t parent_tokens;
    uint32_t encoder_tokens; /* the length of its encoder output, for cross-attention */
    /*
     * Bytes of your own, such as sampling parameters; copied, and not inherited by a fork. The
     * ranks get them with each admission. Each step has payload_bytes of room for these, besides
     * its payload.
     */
    const void *data;
    size_t data_bytes;
    /*
     * Any text by which operators know the request, which only inspectors show. It is copied, cut
     * to KVSHM_MAX_REQUEST_NAME, and not inherited by a fork.
     */
    const char *request_name;
};

enum kvshm_seq_state {
    KVSHM_SEQ_WAITING = 0,  /* has no row and no blocks */
    KVSHM_SEQ_RUNNING = 1,  /* admitted */
    KVSHM_SEQ_DRAINING = 2, /* preempted, but a step in flight still uses its blocks */
};

enum kvshm_load_state {
    KVSHM_LOAD_NONE = 0,
    /*
     * A load is under way. The sequence cannot be extended until that has ended, and its step has
     * committed.
     */
    KVSHM_LOAD_OPEN = 1,
    /*
     * The load came short, so the sequence went back to what had arrived, or was preempted. Ignore
     * the token that its step sampled. The next plan of the sequence clears this state.
     */
    KVSHM_LOAD_SHORT = 2,
};

struct kvshm_seq_info {
    uint64_t request_id;
    void *user;
    const uint32_t *tokens; /* the prompt, then the committed output */
    const uint8_t *keys;    /* KVSHM_KEY_BYTES for each complete run of hash_tokens */
    uint32_t n_tokens;
    uint32_t n_keys;
    uint32_t planned_tokens;   /* computed once the open plan and all steps in flight commit */
    uint32_t committed_tokens; /* computed by committed steps */
    uint32_t state;            /* enum kvshm_seq_state */
    uint32_t row;              /* unless it is waiting */
    uint32_t n_drafts;         /* how many of its planned_tokens are uncommitted drafts */
    uint32_t load;             /* enum kvshm_load_state */
};

/*
 * Create a waiting sequence. Its resident memory grows with its tokens, whatever its max_tokens.
 * KVSHM_NEVER_FITS: it is longer than the pool's max_seq_tokens.
 * KVSHM_TOO_LARGE: its data is over payload_bytes.
 */
enum kvshm_status kvshm_seq_create(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                   kvshm_seq *seq);

/*
 * *info is valid until the next kvshm_seq_create(), or until seq is freed. Its `tokens` and `keys`
 * can move to another address once: at the first admission, or at a truncation before that. The old
 * arrays stay readable, but no longer grow.
 */
enum kvshm_status kvshm_seq_get(const struct kvshm_leader *leader, kvshm_seq seq,
                                const struct kvshm_seq_info **info);

/* The row of seq in one cache group, valid until the next call that changes the cache. */
enum kvshm_status kvshm_seq_blocks(const struct kvshm_leader *leader, kvshm_seq seq, uint32_t group,
                                   const int32_t **blocks, uint32_t *n_blocks);

/*
 * Keep the first n_kept tokens of seq, and append n_tokens others, which may be 0. A running
 * sequence may have to compute some kept tokens again. It is preempted if a window or a Mamba state
 * has moved past the cut.
 * KVSHM_WAIT: seq is in the open plan or in a step in flight.
 */
enum kvshm_status kvshm_seq_truncate(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_kept,
                                     const uint32_t *tokens, uint32_t n_tokens);

/*
 * For KVSHM_SEQ_OWN_KEYS: add the digests, KVSHM_KEY_BYTES each, of the next n_keys complete runs
 * of hash_tokens. Each must be a strong hash of the whole prefix and of all that its KV depends on.
 * They may already cover tokens that the next commit appends. If that commit appends fewer, the
 * extra digests are dropped.
 */
enum kvshm_status kvshm_seq_add_keys(struct kvshm_leader *leader, kvshm_seq seq,
                                     const uint8_t *digests, uint32_t n_keys);

/*
 * How many leading tokens an admission would hit now. Has no side effects. *junction_tokens, if it
 * is not NULL, gets the length of a longer prefix that only some cache groups have, or 0. End a
 * prefill chunk at that length, so that the other cache groups can cache it too.
 */
enum kvshm_status kvshm_seq_lookup(struct kvshm_leader *leader, kvshm_seq seq, uint32_t *hit_tokens,
                                   uint32_t *junction_tokens);

/*
 * The pool's hit, plus the tokens that the tiers down to `tier` have from there on. That is at most
 * KVSHM_TIER_DISK, since only a round trip would tell what the remote has. Has no side effects.
 */
enum kvshm_status kvshm_seq_lookup_tier(struct kvshm_leader *leader, kvshm_seq seq,
                                        enum kvshm_tier tier, uint32_t *hit_tokens);

/*
 * For cache-aware admission: *index gets the place in `seqs` of the first sequence with the longest
 * hit in the pool. Most sequences cost one probe, however long their hits, so a narrow lead can be
 * missed. Handles that are stale or not waiting count as having no hit. Has no side effects.
 */
enum kvshm_status kvshm_seq_find_longest_hit(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                             uint32_t n_seqs, uint32_t *index);

/*
 * For a hand-over to another group: wait until the KV that seq has computed is in `tier` of the
 * store, or will not get there. *n_tokens is what another group can then hit there. Call
 * kvshm_seq_finish() first, and kvshm_seq_free() afterwards.
 * KVSHM_WAIT: a step must be published or committed first.
 */
enum kvshm_status kvshm_seq_wait_stored(struct kvshm_leader *leader, kvshm_seq seq,
                                        enum kvshm_tier tier, uint32_t timeout_ms,
                                        uint32_t *n_tokens);

/*
 * Withdraw seq from the open plan, and release its row and blocks once no step in flight uses them.
 * It keeps its tokens, and can be admitted again.
 * KVSHM_BUSY: as for kvshm_seq_withdraw().
 */
enum kvshm_status kvshm_seq_preempt(struct kvshm_leader *leader, kvshm_seq seq);

/*
 * Like kvshm_seq_preempt(), but for good: the ranks learn that it has finished, and any further
 * output is dropped. The handle still serves to read it, fork it, or retain or forget its blocks.
 */
enum kvshm_status kvshm_seq_finish(struct kvshm_leader *leader, kvshm_seq seq);

/* Finish seq if that is still to do, and let the handle go stale. */
enum kvshm_status kvshm_seq_free(struct kvshm_leader *leader, kvshm_seq seq);

/* ---- Keeping blocks: kvshm_seq_retain(3) ---- */

#define KVSHM_RETAIN_PIN 0x1U /* hold the blocks, so that they cannot be evicted */
#define KVSHM_RETAIN_END 0x2U /* end the range's retention instead; its blocks stay cached */

struct kvshm_retain_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_RETAIN_* */
    uint32_t first_token;
    uint32_t n_tokens;  /* default: all the rest */
    uint32_t level;     /* from 1, the default, to KVSHM_MAX_LEVEL, which is evicted last */
    uint32_t expiry_ms; /* default: 5 min, or never for a pin */
};

/*
 * Evict the cached blocks of a range of seq's tokens later than others, whichever sequence computed
 * them. Only blocks of committed steps count. Their retention outlives seq. opts and n_blocks may
 * be NULL.
 * KVSHM_TOO_LARGE: more than max_pinned_blocks would be pinned.
 */
enum kvshm_status kvshm_seq_retain(struct kvshm_leader *leader, kvshm_seq seq,
                                   const struct kvshm_retain_opts *opts, uint32_t *n_blocks);

/*
 * Drop the cached blocks of a waiting sequence from first_token on, as when a conversation is over.
 * This ends their retention, and empties those that nothing holds. *n_blocks, if it is not NULL,
 * gets the number that were emptied.
 */
enum kvshm_status kvshm_seq_forget(struct kvshm_leader *leader, kvshm_seq seq, uint32_t first_token,
                                   uint32_t *n_blocks);

/* ---- Planning a step: kvshm_seq_admit(3) ---- */

/* Allow fewer tokens than asked for, but at least one, to end where a Mamba state is cached. */
#define KVSHM_SLOT_ALIGN 0x1U
/* For an admission: keep the blocks that the rest of the prompt needs from later admissions. */
#define KVSHM_SLOT_RESERVE 0x2U
/*
 * For an admission: the load of its external_tokens can fail, or outlast the step. The sequence's
 * blocks get no keys until kvshm_seq_end_load(). With a max_tokens of 0, the step computes nothing.
 */
#define KVSHM_SLOT_OWN_LOAD 0x4U
/* With that: the load brings the Mamba states, so it starts at kvshm_seq_lookup_attention(). */
#define KVSHM_SLOT_LOADS_STATE 0x8U

struct kvshm_slot_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_SLOT_* */
    /*
     * How many tokens, counted from the sequence's start, a source outside the pool has KV for.
     * Those that are not already computed or hit now count as computed. So in this step the ranks
     * must load their KV, into every block that the row holds at that length. The sequence's last
     * token is always computed.
     */
    uint32_t external_tokens;
    uint32_t lookahead_tokens; /* spare slots beyond the scheduled tokens */
    uint32_t draft_tokens; /* drafts to verify; only when extending by the sequence's last token */
    /*
     * Without ranks, in place of draft_tokens: with the engine's drafts, the step reaches this
     * length. They get slots, but count only once kvshm_seq_set_output() has told of them.
     */
    uint32_t reach_tokens;
};

/*
 * Give a waiting sequence a row and its longest cached prefix, and add up to max_tokens of the rest
 * to the plan, as far as the step has room. opts and entry may be NULL.
 * KVSHM_NO_ROOM: too few blocks or rows are free.
 * KVSHM_WAIT: a step in flight may free enough; or the hit needs a block that the open plan has yet
 * to write; or the sequence is draining; or its KV is on its way from the store.
 * KVSHM_TOO_LARGE: the step has no room for another token, or for the sequence's data.
 */
enum kvshm_status kvshm_seq_admit(struct kvshm_leader *leader, kvshm_seq seq, uint32_t max_tokens,
                                  const struct kvshm_slot_opts *opts, struct kvshm_entry *entry);

/*
 * How many of the candidates, counted from the last, would have to be preempted to make room for
 * that admission. Changes nothing.
 * KVSHM_NO_ROOM: it would not fit even without all of them.
 * KVSHM_WAIT: that depends on a connector's answer, or on a hit that is not written yet.
 */
enum kvshm_status kvshm_seq_count_victims(struct kvshm_leader *leader, kvshm_seq seq,
                                          uint32_t max_tokens, const struct kvshm_slot_opts *opts,
                                          const kvshm_seq *candidates, uint32_t n_candidates,
                                          uint32_t *n_victims);

/*
 * Add the next n_tokens of a running sequence to the plan, and allocate their slots in every cache
 * group. They must be known tokens, or the one token that a step in flight is sampling.
 * KVSHM_NO_ROOM, KVSHM_WAIT: as above. It also waits while it has drafts in flight.
 * KVSHM_ROW_FULL: it would exceed the maximum length.
 * KVSHM_NEVER_FITS: it would exceed the whole pool.
 * KVSHM_TOO_LARGE: it would exceed its own max_tokens, or the step's max_step_tokens.
 */
enum kvshm_status kvshm_seq_extend(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens,
                                   const struct kvshm_slot_opts *opts);

/*
 * Extend each sequence in turn, by one token if n_tokens is NULL, and with the same opts. Stops at
 * the first refusal and returns it; the first *n_done sequences stay planned. opts and n_done may
 * be NULL.
 */
enum kvshm_status kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                        const uint32_t *n_tokens, uint32_t n_seqs,
                                        const struct kvshm_slot_opts *opts, uint32_t *n_done);

/*
 * Undo the admission or extension of seq in the open plan, and remove the keys that it cached.
 * KVSHM_BUSY: a later admission in the plan has hit those keys.
 */
enum kvshm_status kvshm_seq_withdraw(struct kvshm_leader *leader, kvshm_seq seq);

/* Withdraw every sequence from the open plan. */
enum kvshm_status kvshm_plan_cancel(struct kvshm_leader *leader);

struct kvshm_batch {
    uint64_t step;
    const struct kvshm_entry *entries; /* in the order they were planned */
    const kvshm_seq *seqs;             /* one for each entry */
    const struct kvshm_copy *copies;
    const int32_t *clears;
    const struct kvshm_transfer *transfers; /* this and `moves` are filled in by publishing */
    const struct kvshm_move *moves;
    uint32_t n_entries;
    uint32_t n_tokens;
    uint32_t n_samples; /* ids that its commit takes: one for each entry and each draft */
    uint32_t n_copies;
    uint32_t n_clears;
    uint32_t n_transfers;
    uint32_t n_moves;
};

/*
 * The open plan. The batch is updated as you plan. Once it is published, it stays valid until the
 * first kvshm_step_publish() after its commit.
 */
const struct kvshm_batch *kvshm_plan_batch(const struct kvshm_leader *leader);

/* Copy the plan's input ids in batch order. A pending token or a draft is KVSHM_NO_TOKEN. */
enum kvshm_status kvshm_plan_tokens(const struct kvshm_leader *leader, uint32_t *tokens,
                                    uint32_t capacity);

/* ---- Under an engine that has its own workers: kvshm_seq_set_output(3) ---- */

/*
 * For KVSHM_SEQ_OWN_KEYS, without ranks: the sequence's output from first_token on is `tokens`.
 * They replace the ids that its commits gave, and can be more, because drafts were accepted. If it
 * is running, all but the last of them count as computed.
 * KVSHM_WAIT: seq is in the open plan.
 */
enum kvshm_status kvshm_seq_set_output(struct kvshm_leader *leader, kvshm_seq seq,
                                       uint32_t first_token, const uint32_t *tokens,
                                       uint32_t n_tokens);

/* Like kvshm_seq_lookup(), but in whole blocks, and as if every Mamba state were cached. */
enum kvshm_status kvshm_seq_lookup_attention(struct kvshm_leader *leader, kvshm_seq seq,
                                             uint32_t *hit_tokens);

/*
 * For KVSHM_SLOT_OWN_LOAD: the load has ended, and the KV of the first valid_tokens is in place. If
 * that is short, the sequence goes back to what has arrived, or is preempted.
 * KVSHM_WAIT: seq is in the open plan.
 */
enum kvshm_status kvshm_seq_end_load(struct kvshm_leader *leader, kvshm_seq seq,
                                     uint32_t valid_tokens);

/* ---- Steps in flight: kvshm_step_publish(3) ---- */

/*
 * Hand the plan, which may be empty, and a copy of the payload to the ranks. After a refusal the
 * plan stays open.
 * KVSHM_WAIT: steps_in_flight steps are in flight already.
 * KVSHM_TOO_LARGE: the payload exceeds the leader's payload_bytes.
 */
enum kvshm_status kvshm_step_publish(struct kvshm_leader *leader, const void *payload,
                                     size_t payload_bytes);

/*
 * Wait until every rank is done with the oldest step in flight. batch may be NULL; it is set for
 * KVSHM_TIMED_OUT too.
 * KVSHM_STEP_FAILED: a rank failed it, and kvshm_last_error() has the rank's text.
 */
enum kvshm_status kvshm_step_wait(struct kvshm_leader *leader, uint32_t timeout_ms,
                                  const struct kvshm_batch **batch);

/* For kvshm_step_reply(): the first rank of the last stage, which is rank 0 without a pipeline. */
#define KVSHM_LAST_STAGE UINT32_MAX

/* A rank's reply to that step, aligned to 16 bytes, valid as long as the step's batch is. */
enum kvshm_status kvshm_step_reply(struct kvshm_leader *leader, uint32_t rank, const void **data,
                                   size_t *bytes);

/*
 * Commit the oldest step. `tokens` has 1 + n_drafts ids for each entry: the accepted drafts, the
 * token sampled after them, and KVSHM_NO_TOKEN for the rest. They are appended to the sequence if
 * the entry has KVSHM_ENTRY_SAMPLES. Keys are made from them, so they must be the tokens that the
 * ranks go on with.
 * If an entry's first id is KVSHM_NO_TOKEN, its sequence gets no token from this step, nor from the
 * later steps that are already planned. NULL and 0 mean that for every entry.
 * KVSHM_WAIT: a rank has not finished the step.
 */
enum kvshm_status kvshm_step_commit(struct kvshm_leader *leader, const uint32_t *tokens,
                                    uint32_t n_tokens);

/*
 * For KVSHM_LEADER_COMMITS_EARLY: the engine has run its oldest committed step. This gives
 * inspectors and recordings the times of steps and first tokens, and does not change the cache. The
 * group has stalled if a published step has not run, and nothing has moved for stall_ms.
 */
enum kvshm_status kvshm_step_ran(struct kvshm_leader *leader);

/*
 * Wait until the ranks have finished or failed every step in flight, and drop those steps and the
 * open plan. The keys that they cached are removed, and their sequences are preempted. The group
 * can then go on. After KVSHM_TIMED_OUT, repeat the call: the steps can no longer commit.
 */
enum kvshm_status kvshm_step_discard(struct kvshm_leader *leader, uint32_t timeout_ms);

/* ---- Event loops: kvshm_leader_fd(3) ---- */

/*
 * A descriptor for poll() or epoll, which the leader owns. It becomes readable when a call that
 * timed out may now succeed, and when a rank dies. Then call kvshm_leader_poll().
 */
enum kvshm_status kvshm_leader_fd(struct kvshm_leader *leader, int *fd);

/*
 * Clear the descriptor, and end the transfers that all ranks have reported. Never blocks. After it,
 * repeat your calls with a timeout of 0 until each would wait: only later news makes the descriptor
 * readable again.
 * KVSHM_PEER_DEAD, KVSHM_STALLED: as for a wait, but also while the leader is idle.
 */
enum kvshm_status kvshm_leader_poll(struct kvshm_leader *leader);

/* ---- Messages: kvshm_message_send(3) ---- */

#define KVSHM_MESSAGE_WANTS_REPLY 0x1U /* every rank must answer before the next such message */

/*
 * Send bytes to every rank, in order with the steps. A message of over half of message_bytes is
 * sent in pieces. After KVSHM_TIMED_OUT, repeat the call with the same bytes, and it goes on where
 * it stopped. Until the whole message is sent, steps and other messages are refused.
 */
enum kvshm_status kvshm_message_send(struct kvshm_leader *leader, const void *data, size_t bytes,
                                     uint32_t flags, uint32_t timeout_ms);

/*
 * Wait for a rank's reply to the last message that wanted one. *data is valid until the next such
 * message is sent.
 */
enum kvshm_status kvshm_message_reply(struct kvshm_leader *leader, uint32_t rank,
                                      uint32_t timeout_ms, const void **data, size_t *bytes);

#ifdef __cplusplus
}
#endif
#endif

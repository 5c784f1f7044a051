/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader: it owns the group and its cache, and plans, publishes and commits steps.
 * A handle may move between threads, one user at a time. It does not survive into a forked child.
 * Only the calls that take a timeout ever wait, but for a pause of up to 50 ms for an inspector.
 */
#ifndef KVSHM_LEADER_H
#define KVSHM_LEADER_H

#include <kvshm/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_leader;

/* ---- The group: kvshm_leader_create(3) ---- */

#define KVSHM_LEADER_NO_RANKS 0x1U /* steps commit on the caller's word */
#define KVSHM_LEADER_REPLACE  0x2U /* make a new group in place of one that cannot be adopted */

struct kvshm_leader_opts {
    uint32_t size;
    uint32_t flags;           /* KVSHM_LEADER_* */
    uint32_t n_ranks;         /* default: as the launcher says, or else 1 */
    uint32_t steps_in_flight; /* default 2 */
    uint32_t payload_bytes;   /* per step; default 1 MiB */
    uint32_t reply_bytes;     /* per rank and step; default 64 KiB */
    uint32_t message_bytes;   /* the area that messages stream through; default 1 MiB */
    uint32_t spin_us;         /* before a wait sleeps; default 50, or none if CPUs are few */
    uint32_t stall_ms;        /* a group that owes work and stands still so long; default 5 min */
    /*
     * Let the group outlive any member, with ranks waiting this long for a new leader: see
     * kvshm(7). Default $KVSHM_RECOVERY_MS, or else a death ends the group.
     */
    uint32_t recovery_ms;
    const char *name;                   /* default: as the launcher implies, or else a fresh one */
    const struct kvshm_pool_opts *pool; /* default: left to kvshm_leader_reserve() */
    const char *numa; /* as for a rank; by default the segment is on the node that we run on */
    /* Names the weights and whatever else all KV depends on. Default: what the ranks state. */
    const char *model_id;
};

/* The bytes of /dev/shm that kvshm_leader_create() would take with these options. */
enum kvshm_status kvshm_leader_shm_bytes(const struct kvshm_leader_opts *opts, uint64_t *bytes);

/*
 * Create a group, without waiting for its ranks. A dead group's name is taken over, and a group
 * that waits for a new leader is adopted, cache and all. KVSHM_INVALID: that group has another
 * model or other options. KVSHM_BUSY: a live group has the name. KVSHM_NO_MEMORY: /dev/shm is too
 * small.
 */
enum kvshm_status kvshm_leader_create(const struct kvshm_leader_opts *opts,
                                      struct kvshm_leader **leader);

/*
 * Wait until every rank is there and has reported. With recovery_ms, call it at the start and after
 * each KVSHM_PEER_DEAD: it waits for the dead ranks' successors, and brings all ranks into line.
 * KVSHM_NEVER_FITS: one has no room for the reserved pool. KVSHM_INVALID: one has another model.
 */
enum kvshm_status kvshm_leader_wait_ranks(struct kvshm_leader *leader, uint32_t timeout_ms);

/* Fix the pool's size and reserve it, once. KVSHM_NEVER_FITS: a rank reported too little room. */
enum kvshm_status kvshm_leader_reserve(struct kvshm_leader *leader,
                                       const struct kvshm_pool_opts *opts);

/*
 * End the group. Attached ranks get what was sent, then KVSHM_CLOSED. Its objects are removed,
 * unless a rank has died or stalled. After a kvshm_group_hand_over() it hands the group over
 * instead. Accepts NULL.
 */
void kvshm_leader_close(struct kvshm_leader *leader);

/*
 * Leave the ranks and the cache to a successor, and free the handle. The launcher starts one when
 * this process exits, and counts no restart. Steps in flight are lost, so commit them first.
 * KVSHM_WAIT: a rank has not attached. KVSHM_INVALID: the group has none, or is on several hosts.
 */
enum kvshm_status kvshm_leader_hand_over(struct kvshm_leader *leader);

/*
 * For a leader that fails: free the handle, and leave the group as a crash would. It is closed
 * instead if it has no recovery_ms or a rank has stalled, and later on if this process exits with
 * status 0 before a successor has come. Accepts NULL.
 */
void kvshm_leader_abandon(struct kvshm_leader *leader);

const char *kvshm_leader_name(const struct kvshm_leader *leader);

/* NULL until the pool is reserved. */
const struct kvshm_pool_info *kvshm_leader_pool(const struct kvshm_leader *leader);

struct kvshm_stats {
    uint64_t published; /* the newest step; they count from 1 */
    uint64_t committed; /* the newest step that was committed or discarded */
    uint64_t wait_step; /* that the last KVSHM_WAIT was about; zero if about a transfer */
    uint64_t evictions;
    uint64_t epoch;
    uint64_t loaded_tokens; /* through transfers that have ended */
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
    int32_t blamed_rank;  /* the rank that the last error about a rank named, or -1 */
    const char *warning;  /* why the segment is not placed as it should be, or "" */
    const char *model_id; /* "" if no member has stated one */
};

/* A snapshot, which the next call of this function overwrites. */
const struct kvshm_stats *kvshm_leader_stats(struct kvshm_leader *leader);

/* Forget every key. KVSHM_BUSY: a sequence holds blocks. */
enum kvshm_status kvshm_leader_reset(struct kvshm_leader *leader);

/*
 * Say that the steps published from now on run another model. Later admissions hit nothing from
 * before, and running sequences go on but are no longer cached. The present id changes nothing.
 */
enum kvshm_status kvshm_leader_set_model(struct kvshm_leader *leader, const char *model_id);

/*
 * The same for weights without a name. A leader's epochs never fall, and its present one changes
 * nothing. The first call of a leader that has adopted the group always takes effect.
 */
enum kvshm_status kvshm_leader_set_epoch(struct kvshm_leader *leader, uint64_t epoch);

/* Check every invariant of the cache, in time linear in its size. KVSHM_CORRUPT names a breach. */
enum kvshm_status kvshm_leader_audit(const struct kvshm_leader *leader);

/* ---- Sequences: kvshm_seq_create(3) ---- */

/* A handle. Zero is never valid, and a freed one gives KVSHM_STALE. */
typedef uint64_t kvshm_seq;

#define KVSHM_SEQ_NO_LOOKUP 0x1U /* compute every token, as for prompt logprobs */
#define KVSHM_SEQ_OWN_KEYS  0x2U /* hash nothing: the digests come from kvshm_seq_add_keys() */

/* Prompt tokens that are placeholders for an image, a sound or the like. */
struct kvshm_media {
    uint32_t first_token;
    uint32_t n_tokens;
    const char *id; /* names its content, as a whole cryptographic digest does */
};

/* What a sequence's KV depends on besides its tokens. It hits only blocks that agree in this. */
struct kvshm_key_opts {
    uint32_t size;
    uint32_t n_media;
    const struct kvshm_media *media; /* in order, and not overlapping */
    const char *salt;                /* keeps a tenant's prefixes to itself */
    const char *adapter;
    uint64_t adapter_version; /* for an adapter that is loaded again under its name */
};

struct kvshm_seq_opts {
    uint32_t size;
    uint32_t flags;         /* KVSHM_SEQ_* */
    uint64_t request_id;    /* yours; ranks and messages see it */
    const uint32_t *tokens; /* the prompt; copied */
    uint32_t n_tokens;
    uint32_t max_tokens; /* the most it will compute; default: the pool's max_seq_tokens */
    void *user;
    const struct kvshm_key_opts *keys; /* default: none of that */
    /*
     * A fork. Its prompt is the parent's first parent_tokens and then `tokens`, which may be none.
     * It inherits what keys and encoder_tokens say. If the parent still runs when the fork is
     * admitted, it shares those of the tokens that it has committed, as far as its windows and
     * states allow.
     */
    kvshm_seq parent;
    uint32_t parent_tokens;
    uint32_t encoder_tokens; /* what cross-attention groups hold for it */
};

enum kvshm_seq_state {
    KVSHM_SEQ_WAITING = 0,  /* has no row and no blocks */
    KVSHM_SEQ_RUNNING = 1,  /* admitted */
    KVSHM_SEQ_DRAINING = 2, /* preempted, but a step in flight still uses its blocks */
};

enum kvshm_load_state {
    KVSHM_LOAD_NONE = 0,
    KVSHM_LOAD_OPEN = 1, /* it cannot be extended until the load has ended and its step committed */
    /* It was set back or preempted, and what that step sampled is void. So until it is planned. */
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
    uint32_t n_drafts;         /* among its planned_tokens, in the plan or in flight */
    uint32_t load;             /* enum kvshm_load_state */
};

/*
 * Make a waiting sequence. Its private memory follows its tokens, whatever its max_tokens.
 * KVSHM_NEVER_FITS: it is longer than the pool's max_seq_tokens.
 */
enum kvshm_status kvshm_seq_create(struct kvshm_leader *leader, const struct kvshm_seq_opts *opts,
                                   kvshm_seq *seq);

/*
 * *info is valid until the next kvshm_seq_create(), or until seq is freed. Its tokens and keys can
 * move once, at the first admission or a truncation before that. The old copy stays readable.
 */
enum kvshm_status kvshm_seq_get(const struct kvshm_leader *leader, kvshm_seq seq,
                                const struct kvshm_seq_info **info);

/* The blocks that seq holds in one group, valid until the next call that changes the cache. */
enum kvshm_status kvshm_seq_blocks(const struct kvshm_leader *leader, kvshm_seq seq, uint32_t group,
                                   const int32_t **blocks, uint32_t *n_blocks);

/*
 * Keep the first n_kept tokens of seq and put n_tokens others, or none, behind them. A running
 * sequence may have to compute some kept tokens again, and is preempted if a window or a state has
 * moved past them. KVSHM_WAIT: a step in flight, or the plan, names it.
 */
enum kvshm_status kvshm_seq_truncate(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_kept,
                                     const uint32_t *tokens, uint32_t n_tokens);

/*
 * For KVSHM_SEQ_OWN_KEYS: add the digests, KVSHM_KEY_BYTES each, of the next n_keys complete runs
 * of hash_tokens. Each must be a strong hash of the whole prefix and of all that its KV depends on.
 * They may cover the tokens that its next commit appends; those that it does not reach are dropped.
 */
enum kvshm_status kvshm_seq_add_keys(struct kvshm_leader *leader, kvshm_seq seq,
                                     const uint8_t *digests, uint32_t n_keys);

/*
 * How many leading tokens an admission would hit now. Has no side effects. *junction_tokens, which
 * may be NULL, is a longer prefix that only some groups have, or zero: a step that ends there lets
 * the others cache it.
 */
enum kvshm_status kvshm_seq_lookup(struct kvshm_leader *leader, kvshm_seq seq, uint32_t *hit_tokens,
                                   uint32_t *junction_tokens);

/*
 * Withdraw seq from the open plan, and release its row and blocks once no step in flight names
 * it. It keeps its tokens and can be admitted again. KVSHM_BUSY: as for kvshm_seq_withdraw().
 */
enum kvshm_status kvshm_seq_preempt(struct kvshm_leader *leader, kvshm_seq seq);

/* The same, but the sequence ends: its handle goes stale and its further output is dropped. */
enum kvshm_status kvshm_seq_free(struct kvshm_leader *leader, kvshm_seq seq);

/* ---- Keeping blocks: kvshm_seq_retain(3) ---- */

#define KVSHM_RETAIN_PIN 0x1U /* hold them, so that they cannot be evicted */
#define KVSHM_RETAIN_END 0x2U /* end the claims on the range instead; its blocks stay cached */

struct kvshm_retain_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_RETAIN_* */
    uint32_t first_token;
    uint32_t n_tokens;  /* default: all the rest */
    uint32_t level;     /* from 1, the default, to KVSHM_MAX_LEVEL, which is evicted last */
    uint32_t expiry_ms; /* default: 5 min, or never for a pin */
};

/*
 * Keep the blocks that committed steps have cached for a range of seq's tokens, whoever computed
 * them. The claim outlives seq. opts and n_blocks may be NULL. KVSHM_TOO_LARGE: over
 * max_pinned_blocks.
 */
enum kvshm_status kvshm_seq_retain(struct kvshm_leader *leader, kvshm_seq seq,
                                   const struct kvshm_retain_opts *opts, uint32_t *n_blocks);

/*
 * End all claims on the blocks of a waiting sequence's tokens from first_token on, and empty those
 * that nobody holds, as when a conversation is over. n_blocks, which counts those, may be NULL.
 */
enum kvshm_status kvshm_seq_forget(struct kvshm_leader *leader, kvshm_seq seq, uint32_t first_token,
                                   uint32_t *n_blocks);

/* ---- Planning a step: kvshm_seq_admit(3) ---- */

/* Plan fewer tokens than asked for, but some, if that leaves a Mamba state that can be cached. */
#define KVSHM_SLOT_ALIGN 0x1U

struct kvshm_slot_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_SLOT_* */
    /*
     * How many leading tokens, in all, a source outside the pool has KV for. Those beyond what is
     * computed or hit count as computed, so in this step the ranks must load them into all the
     * blocks that the row keeps at that length. The sequence's last token is always left to
     * compute.
     */
    uint32_t external_tokens;
    uint32_t lookahead_tokens; /* spare slots beyond the scheduled tokens */
    uint32_t draft_tokens; /* drafts to verify behind an extension by the sequence's last token */
    uint32_t unused;
};

/*
 * Give a waiting sequence a row and its longest cached prefix, and add up to max_tokens of the
 * rest to the plan, as far as the step has room. opts and entry may be NULL.
 * KVSHM_NO_ROOM: too few blocks or rows are free. KVSHM_WAIT: a step in flight may free enough,
 * the open plan has yet to write what the hit starts from, or the sequence is draining.
 */
enum kvshm_status kvshm_seq_admit(struct kvshm_leader *leader, kvshm_seq seq, uint32_t max_tokens,
                                  const struct kvshm_slot_opts *opts, struct kvshm_entry *entry);

/*
 * Add the next n_tokens of a running sequence to the plan, with room for them in every group.
 * They are tokens that it has, or the one token that a step in flight is sampling.
 * KVSHM_NO_ROOM as above. KVSHM_WAIT as above, or it has drafts in flight. KVSHM_ROW_FULL,
 * KVSHM_NEVER_FITS and KVSHM_TOO_LARGE: it would outgrow its row, the pool, or its own or the
 * step's limit.
 */
enum kvshm_status kvshm_seq_extend(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens,
                                   const struct kvshm_slot_opts *opts);

/*
 * Extend each sequence in turn, by one token if n_tokens is NULL. Stops at the first refusal and
 * returns it; the *n_done before it stay planned. opts, which apply to each, and n_done may be
 * NULL.
 */
enum kvshm_status kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                        const uint32_t *n_tokens, uint32_t n_seqs,
                                        const struct kvshm_slot_opts *opts, uint32_t *n_done);

/*
 * Undo the admission or extension of seq in the open plan, and take back the keys it gave.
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
    const struct kvshm_transfer *transfers; /* these two are filled in as it is published */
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
 * The open plan. The batch follows further planning, and once it is published it stays valid until
 * the first kvshm_step_publish() after its commit.
 */
const struct kvshm_batch *kvshm_plan_batch(const struct kvshm_leader *leader);

/* Gather the plan's n_tokens input ids in order; KVSHM_NO_TOKEN if pending or a draft. */
enum kvshm_status kvshm_plan_tokens(const struct kvshm_leader *leader, uint32_t *tokens,
                                    uint32_t capacity);

/* ---- Steps in flight: kvshm_step_publish(3) ---- */

/*
 * Hand the plan, which may be empty, and a copy of the payload to the ranks. KVSHM_WAIT: the ring
 * is full. KVSHM_TOO_LARGE: the payload is. Either way the plan stays open.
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

/* A rank's reply to that step, aligned to 16 bytes, valid as long as the step's batch is. */
enum kvshm_status kvshm_step_reply(struct kvshm_leader *leader, uint32_t rank, const void **data,
                                   size_t *bytes);

/*
 * Commit the oldest step. tokens has 1 + n_drafts ids for each entry: the drafts that were
 * accepted, the token sampled behind them, and KVSHM_NO_TOKEN for the rest. They are appended if
 * the entry samples. Keys are made from them, so they must be the ones that the ranks used. If the
 * first is KVSHM_NO_TOKEN, or with NULL and 0 for all, nothing is appended, nor by the steps
 * planned so far. KVSHM_WAIT: a rank is not done.
 */
enum kvshm_status kvshm_step_commit(struct kvshm_leader *leader, const uint32_t *tokens,
                                    uint32_t n_tokens);

/*
 * Wait until the ranks are through with every step in flight, then drop those steps and the open
 * plan. Their keys are taken back and their sequences are preempted. The group can go on.
 * After KVSHM_TIMED_OUT, repeat the call: the steps can no longer commit.
 */
enum kvshm_status kvshm_step_discard(struct kvshm_leader *leader, uint32_t timeout_ms);

/* ---- Messages: kvshm_message_send(3) ---- */

#define KVSHM_MESSAGE_WANTS_REPLY 0x1U /* every rank must answer before the next such message */

/*
 * Send bytes to every rank, in order with the steps. A message over half of message_bytes streams
 * in pieces: after KVSHM_TIMED_OUT, repeat the call with the same bytes and it goes on where it
 * stopped. Until it is through, no step or other message can follow.
 */
enum kvshm_status kvshm_message_send(struct kvshm_leader *leader, const void *data, size_t bytes,
                                     uint32_t flags, uint32_t timeout_ms);

/* Wait for a rank's reply to the last message that wanted one. It lasts until the next such. */
enum kvshm_status kvshm_message_reply(struct kvshm_leader *leader, uint32_t rank,
                                      uint32_t timeout_ms, const void **data, size_t *bytes);

#ifdef __cplusplus
}
#endif
#endif

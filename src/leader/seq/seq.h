/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader's sequences. Only the files of this folder change these structs; the layers above may
 * read them. All of it is private memory, so it ends with the leader.
 *
 * A sequence is WAITING until it is admitted, which gives it a row and makes it RUNNING. When it is
 * preempted or finished it is DRAINING, until the last step that names it is over. Then it gives up
 * its row and is WAITING again, or, if it was freed, its record is reused.
 */
#ifndef KVS_LEADER_SEQ_SEQ_H
#define KVS_LEADER_SEQ_SEQ_H

#include "shm/format.h"
#include "src/base/error.h"
#include "src/cache/row.h"
#include "src/leader/peers/timing.h"

struct kvs_seq {
    /* The dense passes of a step touch only the first two cache lines, which end inside `undo`. */
    _Alignas(64) struct kvshm_seq_info info;
    uint64_t last_step; /* the newest step that names it, which may be the open plan */
    struct kvs_row_state row_state;
    uint32_t generation; /* the upper half of its handle; the lower half is its index */
    uint32_t max_tokens;
    uint32_t last_token; /* a copy, so that planning need not touch the page of its tokens */
    /*
     * Above zero only if the sequence is decoding: it runs, has no load, has had an output, and
     * only its last token has no committed KV. That lets it be planned in a dense pass. It is
     * committed in one as long as it stays below this length, at which it next has a key to
     * compute, or a block to release or to save. kvs_seq_end_commit() works it out, and zero is
     * always safe.
     */
    uint32_t quiet_tokens;
    bool freed;
    bool is_finished; /* it will never run again; every freed sequence is */
    bool was_counted; /* an admission of it has been published, and is in the totals */
    bool drafted;     /* its last committed step had drafts, so only the ranks can find its state */

    /* What it was before it entered the open plan, in case it is withdrawn. */
    struct {
        uint64_t last_step;
        uint32_t planned_tokens;
        bool allocated; /* its entry has called the allocator */
        struct kvs_row_state row_state;
    } undo;

    /* A block boundary needs these too. */
    struct kvs_key *keys;
    uint32_t *tokens;
    uint64_t model_generation;  /* of the model that its keys were made for */
    uint64_t first_output_step; /* zero until it has had an output */
    uint16_t flags;             /* KVSHM_SEQ_* */
    bool has_own_load;          /* the engine has yet to call kvshm_seq_end_load() */
    bool has_reached; /* a step since its admission had reach_tokens, so it counts as `drafted` */
    uint32_t prompt_tokens;
    uint32_t junction_tokens; /* of its last admission's hit */
    uint32_t encoder_tokens;
    struct kvs_key_context context;

    /* See memory.h. */
    struct {
        void *heap;               /* the media and the texts; at first the keys and tokens too */
        void *mapping;            /* the keys and tokens, unless it is NULL */
        uint32_t capacity_tokens; /* above max_tokens once it has been admitted */
    } memory;
    char *adapter;    /* KVS_ADAPTER_BYTES, for events */
    const void *data; /* the engine's bytes for the ranks */
    uint32_t data_bytes;

    uint64_t created_ns;
    uint32_t hit_tokens;     /* its part of the total of that name */
    bool is_victim;          /* only within kvs_seqs_count_victims() */
    bool is_untold;          /* it is in the list of kvs_rows.first_untold */
    uint32_t waiting_tokens; /* its part of the total of that name */
    uint32_t parent_tokens;  /* for a fork: how many tokens it has from its parent */
    kvshm_seq parent;
    uint32_t parent_cuts;     /* the parent's n_cuts at the fork */
    uint32_t n_cuts;          /* how many truncations have taken tokens away */
    uint32_t last_cut_tokens; /* how many tokens the latest of them kept */
    uint32_t parent_row;      /* the row that its last admission shared, or KVSHM_NO_ROW */
    uint32_t next_free;       /* links the unused records, and the untold ones */
    uint64_t draining_blocks; /* its part of kvs_rows.draining_blocks */
    uint64_t reserved_blocks; /* and of kvs_rows.reserved_blocks */

    /* Only the files of src/leader/store/ change these. */
    struct kvs_seq_store {
        uint64_t fetch_bytes; /* that were read ahead for it, and that it has yet to use */
        kvshm_seq awaited;    /* whose load it last waited to share */
        uint32_t awaited_at;  /* its hit in the pool at that time */
        uint16_t n_fetches;   /* since its last admission */
        bool is_fetching;
        uint64_t queued_end;  /* its commands are among the first this many of the backlog */
        uint64_t command_end; /* and of the ring; zero until that is known */
    } store;

    /* Its last load: see load.h. */
    struct {
        uint64_t ticket;       /* zero once the load has ended, or the sequence has left its row */
        uint32_t local_tokens; /* the load is of the tokens from here */
        uint32_t n_tokens;     /* up to here */
        uint32_t valid_tokens; /* and the ranks got this far */
        bool is_async;
        bool counts_as_hit; /* it came with the sequence's first admission */
    } load;
};

/* How far the steps have got. They count from 1, and the open plan is step published + 1. */
struct kvs_timeline {
    uint64_t published;
    uint64_t committed; /* or discarded */
};

/* The rows of the block tables, and the blocks that are about to change hands. See rows.h. */
struct kvs_rows {
    uint32_t *free; /* a stack */
    uint32_t n_free;
    struct kvshm_row_event *released; /* since the last publication, for the next frame */
    uint32_t n_released;
    struct kvshm_row_event *finished; /* those of them that will not be back */
    uint32_t n_finished;
    /* Sequences that finished while they were preempted, and that no frame has listed yet. */
    uint32_t first_untold;
    uint32_t n_untold;
    uint32_t n_draining;
    uint64_t draining_blocks; /* held by the draining sequences */
    uint64_t drain_step;      /* once this has committed, none of them is left */
    uint64_t reserved_blocks; /* what admitted sequences were promised, and have yet to take */
};

struct kvs_seqs {
    struct kvs_seq *records;
    uint32_t n_records;
    uint32_t free_record;
    struct kvs_rows rows;

    struct kvs_cache *cache;
    const struct kvs_timeline *timeline;
    struct kvs_totals *totals;
    struct kvs_timing timing;
    uint32_t max_data_bytes;
    const char *group_name; /* of the worker group, for messages */

    uint64_t model_generation; /* goes up whenever `origin` changes */
    struct kvs_key_origin origin;

    /* Unused mappings for tokens, kept so that most admissions make no system call. */
    struct {
        void *mappings[16];
        uint32_t n;
    } spares;
};

/* Fail with the request's id in front of the message. */
#define KVS_FAIL_SEQ(status, seq, format, ...)                                                     \
    KVS_FAIL(status, "request %" PRIu64 ": " format, (seq)->info.request_id, __VA_ARGS__)

/* The same for a message that is already set. */
#define KVS_BLAME_SEQ(status, seq) KVS_FAIL_SEQ(status, seq, "%s", kvshm_last_error())

/* The record behind a handle that the library itself has kept. It may have been reused since. */
static inline struct kvs_seq *kvs_seq_record(const struct kvs_seqs *seqs, kvshm_seq handle)
{
    return &seqs->records[(uint32_t)handle];
}

/* The record behind a caller's handle, or KVSHM_STALE. */
static inline enum kvshm_status kvs_seq_find(const struct kvs_seqs *seqs, kvshm_seq handle,
                                             struct kvs_seq **seq)
{
    if ((uint32_t)handle >= seqs->n_records || kvs_seq_record(seqs, handle)->freed ||
        kvs_seq_record(seqs, handle)->generation != handle >> 32)
        return KVS_FAIL(KVSHM_STALE, "sequence %#" PRIx64 " was freed, or is not of group \"%s\"",
                        handle, seqs->group_name);
    *seq = kvs_seq_record(seqs, handle);
    return KVSHM_OK;
}

static inline bool kvs_seq_is_in_plan(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    return seq->last_step > seqs->timeline->published;
}

/* Whether the open plan or a step in flight names it. */
static inline bool kvs_seq_is_busy(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    return seq->last_step > seqs->timeline->committed;
}

/* Bring the totals of waiting sequences up to date, after a change of its state or its length. */
static inline void kvs_seq_show_waiting(const struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    uint32_t before = seq->waiting_tokens;
    uint32_t now =
        seq->is_finished || seq->info.state == KVSHM_SEQ_RUNNING ? 0 : seq->info.n_tokens;

    kvs_total_add(&seqs->totals->waiting_seqs, (uint64_t)(now > 0) - (before > 0));
    kvs_total_add(&seqs->totals->waiting_tokens, (uint64_t)now - before);
    seq->waiting_tokens = now;
}

/* Whether the model has changed since its keys were made. */
static inline bool kvs_seq_is_stale(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    return seq->model_generation != seqs->model_generation;
}

#endif

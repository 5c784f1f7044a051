/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The format of a worker group's two shared-memory objects. The leader writes the main object,
 * which ranks map read-only. Each rank writes its own part of the sync object.
 *
 *   /kvshm.NAME        header | message ring || step ring | events | cache
 *   /kvshm.NAME.sync   rank 0's part | rank 1's part | ... | the inspectors' part
 *
 * What follows "||" is added when the pool is reserved. The step ring has steps_in_flight entries,
 * and each holds one step's frame and block tables. Every boundary between regions is a multiple of
 * KVS_REGION_BYTES, so that each can be mapped alone on any page size. No offset is stored: each
 * process derives them from the sizes in the header, after checking those.
 *
 * Any process may die between two stores, so no lock guards the data. Three rules do instead, and
 * the comment above each struct says how they apply to it.
 *
 *   1. A field has one writer at a time. The few fields that two processes write say so.
 *   2. The writer fills in its data first, and then stores a counter with release order. A reader
 *      loads that counter with acquire order before it reads the data. We say that the counter
 *      "announces" the data. What a dead writer left unfinished was never announced.
 *   3. Only the kernel says who is alive (shm/liveness.h). A wait for a counter also probes the
 *      other process's lock, so a death ends the wait.
 *
 * An atomic_load() or atomic_store() that names no order is sequentially consistent, so it serves
 * as the acquire or the release. Times are in nanoseconds of the host's monotonic clock. An
 * inspector is an outside process that examines a worker group, such as `kvshm top`.
 */
#ifndef KVS_SHM_FORMAT_H
#define KVS_SHM_FORMAT_H

#include <stdalign.h>
#include <stdatomic.h>

#include <kvshm/events.h>
#include <kvshm/inspect.h>
#include <kvshm/worker.h>

#include "shm/histogram.h"
#include "shm/wakeup.h"

#define KVS_MAGIC        UINT64_C(0x0a0d206d6873766b) /* "kvshm \r\n" */
#define KVS_FORMAT       2U
#define KVS_REGION_BYTES 65536U

/*
 * Offsets in /kvshm.NAME that serve as byte-range locks. In the sync object, rank r locks byte r.
 */
enum {
    KVS_LOCK_NAME = 0,    /* its holder alone may fill or unlink the objects */
    KVS_LOCK_LEADER = 1,  /* held for as long as the leader lives */
    KVS_LOCK_READERS = 2, /* shared by the readers of events */
};

/* In the sync object: held by the inspector that asks for a pause. */
#define KVS_LOCK_PAUSE KVSHM_MAX_RANKS

/* In the sync object: held by the one recorder. */
#define KVS_LOCK_RECORDER (KVSHM_MAX_RANKS + 1)

/*
 * In the sync object: held for as long as the device of one process of rank r may write to a store,
 * which can be after that process has died (shm/anchor.h). `restarts` says which process.
 */
#define KVS_LOCK_DEVICE(r, restarts) (((uint64_t)(r) + 1) << 32 | (restarts))

/*
 * The worker group's sizes. The leader that creates the objects writes them once, before `magic`,
 * and no later leader changes them. Every other process copies them after it has seen `magic`,
 * checks the copy (shm/limits.h) and uses only that. So a stray write here cannot move a running
 * process's bounds.
 */
struct kvs_params {
    uint32_t n_ranks;
    uint32_t steps_in_flight; /* step s uses entry s % steps_in_flight of the step ring */
    uint32_t payload_bytes;
    uint32_t reply_bytes;
    uint32_t message_bytes;
    uint32_t stall_ms;
    uint32_t recovery_ms;
    uint32_t n_stages;  /* divides n_ranks: see shm/stages.h */
    uint32_t n_beacons; /* only without ranks; each has a rank's part, and uses only its progress */
};

/* The ranks or the beacons: those that have a part of the sync object, and that inspectors show. */
static inline uint32_t kvs_params_workers(const struct kvs_params *params)
{
    return params->n_ranks + params->n_beacons;
}

/* How a rank finds a token's slot in one cache group. See struct kvshm_view. */
struct kvs_group_shape {
    uint32_t content;
    uint32_t n_blocks;
    uint32_t row_width;  /* in blocks of the pool, each of which is `split` kernel blocks */
    uint32_t fold_cells; /* if not zero, its rows are folded into as many: src/base/folded_row.h */
    uint32_t kernel_block_tokens;
    uint32_t split;
    uint32_t cp_ranks;
    uint32_t cp_interleave;
    uint32_t tokens_per_slot;
    uint32_t checkpoint_align;
    uint32_t stages;      /* a bit for each stage whose ranks have the group */
    uint32_t span_tokens; /* these three are for readers, and for a new leader to compare */
    uint32_t flags;       /* KVSHM_GROUP_* */
    char kind[16];
};

/* See shm/event_log.h. */
struct kvs_event_shape {
    uint32_t n_ring_entries; /* zero with events off */
    uint32_t n_entries;      /* of the catalogue */
    uint32_t max_tokens;     /* in an event */
};

/*
 * The pool's sizes. The leader writes them before it sets `reserved`, and they never change after
 * that. If it dies before setting `reserved`, nobody has used them, and the next leader writes them
 * afresh. As with struct kvs_params, readers use only a private copy that they have checked.
 */
struct kvs_shape {
    struct kvshm_pool_info pool;
    uint32_t model_tokens; /* the option max_seq_tokens, which a small pool can fall short of */
    uint32_t max_clears;
    uint32_t max_moves; /* zero without a store or a connector */
    uint32_t has_connector;
    uint32_t host_blocks;
    char store[KVSHM_MAX_NAME + 4]; /* the name of a shared one, or empty */
    uint32_t kv_format;             /* a short digest, for a new leader to compare */
    uint32_t n_partial_keys;
    uint32_t caching;
    char eviction[16];
    struct kvs_event_shape events;
    struct kvs_group_shape groups[KVSHM_MAX_GROUPS];
};

/*
 * Statistics. The leader is their only writer, and a new leader goes on from the values that it
 * finds. Nothing in the protocol depends on them, so they need no ordering. Each is read whole, but
 * two may be from different moments, and a leader that dies between two updates leaves them
 * slightly inconsistent.
 */
struct kvs_totals {
    _Atomic uint64_t admissions; /* published ones; these three count a sequence only once */
    _Atomic uint64_t prompt_tokens;
    _Atomic uint64_t hit_tokens;
    _Atomic uint64_t readmissions;
    _Atomic uint64_t loaded_tokens;
    _Atomic uint64_t saved_blocks;
    _Atomic uint64_t pauses;
    _Atomic uint32_t used_rows;
    _Atomic uint32_t open_transfers;
    _Atomic uint64_t generated_tokens;
    _Atomic uint64_t preemptions;
    _Atomic uint64_t waiting_seqs;   /* neither running nor ended; a new leader starts at zero */
    _Atomic uint64_t waiting_tokens; /* of those sequences */
    _Atomic uint64_t running_seqs;   /* `used_rows` also counts those that are draining */
    struct kvs_histogram step_time;  /* as in struct kvshm_report */
    struct kvs_histogram first_token_time; /* from a sequence's creation to its first output */
};

/* The model identity and the epoch, which go into every prefix key. A rank states only the id. */
struct kvs_model {
    uint64_t epoch;
    uint32_t epoch_leader;   /* `leader_restarts` of the leader that set the epoch */
    uint32_t has_bare_epoch; /* the epoch was set after the id, which so names other weights */
    uint32_t unused;
    char id[KVSHM_MAX_MODEL_ID + 4]; /* empty if none is stated */
};

/* A model that can be replaced while others read it. shm/model.h says why that is safe. */
struct kvs_model_record {
    _Atomic uint64_t n_changes;
    struct kvs_model versions[2];
};

#define KVS_TROUBLE_BYTES 256U
#define KVS_WARNING_BYTES 160U

/* A struct kvs_anonymous_id. `instance` announces `id`. */
struct kvs_shared_id {
    _Atomic uint64_t instance;
    _Atomic uint64_t id;
};

/*
 * How the worker group uses its store. Only the leader writes it.
 *
 * An object in a shared store has a part for each rank that has its cache group: see shm/stages.h.
 * `part_sums` changes only while no transfer is open, and a published step announces it. `space` is
 * for readers of events: its sequence lock is odd while it changes, and it is all zeros while the
 * store is not used.
 */
struct kvs_store_use {
    struct kvs_shared_id index; /* of a private store; the ranks hold it for the next leader */
    _Atomic uint32_t n_resets;  /* a private store's keys depend on this */
    _Atomic uint32_t was_reset; /* and no model has been stated since */

    /* Which ranks have been replaced. Once all have, it starts again from none. */
    _Atomic uint8_t was_replaced[KVSHM_MAX_RANKS];

    _Atomic uint64_t space_changes;
    uint8_t space[KVSHM_KEY_BYTES];

    /* Statistics, as in struct kvs_totals. */
    _Atomic uint64_t dropped_saves; /* of blocks, for lack of an answer or of room in a queue */
    _Atomic uint64_t fetches;       /* times that a request has asked the disk or the remote */
    _Atomic uint64_t late_fetches;  /* those that were given up */
    char trouble[KVS_TROUBLE_BYTES];

    uint64_t part_sums[KVSHM_MAX_RANKS + 1]; /* the bytes of the parts of all ranks before each */
};

/*
 * How long the leader has been waiting for a transfer to end. Only the leader writes it, and only
 * stall detection reads it (shm/stall.c). The fields are read one by one, so a reader may combine
 * two waits and name the wrong rank; it checks `rank` before using it as an index. A leader that
 * dies leaves its last wait here, and the next one clears `first_ns` as it begins its recovery.
 */
struct kvs_transfer_wait {
    _Atomic uint64_t first_ns; /* when the wait began; zero once a transfer has ended */
    _Atomic uint64_t last_ns;
    _Atomic uint32_t rank;
};

/*
 * The start of the main object. Every field is written by the process that holds KVS_LOCK_NAME, so
 * there is one writer at a time. That is the leader, or on another host the relay that acts for it.
 * When there is no leader, the calls of shm/leftovers.h take the lock to set `closed` or
 * `is_erased`.
 *
 * The leader stores each of these with release order, and a rank loads it with acquire order:
 *
 *   magic          announces `format`, `instance`, `params` and the sync object
 *   reserved       announces `shape` and the regions that come with the pool
 *   published      announces a step's frame and tables (struct kvs_frame_head)
 *   message_head   announces bytes of the message ring (shm/mailbox.h)
 *   closed         announces that the counters are final, so a rank polls them once more
 *
 * None of them goes back, so a stale value only makes a rank wait until its next poll. The same
 * holds for `aborted`, which announces no data.
 *
 * `changes` is a sequence lock over the cache, for inspectors. The leader makes it odd, issues a
 * release fence, changes the cache, and makes it even with a release store. An inspector loads it
 * with acquire order, copies the cache, issues an acquire fence, and keeps the copy only if the
 * number is unchanged. A failed copy costs the inspector a retry, and may make it ask for a pause
 * (struct kvs_requests).
 *
 * The fields for stall detection are read one by one, and may be from different moments. They
 * decide only whether a stall is reported and who is named. `warning` and `trouble` are plain text
 * that a reader may see half written, so it never reads past their size, and only shows them.
 *
 * If the leader dies before it stores `magic`, no rank has attached, and the next leader removes
 * the objects. If it dies later, each counter still announces only complete data. The cache may be
 * half changed, so a new leader always rebuilds it, trusting only the steps up to `committed`, and
 * runs a recovery (shm/recovery.h) before it publishes a step.
 */
struct kvs_header {
    _Atomic uint64_t magic; /* zero until the leader has set the objects up */
    uint32_t format;
    _Atomic int32_t leader_pid; /* for messages only: it means nothing in another pid namespace */
    uint64_t instance;          /* tells this worker group from an earlier one of its name */
    struct kvs_params params;

    /* A waiting rank polls this cache line. */
    alignas(64) _Atomic uint64_t published; /* the newest step that ranks may take; from 1 */
    _Atomic uint64_t message_head;          /* the bytes ever written to the message ring */
    _Atomic uint64_t aborted;               /* the steps up to this one will be discarded */
    _Atomic uint32_t reserved;              /* 1 once the pool exists */
    _Atomic uint32_t closed;                /* 1 once the worker group is closed */
    _Atomic uint32_t recovery_generation;   /* odd during a recovery: see shm/recovery.h */

    alignas(64) _Atomic uint64_t committed;
    _Atomic uint64_t changes;                           /* odd while the cache changes */
    _Atomic uint64_t published_ns[KVSHM_MAX_IN_FLIGHT]; /* for each ring entry */
    struct kvs_totals totals;

    /*
     * For stall detection: see shm/stall.h. A "question" is a message that wants a reply. Each rank
     * counts its replies in `answered`, and both counts restart at a recovery.
     */
    alignas(64) _Atomic uint64_t n_questions; /* the questions sent so far */
    _Atomic uint64_t questioned_ns;           /* when the last of them was sent */
    _Atomic uint64_t mailed_ns;               /* when a relay last passed on a piece of a message */
    _Atomic uint64_t recovering_ns;           /* when the last recovery began */
    _Atomic uint32_t is_sending;              /* a message is partly sent */
    struct kvs_transfer_wait transfer_wait;

    /* If the leader commits early: the oldest step that the engine has yet to run, or zero. */
    _Atomic uint64_t running_step;
    _Atomic uint64_t running_since_ns; /* its publication, or the previous step's end if later */

    alignas(64) _Atomic uint64_t paused_for; /* the last kvs_requests.pause that was granted */
    _Atomic uint32_t leader_restarts;
    _Atomic uint32_t has_unadopted_pool;    /* a new leader has yet to take over the pool */
    _Atomic uint32_t successor_is_starting; /* a new leader lacks its ranks or its pool */
    _Atomic uint32_t n_rank_waits; /* calls of kvshm_leader_wait_ranks that have succeeded */
    _Atomic uint32_t handed_over;  /* the term of the last leader that left on purpose */
    _Atomic uint32_t is_erased;    /* the engine's data was erased after a crash */

    /* The prefix cache no longer matches the ranks' KV, and has yet to be dropped. */
    _Atomic uint32_t must_drop_cache;
    /* Each rank's `restarts`, as of the last recovery. */
    _Atomic uint32_t admitted[KVSHM_MAX_RANKS];

    uint32_t is_relayed; /* a relay writes this segment, which has no events and no cache */
    char warning[KVS_WARNING_BYTES];
    char trouble[KVS_TROUBLE_BYTES]; /* the first death or stall since the last commit */

    alignas(64) struct kvs_model_record model;
    alignas(64) struct kvs_store_use store;
    alignas(64) struct kvs_shape shape;
};

/* The present or last leader's "term": 1 for the first leader, 2 for the next, and so on. */
static inline uint32_t kvs_header_term(const struct kvs_header *header)
{
    return atomic_load(&header->leader_restarts) + 1;
}

/*
 * A frame describes one step. This head counts the arrays that follow it at fixed places (struct
 * kvs_frame). Only the leader writes a frame and its tables, and ranks read them in place.
 *
 * The leader fills the ring entry and then stores `published` with release order, which pairs with
 * the acquire in kvs_step_reader_has_next(). It neither erases nor refills the entry until it has
 * seen every rank's `done` reach that step; its acquire pairs with the release in
 * kvs_step_reader_finish(). So no rank reads a frame that is changing, and no read can be torn. A
 * rank still checks each frame (shm/frame_check.h), in case a bug has damaged it.
 *
 * A leader that dies while it fills an entry has not published it, so no rank reads it. Each
 * entry's tables are kept up to date by edits, and may be half edited then. So a new leader zeroes
 * all tables once the ranks have joined its recovery, and each rank's next upload sends every row.
 * tests/shm/ring.pml is a model of the ring.
 */
struct kvs_frame_head {
    uint64_t step;
    uint32_t n_entries;
    uint32_t n_released;
    uint32_t n_started;
    uint32_t n_edits;
    uint32_t n_copies;
    uint32_t n_clears;
    uint32_t n_transfers;
    uint32_t n_moves;
    uint32_t payload_bytes;
    uint32_t model_id_bytes;
    uint32_t n_finished;
    uint32_t data_bytes; /* of the started sequences, each rounded up to KVS_DATA_ALIGN */
    /* The store's transfers and moves come last, and are for this lease: see src/store/lease.h. */
    uint32_t n_store_transfers;
    uint32_t n_store_moves;
    uint64_t store_lease;
};

#define KVS_DATA_ALIGN 16U

/*
 * A run of cells in one row of a cache group's block table that differ from the previous step's.
 * The first n_ids of them have their ids in the step's table, and the others hold the null block.
 */
struct kvs_edit {
    uint32_t group;
    uint32_t row;
    uint32_t start;
    uint32_t n_cells;
    uint32_t n_ids;
};

#define KVS_ADAPTER_BYTES 64

/* As struct kvshm_event. */
struct kvs_event {
    uint16_t type;
    uint16_t group;
    uint32_t first_token;
    uint32_t n_tokens;
    uint32_t n_peeked;
    uint8_t key[KVSHM_KEY_BYTES];
    uint8_t parent[KVSHM_KEY_BYTES];
    char adapter[KVS_ADAPTER_BYTES];
};

/* An entry of the event ring or of the catalogue. shm/event_log.h says why it is safe to read. */
struct kvs_event_record {
    _Atomic uint64_t number; /* announces the rest; zero while the entry changes or is unused */
    struct kvs_event event;
    uint32_t tokens[];
};

/* Precedes each piece of a message in the message ring. shm/mailbox.h says why it is safe. */
struct kvs_piece {
    uint64_t after_step; /* the newest step published before the message */
    uint32_t message_bytes;
    uint32_t offset;
    uint32_t piece_bytes;
    uint32_t wants_reply;
    uint64_t sent_ns;
};

enum kvs_phase {
    KVS_PHASE_ABSENT = 0,
    KVS_PHASE_STARTING = 1,
    KVS_PHASE_IDLE = 2,
    KVS_PHASE_RUNNING = 3,
    KVS_PHASE_LISTENING = 4, /* waiting for a message in the middle of a step */
    KVS_PHASE_DETACHED = 5,
    KVS_PHASE_REMOTE = 6, /* on another host; a relayed segment knows no more than that */
};

#define KVS_PHASE_BYTES   32U
#define KVS_FAILURE_BYTES 255U
#define KVS_COMM_ID_BYTES 128U
#define KVS_HOST_BYTES    64U
#define KVS_CPUS_BYTES    64U

#define KVS_UNLIMITED UINT32_MAX

/* Says that a rank has finished its share of a transfer. See `reports` in struct kvs_rank. */
struct kvs_report {
    uint32_t ticket; /* the low 32 bits of the ticket */
    uint32_t valid_tokens;
};

/*
 * The start of one rank's part of the sync object. A struct kvs_reply and its bytes follow for each
 * entry of the step ring, and once more for the reply to a message.
 *
 * The leader initialises `instance`, the NUMA nodes and the wakeups before it stores `magic`. After
 * that the writer is the rank, whose liveness lock keeps out a second one. For a rank on another
 * host it is the relay, which sets `host` and takes the lock on the rank's behalf. Only the wakeups
 * (shm/wakeup.h) and the replies are written from both sides.
 *
 * The rank stores each of these with release order, and the leader loads it with acquire order:
 *
 *   done                  announces a step's reply, and that the rank no longer uses its frame
 *   message_tail          announces that the rank no longer reads those bytes of the message ring
 *   answered              announces the reply to a question
 *   n_reports             announces entries of `reports`
 *   n_orphans             at zero, announces that no orphan uses its blocks any more
 *   recovery_generation   announces that the counters are set for that recovery
 *
 * A stale value only makes the leader wait longer before it reuses memory or reads a reply. An
 * entry of `reports` is not overwritten before the leader has read it, because the leader never has
 * more transfers open than the ring has entries.
 *
 * The phase and the times are for stall detection and for messages. They are read one by one, so a
 * reader may pair a new phase with an old time. `failed_step` announces `failure`, but a later
 * failure overwrites that text. So any text here may be seen half written; readers never go past
 * its size, and only show it. shm/model.h and workers/nccl/rendezvous.h cover `model` and the NCCL
 * fields.
 *
 * A rank that dies between two stores leaves counters that announce only complete data, and the
 * leader finds its lock free. It takes the lock before it leaves KVS_PHASE_ABSENT, so a free lock
 * in any other phase means that the process is gone. A replacement increments `restarts`, and takes
 * no step until the leader has admitted it (shm/recovery.h).
 */
struct kvs_rank {
    /* A waiting leader polls this cache line. */
    _Atomic uint64_t done;         /* the newest step that the rank has finished */
    _Atomic uint64_t message_tail; /* the bytes of the message ring that it has read */
    _Atomic uint64_t answered;     /* its replies to questions since the last recovery */
    _Atomic uint64_t n_reports;    /* the entries ever written to `reports` */
    _Atomic uint32_t capacity;     /* in blocks; zero until the rank has reported */

    _Atomic uint32_t recovery_generation; /* of the last recovery that it has joined */

    /*
     * An "orphan" is a transfer that an earlier leader started, and that this rank has yet to
     * report. A new leader does not know its ticket, so it keeps the blocks of all such transfers
     * pinned until every rank's count is zero.
     */
    _Atomic uint32_t n_orphans;

    /* Read only when something takes long. */
    alignas(64) uint64_t instance;
    _Atomic uint64_t step; /* the newest step that it has taken */
    _Atomic uint64_t phase_since_ns;
    _Atomic uint64_t worked_ns; /* its last change of phase, apart from waits for a message */
    _Atomic uint64_t mailed_ns; /* when it last read or answered a message */
    _Atomic uint64_t declared_until_ns; /* zero unless it has declared a long phase */
    _Atomic uint64_t declared_since_ns;
    _Atomic uint64_t failed_step; /* the last that it failed; announces `failure` */
    _Atomic uint32_t phase;
    _Atomic int32_t pid;
    _Atomic uint32_t restarts; /* how many processes were this rank before it */
    char declared[KVS_PHASE_BYTES];
    char failure[KVS_FAILURE_BYTES + 1];
    _Atomic uint32_t gpu_node;
    _Atomic uint32_t staging_node;
    _Atomic uint32_t tier_node;
    char cpus[KVS_CPUS_BYTES];
    char warning[KVS_WARNING_BYTES];

    /* Only for a beacon. Two of its threads write `beat` and `worked_ns`, and the later one wins.
     */
    _Atomic uint64_t n_phases; /* that it has been in */
    _Atomic uint64_t beat_ns;  /* zero until its first beat */
    _Atomic uint32_t beat;     /* enum kvshm_beat */

    /*
     * Its part of a stored block. The digest covers the page sizes, announces the rest, and is zero
     * until this process has registered its buffers. With host_blocks it also covers `arena`, which
     * holds those blocks. The leader holds that segment too, so that a replacement finds it.
     */
    alignas(64) _Atomic uint64_t part_digest;
    _Atomic uint64_t part_bytes;
    struct kvs_shared_id arena;
    _Atomic uint32_t arena_restarts; /* `restarts` of the process that created it */

    alignas(64) struct kvs_model_record model;

    /* The other ranks read these: see workers/nccl/rendezvous.h. */
    alignas(64) _Atomic uint32_t comm_request;
    _Atomic uint32_t comm_failure; /* why it could not make its first communicator, or zero */
    _Atomic uint32_t comm_round;   /* only in a stage's first rank; announces `comm_id` */
    char comm_id[KVS_COMM_ID_BYTES];

    alignas(64) char host[KVS_HOST_BYTES]; /* empty unless a relay stands in for the rank */

    alignas(64) struct kvs_wakeup rank_wakeup;
    alignas(64) struct kvs_wakeup leader_wakeup;

    alignas(64) struct kvs_report reports[KVSHM_MAX_TRANSFERS]; /* a ring */
};

/*
 * A rank's reply to a step or to a question, or the text of a step's failure. The rank writes
 * `bytes` and `data`, and then announces them with `done`, with `answered`, or for a failure with
 * `failed_step` here, which the leader loads with acquire order and may see before `done`.
 *
 * The leader also writes `data`: it zeroes a reply once the engine can no longer read it. The two
 * take turns. The leader erases before it announces the next step of this ring entry, or the next
 * question, and the rank writes only after it has seen that announcement. On another host the relay
 * erases the reply, after copying it and before telling the leader of it.
 *
 * A rank that dies while it copies has announced nothing, so the half reply is never read. It
 * stores `bytes` first, so that the leader knows how much to erase. Every reader checks `bytes`
 * against the size of the buffer.
 */
struct kvs_reply {
    _Atomic uint64_t failed_step; /* if it is this step, `data` is the text of a failure */
    _Atomic uint32_t bytes;
    uint32_t unused;
    char data[];
};

/*
 * The inspectors' part of the sync object, which is all that an inspector writes. No field
 * announces any data, so a stale read only delays the request.
 *
 * An inspector that cannot copy the cache between two changes asks the leader to pause. It takes
 * KVS_LOCK_PAUSE, so there is one writer at a time, makes `pause` a new odd number, and makes it
 * even when it has its copy. The leader grants each number once, for at most KVS_PAUSE_MS. So an
 * inspector that dies in between costs the leader one pause.
 *
 * Any inspector may store `hand_over`, without a lock, since the request is that single store. It
 * names the term of the leader that should leave, so it means nothing to a later leader.
 *
 * The holder of KVS_LOCK_RECORDER names its tape in `tape`: see shm/tape.h.
 */
struct kvs_requests {
    _Atomic uint64_t pause;     /* odd while an inspector wants the leader to pause */
    _Atomic uint32_t hand_over; /* the term of the last leader that was asked to leave */
    struct kvs_shared_id tape;
};

/* How long ranks wait for a new leader after a hand-over, if recovery_ms is zero. */
#define KVS_HAND_OVER_MS 300000U

#define KVS_PAUSE_MS 50U

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work across processes");
_Static_assert(sizeof(struct kvs_header) == 12224, "format");
_Static_assert(sizeof(struct kvs_frame_head) == 72, "format");
_Static_assert(sizeof(struct kvshm_entry) == 16, "format");
_Static_assert(sizeof(struct kvshm_row_event) == 24, "format");
_Static_assert(sizeof(struct kvshm_copy) == 16, "format");
_Static_assert(sizeof(struct kvshm_transfer) == 32 && sizeof(struct kvshm_move) == 24, "format");
_Static_assert(sizeof(struct kvs_edit) == 20, "format");
_Static_assert(sizeof(struct kvs_event_record) == 152, "format");
_Static_assert(sizeof(struct kvs_piece) == 32, "format");
_Static_assert(sizeof(struct kvs_rank) == 3264 + 8 * KVSHM_MAX_TRANSFERS, "format");
_Static_assert(sizeof(struct kvs_reply) == 16, "format");

#endif

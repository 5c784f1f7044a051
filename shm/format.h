/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What lies in a group's two objects. Every boundary between regions is a multiple of
 * KVS_REGION_BYTES, so that each can be mapped alone on any page size.
 *
 *   /kvshm.NAME        header | message ring || frames and tables, one set a slot | events | cache
 *   /kvshm.NAME.sync   rank 0's part | rank 1's part | ... | the inspectors' part
 *
 * What follows "||" is added when the pool is reserved. No offset is stored: each process derives
 * them from the sizes in the header, after checking those.
 *
 * All counters run freely and only grow. A counter is stored with release order after the data
 * that it announces, and loaded with acquire order before that data is read.
 */
#ifndef KVS_SHM_FORMAT_H
#define KVS_SHM_FORMAT_H

#include <stdalign.h>
#include <stdatomic.h>

#include <kvshm/events.h>
#include <kvshm/worker.h>

#include "shm/wakeup.h"

#define KVS_MAGIC        UINT64_C(0x0a0d206d6873766b) /* "kvshm \r\n" */
#define KVS_FORMAT       2U
#define KVS_REGION_BYTES 65536U

/* Bytes of /kvshm.NAME that are locked, not written. In the sync object, rank r locks byte r. */
enum {
    KVS_LOCK_NAME = 0,    /* its holder alone may fill or unlink the objects */
    KVS_LOCK_LEADER = 1,  /* held for as long as the leader lives */
    KVS_LOCK_READERS = 2, /* shared by the readers of events */
};

/* In the sync object: held by the inspector that asks for a pause. */
#define KVS_LOCK_PAUSE KVSHM_MAX_RANKS

/* Fixed when the group is created. */
struct kvs_params {
    uint32_t n_ranks;
    uint32_t steps_in_flight; /* steps in flight; step s uses slot s % steps_in_flight */
    uint32_t payload_bytes;
    uint32_t reply_bytes;
    uint32_t message_bytes;
    uint32_t stall_ms;
    uint32_t recovery_ms;
};

/* How a rank finds a token's place in a group. See struct kvshm_view. */
struct kvs_group_shape {
    uint32_t content;
    uint32_t n_blocks;
    uint32_t row_width; /* before it is split */
    uint32_t kernel_block_tokens;
    uint32_t split;
    uint32_t cp_ranks;
    uint32_t cp_interleave;
    uint32_t span_tokens; /* these three are for readers, and for a leader that adopts the group */
    uint32_t flags;       /* KVSHM_GROUP_* */
    char kind[16];
};

/* See shm/event_log.h. */
struct kvs_event_shape {
    uint32_t n_ring_entries; /* zero with events off */
    uint32_t n_entries;      /* of the catalogue */
    uint32_t max_tokens;     /* in an event */
};

/* Fixed when the pool is reserved. */
struct kvs_shape {
    struct kvshm_pool_info pool;
    uint32_t model_tokens; /* the option max_seq_tokens, which a small pool can fall short of */
    uint32_t max_clears;
    uint32_t max_moves; /* zero without a connector */
    uint32_t host_blocks;
    uint32_t n_partial_keys;
    uint32_t caching;
    char eviction[16];
    struct kvs_event_shape events;
    struct kvs_group_shape groups[KVSHM_MAX_GROUPS];
};

/* For inspectors. They count on through a restart, and the leader is their only writer. */
struct kvs_totals {
    _Atomic uint64_t admissions; /* that were published; these three count a sequence once */
    _Atomic uint64_t prompt_tokens;
    _Atomic uint64_t hit_tokens;
    _Atomic uint64_t readmissions;
    _Atomic uint64_t loaded_tokens;
    _Atomic uint64_t saved_blocks;
    _Atomic uint64_t pauses;
    _Atomic uint32_t used_rows;
    _Atomic uint32_t open_transfers;
};

/* With one writer it takes no locked instruction. */
static inline void kvs_total_add(_Atomic uint64_t *total, uint64_t n)
{
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + n,
                          memory_order_relaxed);
}

/* What all keys depend on. A rank states only the id. */
struct kvs_model {
    uint64_t epoch;
    uint32_t epoch_leader;           /* `leader_restarts` of the leader that set the epoch */
    char id[KVSHM_MAX_MODEL_ID + 4]; /* empty if none is stated */
};

/* See shm/model.h. */
struct kvs_model_record {
    _Atomic uint64_t n_changes;
    struct kvs_model versions[2];
};

#define KVS_TROUBLE_BYTES 256U
#define KVS_WARNING_BYTES 160U

/* The leader's waits in vain for a transfer to end, since the last one ended. See shm/stall.c. */
struct kvs_transfer_wait {
    _Atomic uint64_t first_ns; /* zero if there was none */
    _Atomic uint64_t last_ns;
    _Atomic uint32_t rank;
};

/*
 * Every field is written by whoever holds KVS_LOCK_NAME. That is the leader, or on another host its
 * relay; in a group without one, see shm/leftovers.h.
 */
struct kvs_header {
    _Atomic uint64_t magic; /* announces the rest of this line, and the sync object */
    uint32_t format;
    _Atomic int32_t leader_pid; /* for messages only: it means nothing in another pid namespace */
    uint64_t instance;          /* tells this group from an earlier one of its name */
    struct kvs_params params;

    /* All that a waiting rank polls. */
    alignas(64) _Atomic uint64_t published; /* announces a frame and its tables */
    _Atomic uint64_t message_head;          /* announces bytes of the message ring */
    _Atomic uint64_t aborted;               /* the steps up to this one will be discarded */
    _Atomic uint32_t reserved;              /* announces the shape and the regions after "||" */
    _Atomic uint32_t closed;                /* the counters above are final */
    _Atomic uint32_t recovery_generation;   /* odd during a recovery, which freezes the first three:
                                               see shm/recovery.h */

    alignas(64) _Atomic uint64_t committed;
    _Atomic uint64_t changes;                           /* odd while a call is changing the cache */
    _Atomic uint64_t published_ns[KVSHM_MAX_IN_FLIGHT]; /* for each slot */
    struct kvs_totals totals;

    /* What the members owe each other besides steps: see shm/stall.h. */
    alignas(64) _Atomic uint64_t n_questions; /* messages that wanted a reply, since a recovery */
    _Atomic uint64_t questioned_ns;           /* when the last of them was sent */
    _Atomic uint64_t mailed_ns;               /* when a relay last passed on a piece of a message */
    _Atomic uint64_t recovering_ns;           /* when the last recovery began */
    _Atomic uint32_t is_sending;              /* a message is partly sent */
    struct kvs_transfer_wait transfer_wait;

    alignas(64) _Atomic uint64_t paused_for; /* the last request that got its pause */
    _Atomic uint32_t leader_restarts;
    _Atomic uint32_t has_unadopted_pool;    /* a successor has yet to reserve it */
    _Atomic uint32_t successor_is_starting; /* it has yet to gather its ranks, or to reserve */
    _Atomic uint32_t n_rank_waits; /* calls of kvshm_leader_wait_ranks that have succeeded */
    _Atomic uint32_t handed_over;  /* the term of the last leader that left on purpose */
    _Atomic uint32_t is_erased;    /* the group has crashed, and the engine's bytes are gone */
    _Atomic uint32_t
        is_void; /* the keys no longer match the ranks' KV, and are yet to be dropped */
    _Atomic uint32_t
        admitted[KVSHM_MAX_RANKS]; /* each rank's `restarts`, as the leader knows them */

    uint32_t is_relayed; /* then there are no events and no cache */
    char warning[KVS_WARNING_BYTES];
    char trouble[KVS_TROUBLE_BYTES]; /* the first death or stall that it has seen since a commit */

    alignas(64) struct kvs_model_record model;
    alignas(64) struct kvs_shape shape;
};

/* Numbers the group's leaders, from 1. */
static inline uint32_t kvs_header_term(const struct kvs_header *header)
{
    return atomic_load(&header->leader_restarts) + 1;
}

/* A frame's head. Its arrays follow at fixed places: see struct kvs_frame. */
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
};

/* Cells that differ from the previous step's table. Those after the first n_ids are null. */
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

/* Only the leader writes it. */
struct kvs_event_record {
    _Atomic uint64_t number; /* announces the rest; zero while that changes */
    struct kvs_event event;
    uint32_t tokens[];
};

/* Precedes each piece of a message in the ring. */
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
    KVS_PHASE_LISTENING = 4, /* for a message, in mid-step */
    KVS_PHASE_DETACHED = 5,
    KVS_PHASE_REMOTE = 6, /* all that a relayed segment says of other hosts' ranks */
};

#define KVS_PHASE_BYTES   32U
#define KVS_FAILURE_BYTES 255U
#define KVS_COMM_ID_BYTES 128U
#define KVS_HOST_BYTES    64U
#define KVS_CPUS_BYTES    64U

#define KVS_UNLIMITED UINT32_MAX

/* A rank is through with a transfer. */
struct kvs_report {
    uint32_t ticket; /* its low half */
    uint32_t valid_tokens;
};

/*
 * The head of one rank's part. A struct kvs_reply and its bytes follow for each slot, and once
 * more for messages. The leader sets `instance` and makes the bells, and erases a reply that has
 * had its use. The rank writes the rest.
 */
struct kvs_rank {
    /* All that a waiting leader polls. */
    _Atomic uint64_t done;         /* announces the step's reply, and frees its slot */
    _Atomic uint64_t message_tail; /* frees bytes of the message ring */
    _Atomic uint64_t answered;     /* counts the replies to messages, and announces the last */
    _Atomic uint64_t n_reports;    /* announces them */
    _Atomic uint32_t capacity;     /* in blocks; zero until the rank has reported */

    _Atomic uint32_t
        recovery_generation; /* the last odd one that it has joined; announces the counters above */
    _Atomic uint32_t n_orphans; /* transfers of an earlier leader that it has yet to report */

    /* Read only when something takes long. */
    alignas(64) uint64_t instance;
    _Atomic uint64_t step; /* the last one taken */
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

    alignas(64) struct kvs_model_record model;

    /* The other ranks read these: see workers/nccl/comm.h. */
    alignas(64) _Atomic uint32_t comm_request;
    _Atomic uint32_t comm_failure; /* the status with which it gave up its first */
    _Atomic uint32_t comm_round;   /* rank 0's; announces the id */
    char comm_id[KVS_COMM_ID_BYTES];

    alignas(64) char host[KVS_HOST_BYTES]; /* empty unless a relay stands in for the rank */

    alignas(64) struct kvs_wakeup rank_wakeup;
    alignas(64) struct kvs_wakeup leader_wakeup;

    alignas(64) struct kvs_report reports[KVSHM_MAX_TRANSFERS]; /* a ring */
};

struct kvs_reply {
    _Atomic uint64_t failed_step; /* announces that the bytes are a text, maybe before `done` */
    _Atomic uint32_t bytes;
    uint32_t unused;
    char data[];
};

/* All that an inspector writes. */
struct kvs_requests {
    _Atomic uint64_t pause;     /* the leader holds still while it is odd, or for 50 ms */
    _Atomic uint32_t hand_over; /* the term of the last leader that was asked to leave */
};

/* How long ranks wait for a successor after a hand-over, in a group without recovery_ms. */
#define KVS_HAND_OVER_MS 300000U

#define KVS_PAUSE_MS 50U

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work across processes");
_Static_assert(sizeof(struct kvs_header) == 7488, "format");
_Static_assert(sizeof(struct kvs_frame_head) == 48, "format");
_Static_assert(sizeof(struct kvshm_entry) == 16, "format");
_Static_assert(sizeof(struct kvshm_row_event) == 24, "format");
_Static_assert(sizeof(struct kvshm_copy) == 16, "format");
_Static_assert(sizeof(struct kvshm_transfer) == 32 && sizeof(struct kvshm_move) == 24, "format");
_Static_assert(sizeof(struct kvs_edit) == 20, "format");
_Static_assert(sizeof(struct kvs_event_record) == 152, "format");
_Static_assert(sizeof(struct kvs_piece) == 32, "format");
_Static_assert(sizeof(struct kvs_rank) == 3200 + 8 * KVSHM_MAX_TRANSFERS, "format");
_Static_assert(sizeof(struct kvs_reply) == 16, "format");

#endif

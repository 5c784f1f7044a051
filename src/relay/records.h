/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The relays' protocol: which records there are, and what each holds.
 *
 * A struct of shm/format.h travels as a list of named fields, in records.c. The list alone sets the
 * order on the wire, so the struct's members can be reordered freely. Only the arrays of public
 * structs in a frame, such as struct kvshm_entry, go as they lie in memory: the library's ABI fixes
 * their layout.
 */
#ifndef KVS_RELAY_RECORDS_H
#define KVS_RELAY_RECORDS_H

#include "shm/format.h"
#include "src/relay/wire.h"

/* Raise it with any change here or in records.c. Relays of different versions refuse each other. */
#define KVS_WIRE_VERSION 4U

enum kvs_record_type {
    /* From the hub, the relay on the leader's host. */
    KVS_RECORD_GROUP,    /* KVS_WIRE_VERSION and a kvs_params; the index is KVS_FORMAT */
    KVS_RECORD_SHAPE,    /* a kvs_shape, and a kvs_group_shape for each cache group */
    KVS_RECORD_FRAME,    /* a kvs_frame_head, the frame's arrays, its edits, and each edit's ids */
    KVS_RECORD_PIECE,    /* a kvs_piece of a message, and its bytes */
    KVS_RECORD_COUNTERS, /* a kvs_counters, which announces the three kinds of record above */

    /* To the hub. In the first two, the index is a rank. */
    KVS_RECORD_REPLY,   /* a kvs_reply_head, and the reply's bytes */
    KVS_RECORD_REPORTS, /* any number of kvs_report */
    KVS_RECORD_BYE,     /* nothing; the sender has heard that the worker group is closed */

    /* Either way. */
    KVS_RECORD_RANK, /* the changed fields of a kvs_rank_state; the index is the rank */
    KVS_RECORD_END   /* why the sender ends, as text; the index is 1 if it was told to stop */
};

/* The counters of struct kvs_header that another host needs. */
struct kvs_counters {
    uint64_t published;
    uint64_t message_head;
    uint64_t aborted;
    uint64_t committed; /* only for inspectors */
    uint32_t reserved;
    uint32_t closed;
};

/* From struct kvs_reply. */
struct kvs_reply_head {
    uint64_t failed_step;
    uint32_t ring_entry; /* as for kvs_layout_reply() */
    uint32_t bytes;
};

/* What a rank has written into its struct kvs_rank, which explains the fields. */
struct kvs_rank_state {
    uint32_t is_alive; /* whether the rank holds its liveness lock */

    /* Its progress, which only the leader's host gets. */
    uint64_t done;
    uint64_t message_tail;
    uint64_t answered;
    uint64_t n_reports;
    uint32_t capacity;
    uint32_t recovery_generation;
    uint32_t n_orphans;
    uint64_t step;
    uint64_t phase_since_ns; /* these five are on the sender's clock */
    uint64_t worked_ns;
    uint64_t mailed_ns;
    uint64_t declared_until_ns;
    uint64_t declared_since_ns;

    /* Its outline, which every host gets. */
    uint64_t failed_step;
    uint32_t phase;
    int32_t pid;
    uint32_t restarts;
    char declared[KVS_PHASE_BYTES];
    char failure[KVS_FAILURE_BYTES + 1];
    uint32_t gpu_node;
    uint32_t staging_node;
    uint32_t tier_node;
    uint64_t part_digest;
    uint64_t part_bytes;
    char cpus[KVS_CPUS_BYTES];
    char warning[KVS_WARNING_BYTES];
    struct kvs_model model; /* only its id is sent */
    uint32_t comm_request;
    uint32_t comm_failure;
    uint32_t comm_round;
    char comm_id[KVS_COMM_ID_BYTES];
};

extern const struct kvs_fields kvs_params_fields;
extern const struct kvs_fields kvs_shape_fields; /* without its events and its cache groups */
extern const struct kvs_fields kvs_group_shape_fields;
extern const struct kvs_fields kvs_frame_head_fields;
extern const struct kvs_fields kvs_edit_fields;
extern const struct kvs_fields kvs_piece_fields;
extern const struct kvs_fields kvs_counters_fields;
extern const struct kvs_fields kvs_reply_head_fields;
extern const struct kvs_fields kvs_report_fields;
extern const struct kvs_fields kvs_rank_state_fields;

#endif

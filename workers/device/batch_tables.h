/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The host's half of the batch tables (gather.h): laying them out, and describing them in a packet.
 */
#ifndef KVS_WORKERS_DEVICE_BATCH_TABLES_H
#define KVS_WORKERS_DEVICE_BATCH_TABLES_H

#include "workers/device/gather.h"
#include "workers/device/packer.h"

struct kvs_batch_tables {
    struct kvs_gather head; /* of the last packet; flags is zero if the tables are off */
    struct kvs_gather_group groups[KVSHM_MAX_GROUPS];
    uint32_t *old_cells; /* for each cache group and batch entry, the last n_cells */
    size_t tables_bytes;
    size_t lengths_bytes; /* their first part: all arrays but those of block ids */
    size_t packet_bytes;  /* the most that they add to a packet */
    bool was_submitted;   /* the device got the last packet; if not, the next pads everything */
};

/* Checks the options, which may be NULL. */
enum kvshm_status kvs_batch_tables_open(struct kvs_batch_tables *batch_tables,
                                        const struct kvshm_tables_opts *opts);

/* Compute the tables' offsets and sizes for a pool. May be repeated. */
enum kvshm_status kvs_batch_tables_lay_out(struct kvs_batch_tables *batch_tables,
                                           const struct kvs_packer *packer);

struct kvshm_tables kvs_batch_tables_get(const struct kvs_batch_tables *batch_tables,
                                         uint32_t group, const char *memory);

/*
 * Compute one cache group's lengths and offsets on the host, as the device does from the same
 * packet, in `memory` of lengths_bytes.
 */
struct kvshm_host_tables kvs_batch_tables_mirror(const struct kvs_batch_tables *batch_tables,
                                                 const struct kvs_packet *packet, uint32_t group,
                                                 char *memory);

/*
 * Append the batch tables' part to a packet that kvs_packer_pack() has made of the frame.
 * started[r] is the event that started row r.
 */
void kvs_batch_tables_pack(struct kvs_batch_tables *batch_tables, const struct kvs_packer *packer,
                           const struct kvs_frame *frame, const struct kvshm_row_event *started,
                           struct kvs_packet *packet, struct kvs_packed *packed);

/*
 * Make a whole packet of n_entries like `entry`, which the caller has checked to fit in a step.
 * Each cache group cuts their length to its own limit.
 */
void kvs_batch_tables_pack_inert(struct kvs_batch_tables *batch_tables,
                                 const struct kvs_packer *packer, struct kvshm_entry entry,
                                 uint32_t n_entries, struct kvs_packet *packet,
                                 struct kvs_packed *packed);

/* The most tokens that one sequence has in a cache group. */
static inline uint32_t kvs_batch_tables_max_length(const struct kvs_shape *shape, uint32_t group)
{
    return shape->groups[group].content == KVSHM_CONTENT_ENCODER ? shape->groups[group].span_tokens
                                                                 : shape->pool.max_seq_tokens;
}

/* The device has accepted the last packet, so the next need only pad what that one wrote. */
static inline void kvs_batch_tables_note_submitted(struct kvs_batch_tables *batch_tables)
{
    batch_tables->was_submitted = true;
}

void kvs_batch_tables_close(struct kvs_batch_tables *batch_tables);

#endif

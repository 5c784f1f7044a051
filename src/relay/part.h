/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Mirrors one rank's part of the sync object onto another host: its replies, its reports of
 * transfers, its state, and its liveness lock. Each relay has a struct kvs_part for every rank.
 *
 * A rank's own host sends all of that to the hub, for the leader. The hub sends every host an
 * "outline" of each rank: the fields that rarely change, including those that the ranks need to
 * know of each other for NCCL (struct kvs_rank_state).
 */
#ifndef KVS_RELAY_PART_H
#define KVS_RELAY_PART_H

#include "shm/segment.h"
#include "src/relay/records.h"

struct kvs_part {
    /* For a rank of this host, the last probe. For any other, whether we hold its lock for it. */
    bool is_alive;
    struct kvs_rank_state sent;
    struct kvs_rank_state received;
    uint64_t sent_failures[KVSHM_MAX_IN_FLIGHT]; /* the failed_step of each ring entry's reply */
};

void kvs_part_init(struct kvs_part *part);

/*
 * Probe the lock of rank r, which is on this host. Call it before writing the part, so that what
 * the rank stored before it died is sent with its death. It makes a system call.
 */
void kvs_part_probe(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r);

/* Whether rank r has moved a counter that the leader may be waiting for. It only loads counters. */
bool kvs_part_is_behind(const struct kvs_part *part, const struct kvs_segment *segment, uint32_t r);

/* Add records for all that rank r has written since the last call, and erase the replies sent. */
void kvs_part_write(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                    struct kvs_writer *writer);

/* On the hub: add a record if the outline of rank r has changed. No ordinary step changes it. */
void kvs_part_write_outline(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                            struct kvs_writer *writer);

/*
 * Apply one of those records. The caller has checked that its index is a rank of another host. Our
 * clock is ahead of the sender's by skew_ns. KVSHM_CORRUPT comes without a message.
 */
enum kvshm_status kvs_part_read(struct kvs_part *part, const struct kvs_segment *segment,
                                const struct kvs_record *record, struct kvs_reader *content,
                                uint64_t skew_ns);

#endif

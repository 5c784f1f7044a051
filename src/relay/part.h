/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a rank writes, on its way from its part in one segment to its part in another.
 *
 * The head of a part goes as the words that have changed. In it every counter lies before what it
 * announces, so reading the words upwards and writing them downwards keeps that order.
 */
#ifndef KVS_RELAY_PART_H
#define KVS_RELAY_PART_H

#include "shm/segment.h"
#include "src/relay/wire.h"

#define KVS_PART_WORDS (offsetof(struct kvs_rank, host) / sizeof(uint64_t))

struct kvs_part {
    uint64_t sent[KVS_PART_WORDS];
    uint64_t failures[KVSHM_MAX_IN_FLIGHT]; /* the last that was sent of each slot */
    bool was_sent_alive;
    bool is_alive; /* as probed; or for another host's rank, whether we hold its lock */
};

/* Whether rank r has moved a counter that the leader may be waiting for. */
bool kvs_part_has_news(const struct kvs_part *part, const struct kvs_segment *segment, uint32_t r);

/* All of it, for the leader. */
void kvs_part_write(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                    struct kvs_writer *writer);

/* Only what other ranks read, which no ordinary step changes. */
void kvs_part_write_outline(struct kvs_part *part, const struct kvs_segment *segment, uint32_t r,
                            struct kvs_writer *writer);

/*
 * One of the records that those write. Our clock is ahead of the sender's by skew_ns.
 * KVSHM_CORRUPT comes without a message.
 */
enum kvshm_status kvs_part_read(struct kvs_part *part, const struct kvs_segment *segment,
                                const struct kvs_record *record, struct kvs_reader *content,
                                uint64_t skew_ns);

#endif

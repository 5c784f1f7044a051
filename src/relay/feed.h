/* SPDX-License-Identifier: Apache-2.0 */
/* What the leader writes, on its way from its own segment into another host's. */
#ifndef KVS_RELAY_FEED_H
#define KVS_RELAY_FEED_H

#include "shm/segment.h"
#include "src/relay/wire.h"

/* How far it has been sent, or received. */
struct kvs_feed {
    uint64_t published;
    uint64_t message_head;
    uint64_t aborted;
    uint64_t committed;
    uint32_t reserved;
    uint32_t closed;
};

bool kvs_feed_has_news(const struct kvs_feed *feed, const struct kvs_segment *segment);

enum kvshm_status kvs_feed_write(struct kvs_feed *feed, struct kvs_segment *segment,
                                 struct kvs_writer *writer);

/* One of the records that it writes. KVSHM_CORRUPT comes without a message. */
enum kvshm_status kvs_feed_read(struct kvs_feed *feed, struct kvs_segment *segment,
                                enum kvs_record_type type, struct kvs_reader *content);

#endif

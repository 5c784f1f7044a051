/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The feed carries what the leader writes (the pool's shape, frames, messages and counters) from
 * the leader's segment into the segment of another host.
 */
#ifndef KVS_RELAY_FEED_H
#define KVS_RELAY_FEED_H

#include "shm/segment.h"
#include "src/relay/records.h"

struct kvs_feed {
    struct kvs_counters position; /* how far the hub has sent, or another relay has received */
};

/* On the hub: whether kvs_feed_write() has anything to send. It only loads counters. */
bool kvs_feed_is_behind(const struct kvs_feed *feed, const struct kvs_segment *segment);

/* On the hub: add records for all that the leader has written since the last call. */
enum kvshm_status kvs_feed_write(struct kvs_feed *feed, struct kvs_segment *segment,
                                 struct kvs_writer *writer);

/*
 * On another host: apply one of those records. Its ranks see nothing of it until the next
 * KVS_RECORD_COUNTERS. KVSHM_CORRUPT comes without a message.
 */
enum kvshm_status kvs_feed_read(struct kvs_feed *feed, struct kvs_segment *segment,
                                enum kvs_record_type type, struct kvs_reader *content);

static inline uint64_t kvs_feed_published(const struct kvs_feed *feed)
{
    return feed->position.published;
}

/* Whether the feed has carried the leader's closing of the worker group. */
static inline bool kvs_feed_is_closed(const struct kvs_feed *feed)
{
    return feed->position.closed;
}

#endif

/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/erase.h"

#include <string.h>

#include "shm/mailbox.h"

void kvs_erase_payload(const struct kvs_segment *segment, uint64_t step)
{
    const struct kvs_frame *frame = &segment->frames[kvs_segment_ring_entry(segment, step)];

    memset(frame->payload, 0, kvs_min(frame->head->payload_bytes, segment->params.payload_bytes));
    memset(frame->data, 0,
           kvs_min(frame->head->data_bytes, kvs_layout_data_room(&segment->params)));
}

static struct kvs_reply *reply_of(const struct kvs_segment *segment, uint32_t r,
                                  uint32_t ring_entry)
{
    return kvs_layout_reply(&segment->params, kvs_segment_rank(segment, r), ring_entry);
}

void kvs_erase_reply(const struct kvs_segment *segment, uint32_t r, uint32_t ring_entry)
{
    struct kvs_reply *reply = reply_of(segment, r, ring_entry);
    uint32_t bytes = atomic_load_explicit(&reply->bytes, memory_order_relaxed);

    memset(reply->data, 0, kvs_min(bytes, kvs_layout_reply_room(&segment->params)));
}

void kvs_erase_read_mail(const struct kvs_segment *segment, uint32_t first_rank, uint32_t end_rank,
                         uint64_t *erased)
{
    uint64_t end = atomic_load_explicit(&segment->header->message_head, memory_order_relaxed);

    for (uint32_t r = first_rank; r < end_rank && end > *erased; r++)
        end = kvs_min64(end, atomic_load_explicit(&kvs_segment_rank(segment, r)->message_tail,
                                                  memory_order_acquire));
    if (end <= *erased)
        return;
    kvs_mailbox_erase(segment, *erased, kvs_min64(end - *erased, segment->params.message_bytes));
    *erased = end;
}

void kvs_erase_all_mail_and_replies(const struct kvs_segment *segment)
{
    if (segment->params.n_ranks)
        kvs_mailbox_erase(segment, 0, segment->params.message_bytes);
    for (uint32_t r = 0; r < segment->params.n_ranks; r++)
        for (uint32_t ring_entry = 0; ring_entry <= segment->params.steps_in_flight; ring_entry++)
            memset(reply_of(segment, r, ring_entry)->data, 0,
                   kvs_layout_reply_room(&segment->params));
}

void kvs_erase_all_payloads(const struct kvs_segment *segment)
{
    for (uint32_t ring_entry = 0;
         segment->params.n_ranks && ring_entry < segment->params.steps_in_flight; ring_entry++) {
        memset(segment->frames[ring_entry].payload, 0, segment->params.payload_bytes);
        memset(segment->frames[ring_entry].data, 0, kvs_layout_data_room(&segment->params));
    }
}

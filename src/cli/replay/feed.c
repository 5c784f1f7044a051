/* SPDX-License-Identifier: Apache-2.0 */
/* Walks through the trace, and queues the turns that had to wait. */
#include "src/cli/replay/feed.h"

#include <stdlib.h>

#include "src/cli/common/memory.h"

struct replay_feed replay_feed_start(const struct trace *trace,
                                     const struct replay_progress *progress)
{
    return (struct replay_feed){trace, progress,
                                .due = must_alloc(trace->n_requests, sizeof(uint64_t))};
}

static bool has_ended(const struct replay_feed *feed, uint64_t request)
{
    return feed->progress->records[request].state >= REPLAY_COMPLETED;
}

bool replay_feed_peek(struct replay_feed *feed, uint64_t *request)
{
    if (feed->first_due < feed->end_due) {
        *request = feed->due[feed->first_due];
        return true;
    }
    for (; feed->cursor < feed->trace->n_requests; feed->cursor++) {
        const struct trace_request *turn = &feed->trace->requests[feed->cursor];

        if (!has_ended(feed, feed->cursor) &&
            (!turn->is_later_turn || has_ended(feed, turn->last_turn))) {
            *request = feed->cursor;
            return true;
        }
    }
    return false;
}

void replay_feed_take(struct replay_feed *feed)
{
    if (feed->first_due < feed->end_due)
        feed->first_due++;
    else
        feed->cursor++;
}

void replay_feed_note_end(struct replay_feed *feed, uint64_t request)
{
    uint64_t next = feed->trace->requests[request].next_turn;

    if (next && next < feed->cursor)
        feed->due[feed->end_due++] = next;
}

void replay_feed_free(struct replay_feed *feed)
{
    free(feed->due);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The order in which a replay submits its requests. It is that of the trace, but a session's turn
 * is passed over until the turn before it has ended. Then it goes ahead of the rest of the trace.
 * Requests that an earlier leader has ended are left out.
 */
#ifndef KVS_CLI_REPLAY_FEED_H
#define KVS_CLI_REPLAY_FEED_H

#include <stdbool.h>
#include <stdint.h>

#include "src/cli/replay/progress.h"
#include "src/trace/trace.h"

struct replay_feed {
    const struct trace *trace;
    const struct replay_progress *progress;
    uint64_t cursor; /* every request before it was taken, passed over or left out */
    uint64_t *due;   /* a queue of the turns that were passed over, and can go now */
    uint64_t first_due;
    uint64_t end_due;
};

/* Exits if memory runs out. */
struct replay_feed replay_feed_start(const struct trace *trace,
                                     const struct replay_progress *progress);

/* Find the next request. Returns false if there is none until another has ended. */
bool replay_feed_peek(struct replay_feed *feed, uint64_t *request);

/* Remove the request that replay_feed_peek() has just found. */
void replay_feed_take(struct replay_feed *feed);

/* Call this once a request's record says that it was completed or refused. */
void replay_feed_note_end(struct replay_feed *feed, uint64_t request);

void replay_feed_free(struct replay_feed *feed);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Sessions: linking each turn to the one before, and making its prompt contain that turn. */
#ifndef KVS_TRACE_SESSIONS_H
#define KVS_TRACE_SESSIONS_H

#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"
#include "src/trace/options.h"
#include "src/trace/trace.h"

/* The latest request under each name. A zeroed struct is empty. */
struct sessions {
    void *tree;
};

/*
 * Make the trace's last request the next turn of the request named `follows`, unless there is none
 * or it has a next turn already.
 */
void sessions_link(const struct sessions *sessions, struct trace *trace, uint64_t follows);

/* Give the trace's last request a name, which an earlier request then loses. */
enum kvshm_status sessions_name(struct sessions *sessions, const struct trace *trace, uint64_t name,
                                struct trace_error *error);

void sessions_free(struct sessions *sessions);

/* Call this once all rows are linked and tokens_per_id is known. `file` is for messages. */
enum kvshm_status sessions_join_turns(struct trace *trace, enum trace_turns turns, const char *file,
                                      struct trace_error *error);

#endif

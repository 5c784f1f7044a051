/* SPDX-License-Identifier: Apache-2.0 */
/* What the keeper reads in its group's segment, such as a hand-over or a stall. It writes nothing.
 */
#ifndef KVS_LAUNCH_WATCH_H
#define KVS_LAUNCH_WATCH_H

#include "shm/segment.h"

struct kvs_watch {
    struct kvs_segment segment; /* without a header while there is no group */
    uint64_t polled_ns;
    uint64_t awake_since_ns;
    uint64_t rank_stalled_ns; /* since when every look has found a rank stalled, or zero */
};

struct kvs_group_state {
    uint64_t hand_over;   /* names the one under way, and differs for each; or zero */
    uint64_t rank_wait;   /* changes whenever a leader has found all its ranks in order; or zero */
    bool leader_has_left; /* its leader has handed the group over already */
    bool has_stalled_rank;
    bool is_hung; /* the leader has stalled, or has left a stalled rank alone for as long again */
    pid_t leader_pid;
};

void kvs_watch_init(struct kvs_watch *watch);

/* Look at least once a second: a longer gap is taken for a suspension of the whole group. */
struct kvs_group_state kvs_watch_poll(struct kvs_watch *watch, const struct kvs_name *name);

#endif

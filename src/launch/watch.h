/* SPDX-License-Identifier: Apache-2.0 */
/* The supervisor's read-only view of its worker group's segment, for hand-overs and stalls. */
#ifndef KVS_LAUNCH_WATCH_H
#define KVS_LAUNCH_WATCH_H

#include "shm/segment.h"

/* Private to watch.c. */
struct kvs_watch {
    const struct kvs_name *name;
    struct kvs_segment segment; /* has no header while the worker group does not exist */
    uint64_t polled_ns;
    uint64_t awake_since_ns;  /* no time before this counts towards a stall */
    uint64_t rank_stalled_ns; /* since when every poll has found a rank stalled, or zero */
};

/* All zero while the worker group does not exist, and once it is closed. */
struct kvs_group_state {
    uint64_t hand_over; /* an id of the hand-over in progress, or zero */
    uint64_t rank_wait; /* an id that changes with each successful kvshm_leader_wait_ranks() */
    pid_t leader_pid;
    bool leader_has_left; /* it has called kvshm_leader_hand_over() */
    bool has_stalled_rank;
    bool is_hung; /* the leader has stalled, or has ignored a stalled rank for another stall_ms */
};

/* The name must outlive the watch. */
void kvs_watch_init(struct kvs_watch *watch, const struct kvs_name *name);

/*
 * Call at least once a second. A longer gap is taken to mean that the whole worker group was
 * suspended, and does not count towards a stall.
 */
struct kvs_group_state kvs_watch_poll(struct kvs_watch *watch);

/* Let no time before now count towards a stall. */
void kvs_watch_reset_stall_timer(struct kvs_watch *watch);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The descriptor behind kvshm_inspector_fd(). It becomes readable whenever a worker group's health
 * may have changed: when a member closes the shared objects, as at its death, and at the time when
 * a stall could begin.
 */
#ifndef KVS_INSPECT_ALARM_H
#define KVS_INSPECT_ALARM_H

#include "shm/segment.h"

/* Private to alarm.c. */
struct kvs_alarm {
    int epoll; /* of the other two; all three are -1 until kvs_alarm_open() */
    int inotify;
    int timer;
    uint64_t notified_ns; /* when inotify last had an event */
};

void kvs_alarm_init(struct kvs_alarm *alarm);

/* Return the descriptor in *fd. The first call creates it, and it starts out readable. */
enum kvshm_status kvs_alarm_open(struct kvs_alarm *alarm, const struct kvs_segment *segment,
                                 int *fd);

void kvs_alarm_close(struct kvs_alarm *alarm);

/* Call before checking the group's health: discard the events so far. */
void kvs_alarm_drain(struct kvs_alarm *alarm);

/* Call after the check: make the descriptor readable again at due_ns at the latest. */
void kvs_alarm_set(struct kvs_alarm *alarm, uint64_t due_ns);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The descriptor that an inspector, a leader or a rank gives to its event loop. It becomes readable
 * when a member closes the shared objects, as at its death, and at a time that its owner sets. A
 * leader's or a rank's also does when its wakeup is signalled: see shm/wakeup.h.
 */
#ifndef KVS_SHM_ALARM_H
#define KVS_SHM_ALARM_H

#include "shm/segment.h"

/* Private to alarm.c. */
struct kvs_alarm {
    int epoll; /* of the other two; all three are -1 until kvs_alarm_open() */
    int inotify;
    int timer;
    uint64_t closed_ns; /* when an object was last found to have been closed */
    uint64_t due_ns;    /* of the timer */
};

enum kvs_alarm_owner {
    KVS_ALARM_INSPECTOR,
    KVS_ALARM_LEADER,
    KVS_ALARM_RANK
};

void kvs_alarm_init(struct kvs_alarm *alarm);

/* Return the descriptor in *fd. The first call creates it, and it starts out readable. */
enum kvshm_status kvs_alarm_open(struct kvs_alarm *alarm, const struct kvs_segment *segment,
                                 enum kvs_alarm_owner owner, int *fd);

static inline bool kvs_alarm_is_open(const struct kvs_alarm *alarm)
{
    return alarm->epoll >= 0;
}

void kvs_alarm_close(struct kvs_alarm *alarm);

/* Call before checking the group's health: discard the events so far. */
void kvs_alarm_drain(struct kvs_alarm *alarm);

/* Call after the check: make the descriptor readable again at due_ns at the latest. */
void kvs_alarm_set(struct kvs_alarm *alarm, uint64_t due_ns);

/*
 * Both of those, for a member. Its alarm goes off each second, so that it notices stalls and
 * timeouts. Returns true if it is so late that the process must have been suspended.
 */
bool kvs_alarm_renew(struct kvs_alarm *alarm);

/* Bring the alarm's time forward, for something that signals no wakeup. Accepts a closed alarm. */
void kvs_alarm_hasten(struct kvs_alarm *alarm, uint64_t due_ns);

#endif

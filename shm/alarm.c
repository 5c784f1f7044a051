/* SPDX-License-Identifier: Apache-2.0 */
/* Combines an inotify descriptor and a timerfd in one epoll descriptor. */
#include "shm/alarm.h"

#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/clock.h"
#include "src/base/error.h"

void kvs_alarm_init(struct kvs_alarm *alarm)
{
    *alarm = (struct kvs_alarm){.epoll = -1, .inotify = -1, .timer = -1};
}

void kvs_alarm_close(struct kvs_alarm *alarm)
{
    const int fds[] = {alarm->epoll, alarm->inotify, alarm->timer};

    for (size_t i = 0; i < KVS_COUNT(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    kvs_alarm_init(alarm);
}

/*
 * Each member has one of the objects open for writing, to hold its liveness lock, so its death
 * causes IN_CLOSE_WRITE. Returns -1 without inotify, as when the user has too many instances.
 */
static int open_inotify(const struct kvs_segment *segment, enum kvs_alarm_owner owner)
{
    const int objects[] = {segment->fd, segment->sync_fd};
    const uint32_t touches[] = {owner == KVS_ALARM_RANK ? IN_ATTRIB : 0,
                                owner == KVS_ALARM_LEADER ? IN_ATTRIB : 0};
    int inotify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);

    for (size_t i = 0; inotify >= 0 && i < KVS_COUNT(objects); i++) {
        char path[32];

        snprintf(path, sizeof(path), "/proc/self/fd/%d", objects[i]);
        if (inotify_add_watch(inotify, path, IN_CLOSE_WRITE | touches[i]) < 0) {
            close(inotify);
            inotify = -1;
        }
    }
    return inotify;
}

static bool add_to_epoll(const struct kvs_alarm *alarm, int fd)
{
    return epoll_ctl(alarm->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) ==
           0;
}

static void set_timer(struct kvs_alarm *alarm, uint64_t due_ns)
{
    const struct itimerspec when = {.it_value = kvs_timespec(due_ns)};

    alarm->due_ns = due_ns;
    timerfd_settime(alarm->timer, TFD_TIMER_ABSTIME, &when, NULL);
}

enum kvshm_status kvs_alarm_open(struct kvs_alarm *alarm, const struct kvs_segment *segment,
                                 enum kvs_alarm_owner owner, int *fd)
{
    if (alarm->epoll < 0) {
        alarm->inotify = open_inotify(segment, owner);
        if (alarm->inotify < 0 && owner != KVS_ALARM_INSPECTOR)
            return KVS_FAIL_OS(errno,
                               "cannot watch group \"%s\" (it needs /proc, and room within "
                               "fs.inotify.max_user_instances)",
                               segment->name.text);
        alarm->epoll = epoll_create1(EPOLL_CLOEXEC);
        alarm->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
        if (alarm->epoll < 0 || alarm->timer < 0 || !add_to_epoll(alarm, alarm->timer) ||
            (alarm->inotify >= 0 && !add_to_epoll(alarm, alarm->inotify))) {
            kvs_set_os_error(errno, "cannot make a descriptor for group \"%s\"",
                             segment->name.text);
            kvs_alarm_close(alarm);
            return KVSHM_SYSTEM;
        }
        set_timer(alarm, kvs_now_ns()); /* expires at once, so that earlier trouble is seen too */
    }
    *fd = alarm->epoll;
    return KVSHM_OK;
}

void kvs_alarm_drain(struct kvs_alarm *alarm)
{
    _Alignas(struct inotify_event) char events[64 * sizeof(struct inotify_event)];
    ssize_t bytes = sizeof(events);

    /* The events of a watched file have no names, so all are of one size. */
    while (alarm->inotify >= 0 && bytes == sizeof(events)) {
        bytes = read(alarm->inotify, events, sizeof(events));
        for (ssize_t at = 0; at < bytes; at += (ssize_t)sizeof(struct inotify_event))
            if (((const struct inotify_event *)(events + at))->mask != IN_ATTRIB)
                alarm->closed_ns = kvs_now_ns();
    }
}

/*
 * The kernel sends IN_CLOSE_WRITE just before it drops the dead member's lock, so the check after
 * an event can still find that member alive. So for a second after an event, check again at
 * intervals that grow from 1 ms to KVS_SLICE_MS. Without inotify, always check that often.
 */
void kvs_alarm_set(struct kvs_alarm *alarm, uint64_t due_ns)
{
    if (alarm->timer < 0)
        return;

    uint64_t now_ns = kvs_now_ns();
    uint64_t since_ns = now_ns - alarm->closed_ns;
    if (alarm->inotify < 0 || since_ns < KVS_S)
        due_ns = kvs_min64(due_ns, now_ns + kvs_min64(KVS_MS + since_ns, KVS_SLICE_MS * KVS_MS));
    set_timer(alarm, due_ns);
}

bool kvs_alarm_renew(struct kvs_alarm *alarm)
{
    uint64_t now_ns = kvs_now_ns();
    bool was_suspended = now_ns > alarm->due_ns + KVS_SUSPENDED_NS;

    kvs_alarm_drain(alarm);
    kvs_alarm_set(alarm, now_ns + KVS_S);
    return was_suspended;
}

void kvs_alarm_hasten(struct kvs_alarm *alarm, uint64_t due_ns)
{
    if (kvs_alarm_is_open(alarm) && due_ns < alarm->due_ns)
        set_timer(alarm, due_ns);
}

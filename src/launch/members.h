/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The processes of a worker group's members: starting, signalling and reaping them. This has no
 * policy. shutdown.h decides when they are stopped, and restart.h when they are started again.
 */
#ifndef KVS_LAUNCH_MEMBERS_H
#define KVS_LAUNCH_MEMBERS_H

#include <sys/types.h>

#include "src/launch/launch_spec.h"

/* Other files may read the fields. Only members.c writes them, once `spec` is set. */
struct kvs_members {
    const struct kvs_launch_spec *spec;
    pid_t pids[KVS_MAX_MEMBERS]; /* by member: see launch_spec.h; zero if it is not running */
    uint32_t n_alive;
    pid_t pgid; /* their process group, or zero before the first has started */
};

/* Returns zero once the member's program runs, or else an errno value. */
int kvs_members_start(struct kvs_members *members, uint32_t member);

/* Signal the process group, and every descendant of the caller that has left it. */
void kvs_members_signal_all(const struct kvs_members *members, int signo);

/*
 * Signal member 0, which must be running, and its descendants: it may be a shell or a wrapper, with
 * the real leader below it. Then continue all members, in case they were suspended.
 */
void kvs_members_signal_leader(const struct kvs_members *members, int signo);

enum kvs_reaped {
    KVS_REAPED_MEMBER,
    KVS_CHILDREN_RUNNING, /* no member has exited, and members or their descendants still run */
    KVS_NO_CHILDREN
};

/*
 * Reap exited children without blocking, up to the first that is a member. With KVS_REAPED_MEMBER,
 * *member and *exit say which it was and how it ended.
 */
enum kvs_reaped kvs_members_reap(struct kvs_members *members, uint32_t *member,
                                 struct kvshm_exit *exit);

/* Describe a member's end, with a status as a shell gives it: the exit code, or 128 + signo. */
struct kvshm_exit kvs_members_describe_exit(const struct kvs_members *members, uint32_t member,
                                            int status, int signo);

/* Whether the leader or any rank is running. The first host's relay does not count. */
bool kvs_members_have_engine(const struct kvs_members *members);

#endif

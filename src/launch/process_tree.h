/* SPDX-License-Identifier: Apache-2.0 */
/* Finding and signalling the descendants of a process. None of these calls allocates. */
#ifndef KVS_LAUNCH_PROCESS_TREE_H
#define KVS_LAUNCH_PROCESS_TREE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Whether `ancestor` is the parent of `pid`, or its parent's parent, and so on. */
bool kvs_descends_from(pid_t pid, pid_t ancestor);

/*
 * Signal all descendants of `ancestor`, except those in process group except_pgid. Returns false,
 * having signalled nobody, if /proc is missing or belongs to another pid namespace.
 */
bool kvs_signal_descendants(pid_t ancestor, pid_t except_pgid, int signo);

/* Kill every process in the session, together with any child that it is just forking. */
void kvs_kill_session(pid_t session);

/*
 * Kill the processes that the dead member with this rank left running, which the calling supervisor
 * has adopted. Those are its children that are not in `members`, and whose environment does not
 * show that they came from another member.
 *
 * Returns whether there were any. If so, call again: their children are adopted next.
 */
bool kvs_kill_orphans(const pid_t *members, uint32_t n_members, int32_t rank);

#endif

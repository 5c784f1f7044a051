/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Cleaning up worker groups that have no leader. Each call takes the name's lock before it writes,
 * which makes it the one writer in the leader's place. The calls do what they can, and report no
 * failure.
 */
#ifndef KVS_SHM_LEFTOVERS_H
#define KVS_SHM_LEFTOVERS_H

#include "shm/name.h"

/*
 * If neither the leader nor any rank lives, erase the payloads, replies, messages and events, and
 * keep the rest for a post-mortem. The leader, each rank and the launcher call this as they leave,
 * so the last of them does the work. It does not change kvshm_last_error().
 */
void kvs_leftovers_erase(const char *name);

/*
 * Remove this user's dead worker groups that have generated names, and erase the other dead ones.
 */
void kvs_leftovers_sweep(void);

/*
 * Close a worker group for a leader that has left it. It does nothing if `instance` shows that the
 * name is now another worker group's, or `leader_restarts` that a new leader has adopted it.
 */
void kvs_leftovers_close(const char *name, uint64_t instance, uint32_t leader_restarts);

#endif

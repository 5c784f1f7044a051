/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What becomes of a group that has no leader. Each call takes the name's lock, and so stands in for
 * the leader as the one writer. They do what they can, and report nothing.
 */
#ifndef KVS_SHM_LEFTOVERS_H
#define KVS_SHM_LEFTOVERS_H

#include "shm/name.h"

/*
 * If no member lives, erase the payloads, replies, messages and events, and keep the rest for a
 * post-mortem. Every member and the launcher call this as they go, so the last of them does it.
 * It leaves kvshm_last_error() alone.
 */
void kvs_leftovers_erase(const char *name);

/* Remove this user's dead groups whose names were made up, and erase the other dead ones. */
void kvs_leftovers_sweep(void);

/* Close the group, unless it is another by now or another leader has adopted it. */
void kvs_leftovers_close(const char *name, uint64_t instance, uint32_t leader_restarts);

#endif
